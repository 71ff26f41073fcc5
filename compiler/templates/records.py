"""Conversations as Go structs, and template values as JSON."""

import base64
from contextlib import suppress
from decimal import Decimal
from typing import Any

from gotime.go import Time
from pydantic import ValidationError

from ...schemas.values import Attachment, Conversation, Message, ToolCall
from .. import go_json
from .errors import CallError
from .model import (
    BigNumber,
    Byte,
    NilMap,
    Record,
    Slice,
    StringMap,
    Version,
    check_size,
    from_json,
    is_nil,
    parse_time,
    type_of,
    valid_text,
)
from .rendering import refuse_if_strict

BYTES = "[]uint8"
MESSAGE = "taskengine.Message"

# Field -> JSON key. A key that ends in "?" is left out when its value is empty.
_JSON_KEYS = {
    "Messages": "messages",
    "Model": "model",
    "InputTokens": "inputTokens",
    "OutputTokens": "outputTokens",
    "FinishReason": "finishReason?",
    "ID": "id",
    "Role": "role",
    "Content": "content?",
    "Images": "images?",
    "Audio": "audio?",
    "Thinking": "thinking?",
    "ToolCallID": "tool_call_id?",
    "CallTools": "callTools?",
    "Timestamp": "timestamp",
    "RequestID": "requestId?",
    "ChainRef": "chainRef?",
    "Data": "data",
    "MimeType": "mime_type",
    "Type": "type",
    "Function": "function",
    "ProviderMeta": "provider_meta?",
    "Name": "name",
    "Arguments": "arguments",
}
_REPLY_KEYS = {"inputTokens", "outputTokens", "finishReason"}
_CONVERSATION_KEYS = {"messages", "model", *_REPLY_KEYS}
_BYTE_VALUES = [Byte(value) for value in range(256)]


def conversation_record(conversation: Conversation) -> Record:
    return _record(
        "ChatHistory",
        conversation,
        Messages=Slice(map(_message, conversation.messages), "[]taskengine.Message"),
        Model=conversation.model,
        InputTokens=conversation.input_tokens,
        OutputTokens=conversation.output_tokens,
        FinishReason=conversation.finish_reason,
    )


def _record(name: str, origin: Any = None, **fields: Any) -> Record:
    clean = {key: from_json(value) if isinstance(value, str) else value for key, value in fields.items()}
    return Record(f"taskengine.{name}", clean, origin)


def _message(message: Message) -> Record:
    return _record(
        "Message",
        ID=message.id,
        Role=message.role,
        Content=message.content,
        Images=_attachments("ImagePart", message.images),
        Audio=_attachments("AudioPart", message.audio),
        Thinking=message.thinking,
        ToolCallID=message.tool_call_id,
        CallTools=Slice(map(_call, message.calls), "[]taskengine.ToolCall", nil=not message.calls),
        Timestamp=_timestamp(message.timestamp),
        RequestID="",
        ChainRef="",
    )


def _attachments(name: str, attachments: tuple[Attachment, ...]) -> Slice:
    parts = (_record(name, Data=_decoded(part.data), MimeType=part.mime_type) for part in attachments)
    return Slice(parts, f"[]taskengine.{name}", nil=not attachments)


def _decoded(data: str) -> Slice:
    try:
        return Slice(map(_BYTE_VALUES.__getitem__, base64.b64decode(data)), BYTES)
    except ValueError:
        return Slice((), BYTES)


def _call(call: ToolCall) -> Record:
    function = _record("FunctionCall", Name=call.function.name, Arguments=call.function.arguments)
    meta = StringMap(from_json(call.provider_meta))
    return _record("ToolCall", ID=call.id, Type=call.type, Function=function, ProviderMeta=meta)


def _timestamp(text: str) -> Time:
    try:
        return parse_time("2006-01-02T15:04:05Z07:00", text) if text else Time.zero()
    except ValueError:
        return Time.zero()


def is_conversation(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.origin, Conversation)


def conversation_in(value: Any) -> Conversation | None:
    """The conversation that the value is, or is the JSON of, as the output of a `map`'s item is.

    Only the keys that a model's reply adds mark such JSON, so a caller's own `{"messages": ...}` stays data.
    """
    if is_conversation(value):
        return value.origin
    if type(value) is dict and value.keys() <= _CONVERSATION_KEYS and not value.keys().isdisjoint(_REPLY_KEYS):
        with suppress(ValidationError):
            return Conversation.model_validate(value)
    return None


def text_of(conversation: Conversation) -> str:
    """What a conversation prints as: its last reply, and so never its system prompt."""
    reply = next((message for message in reversed(conversation.messages) if message.role == "assistant"), None)
    if reply is None:
        refuse_if_strict("the conversation has no reply to print; its latest message is (last .NAME.Messages).Content")
    elif reply.calls and not reply.content.strip():
        refuse_if_strict("the conversation's last reply only calls tools, so it has no text to print")
    return from_json(reply.content) if reply else ""


def to_json(value: Any, *, pretty: bool = False, escape_html: bool = True) -> str:
    check_size(value)
    try:
        return go_json.encode(value, pretty=pretty, escape_html=escape_html, adapt=_spelling)
    except ValueError as error:
        raise CallError(str(error)) from None


def to_data(value: Any) -> Any:
    """Plain JSON data, with whole numbers as integers."""
    kind = type(value)
    if kind is str:
        return valid_text(value)
    if kind is list:
        return [to_data(item) for item in value]
    if kind is Slice and value.nil:
        # Go's JSON would make it null, on which the next task's `len` or a tool's schema fails.
        return []
    if kind is dict or kind is go_json.Fields:
        return {valid_text(key): to_data(item) for key, item in value.items()}
    if kind is float:
        return int(Decimal(go_json.float_text(value))) if value % 1 == 0 and abs(value) < 1e21 else _finite(value)
    if is_conversation(value):
        return text_of(value.origin)
    return value if value is None or kind in (bool, int) else to_data(_spelling(value))


def _finite(number: float) -> float:
    if number - number != 0:
        raise CallError("JSON has no way to write NaN or infinity")
    return number


def _spelling(value: Any) -> Any:
    """The outermost layer of a Go value as JSON data."""
    match value:
        case Record():
            keyed = ((_JSON_KEYS.get(name, name), item) for name, item in value.fields.items())
            return go_json.Fields((key.rstrip("?"), item) for key, item in keyed if item or not key.endswith("?"))
        case Slice() if value.go_type == BYTES:
            return base64.b64encode(bytes(value)).decode()
        case Slice():
            return None if value.nil else list(value)
        case dict():
            return None if isinstance(value, NilMap) else dict(value)
        case BigNumber():
            return value.exact
        case int():
            return int(value)
        case Time():
            return value.format("2006-01-02T15:04:05.999999999Z07:00")
        case Version():
            return str(value)
    if is_nil(value):
        return None
    raise CallError(f"JSON has no way to write a {type_of(value)}")

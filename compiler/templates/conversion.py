"""Converts conversations to Go structs, and template values back to JSON."""

import base64
import math
from contextlib import suppress
from decimal import Decimal
from typing import Any

from gotime.go import Time
from pydantic import ValidationError

from ...schemas.values import Attachment, Conversation, Message, ToolCall
from .. import go_json
from .context import fail_if_strict
from .errors import FunctionError
from .values import (
    BigNumber,
    Byte,
    GoSlice,
    GoStruct,
    NilMap,
    SemVer,
    StringMap,
    check_size,
    from_json,
    is_nil,
    parse_time,
    type_of,
    valid_text,
)

BYTES_TYPE = "[]uint8"
MESSAGE_TYPE = "taskengine.Message"

# The JSON key of each struct field. A key that ends in "?" is omitted when its value is empty.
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
    "Files": "files",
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


def conversation_struct(conversation: Conversation) -> GoStruct:
    """Return the conversation with the type and field names that contenox's templates use."""
    return _struct(
        "ChatHistory",
        conversation,
        Messages=GoSlice(map(_message, conversation.messages), "[]taskengine.Message"),
        Model=conversation.model,
        InputTokens=conversation.input_tokens,
        OutputTokens=conversation.output_tokens,
        FinishReason=conversation.finish_reason,
    )


def _struct(name: str, origin: Any = None, **fields: Any) -> GoStruct:
    clean = {key: from_json(value) if isinstance(value, str) else value for key, value in fields.items()}
    return GoStruct(f"taskengine.{name}", clean, origin)


def _message(message: Message) -> GoStruct:
    return _struct(
        "Message",
        ID=message.id,
        Role=message.role,
        Content=message.content,
        Images=_attachments("ImagePart", message.images),
        Audio=_attachments("AudioPart", message.audio),
        Thinking=message.thinking,
        ToolCallID=message.tool_call_id,
        CallTools=GoSlice(map(_tool_call, message.calls), "[]taskengine.ToolCall", nil=not message.calls),
        Timestamp=_timestamp(message.timestamp),
        RequestID="",
        ChainRef="",
        # contenox has no such field, so a message without files prints as it does there.
        **({"Files": from_json([file.as_json() for file in message.files])} if message.files else {}),
    )


def _attachments(name: str, attachments: tuple[Attachment, ...]) -> GoSlice:
    parts = (_struct(name, Data=_decode_bytes(part.data), MimeType=part.mime_type) for part in attachments)
    return GoSlice(parts, f"[]taskengine.{name}", nil=not attachments)


def _decode_bytes(data: str) -> GoSlice:
    try:
        return GoSlice(map(_BYTE_VALUES.__getitem__, base64.b64decode(data)), BYTES_TYPE)
    except ValueError:
        return GoSlice((), BYTES_TYPE)


def _tool_call(call: ToolCall) -> GoStruct:
    function = _struct("FunctionCall", Name=call.function.name, Arguments=call.function.arguments)
    meta = StringMap(from_json(call.provider_meta))
    return _struct("ToolCall", ID=call.id, Type=call.type, Function=function, ProviderMeta=meta)


def _timestamp(text: str) -> Time:
    try:
        return parse_time("2006-01-02T15:04:05Z07:00", text) if text else Time.zero()
    except ValueError:
        return Time.zero()


def is_conversation(value: Any) -> bool:
    return isinstance(value, GoStruct) and isinstance(value.origin, Conversation)


def as_conversation(value: Any) -> Conversation | None:
    """Return the conversation that the value is, or that it is the JSON of (as in a `map`'s output), or None.

    JSON counts only if it has a key that a model's reply adds, so that a user's own `{"messages": ...}` stays data.
    """
    if is_conversation(value):
        return value.origin
    if type(value) is dict and value.keys() <= _CONVERSATION_KEYS and not value.keys().isdisjoint(_REPLY_KEYS):
        with suppress(ValidationError):
            return Conversation.model_validate(value)
    return None


def last_reply_text(conversation: Conversation) -> str:
    """Return the text that a conversation prints as: its last reply, and therefore never its system prompt."""
    reply = next((message for message in reversed(conversation.messages) if message.role == "assistant"), None)
    if reply is None:
        fail_if_strict("the conversation has no reply to print; its latest message is (last .NAME.Messages).Content")
    elif reply.calls and not reply.content.strip():
        fail_if_strict("the conversation's last reply only calls tools, so it has no text to print")
    return from_json(reply.content) if reply else ""


def to_json(value: Any, *, pretty: bool = False, escape_html: bool = True) -> str:
    """Return the value as JSON text."""
    check_size(value)
    try:
        return go_json.encode(value, pretty=pretty, escape_html=escape_html, adapt=_json_form)
    except ValueError as error:
        raise FunctionError(str(error)) from None


def to_data(value: Any) -> Any:
    """Convert a template value to plain JSON data, with whole numbers as integers."""
    kind = type(value)
    if kind is str:
        return valid_text(value)
    if kind is list:
        return [to_data(item) for item in value]
    if kind is GoSlice and value.nil:
        # Go would write null, which would break the next task's `len` or a tool's schema.
        return []
    if kind is dict or kind is go_json.StructFields:
        return {valid_text(key): to_data(item) for key, item in value.items()}
    if kind is float:
        if not math.isfinite(value):
            raise FunctionError("JSON has no way to write NaN or infinity")
        return int(Decimal(repr(value))) if value.is_integer() and abs(value) < 1e21 else value
    if is_conversation(value):
        return last_reply_text(value.origin)
    return value if value is None or kind in (bool, int) else to_data(_json_form(value))


def _json_form(value: Any) -> Any:
    """Convert the outermost layer of a Go value to JSON data."""
    match value:
        case GoStruct():
            keyed = ((_JSON_KEYS.get(name, name), item) for name, item in value.fields.items())
            return go_json.StructFields((key.rstrip("?"), item) for key, item in keyed if item or not key.endswith("?"))
        case GoSlice() if value.go_type == BYTES_TYPE:
            return base64.b64encode(bytes(value)).decode()
        case GoSlice():
            return None if value.nil else list(value)
        case dict():
            return None if isinstance(value, NilMap) else dict(value)
        case BigNumber():
            return value.exact
        case int():
            return int(value)
        case Time():
            return value.format("2006-01-02T15:04:05.999999999Z07:00")
        case SemVer():
            return str(value)
    if is_nil(value):
        return None
    raise FunctionError(f"JSON has no way to write a {type_of(value)}")

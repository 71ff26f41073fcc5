"""Helpers for encoders, which convert a conversation to the shapes that several protocols share."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ....schemas.plan import ToolSpec
from ....schemas.values import Attachment, Message, ToolCall
from ...tools.arguments import decode_arguments
from ..errors import ModelError
from ..json_fields import JsonObject, as_object, decode_json, is_json_object
from ..types import Document

# The first characters of each image format in base64.
_IMAGE_TYPES = {"/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
_AUDIO_FORMATS = {"mpeg": "mp3", "wave": "wav", "vnd.wave": "wav"}
_CONTINUE = "Continue."
# Only these go back to a provider. A conversation can be a run's input, so it must not be able to smuggle in a block
# that makes the provider fetch or run something.
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_SIGNED_FIELDS = ("id", "phase", "thoughtSignature")
_THOUGHT_FIELDS = ("text", "thought", "thoughtSignature")


class MessageBlock(NamedTuple):
    """Some reasoning, some text or one tool call of an assistant message, with the provider's own fields for it."""

    kind: str
    fields: JsonObject
    text: str = ""
    call: ToolCall | None = None


def blocks_of(message: Message) -> Iterator[MessageBlock]:
    """Yield an assistant message's blocks in their original order, with its current text and calls if it was edited."""
    layout = message.native.blocks if message.native else ()
    unedited = sum(block.length for block in layout) == len(message.content)
    text, calls = message.content, list(message.calls)
    for block in layout:
        fields = as_object(decode_json(block.fields))
        if block.kind == "reasoning":
            if message.native and message.native.protocol == "gemini":
                yield MessageBlock("reasoning", {key: fields[key] for key in fields if key in _THOUGHT_FIELDS})
            elif str(fields.get("type")).partition(".")[0] in _REASONING_TYPES:
                yield MessageBlock("reasoning", fields)
            continue
        fields = {key: fields[key] for key in fields if key in _SIGNED_FIELDS}
        if block.kind == "text":
            length = block.length if unedited else len(text)
            yield MessageBlock("text", fields, text[:length])
            text = text[length:]
        elif calls:
            yield MessageBlock("call", fields, call=calls.pop(0))
    if text:
        yield MessageBlock("text", {}, text)
    yield from (MessageBlock("call", {}, call=call) for call in calls)


def system_text(messages: Iterable[Message]) -> str:
    return "\n\n".join(message.content for message in messages if message.role == "system" and message.content.strip())


def normalize_order(messages: Sequence[Message]) -> list[Message]:
    """Return one merged system message, followed by the other messages, of which the last is not the assistant's.

    Chat templates such as Qwen's reject a second system message. Claude rejects a final assistant message, and other
    models treat it as the start of their reply.
    """
    turns = [message for message in messages if message.role != "system"]
    if not turns or turns[-1].role == "assistant":
        turns.append(Message(role="user", content=_CONTINUE))
    return [Message(role="system", content=system), *turns] if (system := system_text(messages)) else turns


def alternating_turns(
    messages: Sequence[Message], parts_of: Callable[[Message], list[JsonObject]]
) -> list[tuple[bool, list[JsonObject]]]:
    """Return `(is_assistant, parts)` for turns that alternate, are not empty, and start and end with the user's."""
    turns: list[tuple[bool, list[JsonObject]]] = []
    filler = Message(role="user", content=_CONTINUE)
    for message in messages:
        if message.role != "system" and (parts := parts_of(message)):
            is_assistant = message.role == "assistant"
            if turns and turns[-1][0] == is_assistant:
                turns[-1][1].extend(parts)
            else:
                turns.append((is_assistant, parts))
    if not turns or turns[-1][0]:
        turns.append((False, parts_of(filler)))
    return [(False, parts_of(filler)), *turns] if turns[0][0] else turns


def arguments_object(call: ToolCall) -> JsonObject:
    """Return the call's arguments as an object, which is empty if the model wrote something else."""
    return decode_arguments(call.function.arguments) or {}


def arguments_json(call: ToolCall) -> str:
    """Return the arguments as the model wrote them if that is a JSON object, and else as the tool got them."""
    text = call.function.arguments
    return text if is_json_object(text) else json.dumps(arguments_object(call), ensure_ascii=False)


def parameters_schema(tool: ToolSpec) -> JsonObject:
    return {"type": "object", **tool.parameters} if tool.parameters else {"type": "object", "properties": {}}


def image_type(image: Attachment) -> str:
    detected = (mime_type for start, mime_type in _IMAGE_TYPES.items() if image.data.startswith(start))
    return image.mime_type or next(detected, "image/png")


def image_url(image: Attachment) -> str:
    return f"data:{image_type(image)};base64,{image.data}"


def documents_of(message: Message) -> list[Document]:
    return [file for file in message.files if isinstance(file, Document)]


def audio_format(audio: Attachment) -> str:
    subtype = audio.mime_type.partition(";")[0].rpartition("/")[2].strip().lower().removeprefix("x-")
    return _AUDIO_FORMATS.get(subtype, subtype) or ("wav" if audio.data.startswith("UklGR") else "mp3")


def reject_audio(messages: Iterable[Message]) -> None:
    if any(message.audio for message in messages):
        raise ModelError("this provider takes no audio; use gemini or a Chat Completions backend", "capacity")

"""A conversation in the shapes that several formats want it in."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ....schemas.plan import ToolSpec
from ....schemas.values import Attachment, Message, ToolCall
from ...tools.arguments import decode_arguments
from ..errors import ModelError
from ..json_fields import as_object, decoded, is_json_object

# How the base64 of each format begins.
_IMAGE_TYPES = {"/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
_AUDIO_FORMATS = {"mpeg": "mp3", "wave": "wav", "vnd.wave": "wav"}
_GO_ON = "Continue."
# A conversation can be a run's input, and must not bring in a block that makes the provider fetch or run something.
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_SIGNED_FIELDS = ("id", "phase", "thoughtSignature")
_THOUGHT_FIELDS = ("text", "thought", "thoughtSignature")


class Block(NamedTuple):
    kind: str
    fields: dict[str, Any]
    text: str = ""
    call: ToolCall | None = None


def blocks_of(message: Message) -> Iterator[Block]:
    """A reply in the order that its model made it, with the text and the calls that the message has now."""
    layout = message.native.blocks if message.native else ()
    unedited = sum(block.length for block in layout) == len(message.content)
    text, calls = message.content, list(message.calls)
    for block in layout:
        fields = as_object(decoded(block.fields))
        if block.kind == "reasoning":
            if message.native and message.native.protocol == "gemini":
                yield Block("reasoning", {key: fields[key] for key in fields if key in _THOUGHT_FIELDS})
            elif str(fields.get("type")).partition(".")[0] in _REASONING_TYPES:
                yield Block("reasoning", fields)
            continue
        fields = {key: fields[key] for key in fields if key in _SIGNED_FIELDS}
        if block.kind == "text":
            length = block.length if unedited else len(text)
            yield Block("text", fields, text[:length])
            text = text[length:]
        elif calls:
            yield Block("call", fields, call=calls.pop(0))
    if text:
        yield Block("text", {}, text)
    yield from (Block("call", {}, call=call) for call in calls)


def system_text(messages: Iterable[Message]) -> str:
    return "\n\n".join(message.content for message in messages if message.role == "system" and message.content.strip())


def normalize_order(messages: Sequence[Message]) -> list[Message]:
    """Return one system message and then the turns, of which the last is not the model's.

    Chat templates such as Qwen's refuse a second system message. A last turn of the model is refused by Claude, and
    taken by others for the beginning of the reply.
    """
    turns = [message for message in messages if message.role != "system"]
    if not turns or turns[-1].role == "assistant":
        turns.append(Message(role="user", content=_GO_ON))
    return [Message(role="system", content=system), *turns] if (system := system_text(messages)) else turns


def alternating(
    messages: Sequence[Message], parts_of: Callable[[Message], list[dict[str, Any]]]
) -> list[tuple[bool, list[dict[str, Any]]]]:
    """Turns, each with whether it is the model's. None is empty, and the first and the last are the user's."""
    turns: list[tuple[bool, list[dict[str, Any]]]] = []
    go_on = Message(role="user", content=_GO_ON)
    for message in messages:
        if message.role != "system" and (parts := parts_of(message)):
            is_models = message.role == "assistant"
            if turns and turns[-1][0] == is_models:
                turns[-1][1].extend(parts)
            else:
                turns.append((is_models, parts))
    if not turns or turns[-1][0]:
        turns.append((False, parts_of(go_on)))
    return [(False, parts_of(go_on)), *turns] if turns[0][0] else turns


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """For the formats that have no place for arguments that are not a JSON object."""
    return decode_arguments(call.function.arguments) or {}


def valid_arguments(call: ToolCall) -> str:
    """Return the arguments as the model wrote them if that is a JSON object, and else as the tool got them."""
    text = call.function.arguments
    return text if is_json_object(text) else json.dumps(arguments_of(call), ensure_ascii=False)


def parameters_of(tool: ToolSpec) -> dict[str, Any]:
    return {"type": "object", **tool.parameters} if tool.parameters else {"type": "object", "properties": {}}


def image_type(image: Attachment) -> str:
    seen = (mime_type for start, mime_type in _IMAGE_TYPES.items() if image.data.startswith(start))
    return image.mime_type or next(seen, "image/png")


def image_url(image: Attachment) -> str:
    return f"data:{image_type(image)};base64,{image.data}"


def audio_format(audio: Attachment) -> str:
    subtype = audio.mime_type.partition(";")[0].rpartition("/")[2].strip().lower().removeprefix("x-")
    return _AUDIO_FORMATS.get(subtype, subtype) or ("wav" if audio.data.startswith("UklGR") else "mp3")


def refuse_audio(messages: Iterable[Message]) -> None:
    if any(message.audio for message in messages):
        raise ModelError("this provider takes no audio; use gemini or a Chat Completions backend", "capacity")

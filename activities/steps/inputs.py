"""Preparing a task's input."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

from ...compiler.templates import TemplateError
from ...schemas.conversation import Conversation, Message
from ...schemas.values import Handle, Value
from ..tools.arguments import converted
from .errors import FatalError
from .scene import Scene
from .tokens import never_shifted


async def prepare(scene: Scene, incoming: Handle, warn: Callable[[str], None]) -> Handle:
    task = scene.task
    if task.input_var is not None:
        if (named := scene.state.variable(task.input_var)) is None:
            raise FatalError(task.id, f'its input_var "{task.input_var}" is not set on the path that this run took')
        incoming = named
    error = scene.state.first_error
    built = await _built(scene)
    # An inline value is saved again because error variables are kept inline, whatever their size.
    if built is None and incoming.digest and task.input_max_bytes is None and error is None:
        return incoming
    value = built or await scene.values.load(incoming)
    prepared = value if task.input_max_bytes is None else capped(value, task.input_max_bytes)
    if prepared is not value:
        warn(f'the input of task "{task.id}" was cut to the {task.input_max_bytes:,} bytes of its input_max_bytes')
    prepared = prepared if error is None else for_failure_handler(prepared, error)
    if built is None and incoming.digest and prepared is value:
        return incoming
    return await scene.values.save(prepared, incoming)


async def _built(scene: Scene) -> Value | None:
    task = scene.task
    try:
        if task.prompt_template is not None:
            return Value("string", await scene.render(task.prompt_template))
        if task.input_template is not None:
            data = await scene.render_data(task.input_template.shape)
            return Value("chat_history", data) if isinstance(data, Conversation) else Value.of(_as_written(scene, data))
    except TemplateError as error:
        raise FatalError(task.id, f"{'with' if task.input_template else 'prompt_template'}: {error}") from None
    return None


def _as_written(scene: Scene, data: Any) -> Any:
    """Where the tool takes text, give it `1.10` as the author wrote it, and not the number's `1.1`."""
    task, catalogue = scene.task, scene.pinned.catalogue
    if task.tool is None or task.input_template is None or not task.input_template.spellings:
        return data
    wanted = converted(data, catalogue.parameters(catalogue.completed(task.tool, task.scope.args)))
    for path, text in task.input_template.spellings:
        if isinstance(reduce(getitem, path, wanted), str):
            reduce(getitem, path[:-1], data)[path[-1]] = text
    return data


def capped(value: Value, limit: int) -> Value:
    if value.type == "string" and _size(value.data) > limit:
        return replace(value, data=_cut(value.data, limit))
    if value.type == "chat_history" and sum(map(_message_size, value.data.messages)) > limit:
        return replace(value, data=value.data.with_messages(_newest(value.data.messages, limit)))
    return value


def _newest(messages: tuple[Message, ...], room: int) -> list[Message]:
    """The latest user message and the system messages come first, but leave up to half for what followed them."""
    kept: dict[int, Message] = {}
    essential = never_shifted(messages)
    reserved = min(room // 2, sum(map(_message_size, messages[max(essential, default=0) + 1 :])))
    for position in sorted(range(len(messages)), key=lambda at: (at in essential, at), reverse=True):
        message, share = messages[position], room - reserved * (position in essential)
        if share > 0:
            kept[position] = message if _message_size(message) <= share else _cut_message(message, share)
            room -= min(_message_size(message), share)
    return [kept[position] for position in sorted(kept)]


def _cut_message(message: Message, room: int) -> Message:
    """The content has the first claim on the room, and the thinking gets the rest."""
    rest = room - _size(message.content)
    thinking = _cut(message.thinking, rest) if rest > 0 else ""
    return message.model_copy(update={"content": _cut(message.content, room), "thinking": thinking})


def _cut(text: str, limit: int) -> str:
    raw = text.encode()
    if len(raw) <= limit:
        return text
    head = raw[:limit].decode(errors="ignore")
    split = "?" if _size(head) < limit else ""
    return f"{head}{split}\n[truncated from {len(raw)} bytes]"


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _message_size(message: Message) -> int:
    return _size(message.content) + _size(message.thinking)


def for_failure_handler(value: Value, error: str) -> Value:
    """A task that handles a failure always gets something to work from, and no audio, which may have been the cause."""
    notice = f"An earlier step failed and left no input: {error}"
    if value.type == "string" and not value.data.strip():
        return replace(value, data=notice)
    if value.type != "chat_history":
        return value
    messages = [each.model_copy(update={"audio": ()}) if each.audio else each for each in value.data.messages]
    if not any(each.content.strip() or each.calls or each.images for each in messages if each.role != "system"):
        messages.append(Message(role="user", content=notice))
    return replace(value, data=value.data.with_messages(messages))

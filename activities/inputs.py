"""Prepares the next task: builds its input, and the options with which the workflow schedules it."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

from ..compiler.findings import quoted
from ..compiler.templates import TemplateError
from ..schemas.contracts import NextTask, TaskOptions
from ..schemas.formats.short_task import TakesInput
from ..schemas.text import clip
from ..schemas.values import Conversation, Handle, Message, Value
from .context import TaskContext
from .errors import FatalError
from .tokens import never_shifted
from .tools.arguments import coerce_arguments

_LABEL_CHARS = 100


async def prepare_task(ctx: TaskContext, incoming: Handle) -> NextTask:
    """Return the task with its input, given the output of the task before it."""
    task, handler = ctx.task, ctx.handler
    if task.condition is not None and not await _holds(ctx, task.condition):
        return NextTask(
            task=TaskOptions(id=task.id, handler=task.handler, activity="local"), input=incoming, skipped=True
        )
    tool = handler.tool_label(ctx) if handler.activity == "tool" else None
    options = TaskOptions(
        id=task.id,
        handler=task.handler,
        tool=tool and clip(tool, _LABEL_CHARS),
        timeout=task.timeout,
        model_requests=ctx.retry_rules.requests,
        activity=handler.activity,
        guarded=_is_guarded(ctx),
    )
    warnings: list[str] = []
    prepared = await _prepare_input(ctx, incoming, warnings.append)
    return NextTask(task=options, input=prepared, warnings=tuple(warnings))


async def _holds(ctx: TaskContext, condition: str) -> bool:
    try:
        text = (await ctx.render_data_text(condition)).strip()
    except TemplateError as error:
        raise FatalError(ctx.task.id, f"if: {error}") from None
    if text not in ("true", "false"):
        problem = f"if must give true or false, not {quoted(text)}; compare it with eq or gt, or test it with empty"
        raise FatalError(ctx.task.id, problem)
    return text == "true"


def _is_guarded(ctx: TaskContext) -> bool:
    loaded, task = ctx.loaded, ctx.task
    if ctx.handler.activity == "tool" and task.tool:
        return loaded.guards(loaded.tools.with_name(task.tool, task.scope.args), task.scope.args)
    return ctx.handler.activity in ("tool_calls", "chat") and loaded.guards_model_calls


async def _prepare_input(ctx: TaskContext, incoming: Handle, warn: Callable[[str], None]) -> Handle:
    task = ctx.task
    if task.input_var is not None:
        if (named := ctx.state.variable(task.input_var)) is None:
            raise FatalError(task.id, f'its input_var "{task.input_var}" is not set on the path that this run took')
        incoming = named
    # A short task gets exactly the input that its author wrote.
    error = None if task.short else ctx.state.first_error
    built = await _render_input(ctx)
    # An inline value is saved again because error variables are kept inline, whatever their size.
    if built is None and incoming.digest and task.input_max_bytes is None and error is None:
        return incoming
    value = built or await ctx.values.load(incoming)
    prepared = value if task.input_max_bytes is None else capped(value, task.input_max_bytes)
    if prepared is not value:
        warn(f'the input of task "{task.id}" was cut to the {task.input_max_bytes:,} bytes of its input_max_bytes')
    prepared = prepared if error is None else _for_failure_handler(prepared, error)
    if built is None and incoming.digest and prepared is value:
        return incoming
    return await ctx.values.save(prepared, incoming)


async def _render_input(ctx: TaskContext) -> Value | None:
    task = ctx.task
    try:
        if task.prompt_template is not None:
            return Value("string", await ctx.render(task.prompt_template))
        if task.input_template is not None:
            data = await ctx.render_data(task.input_template.shape)
            return Value("chat_history", data) if isinstance(data, Conversation) else Value.of(_as_written(ctx, data))
    except TemplateError as error:
        key = "with" if task.input_template else "prompt_template"
        if task.short and (verb := ctx.handler.verb) and not issubclass(verb.section, TakesInput):
            key = verb.name
        raise FatalError(task.id, f"{key}: {error}") from None
    return None


def _as_written(ctx: TaskContext, data: Any) -> Any:
    """Where the tool takes text, give it `1.10` as the author wrote it, and not the number's `1.1`."""
    task, tools = ctx.task, ctx.loaded.tools
    if task.tool is None or task.input_template is None or not task.input_template.spellings:
        return data
    wanted = coerce_arguments(data, tools.parameters(tools.with_name(task.tool, task.scope.args)))
    for path, text in task.input_template.spellings:
        if isinstance(reduce(getitem, path, wanted), str):
            reduce(getitem, path[:-1], data)[path[-1]] = text
    return data


def capped(value: Value, limit: int) -> Value:
    """Return a text or a conversation cut to this many bytes."""
    if value.type == "string" and _size(value.data) > limit:
        return replace(value, data=_cut(value.data, limit))
    if value.type == "chat_history" and sum(map(_message_size, value.data.messages)) > limit:
        return replace(value, data=value.data.with_messages(_newest(value.data.messages, limit)))
    return value


def _newest(messages: tuple[Message, ...], room: int) -> list[Message]:
    """Keep the system messages and the last user message first, but reserve up to half the room for later ones."""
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
    """Cut a message to this many bytes, keeping its content in preference to its thinking."""
    rest = room - _size(message.content)
    thinking = _cut(message.thinking, rest) if rest > 0 else ""
    return message.replace(content=_cut(message.content, room), thinking=thinking)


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


def _for_failure_handler(value: Value, error: str) -> Value:
    """Make sure that a task which handles a failure has some input, and drop audio, which may have been the cause."""
    notice = f"An earlier step failed and left no input: {error}"
    if value.type == "string" and not value.data.strip():
        return replace(value, data=notice)
    if value.type != "chat_history":
        return value
    messages = [each.replace(audio=()) if each.audio else each for each in value.data.messages]
    if not any(
        each.content.strip() or each.calls or each.images or each.files for each in messages if each.role != "system"
    ):
        messages.append(Message(role="user", content=notice))
    return replace(value, data=value.data.with_messages(messages))

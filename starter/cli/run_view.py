"""Formatting for `show`: a run with a few lines for each step, and one step in full.

Text from a model or a tool is indented under a bar or kept on one line, so that it cannot pass for one of our lines.
"""

import json
import shutil
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import typer

from ...schemas.budget import Usage, format_amount
from ...schemas.events import describe_wait
from ...schemas.text import escape_controls, plural
from ...schemas.values import Message
from ...schemas.view import ChildView, ModelCallView, RunView, StepView, ToolCallView, ValueView
from ..runs.contents import shared_start
from . import asks
from .progress import describe_usage, reason_of
from .terminal import command, local_time, one_line

_MARKS = {"succeeded": ("✓", "green"), "failed": ("✗", "red"), "skipped": ("-", None), "unfinished": ("…", "yellow")}
_STATUS_COLOURS = {"COMPLETED": "green", "FAILED": "red", "BLOCKED": "red"}
_NAME_WIDTH = 10
_STEP_INDENT = 7
_NARROWEST = 40


def describe_run(run: RunView) -> Iterator[str]:
    """Yield the lines of a run's overview."""
    facts = {
        "chain": run.chain,
        "labels": "  ".join(f"{key}={value}" for key, value in run.labels.items()),
        "parent": run.parent,
        "started": local_time(run.started_at)
        + (f", took {_elapsed(run.started_at, run.ended_at)}" if run.ended_at else ""),
        "used": ", ".join([plural(run.step_count, "step"), *describe_usage(run.usage)]),
        "progress": run.progress,
        "notice": run.notice,
        "link": run.url,
    }
    status = typer.style(run.status, fg=_STATUS_COLOURS.get(run.status, "yellow"))
    yield f"{_bold(run.id)}  {status}"
    yield from (_fact(name, one_line(text, 1_000)) for name, text in facts.items() if text)
    for wait in run.waits:
        where = wait.task if wait.run_id == run.id else f"{wait.task} of {wait.run_id}"
        yield _fact("waiting", one_line(f"{where} {describe_wait(wait)}", 1_000))
    yield from (_row("warning", text) for text in run.warnings)
    yield from (_row("var", f"{name}={text}") for name, text in run.vars.items())
    yield from [_row("input", text)] if run.input and (text := _brief(run.input)) else []
    yield from (_row("file", file.describe()) for file in run.attachments)
    if run.steps and (earlier := run.steps[0].number - 1):
        yield "\n" + _dim(f"{plural(earlier, 'earlier step')}: {command('show', run.id, '--from 1')}")
    before = None
    for step in run.steps:
        yield f"\n{step.number:>4} {_heading(step)}"
        yield from (_row(*row, indent=_STEP_INDENT) for row in _step_rows(step, before) if row[1])
        before = step.output or before
    yield ""
    if run.steps and (later := run.step_count - (last := run.steps[-1].number)):
        yield _dim(f"{plural(later, 'later step')}: {command('show', run.id, f'--from {last + 1}')}")
    yield from [_row("output", _brief(run.output))] if run.output else []
    yield from _block("error", run.error)
    yield from (_fact("note", text) for text in {step.missing for step in run.steps if step.missing})
    yield from [_dim(f"One step in full: {command('show', run.id, '--step N')}")] if run.steps else []


def describe_step(step: StepView) -> Iterator[str]:
    """Yield the lines of one step, with nothing left out."""
    yield f"step {step.number}  {_heading(step)}"
    yield from [_fact("ended", local_time(step.ended_at))] if step.ended_at else []
    yield from [_fact("note", step.missing)] if step.missing else []
    yield from (_fact("warning", one_line(text, 1_000)) for text in step.warnings)
    asked_a_model = any(call.kind == "model" for call in step.calls)
    # A request has its input, and a call's arguments and results have all that a conversation gained.
    if step.input and not (asked_a_model or (step.calls and step.input.type == "chat_history")):
        below = [step.output, *(call.arguments for call in step.calls if call.kind == "tool")]
        yield from [] if step.input in below else ["", *_value_block("input", step.input)]
    for ask in step.asks:
        yield from ["", asks.describe(ask)]
    previous = None
    for call in step.calls:
        yield from ["", *(_model_call(call, previous) if isinstance(call, ModelCallView) else _tool_call(call))]
        previous = call if isinstance(call, ModelCallView) else previous
    yield from [""] * bool(step.children)
    yield from (_fact("child", one_line(_child(child), 1_000)) for child in step.children)
    yield ""
    if step.output and not _repeats_a_call(step, step.output):
        yield from _value_block("output", step.output)
    yield from _block("printed", step.printed)
    yield from _block("error", step.error)
    yield from _block("eval", step.eval or None)
    yield from [_fact("next", _exit(step))] if step.next else []


def _heading(step: StepView) -> str:
    mark, colour = _MARKS[step.state]
    attempt = "skipped" if step.state == "skipped" else f"attempt {step.attempt + 1}" if step.attempt else None
    kind = ", ".join(filter(None, (step.handler, attempt)))
    parts = [f"{typer.style(mark, fg=colour)} {_bold(step.task)}", kind and _dim(kind)]
    parts += [step.next and f"→ {_exit(step)}", _spent(step.seconds, step.usage)]
    return "  ".join(filter(None, parts))


def _exit(step: StepView) -> str:
    return one_line(f"{step.next} ({step.branch})" if step.branch else step.next or "")


def _step_rows(step: StepView, before: ValueView | None) -> Iterator[tuple[str, str]]:
    """Yield a name and a text for each thing that happened in a step. `before` is the output of the one before."""
    for ask in step.asks:
        answers = "; ".join(asks.answer_lines(ask))
        yield "ask", f"{ask.id} {ask.outcome or 'is open'}: {answers or ask.question}"
    yield "", f"{plural(step.earlier_calls, 'earlier call')}" if step.earlier_calls else ""
    sent = None
    for call in step.calls:
        if isinstance(call, ToolCallView):
            yield "call", f"{call.tool} {_brief(call.arguments)}"
            yield call.outcome, call.error or (_brief(call.result) or '""' if call.result else "")
            continue
        # A request that was only sent again, and the results that the step before has shown, are not repeated.
        if sent != (sent := call.messages):
            yield from ((each.role, _said(each)) for each in sent if each.role != "tool")
        yield ("reply", _said(call.reply)) if call.reply else ("failed", call.error or "")
    yield from (("child", _child(child)) for child in step.children)
    yield "", f"and {step.more_children:,} more" if step.more_children else ""
    if step.output and not _repeats_a_call(step, step.output) and step.output != before:
        yield "output", _brief(step.output)
    # A simulation's stage has no output and no branch, and says in its eval how it went.
    yield "result", "" if step.handler else step.eval or ""
    yield "printed", step.printed or ""
    if step.error and not (step.calls and (cause := step.calls[-1].error) and cause in step.error):
        yield "error", reason_of(step.task, step.error)


def _repeats_a_call(step: StepView, output: ValueView) -> bool:
    """Return whether the step's calls show all that is new in its output."""
    if not step.calls:
        return False
    last = step.calls[-1]
    if output.type == "chat_history" or (output == step.input and isinstance(last, ModelCallView)):
        return True
    return (
        output == last.result if isinstance(last, ToolCallView) else output.data == (last.reply and last.reply.content)
    )


def _model_call(call: ModelCallView, previous: ModelCallView | None) -> Iterator[str]:
    settings = [f"{name} {value}" for name, value in call.settings.items()]
    title = f"request to {_bold(call.model)}" if call.model else "request, not sent"
    yield "  ".join(filter(None, (title, ", ".join(settings), _spent(call.seconds, call.usage))))
    same_tools = bool(previous and call.tools and call.tools == previous.tools)
    shared = shared_start(previous.messages, call.messages) if previous and not call.earlier_messages else 0
    repeated = [
        *(["the tools"] if same_tools else []),
        *([plural(count, "message")] if (count := shared or call.earlier_messages) else []),
    ]
    yield from [_fact("", _dim(f"{' and '.join(repeated)} of the request above, then:"))] if repeated else []
    for tool in () if same_tools else call.tools:
        parameters = ", ".join((tool.parameters or {}).get("properties", ()))
        yield _fact("tool", one_line(f"{tool.name}({parameters})  {tool.description}", 1_000))
    yield from _block("schema", json.dumps(call.reply_schema, ensure_ascii=False) if call.reply_schema else None)
    for message in call.messages[shared:]:
        yield from _block("result" if message.role == "tool" else message.role, _said(message))
    if call.reply:
        yield from _block("thinking", call.reply.thinking or None)
        yield from _block("reply", _said(call.reply), colour="cyan")
        yield from [_fact("finish", one_line(call.finish_reason))] if call.finish_reason else []
    yield from _block("failed", call.error)


def _tool_call(call: ToolCallView) -> Iterator[str]:
    yield f"call of {_bold(call.tool)}  {_spent(call.seconds, Usage())}".rstrip()
    yield from [_fact("key", call.idempotency_key)] if call.idempotency_key else []
    yield from _value_block("arguments", call.arguments)
    yield from _block("fixed", _json(call.fixed_args) if call.fixed_args else None)
    if call.error is not None:
        yield from _block(call.outcome, call.error)
    elif call.result:
        yield from _value_block(call.outcome, call.result)


def _child(child: ChildView) -> str:
    state = " ".join(filter(None, (child.name, child.state)))
    return "  ".join(filter(None, (child.id, state + (f": {child.error}" if child.error else ""))))


def _said(message: Message) -> str:
    calls = (f"{call.function.name}({call.function.arguments})" for call in message.calls)
    attached = (f"[{each.mime_type or 'attachment'}]" for each in (*message.images, *message.audio))
    files = (f"[{file.describe()}]" for file in message.files)
    return "\n".join(filter(None, (*files, message.content, *calls, *attached))) or '""'


def _brief(value: ValueView) -> str:
    if value.type == "chat_history":
        return "".join(_said(Message.model_validate(last)) for last in value.data["messages"][-1:])
    return value.data if isinstance(value.data, str) else json.dumps(value.data, ensure_ascii=False)


def _value_block(name: str, value: ValueView) -> list[str]:
    if value.type != "chat_history":
        return _block(name, value.data if isinstance(value.data, str) else _json(value.data))
    messages = map(Message.model_validate, value.data["messages"])
    return _block(name, "\n".join(f"{message.role}: {_said(message)}" for message in messages))


def _block(name: str, text: str | None, colour: str | None = None) -> list[str]:
    """Return all of a text under a bar, with its name beside the first line."""
    lines = [] if text is None else escape_controls(text).rstrip("\n").split("\n")
    return [_fact("" if row else name, f"{_dim('│')} {line}", colour=colour) for row, line in enumerate(lines)]


def _row(name: str, text: str, indent: int = 0) -> str:
    """Return the start of a text on one line that fits the terminal."""
    room = shutil.get_terminal_size((120, 0)).columns - indent - _NAME_WIDTH
    return " " * indent + _fact(name, one_line(text, max(room, _NARROWEST)))


def _fact(name: str, text: str, colour: str | None = None) -> str:
    colour = "red" if name in ("error", "failed", "denied") else colour
    return typer.style(name.ljust(_NAME_WIDTH), fg=colour, dim=colour is None) + text


def _spent(seconds: float, usage: Usage) -> str:
    parts = [f"{seconds:.1f} s"] if seconds >= 0.05 else []
    parts += [f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"] if usage.tokens else []
    parts += [format_amount("cost", usage.cost)] if usage.cost else []
    return _dim(", ".join(parts)) if parts else ""


def _elapsed(start: datetime, end: datetime) -> str:
    elapsed = end - start
    return f"{elapsed.total_seconds():.1f} s" if elapsed.total_seconds() < 60 else str(elapsed).partition(".")[0]


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, indent=2)


def _bold(text: str) -> str:
    return typer.style(one_line(text, 300), bold=True)


def _dim(text: str) -> str:
    return typer.style(escape_controls(text), dim=True)

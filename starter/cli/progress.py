"""Formatting a run: its steps as they finish, its result, and its record. Rich is imported only on a terminal."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...schemas.budget import Usage, format_amount
from ...schemas.events import Wait, describe_wait
from ...schemas.live import Reset, Token
from ...schemas.record import Ask, RunRecord, Status, Step
from ...schemas.text import clip, escape_controls, plural
from ..batch.results import displayed_output
from . import asks
from .terminal import command, local_time, one_line, say, show

if TYPE_CHECKING:
    from rich.status import Status as Spinner

_LIVE_ROWS = 8
_LIVE_CHARS = 4_000
_DEBUG_CHARS = 2_000
_SHOWN_WAITS = 10


class RunProgress:
    """Prints what is new in each successive record of a run. If `quiet`, only what needs someone's attention."""

    def __init__(self, spinner: "Spinner | None", *, quiet: bool = False, debug: bool = False) -> None:
        self._spinner = spinner
        self._quiet, self._debug = quiet, debug
        self._last: RunRecord | None = None
        self._live: dict[str, Token] = {}
        """The end of each message of the current task and its children. The one that began last is shown."""

    @property
    def can_redraw(self) -> bool:
        """Whether printed text can be erased, which a streamed reply needs in case its request fails."""
        return self._spinner is not None and self._spinner.console.is_interactive

    def show_live(self, event: Token | Reset) -> None:
        if isinstance(event, Token):
            text = self._live[event.message].text if event.message in self._live else ""
            self._live[event.message] = event.replace(text=(text + event.text)[-_LIVE_CHARS:])
        else:
            self._live.pop(event.message, None)
        self._redraw()

    def update(self, record: RunRecord) -> None:
        last, self._last = self._last, record
        self._drop_ended_text(last, record)
        if last is None and not self._quiet:
            say(f"run {record.id}" + (f"  {record.url}" if record.url else ""))
        for warning in record.warnings[len(last.warnings) if last else 0 :]:
            say(f"warning: {warning}")
        seen = {ask.id: ask for ask in last.approvals} if last else {}
        closed = [ask for ask in record.approvals if ask.outcome and seen.get(ask.id) != ask]
        steps = () if self._quiet else record.steps[len(last.steps) if last else 0 :]
        for line in history_lines(steps, closed, debug=self._debug):
            say(line)
        if record.refusals and last and record.refusals != last.refusals and not self._spinner:
            say(f"  … refused: {one_line(record.refusals[-1], 500)}")
        waiting = [ask for ask in record.approvals if ask.outcome is None]
        if self._spinner and waiting:
            self._spinner.stop()
        for ask in waiting:
            if ask.id not in seen:
                say(f"waiting for {asks.describe(ask)}\n{asks.how_to_answer(ask)}")
        for wait in (each for each in record.waits[:_SHOWN_WAITS] if not (last and each in last.waits)):
            say(f"  … {wait_line(wait, record.id)}")
        if record.notice and record.notice != (last and last.notice):
            say(f"  … {record.notice}")
        if self._spinner and not waiting:
            self._spinner.start()
            self._redraw()
        elif not self._spinner and record.progress and record.progress != (last and last.progress):
            say(f"  … {_position(record)}")

    def _drop_ended_text(self, last: RunRecord | None, record: RunRecord) -> None:
        if last and len(record.steps) > len(last.steps):
            self._live = {name: live for name, live in self._live.items() if live.task == record.task}

    def _redraw(self) -> None:
        if self._spinner is None or self._last is None:
            return
        from rich.text import Text

        console, live = self._spinner.console, next(reversed(self._live.values()), None)
        heading = Text(one_line(live.task) if live and live.run_id == self._last.id else _position(self._last))
        heading.truncate(max(console.width - 2, 1), overflow="ellipsis")
        rows = Text(escape_controls(live.text).strip()).wrap(console, max(console.width - 4, 10)) if live else []
        # Show only what fits, because text that has scrolled off the screen cannot be erased.
        shown = list(rows)[-max(min(_LIVE_ROWS, console.height - 2), 1) :]
        self._spinner.update(Text("\n").join([heading, *(Text(f"    {row.plain}", "dim") for row in shown)]))


def wait_line(wait: Wait, run_id: str) -> str:
    """Say what a task of this run, or of one of its child workflows, is waiting for."""
    child = "" if wait.run_id == run_id else f" in {wait.run_id}"
    return one_line(f"{wait.task}{child} {describe_wait(wait)}", 1_000)


def _position(record: RunRecord) -> str:
    return one_line((record.task or "starting") + (f": {record.progress}" if record.progress else ""))


@contextmanager
def live_progress(*, quiet: bool = False, debug: bool = False) -> Iterator[RunProgress]:
    """Yield a progress printer, with a spinner if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield RunProgress(None, quiet=quiet, debug=debug)
        return
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with console.status("starting") as spinner:
        yield RunProgress(spinner, quiet=quiet, debug=debug)


def history_lines(steps: Sequence[Step], closed: Sequence[Ask], *, debug: bool = False) -> list[str]:
    """Return lines for steps and closed asks, in the order in which they ended."""
    events = [(step.ended_at, _step_lines(step) + (_debug_lines(step) if debug else [])) for step in steps]
    for ask in closed:
        answers = "; ".join(asks.answer_lines(ask))
        events.append((ask.closed_at or ask.opened_at, [f"  ? ask {ask.id} {ask.outcome}{answers and f': {answers}'}"]))
    return [line for _, lines in sorted(events, key=lambda event: event[0]) for line in lines]


def _step_lines(step: Step) -> list[str]:
    name = one_line(step.task) + (f" (attempt {step.attempt + 1})" if step.attempt else "")
    used = [*([f"{step.seconds:.1f} s"] if step.seconds >= 0.05 else [])]
    used += [plural(step.usage.tokens, "token")] if step.usage.tokens else []
    used += [format_amount("cost", step.usage.cost)] if step.usage.cost else []
    spent = f"  {', '.join(used)}" if used else ""
    if step.skipped:
        return [f"  - {name} skipped"]
    if step.error is not None:
        return [f"  ✗ {name}: {one_line(reason_of(step.task, step.error))}{spent}"]
    verdict = f" → {one_line(step.eval, 100)}" if step.eval else ""
    lines = [f"  ✓ {name}{verdict}{spent}"]
    if step.child is not None:
        lines.append(f"    ran {step.child}")
    if step.printed is not None:
        lines += [f"    │ {line}" for line in escape_controls(step.printed).rstrip("\n").split("\n")]
    return lines


def reason_of(task: str, error: str) -> str:
    """Return a step's error without the words that name its task."""
    return error.removeprefix(f'task "{task}"').removeprefix(" failed").removeprefix(": ")


def _debug_lines(step: Step) -> list[str]:
    values = {"in ": step.input, "out": step.output}
    return [
        f"    {name} {clip(json.dumps(value, ensure_ascii=False), _DEBUG_CHARS)}"
        for name, value in values.items()
        if value is not None
    ]


def show_output(record: RunRecord) -> None:
    """Print a run's output: text as it is, a conversation as its last reply, and anything else as JSON."""
    output = displayed_output(record.output, record.output_type)
    is_text = isinstance(output, str) and record.output_type in ("string", "chat_history")
    show(output if is_text else json.dumps(output, ensure_ascii=False, indent=2))


def ending(record: RunRecord) -> str:
    if record.envelope:
        # A study without an answer refers to no result, and its trials are evidence all the same.
        computed = record.envelope["result_references"] or any(step.task.startswith("trial") for step in record.steps)
        report = f"; its evidence: {command('report', record.id)}" if computed else ""
        return f"{record.status.lower()}: {record.envelope['reason']}{report}"
    if record.status is Status.COMPLETED:
        return f"completed: {totals(record)}"
    used = f"\nused: {totals(record)}" if record.usage.model_calls else ""
    return record.status.lower() + (f": {record.error}" if record.error else "") + used


def totals(record: RunRecord) -> str:
    return ", ".join([plural(len(record.steps), "step"), *describe_usage(record.usage)])


def describe_usage(usage: Usage) -> list[str]:
    """Return a phrase for each kind of call that was made."""
    parts = []
    if usage.model_calls:
        tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
        unpriced = f" without {plural(usage.unpriced_calls, 'call')} of unknown price" if usage.unpriced_calls else ""
        cost = f", {format_amount('cost', usage.cost)}{unpriced}" if usage.cost else ""
        parts.append(f"{plural(usage.model_calls, 'model call')} ({tokens}{cost})")
    if usage.tool_calls:
        parts.append(plural(usage.tool_calls, "tool call"))
    if usage.denied_calls:
        parts.append(f"{plural(usage.denied_calls, 'call')} denied")
    if usage.repeated_calls:
        parts.append(f"{plural(usage.repeated_calls, 'call')} made again after no answer")
    return parts


def describe(record: RunRecord) -> str:
    """Format a record for `chainwright status`."""
    facts = {
        "run": record.id,
        "chain": record.chain,
        "labels": "  ".join(f"{key}={value}" for key, value in record.labels.items()),
        "status": record.status + (f" at {record.task}" if record.task else ""),
        "progress": record.progress,
        "notice": record.notice,
        "error": record.error,
        "outcome": record.envelope["reason"] if record.envelope and record.ended_at and not record.error else None,
        "started": local_time(record.started_at),
        "ended": record.ended_at and local_time(record.ended_at),
        "so far" if record.ended_at is None else "used": totals(record),
        "link": record.url,
    }
    lines = [f"{name:<8} {value}".replace("\n", "\n" + " " * 9) for name, value in facts.items() if value]
    lines += [f"waiting  {wait_line(wait, record.id)}" for wait in record.waits[:_SHOWN_WAITS]]
    lines += [f"warning  {warning}" for warning in record.warnings]
    lines += history_lines(record.steps, [ask for ask in record.approvals if ask.outcome])
    lines += [f"refused  {one_line(why, 500)}" for why in record.refusals[-1:]]
    lines += [f"{asks.describe(ask)}\n{asks.how_to_answer(ask)}" for ask in record.approvals if ask.outcome is None]
    return escape_controls("\n".join(lines))

"""Showing a run: its steps as they finish, its result, and its record."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...schemas.record import Ask, RunRecord, Status, Step
from ...schemas.text import inert
from . import asks
from .terminal import command, one_line, plural, say, show

if TYPE_CHECKING:
    from rich.status import Status as Spinner


class Progress:
    """Prints what is new in each record that it is given."""

    def __init__(self, spinner: "Spinner | None") -> None:
        self._spinner = spinner
        self._last: RunRecord | None = None

    def update(self, record: RunRecord) -> None:
        last, self._last = self._last, record
        if last is None:
            say(f"run {record.id}" + (f"  {record.url}" if record.url else ""))
        for warning in record.warnings[len(last.warnings) if last else 0 :]:
            say(f"warning: {warning}")
        seen = {ask.id: ask for ask in last.approvals} if last else {}
        closed = [ask for ask in record.approvals if ask.outcome and seen.get(ask.id) != ask]
        for line in history_lines(record.steps[len(last.steps) if last else 0 :], closed):
            say(line)
        if record.refusals and last and record.refusals != last.refusals and not self._spinner:
            say(f"  … an answer was refused: {one_line(record.refusals[-1], 500)}")
        waiting = [ask for ask in record.approvals if ask.outcome is None]
        if self._spinner and waiting:
            self._spinner.stop()
        for ask in waiting:
            if ask.id not in seen:
                say(f"waiting for {asks.describe(ask)}\n{asks.how_to_answer(ask)}")
        if record.notice and record.notice != (last and last.notice):
            say(f"  … {record.notice}")
        if self._spinner and not waiting:
            from rich.text import Text

            self._spinner.start()
            self._spinner.update(Text(one_line(record.task or "starting")))


@contextmanager
def live_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Progress(None)
        return
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with console.status("starting") as spinner:
        yield Progress(spinner)


def history_lines(steps: Sequence[Step], closed: Sequence[Ask]) -> list[str]:
    """Steps and closed asks, in the order in which they ended."""
    events = [(step.ended_at, _step_lines(step)) for step in steps]
    for ask in closed:
        answers = "; ".join(asks.answer_lines(ask))
        events.append((ask.closed_at or ask.opened_at, [f"  ? ask {ask.id} {ask.outcome}{answers and f': {answers}'}"]))
    return [line for _, lines in sorted(events, key=lambda event: event[0]) for line in lines]


def _step_lines(step: Step) -> list[str]:
    name = one_line(step.task) + (f" (attempt {step.attempt + 1})" if step.attempt else "")
    seconds = f"  {step.seconds:.1f} s" if step.seconds >= 0.05 else ""
    if step.error is not None:
        reason = step.error.removeprefix(f'task "{step.task}" failed: ')
        return [f"  ✗ {name}: {one_line(reason)}{seconds}"]
    lines = [f"  ✓ {name} → {one_line(step.eval or '', 100)}{seconds}"]
    if step.child is not None:
        lines.append(f"    ran the simulation task {step.child}")
    if step.printed is not None:
        lines += [f"    │ {line}" for line in inert(step.printed).rstrip("\n").split("\n")]
    return lines


def show_output(record: RunRecord) -> None:
    """Text as text, a conversation as its last reply, and all else as JSON."""
    output = record.output
    if record.output_type == "chat_history":
        replies = [message["content"] for message in output["messages"] if message["role"] == "assistant"]
        if replies and replies[-1]:
            show(replies[-1])
            return
    show(output if record.output_type == "string" else json.dumps(output, ensure_ascii=False, indent=2))


def ending(record: RunRecord) -> str:
    if record.envelope:
        report = f"; its evidence: {command('report', record.id)}" if record.envelope["result_references"] else ""
        return f"{record.status.lower()}: {record.envelope['reason']}{report}"
    if record.status is Status.COMPLETED:
        return f"completed: {totals(record)}"
    return record.status.lower() + (f": {record.error}" if record.error else "")


def totals(record: RunRecord) -> str:
    usage = record.usage
    parts = [plural(len(record.steps), "step")]
    if usage.model_calls:
        parts.append(
            f"{plural(usage.model_calls, 'model call')} ({usage.input_tokens:,} tokens in, {usage.output_tokens:,} out)"
        )
    if usage.tool_calls:
        parts.append(plural(usage.tool_calls, "tool call"))
    if usage.denied_calls:
        parts.append(f"{plural(usage.denied_calls, 'call')} denied")
    if usage.repeated_calls:
        parts.append(f"{plural(usage.repeated_calls, 'call')} made again after a lost worker")
    return ", ".join(parts)


def describe(record: RunRecord) -> str:
    facts = {
        "run": record.id,
        "chain": record.chain,
        "status": record.status + (f" at {record.task}" if record.task else ""),
        "notice": record.notice,
        "error": record.error,
        "started": f"{record.started_at.astimezone():%Y-%m-%d %H:%M:%S}",
        "ended": record.ended_at and f"{record.ended_at.astimezone():%Y-%m-%d %H:%M:%S}",
        "so far" if record.ended_at is None else "used": totals(record),
        "link": record.url,
    }
    lines = [f"{name:<8} {value}".replace("\n", "\n" + " " * 9) for name, value in facts.items() if value]
    lines += [f"warning  {warning}" for warning in record.warnings]
    lines += history_lines(record.steps, [ask for ask in record.approvals if ask.outcome])
    lines += [f"refused  {one_line(why, 500)}" for why in record.refusals[-1:] if not record.status.finished]
    lines += [f"{asks.describe(ask)}\n{asks.how_to_answer(ask)}" for ask in record.approvals if ask.outcome is None]
    return inert("\n".join(lines))

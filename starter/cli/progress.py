"""Showing a run: its steps as they finish, its result, and its record."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...schemas.record import RunRecord, Status, Step
from .terminal import inert, one_line, plural, say, show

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
        for step in record.steps[len(last.steps) if last else 0 :]:
            say("\n".join(step_lines(step)))
        if record.notice and record.notice != (last and last.notice):
            say(f"  … {record.notice}")
        if self._spinner:
            from rich.text import Text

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


def step_lines(step: Step) -> list[str]:
    name = one_line(step.task) + (f" (attempt {step.attempt + 1})" if step.attempt else "")
    seconds = f"  {step.seconds:.1f} s" if step.seconds >= 0.05 else ""
    if step.error is not None:
        reason = step.error.removeprefix(f'task "{step.task}" failed: ')
        return [f"  ✗ {name}: {one_line(reason)}{seconds}"]
    lines = [f"  ✓ {name} → {one_line(step.eval or '', 60)}{seconds}"]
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
    lines += [line for step in record.steps for line in step_lines(step)]
    return inert("\n".join(lines))

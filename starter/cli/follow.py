"""Following a run to its end. On a terminal the user is prompted for its asks, which others may still answer."""

import asyncio
import os
import sys
import termios
from typing import Any

from ...runtime.temporal.client import summary_of
from ...schemas.asks import AnswerAction
from ...schemas.budget import flag_of
from ...schemas.errors import ChainwrightError
from ...schemas.plan import is_undo_id
from ...schemas.record import Ask, RunRecord, Status
from ..runs.asks import answer
from ..runs.checks import os_user_name
from ..runs.reader import RunReader
from ..runs.retry import can_retry
from ..runs.stream import stream
from . import asks, terminal
from .progress import ending, live_progress, show_output


async def follow(reader: RunReader, run_id: str, *, quiet: bool = False, debug: bool = False) -> RunRecord:
    """Print the run's progress until it ends, and return its final record."""
    prompt: asyncio.Task[None] | None = None
    prompted_ask: str | None = None
    try:
        with live_progress(quiet=quiet, debug=debug) as progress:
            async for record in stream(reader, run_id) if progress.can_redraw else reader.watch(run_id):
                if not isinstance(record, RunRecord):
                    progress.show_live(record)
                    continue
                waiting = next((ask for ask in record.approvals if ask.outcome is None), None)
                if prompt and prompted_ask != (waiting and waiting.id):
                    # The ask has been closed, perhaps by someone else.
                    prompt.cancel()
                    await asyncio.wait([prompt])
                    prompt = None
                progress.update(record)
                if record.status.finished:
                    return record
                if waiting and not prompt and _has_keyboard():
                    prompted_ask, prompt = waiting.id, asyncio.create_task(_prompt_for_answer(reader, waiting))
    except asyncio.CancelledError:
        back, stop = terminal.command("result", run_id), terminal.command("cancel", run_id)
        terminal.say(f"\ndetached; the run continues. Come back with `{back}`, or stop it with `{stop}`")
        raise
    finally:
        if prompt:
            prompt.cancel()
    raise AssertionError("unreachable")


async def show_ending(
    reader: RunReader, record: RunRecord, as_json: bool, *, hint: str | None = None, quiet: bool = False
) -> int:
    """Print how a run ended, with its result or advice on retrying it. Return the exit code."""
    completed = record.status is Status.COMPLETED
    if not (quiet and completed):
        terminal.say(ending(record))
    if as_json:
        terminal.show(record.model_dump_json(indent=2))
    elif completed:
        show_output(record)
    if completed:
        return 0
    if hint and record.error_kind in ("chain", "task") and record.envelope is None:
        terminal.say(f"note: {hint}")
    if advice := await retry_advice(reader, record):
        terminal.say(advice)
    return terminal.FAILED


async def retry_advice(reader: RunReader, record: RunRecord) -> str | None:
    """Return the `retry` command for a run that ended early, if a retry could help."""
    if not record.status.finished or record.status is Status.COMPLETED:
        return None
    with reader.connection.translate_errors():
        summary = summary_of(await reader.describe(record.id))
    if not await can_retry(reader.values, summary):
        return None
    last = record.steps[-1] if record.steps else None
    if last and is_undo_id(last.task) and summary.position and summary.position.rules.undoes:
        return f"to go on from the earliest task that was undone: {terminal.command('retry', record.id)}"
    if record.status is Status.BLOCKED:
        return f"to ask again, keeping all that succeeded: {terminal.command('retry', record.id)}"
    limit = summary.failure and summary.failure.limit
    flag = f"{flag_of(limit)} {'USD' if limit == 'cost' else 'N'}" if limit else ""
    return f"to resume, keeping all that succeeded: {terminal.command('retry', record.id, flag)}"


def _has_keyboard() -> bool:
    if sys.stdin is None or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    try:
        # A background job that read from the terminal would be suspended.
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return True


async def _prompt_for_answer(reader: RunReader, ask: Ask) -> None:
    """Prompt until an answer is accepted, the ask is closed or the input ends."""
    # Keys pressed before the question appeared must not count as an answer.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    while True:
        try:
            action, value, reason = await _read_choice(ask)
            fields = {"action": action, "by": os_user_name(), "reason": reason, "value": value, "digest": ask.digest}
            receipt = await answer(reader, ask.id, fields)
        except ChainwrightError as error:
            terminal.complain(error)
        except EOFError:
            terminal.say("\nstill waiting for an answer from elsewhere")
            return
        else:
            if receipt.state != "applied":
                terminal.say(asks.report(receipt))
            if receipt.state != "refused" or receipt.ask.outcome:
                return


async def _read_choice(ask: Ask) -> tuple[AnswerAction, Any, str]:
    """Return the action, value and reason that the user types. Any unique prefix selects an action."""
    if ask.kind == "question":
        while not (text := await _read_line("your answer:")):
            pass
        return "answer", asks.read_answer(text, ask), ""
    choices = [*ask.actions, *(["edit"] if ask.editable else [])]
    while True:
        typed = (await _read_line(f"{ask.id}: {', '.join(choices[:-1])} or {choices[-1]}?")).lower()
        if len(matches := [word for word in choices if typed and word.startswith(typed)]) == 1:
            break
    if matches[0] == "edit":
        return "approve", asks.read_edit(await _read_line("all the arguments, as JSON on one line:"), ask), ""
    action = ask.actions[choices.index(matches[0])]
    if action == "done":
        text = await _read_line("its result, as JSON or text (Enter for none):")
        return action, asks.read_value(text, ask.value_schema) if text else None, ""
    return action, None, await _read_line("why? (optional)") if action in ("reject", "fail") else ""


async def _read_line(prompt: str) -> str:
    """Read a line on the event loop. A thread could not be stopped when the ask is answered elsewhere."""
    print(f"{prompt} ", end="", file=sys.stderr, flush=True)
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
    except asyncio.CancelledError:
        print(file=sys.stderr)
        raise
    finally:
        loop.remove_reader(sys.stdin)
    if not (raw := os.read(sys.stdin.fileno(), 65_536)):
        raise EOFError
    return raw.decode(sys.stdin.encoding, "replace").strip()

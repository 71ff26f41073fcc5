"""Following a run to its end. On a terminal its asks are put in place, while anyone else may still answer them."""

import asyncio
import os
import sys
import termios
from contextlib import aclosing
from typing import Any

from ...runtime.store.live import watch_text
from ...schemas.asks import AnswerAction
from ...schemas.errors import ChainwrightError
from ...schemas.record import Ask, RunRecord, Status
from ..client import Client
from ..runs.checks import os_user_name
from . import asks, terminal
from .attendant import Attendant
from .progress import Progress, ending, live_progress, show_output


async def follow(client: Attendant, run_id: str, *, quiet: bool = False, debug: bool = False) -> RunRecord:
    offered: tuple[str, asyncio.Task[None]] | None = None
    live: asyncio.Task[None] | None = None
    try:
        with live_progress(quiet=quiet, debug=debug) as progress:
            async for record in client.watch(run_id):
                waiting = next((ask for ask in record.approvals if ask.outcome is None), None)
                if offered and offered[0] != (waiting and waiting.id):
                    offered[1].cancel()
                    await asyncio.wait([offered[1]])
                    offered = None
                progress.update(record)
                if record.status.finished:
                    return record
                if progress.redraws and not live:
                    live = asyncio.create_task(_show_live(client, run_id, progress))
                if waiting and not offered and _has_keyboard():
                    offered = waiting.id, asyncio.create_task(_offer(client, waiting))
    except asyncio.CancelledError:
        back, stop = terminal.command("result", run_id), terminal.command("cancel", run_id)
        terminal.say(f"\ndetached; the run goes on. Come back with `{back}`, or stop it with `{stop}`")
        raise
    finally:
        if offered:
            offered[1].cancel()
        if live:
            live.cancel()
            await asyncio.wait([live], timeout=1)
    raise AssertionError("unreachable")


async def conclude(
    client: Attendant, record: RunRecord, as_json: bool, *, hint: str | None = None, quiet: bool = False
) -> int:
    """Print how a run ended, and its result or the way on. Returns the exit code."""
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
    if advice := await client.way_on(record):
        terminal.say(advice)
    return terminal.FAILED


async def _show_live(client: Attendant, run_id: str, progress: Progress) -> None:
    async with aclosing(watch_text(client.store, run_id)) as texts:
        async for live in texts:
            progress.show_live(live)


def _has_keyboard() -> bool:
    if sys.stdin is None or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    try:
        # A background job that read from the terminal would be suspended.
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return True


async def _offer(client: Client, ask: Ask) -> None:
    # Keys pressed before the question appeared are no answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    while True:
        try:
            action, value, reason = await _choose(ask)
            receipt = await client.answer(
                ask.id, action, by=os_user_name(), reason=reason, value=value, digest=ask.digest
            )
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


async def _choose(ask: Ask) -> tuple[AnswerAction, Any, str]:
    if ask.kind == "question":
        while not (text := await _line("your answer:")):
            pass
        return "answer", asks.read_answer(text, ask), ""
    words = [*ask.actions, *(["edit"] if ask.editable else [])]
    while True:
        typed = (await _line(f"{ask.id}: {', '.join(words[:-1])} or {words[-1]}?")).lower()
        if len(meant := [word for word in words if typed and word.startswith(typed)]) == 1:
            break
    if meant[0] == "edit":
        return "approve", asks.read_edit(await _line("all the arguments, as JSON on one line:"), ask), ""
    action = ask.actions[words.index(meant[0])]
    if action == "done":
        text = await _line("its result, as JSON or text (Enter for none):")
        return action, asks.read_value(text, ask.value_schema) if text else None, ""
    return action, None, await _line("why? (optional)") if action in ("reject", "fail") else ""


async def _line(prompt: str) -> str:
    """Read a line without a thread, which could not be stopped when the ask is answered elsewhere."""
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

"""What every engine under test shares: its tools, and the loop that measures workloads.

Each engine is a process that answers a workload, such as `{"turns": 40, "size": 4096}`, with a line of JSON. Each has
an environment of its own, so this uses only the standard library.
"""

import asyncio
import json
import os
import sqlite3
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import Any

MODEL_URL = os.environ.get("BENCH_MODEL_URL", "")
ADDRESS = os.environ.get("BENCH_TEMPORAL", "")
LEDGER = Path("ledger")


def prompt(turns: int, size: int) -> str:
    # Unique, so that no run finds an earlier one's messages stored.
    return f"{os.urandom(8).hex()} [[0/{turns}/{size}]]"


def fetch(turn: int, turns: int, size: int) -> str:
    """Fetch one page."""
    mark = f"[[{turn}/{turns}/{size}]]"
    return os.urandom(size).hex()[: size - len(mark)] + mark


def append_line() -> str:
    """Make the quick side effect that every engine's steps have."""
    with LEDGER.open("a") as ledger:
        ledger.write("done\n")
    return "done"


def bytes_in(folder: Path) -> int:
    """Return the size of a folder's files. A SQLite database counts by its pages, since its log is reused."""
    total = 0
    for file in folder.rglob("*"):
        if Path(f"{file}-wal").exists():
            with closing(sqlite3.connect(file)) as database:
                query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                total += database.execute(query).fetchone()[0]
        elif file.is_file() and not file.name.endswith(("-wal", "-shm")):
            total += file.stat().st_size
    return total


async def history_bytes(client: Any, workflow_id: str) -> int:
    """Return the size of a workflow's history, over all its executions."""
    total, execution = 0, None
    while not total or execution:
        handle = client.get_workflow_handle(workflow_id, run_id=execution)
        total += (await handle.describe()).raw_info.history_size_bytes
        first = await anext(handle.fetch_history_events(page_size=1))
        execution = first.workflow_execution_started_event_attributes.continued_execution_run_id
    return total


async def serve_workloads(
    loop: Callable[[str], Awaitable[str]],
    stored: Callable[[], Awaitable[int]],
    steps: Callable[[int], Awaitable[object]] | None = None,
) -> None:
    """Measure each workload. `loop` runs the agent and returns its last reply; `stored` returns the bytes stored."""
    # A library's own printing must not be mistaken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    while line := await asyncio.to_thread(sys.stdin.readline):
        workload = json.loads(line)
        try:
            answer = await (
                _time_steps(steps, **workload) if "steps" in workload else _time_loop(loop, stored, **workload)
            )
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error.__cause__ or error}"[:200]}
        print(json.dumps(answer), file=answers, flush=True)


async def _time_loop(
    loop: Callable[[str], Awaitable[str]], stored: Callable[[], Awaitable[int]], *, turns: int, size: int
) -> dict[str, float]:
    before, started = await stored(), time.perf_counter()
    if (reply := await loop(prompt(turns, size))) != f"Done after {turns}.":
        raise RuntimeError(f"the last reply was {reply!r}")
    return {"seconds": time.perf_counter() - started, "bytes": await stored() - before}


async def _time_steps(run: Callable[[int], Awaitable[object]], *, runs: int, steps: int) -> dict[str, float]:
    await asyncio.to_thread(LEDGER.write_text, "")
    started = time.perf_counter()
    await asyncio.gather(*(run(steps) for _ in range(runs)))
    seconds = time.perf_counter() - started
    if (effects := len((await asyncio.to_thread(LEDGER.read_text)).split())) != runs * steps:
        raise RuntimeError(f"{runs * steps} steps made {effects} side effects")
    return {"seconds": seconds}

"""What every engine under test shares: its tool, and the loop that measures workloads.

Each engine is a process that answers a workload, such as `{"turns": 40, "size": 4096}`, with a line of JSON. Each has
an environment of its own, so this uses only the standard library.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

MODEL_URL = os.environ.get("BENCH_MODEL_URL", "")
ADDRESS = os.environ.get("BENCH_TEMPORAL", "")


def prompt(turns: int, size: int) -> str:
    # Unique, so that no run finds an earlier one's messages stored.
    return f"{os.urandom(8).hex()} [[0/{turns}/{size}]]"


def fetch(turn: int, turns: int, size: int) -> str:
    """Fetch one page."""
    mark = f"[[{turn}/{turns}/{size}]]"
    return os.urandom(size).hex()[: size - len(mark)] + mark


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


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
        workload, before = json.loads(line), await stored()
        started = time.perf_counter()
        try:
            if steps and "runs" in workload:
                await asyncio.gather(*(steps(workload["steps"]) for _ in range(workload["runs"])))
            elif (
                reply := await loop(prompt(workload["turns"], workload["size"]))
            ) != f"Done after {workload['turns']}.":
                raise RuntimeError(f"the last reply was {reply!r}")
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error.__cause__ or error}"[:200]}
        else:
            answer = {"seconds": time.perf_counter() - started, "bytes": await stored() - before}
        print(json.dumps(answer), file=answers, flush=True)

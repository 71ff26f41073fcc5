"""Chainwright as it is deployed: a worker process with default settings and a tool in `tools/`, and the client."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from common import ADDRESS, MODEL_URL, history_bytes, serve_workloads
from temporalio.client import Client as Temporal

from chainwright.runtime.processes.group import process_group
from chainwright.starter import Client

TOOLS = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from common import append_line, fetch

def register(manager):
    manager.register_tool("fetch", lambda given, args: fetch(**given), parameters={{"type": "object"}})
    manager.register_tool("step", lambda given, args: append_line())
"""


def transition(*branches: dict[str, str]) -> dict[str, object]:
    return {"transition": {"branches": list(branches)}}


def agent() -> dict[str, object]:
    bound = {"operator": "edge_traversed_at_least", "edge": "think->act", "when": "1000000", "goto": "end"}
    calls = {"operator": "equals", "when": "tool_call", "goto": "act"}
    think = {"id": "think", "handler": "chat_completion", "execute_config": {"tools": ["pages"], "shift": True}}
    act = {"id": "act", "handler": "execute_tool_calls", **transition({"operator": "default", "goto": "think"})}
    tasks = [think | transition(bound, calls, {"operator": "default", "goto": "end"}), act]
    return {"id": "agent", "tasks": tasks, "token_limit": int(os.environ.get("BENCH_TOKEN_LIMIT", 0))}


def sequence_of_steps(count: int) -> dict[str, object]:
    step = {"handler": "tools", "tools": {"name": "pages", "tool_name": "step"}}
    ids = [*(f"step{number}" for number in range(count)), "end"]
    tasks = [{"id": ids[at], **step, **transition({"operator": "default", "goto": ids[at + 1]})} for at in range(count)]
    return {"id": "steps", "tasks": tasks}


def write_project() -> None:
    Path("tools").mkdir()
    Path("tools/pages.py").write_text(TOOLS)
    Path("chainwright.toml").write_text(f'model = "loop/bench"\n[backends.loop]\nbase_url = {json.dumps(MODEL_URL)}\n')


@contextmanager
def worker_process() -> Iterator[None]:
    ready = Path("ready").absolute()
    with process_group() as group:
        command, environment = [sys.executable, "-m", "chainwright.worker"], {"CHAINWRIGHT_READY_FILE": str(ready)}
        worker = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=2, env=os.environ | environment, process_group=group
        )
        while worker.poll() is None and not ready.exists():
            time.sleep(0.05)
        Path("worker.pid").write_text(str(worker.pid))
        yield


async def main() -> None:
    os.environ["TEMPORAL_ADDRESS"] = ADDRESS
    client, temporal, runs = Client(), await Temporal.connect(ADDRESS), []

    async def loop(prompt: str) -> str:
        runs.append(await client.start(agent(), prompt))
        record = await client.result(runs[-1])
        return record.error or record.output["messages"][-1]["content"]

    async def stored() -> int:
        # As for the other engines on SQLite, this leaves out the log, whose size is bounded.
        with closing(sqlite3.connect(".chainwright/store/store.db")) as database:
            (size,) = database.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
        return size + sum([await history_bytes(temporal, run) for run in runs])

    async def steps(count: int) -> None:
        if (record := await client.result(await client.start(sequence_of_steps(count)))).error:
            raise RuntimeError(record.error)

    with worker_process():
        await serve_workloads(loop, stored, steps)


if __name__ == "__main__":
    write_project()
    asyncio.run(main())

"""A `parallel` of three tool calls that take a second each, from the run's start to its result."""

import asyncio
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

from commands import new_project, output_of
from harness import Targets, spread

from chainwright.starter import Client
from support.command import EXECUTABLE

BRANCHES = ("a", "b", "c")
CHAIN = {"id": "three", "tasks": [{"id": "all", "parallel": {name: {"tool": "slow.second"} for name in BRANCHES}}]}
TOOLS = """
import time

def register(manager):
    manager.register_tool("second", lambda given, args: time.sleep(1) or given)
"""


async def _seconds(folder: Path, rounds: int) -> list[float]:
    client, found = Client(folder), []
    for _ in range(rounds):
        started = time.perf_counter()
        record = await client.result(await client.start(CHAIN, "done"))
        found.append(time.perf_counter() - started)
        assert record.output == dict.fromkeys(BRANCHES, "done"), record.error
    return found


def measure(options: Namespace, targets: Targets) -> None:
    with new_project() as folder:
        (folder / "tools" / "slow.py").write_text(TOOLS)
        output_of(folder, EXECUTABLE, "up")
        # The first run starts the tools' processes.
        first, *later = asyncio.run(_seconds(folder, options.rounds + 1))
    print(f"  {spread([each * 1000 for each in later])} ms; the worker's first run {first * 1000:,.0f} ms")
    targets.check("seconds for three parallel branches of 1 s each", median(later), below=1.5)

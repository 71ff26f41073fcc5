"""How long commands take, against importing Temporal's client; and the cost of many runs that wait."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil
from harness import Targets, spread

from chainwright.schemas import Status
from chainwright.starter import Client
from support.command import EXECUTABLE

IDLE_SECONDS = 10
GATED = {"id": "gated", "tasks": [{"id": "review", "handler": "approval"}]}
SLEEPS = {"id": "sleeps", "tasks": [{"id": "nap", "sleep": "30d"}]}
WAITS = {"id": "waits", "tasks": [{"id": "bank", "wait": {"event": "paid", "key": "{{.input}}"}}]}
BARE_LISTING = """
import asyncio, sys
from temporalio.client import Client

async def main():
    client = await Client.connect(sys.argv[1])
    print(len([run async for run in client.list_workflows("ExecutionStatus = 'Running'")]))

asyncio.run(main())
"""
COLD_RUN = """
import sys
from chainwright.starter.cli import main
from chainwright.starter.embedded import EmbeddedServer

if sys.argv.pop() == "without":
    assert EmbeddedServer._listen_for_pages
    EmbeddedServer._listen_for_pages = lambda *_: None
main()
"""


def output_of(folder: Path, *command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def medians(rounds: int, *trials: tuple[str, Callable[[], object]]) -> dict[str, float]:
    """Return each trial's median seconds, by name. The trials alternate, after one round that fills the caches."""
    seconds: dict[str, list[float]] = {name: [] for name, _ in trials}
    for _ in range(rounds + 1):
        for name, trial in trials:
            started = time.perf_counter()
            trial()
            seconds[name].append(time.perf_counter() - started)
    for name in filter(None, seconds):
        print(f"  {name:<14}{spread([each * 1000 for each in seconds[name][1:]])} ms")
    return {name: median(each[1:]) for name, each in seconds.items()}


@contextmanager
def new_project() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="chainwright-bench-") as name:
        output_of(folder := Path(name), EXECUTABLE, "init")
        try:
            yield folder
        finally:
            output_of(folder, EXECUTABLE, "down")


def _start_up(folder: Path, rounds: int, targets: Targets) -> None:
    def command(*arguments: str) -> Callable[[], str]:
        return lambda: output_of(folder, EXECUTABLE, *arguments)

    found = medians(
        rounds,
        ("", command("down")),
        ("import", lambda: output_of(folder, sys.executable, "-c", "import temporalio.client")),
        ("validate", command("validate", "hello")),
        ("cold run", command("run", "hello", "to be")),
        ("warm run", command("run", "hello", "to be")),
    )
    for name, most in (("validate", 1), ("warm run", 2.5), ("cold run", 9)):
        targets.check(f"{name}, against the import", found[name] / found["import"], most=most)

    def cold_run(pages: str) -> Callable[[], str]:
        return lambda: output_of(folder, sys.executable, "-P", "-c", COLD_RUN, "run", "hello", "to be", pages)

    down = ("", command("down"))
    found = medians(rounds, down, ("with pages", cold_run("with")), down, ("without", cold_run("without")))
    targets.check("cold run, against one without the inbox", found["with pages"] / found["without"], most=1.05)


async def start_waiting(folder: Path, count: int, chains: Sequence[dict] = (GATED,)) -> None:
    client, slots = Client(folder), asyncio.Semaphore(16)

    async def start(number: int) -> None:
        async with slots:
            run = await client.start(chains[number % len(chains)], f"order {number}")
            while (await client.status(run)).status is Status.EXECUTING:  # noqa: ASYNC110 - only the server knows
                await asyncio.sleep(0.25)

    await asyncio.gather(*map(start, range(count)))


def _waiting(folder: Path, rounds: int, count: int, targets: Targets) -> None:
    up = json.loads(output_of(folder, EXECUTABLE, "up", "--json"))
    asyncio.run(start_waiting(folder, count))
    worker = psutil.Process(up["worker_pid"])
    time.sleep(IDLE_SECONDS)
    busy = worker.cpu_percent(IDLE_SECONDS)

    def listing(counted: Callable[[], int]) -> Callable[[], object]:
        return lambda: (listed := counted()) == count or sys.exit(f"{listed:,} of {count:,} were listed")

    found = medians(
        rounds,
        ("bare listing", listing(lambda: int(output_of(folder, sys.executable, "-c", BARE_LISTING, up["address"])))),
        ("approvals", listing(lambda: len(json.loads(output_of(folder, EXECUTABLE, "approvals", "--json"))))),
    )
    targets.check(f"the worker's MB with {count:,} runs waiting", worker.memory_info().rss / 1e6, most=500)
    targets.check("its percent of a core", busy, most=1)
    targets.check("approvals, against the bare listing", found["approvals"] / found["bare listing"], most=2)


def _sleeping(folder: Path, count: int, targets: Targets) -> None:
    worker = psutil.Process(json.loads(output_of(folder, EXECUTABLE, "up", "--json"))["worker_pid"])
    asyncio.run(start_waiting(folder, count, (WAITS, SLEEPS)))
    time.sleep(IDLE_SECONDS)
    busy = worker.cpu_percent(IDLE_SECONDS)
    listed = json.loads(output_of(folder, EXECUTABLE, "runs", "--status", "waiting", "--limit", count, "--json"))
    receipt = json.loads(output_of(folder, EXECUTABLE, "send", "paid", "--key", "order 0", "--json"))
    if (len(listed), receipt["state"]) != (count, "taken"):
        sys.exit(f"{len(listed):,} of {count:,} were waiting, and an event for one was {receipt['state']}")
    targets.check(f"the worker's MB with {count:,} runs in sleep or wait", worker.memory_info().rss / 1e6, most=500)
    targets.check("its percent of a core then", busy, most=1)


def start_up(options: Namespace, targets: Targets) -> None:
    with new_project() as folder:
        _start_up(folder, options.rounds, targets)


def waiting(options: Namespace, targets: Targets) -> None:
    with new_project() as folder:
        _waiting(folder, options.rounds, options.waiting, targets)
    with new_project() as folder:
        _sleeping(folder, options.waiting, targets)

"""Finding and reading runs in a busy project, against a bare Temporal listing of its open asks.

The open asks and the long run are real. The past runs are copies of one real run's rows in the server's index, which is
all of a past run that a listing reads, because making them would take a quarter of an hour.
"""

import asyncio
import json
import sqlite3
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import httpx
from commands import BARE_LISTING, GATED, medians, new_project, output_of
from harness import Targets
from temporalio.api.common.v1 import Memo
from temporalio.client import Client as TemporalClient

from chainwright.runtime.project import Project
from chainwright.runtime.temporal.converter import data_converter
from chainwright.runtime.temporal.seal import require_seal
from chainwright.starter import Client
from chainwright.starter.embedded.server import Database
from support.builders import after, chain, task
from support.command import EXECUTABLE

MATCHES = 20
INBOX_PAGE = 50


async def fill(folder: Path, asks: int, steps: int) -> None:
    """Make the open asks, a long run, and two past runs to copy."""
    client, slots = Client(folder), asyncio.Semaphore(16)

    async def ask(number: int) -> None:
        async with slots:
            await client.start(GATED, f"order {number}", labels={"order": str(number)})

    count = {"tools": {"name": "words", "tool_name": "count"}, "with": {"text": "{{.input}}"}}
    loop = task("count", "tools", "count", [after("count->count", steps - 1, "end")], **count)
    await client.result(await client.start(chain(loop), "to be or not to be", id="long"))
    for customer in ("rare", "common"):
        await client.result(await client.start("hello", "to be", id=customer, labels={"customer": customer}))
    await asyncio.gather(*map(ask, range(asks)))
    while len(await client.approvals()) < asks:  # noqa: ASYNC110 - the runs are in another process
        await asyncio.sleep(2)


async def sealed_for_any_run(folder: Path, stored: bytes) -> bytes:
    """Return a memo that also counts in a run with another id, as that of a schedule does."""
    codec, memo = data_converter(require_seal(Project(folder))).payload_codec, Memo.FromString(stored)
    for payload in memo.fields.values():
        payload.CopyFrom(*await codec.encode(await codec.decode([payload])))
    return memo.SerializeToString()


def copy_in_index(folder: Path, run: str, copies: int) -> None:
    with closing(sqlite3.connect(Database(folder / ".chainwright" / "server").file, timeout=60)) as database, database:
        (memo,) = database.execute("SELECT memo FROM executions_visibility WHERE workflow_id = ?", (run,)).fetchone()
        memo = asyncio.run(sealed_for_any_run(folder, memo))
        database.execute("UPDATE executions_visibility SET memo = ? WHERE workflow_id = ?", (memo, run))
        # This leaves out the generated columns, which the database fills in.
        columns = [row[1] for row in database.execute("PRAGMA table_info(executions_visibility)")]
        values = [f"{name} || '-' || number" if name in ("run_id", "workflow_id") else name for name in columns]
        database.execute(
            "WITH RECURSIVE copies(number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM copies LIMIT ?) "
            f"INSERT INTO executions_visibility ({', '.join(columns)}) "
            f"SELECT {', '.join(values)} FROM executions_visibility CROSS JOIN copies WHERE workflow_id = ?",
            (copies, run),
        )


async def count_running(temporal: TemporalClient) -> int:
    return len([run async for run in temporal.list_workflows("ExecutionStatus = 'Running'")])


def count_rows(page: httpx.Response) -> int:
    return page.text.count("/inbox/asks/") or sys.exit(f"the inbox lists nothing: {page.status_code} {page.text}")


def checked(what: str, expected: int, count: Callable[[], int]) -> tuple[str, Callable[[], object]]:
    return what, lambda: (found := count()) == expected or sys.exit(f"{what} gave {found:,}, not {expected:,}")


def measure(options: Namespace, targets: Targets) -> None:
    asks, steps = options.waiting, options.steps
    with new_project() as folder:

        def command(*arguments: object) -> str:
            return output_of(folder, EXECUTABLE, *arguments)

        up, started = json.loads(command("up", "--json")), time.monotonic()
        address = up["address"]
        asyncio.run(fill(folder, asks, steps))
        copy_in_index(folder, "rare", MATCHES - 1)
        copy_in_index(folder, "common", options.past_runs - MATCHES - 1)

        def search(label: str) -> int:
            return len(json.loads(command("runs", "--label", label, "--json")))

        print(f"{options.past_runs:,} past runs, {asks:,} open asks, and a run of {steps:,} steps")
        print(f"  set up in {time.monotonic() - started:.0f} s")
        found = medians(
            options.rounds,
            checked("bare listing", asks, lambda: int(output_of(folder, sys.executable, "-c", BARE_LISTING, address))),
            checked("rare label", MATCHES, lambda: search("customer=rare")),
            checked("common label", MATCHES, lambda: search("customer=common")),
            checked("show", 1, lambda: command("show", "long").count(f"{steps} ✓ count")),
            checked("show --step", 1, lambda: command("show", "long", "--step", 1).count("call of words.count")),
        )
        # The inbox's server is running already, so its page is compared with a listing that starts no process either.
        with asyncio.Runner() as runner, httpx.Client(trust_env=False, timeout=60) as http:
            temporal = runner.run(TemporalClient.connect(address))
            served = medians(
                options.rounds,
                checked("bare listing", asks, lambda: runner.run(count_running(temporal))),
                checked(
                    "inbox",
                    min(asks, INBOX_PAGE),
                    lambda: count_rows(http.get(up["inbox_url"])),
                ),
            )
    for seconds in (found, served):
        bare = seconds.pop("bare listing")
        for name, taken in seconds.items():
            targets.check(f"{name}, against the bare listing", taken / bare, most=2)

"""How many journal entries two workers read when they take turns at the steps of one run.

Temporal cannot be made to alternate between workers, so this drives two workers' journals directly, on a real store.
"""

import asyncio
import os
import sys
import tempfile
from argparse import Namespace
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

from harness import Targets

from chainwright.activities.services import Services
from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.store.values import Values
from chainwright.schemas.stored import JournalEntry
from chainwright.schemas.values import Handle

SHORT, LONG = 100, 400


async def count_reads(project: Project, steps: int) -> int:
    workers = [Services(project, load_settings(project), os.environ) for _ in range(2)]
    output = Handle(type="string", inline="done")
    with patch.object(Values, "load_record", autospec=True, side_effect=Values.load_record) as reads:
        head, state = await workers[0].journal.append(JournalEntry(output=output, at=datetime.now(UTC)))
        for step in range(steps):
            entry = JournalEntry(parent=head, task="step", output=output, next="step", at=datetime.now(UTC))
            head, state = await workers[step % 2].journal.append(entry)
    for worker in workers:
        await worker.aclose()
    if state.visits != {"step": steps}:
        sys.exit(f"after {steps} steps, the journal counts {state.visits}")
    return reads.call_count


def measure(_: Namespace, targets: Targets) -> None:
    print("journal entries read by two workers that take turns")
    with tempfile.TemporaryDirectory(prefix="chainwright-bench-") as folder:
        reads = {steps: asyncio.run(count_reads(Project(Path(folder)), steps)) for steps in (SHORT, LONG)}
    for steps, count in reads.items():
        print(f"  {steps} steps: {count:,}")
    growth = (reads[LONG] / LONG) / (reads[SHORT] / SHORT)
    targets.check(f"journal reads a step at {LONG} steps, against {SHORT}", growth, most=1.05)

"""Long studies of an instant adapter: the time that a trial costs, and the worker's memory along the way."""

import asyncio
import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import psutil
from commands import new_project, output_of
from harness import Targets

from chainwright.starter import Client
from support.command import EXECUTABLE

ADAPTER = """
import math
from pydantic import BaseModel
from chainwright.schemas import Check, Verification
from chainwright.starter import Adapter

class Rastrigin(Adapter):
    domain = "RASTRIGIN"

    class Inputs(BaseModel):
        x: float
        y: float

    def run(self, inputs):
        return {"cost": sum(10 + each**2 - 10 * math.cos(2 * math.pi * each) for each in (inputs.x, inputs.y))}

    def verify(self, inputs, experiment):
        return Verification(checks=[Check(name="not negative", passed=experiment.outputs["cost"] >= 0)])
"""
STUDIES = {
    "UNCERTAINTY": ("samples", {"distributions": {"x": {"normal": [0, 1]}, "y": {"uniform": [-1, 1]}}}),
    "OPTIMIZATION": ("max_evaluations", {"vary": {"x": [-5, 4], "y": [-4, 5]}, "minimize": "cost"}),
}
WARM_UP_TRIALS = 40


async def _run(folder: Path, worker: psutil.Process, kind: str, trials: int) -> tuple[float, list[float]]:
    """Return a study's seconds, and the worker's megabytes at regular times."""
    key, constraints = STUDIES[kind]
    request: dict[str, Any] = {"objective": "A benchmark", "domain": "RASTRIGIN", "task_type": kind}
    client, started, megabytes = Client(folder), time.perf_counter(), []
    run_id = await client.start({**request, "constraints": {**constraints, key: trials}})
    result = asyncio.create_task(client.result(run_id))
    while not result.done():
        await asyncio.wait([result], timeout=0.05)
        megabytes.append(worker.memory_info().rss / 1e6)
    seconds, record = time.perf_counter() - started, result.result()
    if f"{trials:,} " not in record.envelope["reason"] or record.error:
        sys.exit(f"the study did not run {trials:,} trials: {record.envelope['reason']}")
    return seconds, megabytes


def _stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in (folder / ".chainwright" / "store").rglob("*") if file.is_file())


def measure(options: Namespace, targets: Targets) -> None:
    trials = options.trials
    with new_project() as folder:
        (folder / "adapters").mkdir(exist_ok=True)
        (folder / "adapters" / "rastrigin.py").write_text(ADAPTER)
        worker = psutil.Process(json.loads(output_of(folder, EXECUTABLE, "up", "--json"))["worker_pid"])
        for kind in STUDIES:
            # A worker imports the numerical libraries once.
            asyncio.run(_run(folder, worker, kind, WARM_UP_TRIALS))
            before = _stored_bytes(folder)
            seconds, megabytes = asyncio.run(_run(folder, worker, kind, trials))
            early, peak = max(megabytes[: len(megabytes) // 4 + 1]), max(megabytes)
            stored = (_stored_bytes(folder) - before) / trials / 1e3
            print(f"  {kind}: {seconds:.1f} s, {stored:.1f} KB a trial stored, worker {early:.0f} to {peak:.0f} MB")
            name = f"{trials:,} trials of {kind.lower()}"
            targets.check(f"ms a trial in {name}", seconds * 1000 / trials, most=50)
            targets.check(f"peak memory in {name}, against its first quarter", peak / early, most=1.1)

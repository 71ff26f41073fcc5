"""A run that is not stopped by `kill -9`: `python demo.py`. It needs no model and no key.

A chain runs a discovery loop and waits for approval. Its worker is killed, a plain Temporal signal approves it, and it
finishes.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from temporalio.client import Client as Temporal

from chainwright.schemas import ChainwrightError, RunRecord, Status
from chainwright.starter import Client

PROJECT = Path(__file__).parent


def start_server() -> dict[str, Any]:
    """Start the embedded server, and return its address and its worker's process id."""
    command = [Path(sys.executable).with_name("chainwright"), "up", "--json"]
    done = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


async def wait_for_approval_ask(client: Client, run_id: str) -> RunRecord:
    async for record in client.watch(run_id):
        if record.status is Status.WAITING_APPROVAL:
            return record
    sys.exit(f"the run ended without asking: {(await client.status(run_id)).error}")


async def demonstrate() -> None:
    client = Client(PROJECT)
    run_id = await client.start("safe-to-touch", {"from_c": 100, "seconds": 100})
    print(f"\n1. The chain runs a discovery loop. Watch it at {(await client.status(run_id)).url}")
    ask = (await wait_for_approval_ask(client, run_id)).approvals[-1]
    for result in (await client.evidence(run_id)).results:
        method, step = result.inputs["method"], result.inputs["time_step_s"]
        print(f"   round {result.round}: {method}, step {step:g} s: error {result.error:.2g} °C, {result.level}")
    print(f"2. It waits for a person: {ask.question}")

    services = await asyncio.to_thread(start_server)
    os.kill(services["worker_pid"], signal.SIGKILL)
    print(f"3. Its worker is killed: kill -9 {services['worker_pid']}")

    answer = {"ask": ask.id, "action": "approve", "by": "the demo"}
    temporal = await Temporal.connect(services["address"])
    await temporal.get_workflow_handle(run_id).signal("answer", answer)
    print(f"4. A Temporal signal approves it: {json.dumps(answer)}")

    record = await client.result(run_id)
    if record.status is not Status.COMPLETED:
        sys.exit(f"{record.status}: {record.error}")
    print(f"5. A new worker finishes the run. Calls made again: {record.usage.repeated_calls}.\n\n{record.output}")
    print(f"\nFor the evidence as a page, in {PROJECT.name}/: chainwright report {run_id}")


if __name__ == "__main__":
    start_server()
    try:
        asyncio.run(demonstrate())
    except ChainwrightError as error:
        sys.exit(f"error: {error}")

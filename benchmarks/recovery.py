"""`make bench-recovery`: seconds from `kill -9` of the embedded worker until its runs move again.

Each trial has five runs, one in each state, and one kill. The clock is read by the model server and by the tool.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import clean_environment
from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.client import Client, WorkflowHandle

from chainwright.schemas.limits import HEARTBEAT_TIMEOUT_SECONDS
from support.builders import chain, chat, gated, probe
from support.command import Command
from support.model_server import ModelServer, ReceivedRequest
from support.project import ProjectHarness, until

TARGET_SECONDS = 5
MODEL, TOOL, QUICK_CALL, APPROVAL, WORKFLOW_TASK = STATES = (
    "model call in flight",
    "slow idempotent tool in flight",
    "quick idempotent tool in flight",
    "approved right after the kill",
    "workflow task in flight",
)
# The supervisor treats a worker that dies within 10 s of its start as a crash loop, and delays its restart.
WORKER_AGE_SECONDS = 11

PROBE = """
import time
from pathlib import Path

def work(given, args):
    log = Path(given)
    first = not log.exists()
    with log.open("a") as file:
        file.write(f"{time.time()}\\n")
    if first and "hold" in args:
        time.sleep(3600)
    return "done"

def register(manager):
    manager.register_tool("work", work)
    manager.register_tool("read", work, idempotent=True)
"""


async def trial(project: ProjectHarness, command: Command, worker_started: float, phase: float) -> dict[str, float]:
    up = (await command("up", "--json")).json
    temporal, worker = await Client.connect(up["address"]), up["worker_pid"]
    logs = {state: project.root.parent / f"{worker} {state}" for state in STATES}

    def arrivals(state: str) -> list[float]:
        return [float(line) for line in logs[state].read_text().split("\n")[:-1]] if logs[state].exists() else []

    def respond(_: ReceivedRequest) -> dict[str, object]:
        with logs[MODEL].open("a") as file:
            file.write(f"{time.time()}\n")
        return {"content": "Back."} if arrivals(MODEL)[1:] else {"hold": threading.Event()}

    project.model.respond = respond
    gated_call = probe(transition={"on_denied": "end"})
    tasks = {
        MODEL: chat(),
        TOOL: probe(tool="read", args={"hold": "yes"}),
        APPROVAL: gated_call,
        WORKFLOW_TASK: gated_call,
    }
    runs = {state: await project.client.start(chain(task), str(logs[state])) for state, task in tasks.items()}
    asks = {state: await project.ask(runs[state]) for state in (APPROVAL, WORKFLOW_TASK)}
    await until(lambda: arrivals(MODEL) and arrivals(TOOL), "the calls")
    # This also gives the slow tool's call the time to become an ordinary activity.
    await asyncio.sleep(max(worker_started + WORKER_AGE_SECONDS - time.time(), 2) + phase)

    async def approve(state: str) -> None:
        await temporal.get_workflow_handle(runs[state]).signal("answer", {"ask": asks[state].id, "action": "approve"})

    # This call is still a local activity at the kill, which follows its start at once. Its first try never returns.
    runs[QUICK_CALL] = await project.client.start(chain(tasks[TOOL]), str(logs[QUICK_CALL]))
    await until(lambda: arrivals(QUICK_CALL), "the quick call")

    # A workflow task lasts milliseconds. To catch one, the worker is frozen until the server has handed it one, and
    # every figure counts from the freeze.
    killed = time.time()
    os.kill(worker, signal.SIGSTOP)
    try:
        await approve(WORKFLOW_TASK)
        await until(
            lambda: has_workflow_task_started(temporal.get_workflow_handle(runs[WORKFLOW_TASK])), "the workflow task"
        )
    finally:
        os.kill(worker, signal.SIGKILL)
    await approve(APPROVAL)
    if (await temporal.get_workflow_handle(runs[QUICK_CALL]).describe()).raw_description.pending_activities:
        sys.exit("The quick call became an ordinary activity before the kill. Try again on a less busy machine.")

    await until(lambda: all(max(arrivals(state), default=0) > killed for state in STATES), "the runs to move")
    for run in runs.values():
        if (record := await project.result(run)).status != "COMPLETED":
            sys.exit(f"{run} is {record.status}: {record.error}")
    return {"at": killed, **{state: arrivals(state)[-1] - killed for state in STATES}}


async def has_workflow_task_started(run: WorkflowHandle) -> bool:
    state = (await run.describe()).raw_description.pending_workflow_task.state
    return state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED


async def measure(folder: Path, count: int) -> list[dict[str, float]]:
    clean_environment(folder)
    phases, trials = random.Random(1), []
    with ModelServer() as model:
        project = ProjectHarness(folder / "project", model)
        project.write("tools/probe.py", PROBE)
        project.write("policy.json", gated())
        command = Command(project.root)
        try:
            await command("up")
            worker_started = time.time()
            for number in range(1, count + 1):
                seconds = await trial(
                    project, command, worker_started, phases.uniform(0, HEARTBEAT_TIMEOUT_SECONDS / 4)
                )
                worker_started = seconds.pop("at")
                trials.append(seconds)
                figures = " ".join(f"{each:.2f}" for each in seconds.values())
                print(f"trial {number} of {count}: {figures} s, load {os.getloadavg()[0]:.1f}", file=sys.stderr)
        finally:
            await command("down")
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=7)
    count = parser.parse_args().trials
    if count < 1:
        parser.error("--trials must be at least 1")
    with tempfile.TemporaryDirectory(prefix="chainwright-recovery-") as folder:
        trials = asyncio.run(measure(Path(folder), count))
    print(f"\n{'seconds until the run moves':<32}{'median':>8}{'maximum':>9}")
    for state in STATES:
        seconds = [each[state] for each in trials]
        print(f"{state:<32}{statistics.median(seconds):>8.2f}{max(seconds):>9.2f}")
    if (worst := max(max(each.values()) for each in trials)) >= TARGET_SECONDS:
        sys.exit(f"The target of {TARGET_SECONDS} s was missed: the slowest recovery took {worst:.2f} s.")


if __name__ == "__main__":
    main()

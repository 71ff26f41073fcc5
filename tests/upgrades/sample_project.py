"""Runs each scenario up to its state, and then kills every process. `make_sample.py` runs this on a commit's code."""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.temporal.client import TemporalTarget, connect
from chainwright.runtime.temporal.converter import SEALED
from chainwright.starter.embedded import EmbeddedServer
from chainwright.starter.runs import checks
from support.command import Command
from support.model_server import ModelServer
from support.project import ProjectHarness, is_running, until

from . import archive
from .scenarios import KEY, POLICY, SCHEDULED, TOOLS, calls_made, reply_to, run_of, scenarios_of
from .surface import surface

HISTORIES = Path(__file__).parents[1] / "replay" / "histories"
# The most that the setting takes: a simulation task's approval cannot wait forever.
TEN_YEARS = 520 * 7 * 24 * 3600
COMMAND = (sys.executable, "-P", "-c", "from chainwright.starter.cli import main; main()")


async def unseal(message, codec):
    """Decrypt the payloads in a message, so that its history replays without the project's key."""
    if isinstance(message, Payload):
        message.CopyFrom((await codec.decode([message]))[0])
        message.metadata.pop(SEALED, None)
        return
    for _, field in message.ListFields():
        parts = field.values() if isinstance(field, Mapping) else field if isinstance(field, Sequence) else [field]
        for part in parts:
            if isinstance(part, Message):
                await unseal(part, codec)


class SampleProject(ProjectHarness):
    def __init__(self, root, model, number):
        super().__init__(root, model)
        self.number, self.scenarios = number, scenarios_of(number)
        self.embedded = EmbeddedServer(Project(root), Settings())
        self.command = Command(root, COMMAND)
        model.respond = self._reply
        (root / "tools" / "probe.py").unlink()
        self.configure(key=next(iter(KEY)), task_queue=None, history_events=20, task_approval_seconds=TEN_YEARS)
        self.write("tools/shop.py", TOOLS)
        self.write("policy.json", POLICY)
        workflows = {"scheduled": SCHEDULED}
        for scenario in self.scenarios:
            workflows |= {scenario.id: scenario.definition, **scenario.children}
        for name, definition in workflows.items():
            self.write(f"workflows/{name}.json", definition | ({"id": name} if "tasks" in definition else {}))

    def _reply(self, request):
        reply = reply_to(request)
        slow = "content" in reply and f"«{run_of(request)}» slow" in json.dumps(request.body, ensure_ascii=False)
        return reply | ({"hold": threading.Event()} if slow else {})

    async def temporal(self):
        return await connect(TemporalTarget(self.embedded.status().endpoint.address), project=Project(self.root))

    async def run_up_to_state(self, scenario):
        run = scenario.id
        if run == "fork":
            await self.client.fork("forked", "decide", id=run)
        else:
            await self.client.start(run, scenario.input, id=run, **scenario.options)
        started = sorted(scenario.before.split())
        await until(lambda: calls_made(self.root, self.model).get(run, []) == started, f"the calls of {run}")

        if scenario.state == "unknown_outcome":
            os.kill(self.embedded.status().worker_pid, signal.SIGKILL)
        if scenario.state == "CANCELLED":
            await self.ask(run)
            await self.client.cancel(run)
        if scenario.state.isupper():
            record = await self.result(run)
            assert record.status == scenario.state, record.error
        elif scenario.state == "waiting":
            await until(lambda: self.is_waiting(run), f"the wait of {run}")
        elif scenario.state != "calling":
            ask = await self.ask(run)
            assert ask.kind == scenario.state, ask
            if run == "half_quorum":
                assert (await self.client.answer(ask.id, "approve", by="first")).state == "counted"

    async def is_waiting(self, run):
        return (await self.client.status(run)).status == "WAITING"

    async def save_reports(self):
        """Save what this release reports about the runs, to compare later releases with."""
        for scenario in self.scenarios:
            self.write(f"shown/{scenario.id}.json", (await self.client.status(scenario.id)).model_dump(mode="json"))
        await self.command("report", "simulated", "--json", "--output", "shown/evidence.json")
        await self.command("report", "simulated", "--output", "shown/report.html")
        self.write("shown/schedules.json", (await self.command("schedule", "list", "--json")).json)

    async def unfinished_histories(self):
        found, client = {}, await self.temporal()

        async def add(name, run):
            for number, history in enumerate(await self.histories(run), 1):
                for event in history.events:
                    await unseal(event, client.data_converter.payload_codec)
                found[f"{name}-{number}"] = history
            for event in history.events:
                child = event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id
                if child and not (await client.get_workflow_handle(child).describe()).close_time:
                    await add(f"{name}_callee", child)

        for scenario in self.scenarios:
            if not scenario.state.isupper():
                await add(f"sample{self.number}_{scenario.id}", scenario.id)
        return found

    async def run_scenarios(self):
        # Calls in flight come last, since the kill that makes an outcome unknown would end them.
        for scenario in sorted(self.scenarios, key=lambda scenario: scenario.state == "calling"):
            print(scenario.id, flush=True)
            await self.run_up_to_state(scenario)
        # Paused, or it would start a run whenever the sample is opened.
        await self.command("schedule", "add", "scheduled", "«scheduled»", "--cron", "@yearly", "--max-tool-calls=3")
        await self.command("schedule", "pause", "scheduled")
        await self.save_reports()
        histories = await self.unfinished_histories()
        started = {each.id: sorted(each.before.split()) for each in self.scenarios if each.before}
        assert calls_made(self.root, self.model) == started, "a call lost its worker; try again on a quieter machine"
        ask = await self.ask("queued_answer")
        os.kill(self.embedded.status().worker_pid, signal.SIGSTOP)
        await self.signal("queued_answer", {"ask": ask.id, "action": "approve", "by": "operator"})
        return histories

    async def kill_processes(self):
        now = self.embedded.status()
        pids = [pid for pid in (*now.supervisor_pids, now.server_pid, now.worker_pid, *now.draining_pids) if pid]
        pids += now.pages_pids
        # Stopped first, so that none of them reacts to the death of another.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        await until(lambda: not any(map(is_running, pids)), "the processes' end")


async def main(number, scratch, sample):
    os.environ.update(KEY)
    logging.getLogger("chainwright").setLevel(logging.ERROR)
    details = archive.MachineDetails(scratch)
    # Values are named by their digest, so who started a run or sent an answer cannot be masked afterwards.
    checks.os_user_name = lambda: "submitter"
    socket.gethostname = lambda: "sample"
    with ModelServer() as model:
        project = SampleProject(scratch / "project", model, number)
        try:
            histories = await project.run_scenarios()
        finally:
            await project.kill_processes()
    for file in (checks.__file__, (project.root / "code.txt").read_text("utf-8")):
        assert Path(file).is_relative_to(scratch), f"{file} is not the commit's code"
    archive.pack(project.root, sample, details)
    sample.with_name(f"{number}.txt").write_text(
        "".join(f"{line}\n" for line in sorted(surface(project.root))), "utf-8"
    )
    for name, history in histories.items():
        if not (file := HISTORIES / f"{name}.json").exists():
            file.write_text(archive.history_text(history, details))
    print(f"{sample.name}: {sample.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])))

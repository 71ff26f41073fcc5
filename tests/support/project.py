"""A project in a temporary folder, with real workers and the real client."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import AsyncExitStack
from functools import cached_property

import psutil

from chainwright.activities.definitions import Activities
from chainwright.activities.services import Services
from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.store import record_last_store
from chainwright.runtime.temporal.client import TemporalTarget, connect
from chainwright.starter import Client
from chainwright.starter.runs import asks
from chainwright.worker import running_worker

TEST_WAIT_SECONDS = 60

# `probe.work` logs each call in calls.jsonl, then does what its input or args say.
PROBE = """
import json, os, time
from pathlib import Path
from chainwright.starter import current_call

def work(given, args):
    note = {"input": given, "args": args, "key": current_call().idempotency_key, "pid": os.getpid()}
    with open("calls.jsonl", "a") as log:
        log.write(json.dumps(note) + "\\n")
    options = {**(given if isinstance(given, dict) else {}), **args}
    while "until" in options and not Path(options["until"]).exists():
        time.sleep(0.01)
    if "fail" in options:
        raise RuntimeError(options["fail"])
    return os.urandom(int(options["bytes"]) // 2).hex() if "bytes" in options else options.get("give", "done")

def register(manager):
    manager.register_tool("work", work)
    manager.register_tool("read", work, idempotent=True)
"""


async def until(condition, what="a condition", seconds=TEST_WAIT_SECONDS):
    """Poll the condition, which may be async, and return its first true value."""
    deadline = time.monotonic() + seconds
    pause = 0.02
    while True:
        value = condition()
        remote = inspect.isawaitable(value)
        if value := await value if remote else value:
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # An async condition asks the server, and frequent requests would slow down the run that it waits for.
        pause = min(pause * 2, 0.2) if remote else pause
        await asyncio.sleep(pause)


class ProjectHarness:
    """A project whose model is `model`, a `ModelServer`, and whose Temporal server is in `TEMPORAL_ADDRESS`.

    A `SharedRenderer` and a `ForkServer` make its workers cheaper to start. Benchmarks leave them out.
    """

    def __init__(self, root, model, *, renderer=None, forks=None):
        self.root, self.model = root, model
        self._renderer, self._forks = renderer, forks
        self.queue = f"queue-{uuid.uuid4().hex[:8]}"
        self._stack = AsyncExitStack()
        self._has_worker = False
        root.mkdir(parents=True)
        self.configure()
        self.write("tools/probe.py", PROBE)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        # A failed test may leave a call waiting, and a worker finishes its calls before it stops.
        self.model.close()
        (self.root / "go").touch()
        await self._stack.aclose()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text) if isinstance(text, str) else json.dumps(text), encoding="utf-8")
        return path

    def configure(self, providers=("scripted",), key=None, **settings):
        settings = {"task_queue": self.queue, "model": "scripted/main", **settings}
        lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items() if value is not None]
        for name in providers:
            lines += [f"[backends.{json.dumps(name)}]", f'base_url = "{self.model.url_for(name)}"']
            lines += [f'api_key_env = "{key}"'] if key else []
        self.write("chainwright.toml", "\n".join(lines))
        self.__dict__.pop("client", None)

    @cached_property
    def client(self):
        return Client(self.root)

    @property
    def store(self):
        return self.root / ".chainwright" / "store"

    @property
    def calls(self):
        log = self.root / "calls.jsonl"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    async def temporal(self):
        return await connect(TemporalTarget.configured())

    async def work(self):
        """Start a worker in this process."""
        project = Project(self.root)
        settings = load_settings(project)
        services = Services(project, settings, os.environ, renderer=self._renderer)
        record_last_store(project, settings)
        worker = running_worker(await self.temporal(), project, settings, os.environ, activities=Activities(services))
        await self._stack.enter_async_context(worker)
        self._has_worker = True

    async def spawn(self, forks=None, **environment):
        """Start a worker in a process of its own, and return the process once it polls."""
        ready = self.root.parent / f"ready-{uuid.uuid4().hex}"
        env = {**os.environ, "CHAINWRIGHT_READY_FILE": str(ready), **environment}
        with (self.root.parent / "worker.log").open("ab") as log:
            if forks := forks or self._forks:
                streams = (0, log.fileno(), log.fileno())
                process = forks.start("chainwright.worker", cwd=self.root, env=env, streams=streams)
            else:
                command = [sys.executable, "-P", "-m", "chainwright.worker"]
                process = subprocess.Popen(command, cwd=self.root, env=env, stdout=log, stderr=log)
        self._stack.callback(kill, process)
        await until(lambda: ready.exists() or process.poll() is not None, "the worker")
        assert process.poll() is None, (self.root.parent / "worker.log").read_text()
        self._has_worker = True
        return process

    async def start(self, definition, given="hello", **options):
        if not self._has_worker:
            await self.work()
        return await self.client.start(definition, given, **options)

    async def result(self, run_id):
        async with asyncio.timeout(TEST_WAIT_SECONDS * 2):
            return await self.client.result(run_id)

    async def run(self, definition, given="hello", **options):
        return await self.result(await self.start(definition, given, **options))

    async def requests(self, count):
        await until(lambda: len(self.model.requests) >= count, f"model request {count}")
        return self.model.requests[count - 1]

    async def call(self, count):
        await until(lambda: len(self.calls) >= count, f"tool call {count}")
        return self.calls[count - 1]

    async def slow_call(self, run_id, count=1):
        """Return a tool call once it has become an ordinary activity, which puts the earlier steps in the history."""
        handle = (await self.temporal()).get_workflow_handle(run_id)

        async def scheduled():
            description = await handle.describe()
            return any(
                each.activity_type.name == "call_tool" for each in description.raw_description.pending_activities
            )

        call = await self.call(count)
        await until(scheduled, "the call's ordinary activity")
        return call

    async def notice(self, run_id, containing):
        async def noticed():
            record = await self.client.status(run_id)
            return containing in (record.notice or "") and record

        return await until(noticed, f"the notice {containing!r}")

    async def ask(self, run_id, after=None, seconds=TEST_WAIT_SECONDS):
        """Return the run's open ask, once it has one other than `after`."""

        async def opened():
            record = await self.client.status(run_id)
            assert not record.status.finished, record.error or record.output
            return next((ask for ask in record.approvals if not ask.outcome and ask.id != (after and after.id)), None)

        # An ask rarely opens sooner, and each read of an unfinished run takes several requests.
        await asyncio.sleep(0.08)
        return await until(opened, "an ask", seconds)

    async def signal(self, run_id, *arguments, name="answer"):
        """Send a plain JSON signal and read nothing back, as `temporal workflow signal` and the web UI do."""
        await (await self.temporal()).get_workflow_handle(run_id).signal(name, args=arguments)

    async def activities(self, run_id):
        """Return the types of a run's local activities, and those of its ordinary ones."""
        events = [event for history in await self.histories(run_id) for event in history.events]
        markers = [event.marker_recorded_event_attributes for event in events]
        local = [each.details["data"].payloads[0].data for each in markers if each.marker_name == "core_local_activity"]
        ordinary = [event.activity_task_scheduled_event_attributes.activity_type.name for event in events]
        return [json.loads(each)["activity_type"] for each in local], [*filter(None, ordinary)]

    async def histories(self, run_id):
        """Return each execution's history, oldest first."""
        client, found, execution = await self.temporal(), [], None
        while not found or execution:
            found.insert(0, await client.get_workflow_handle(run_id, run_id=execution).fetch_history())
            execution = found[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return found


def kill(process):
    process.kill()
    process.wait()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def answer_authenticated(project, ask, by, action="approve", **fields):
    """Answer an ask as the HTTP API does once it has checked a token."""
    return await asks.answer(project.client._reader, ask.id, {"action": action, "by": by, **fields}, authenticated=True)

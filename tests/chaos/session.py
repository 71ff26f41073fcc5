"""A chaos session: it starts runs, workers and an operator, and kills workers and the server at random."""

import asyncio
import itertools
import random
import time
from contextlib import suppress

from chainwright.schemas.errors import RefusedError, RunNotFoundError
from support.machines import elsewhere
from support.project import TEST_WAIT_SECONDS, kill, until

from .chains import BankModel, write_project
from .evidence import FAILURES, ROUNDS, BucketResults, FolderResults, Kill, RunEnding, SessionLog, read_calls
from .scripted_operator import Operator, retry_while_down
from .service import unreliable_service

# One kill targets each of these places, so that even a short session has them all. The rest come at random times.
TARGETED_KILLS = ("in a model call", "in a read", "before an effect", "after an effect")
RANDOM_KILLS = {"one worker": 11, "server": 5, "all workers": 2, "server and all workers": 2}
FEWEST_KILLS = len(TARGETED_KILLS) + len(RANDOM_KILLS)
_RUNS_AT_ONCE = 20
_FAILURE_SHARE = 0.05


class ChaosSession:
    def __init__(self, project, server, *, seed, workers, bucket=None, report=lambda _: None):
        """With the objects of a `bucket`, which the environment names as the store, each worker has its own folder."""
        self._project, self._server, self._seed, self._size, self._report = project, server, seed, workers, report
        self._rng = random.Random(seed)
        self._evidence = SessionLog()
        self._model = project.model.respond = BankModel(project.root)
        self._store = FolderResults(project.store) if bucket is None else BucketResults(bucket)
        self._separate_folders = bucket is not None
        self._workers = {}
        self._names = (f"worker-{number}" for number in itertools.count(1))
        write_project(project)

    async def run(self, runs, kills):
        with unreliable_service(self._project.root / "effects.jsonl") as self._service:
            return await self._run(runs, kills)

    async def _run(self, runs, kills):
        kinds = [
            *TARGETED_KILLS,
            *RANDOM_KILLS,
            *self._rng.choices(list(RANDOM_KILLS), list(RANDOM_KILLS.values()), k=kills - FEWEST_KILLS),
        ]
        self._rng.shuffle(kinds)
        self._operator = Operator(self._project, await self._project.temporal(), self._seed, self._workers)
        async with asyncio.TaskGroup() as self._group:
            self._starting = [self._group.create_task(self._start_worker()) for _ in range(self._size)]
            answering = self._group.create_task(self._operator.work())
            for number, kind in enumerate(kinds):
                await self._wait_while(lambda: self._in_flight() > _RUNS_AT_ONCE)
                await self._kill_and_restart(kind, range(runs * number // kills, runs * (number + 1) // kills))
                self._report(f"kill {number + 1} of {kills} ({kind}), {self._in_flight()} runs in flight")
            await self._wait_while(self._in_flight)
            await self._collect()
            answering.cancel()
        return self._evidence

    async def _kill_and_restart(self, kind, batch):
        """Start the next few runs, so that no kill hits an idle system, then kill and restart."""
        delay, downtime, draw = self._rng.uniform(0, 2), self._rng.uniform(0, 1), self._rng.random()
        if kind in TARGETED_KILLS:
            (self._project.root / "traps" / kind).touch()
        elif kind == "one worker":
            await until(lambda: len(self._workers) >= self._size - 1, "the workers")
        else:
            # A worker that starts while the server is down exits, by design.
            await asyncio.gather(*self._starting)
        if kind == "all workers":
            self._operator.may_answer.clear()
        for number in batch:
            await self._start(number)
        await asyncio.sleep(delay)

        targets = await self._choose_targets(kind, draw)
        self._evidence.kills.append(Kill(kind, targets, time.time(), self._in_flight()))
        if "server" in kind:
            self._server.kill()
        for name in targets:
            kill(self._workers.pop(name))
        self._evidence.stored |= await asyncio.to_thread(self._store.new_receipts)

        self._operator.may_answer.set()
        await until(lambda: not self._operator.held, "the answers to be acknowledged")
        await asyncio.sleep(downtime)
        if "server" in kind:
            await asyncio.to_thread(self._server.start)
        self._starting += [self._group.create_task(self._start_worker()) for _ in targets]

    async def _choose_targets(self, kind, draw):
        if kind in TARGETED_KILLS:
            caught = await until(lambda: next((self._project.root / "caught").iterdir(), None), f"a worker {kind}")
            await until(lambda: caught.name in self._workers, caught.name)
            caught.unlink()
            return (caught.name,)
        if kind == "all workers":
            await until(lambda: self._operator.held, "an ask to answer with no worker up")
        names = tuple(self._workers)
        return (names[int(draw * len(names))],) if kind == "one worker" else () if kind == "server" else names

    async def _start_worker(self):
        name = next(self._names)
        project = elsewhere(self._project, name) if self._separate_folders else self._project
        self._workers[name] = await project.spawn(
            WORKER_NAME=name, WORLD=str(self._project.root), SERVICE=self._service
        )

    async def _start(self, number):
        """Start a run of each chain."""
        run, order, amount = f"run-{number}", f"order-{number}", 100 + number
        self._plan_failures(run, order, number)
        await retry_while_down(lambda: self._project.client.start("rounds", {"run": run, "amount": amount}, id=run))
        self._evidence.amounts[run] = amount
        await retry_while_down(lambda: self._project.client.start("order", {"run": order, "amount": amount}, id=order))
        self._evidence.orders.append(order)

    def _plan_failures(self, run, order, number):
        """Plan failures: every kind in the payments of any ten orders in a row, and others by chance."""
        rng = random.Random(f"{self._seed} {run}")
        places = itertools.product(range(1, ROUNDS + 1), ("task", "model"), ("pay", "note"))
        refs = [f"{order} task book", f"{order} task unbook", *(f"{run} {n} {by} {tool}" for n, by, tool in places)]
        planned = {ref: rng.choice(FAILURES) for ref in refs if rng.random() < _FAILURE_SHARE}
        if number % 10 < len(FAILURES):
            planned[f"{order} task pay"] = FAILURES[number % 10]
        for ref, failure in planned.items():
            (self._project.root / "planned" / ref).write_text(failure)

    def _in_flight(self):
        """Count the runs that have yet to make their last call."""
        last = f"/{ROUNDS}/model/report"
        return len(self._evidence.amounts) - len({call.ref for call in self._model.calls if call.ref.endswith(last)})

    async def _wait_while(self, condition):
        """Wait while the condition holds, unless no run makes progress any more."""
        progress, since = None, 0
        while condition():
            if progress != (now := (len(self._model.calls), len(self._operator.answers))):
                progress, since = now, time.monotonic()
            elif time.monotonic() - since > TEST_WAIT_SECONDS * 2:
                return
            await asyncio.sleep(0.1)

    async def _collect(self):
        evidence, client = self._evidence, self._project.client
        runs = [*evidence.amounts, *evidence.orders]
        with suppress(TimeoutError):
            async with asyncio.timeout(TEST_WAIT_SECONDS * 3):
                for run in reversed(runs):
                    with suppress(RunNotFoundError, RefusedError):
                        if (await retry_while_down(lambda run=run: client.result(run))).status == "FAILED":
                            # Retry as a user would. If that is accepted, it pays for a booking that was undone.
                            await client.retry(run)
                            await client.result(run)
        for run in runs:
            with suppress(RunNotFoundError):
                record = await client.status(run)
                evidence.endings[run] = RunEnding(
                    " ".join(filter(None, (record.status, record.error, record.notice))),
                    record.output,
                    record.usage.repeated_calls,
                    {ask.id: ask.outcome for ask in record.approvals},
                    len(await self._project.histories(run)),
                )
        evidence.stored |= self._store.new_receipts()
        evidence.starts = [*read_calls(self._project.root / "starts.jsonl"), *self._model.calls]
        evidence.effects = read_calls(self._project.root / "effects.jsonl")
        evidence.failures = {file.name: file.read_text() for file in (self._project.root / "failures").iterdir()}
        evidence.answers = self._operator.answers

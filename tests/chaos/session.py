"""Runs, workers, a server and an operator, and the kills that fall among them."""

import asyncio
import itertools
import random
import time
from contextlib import suppress

from chainwright.schemas.errors import RefusedError, RunNotFoundError
from support.machines import elsewhere
from support.project import PATIENCE, kill, until

from .answering import Operator, insist
from .evidence import MISHAPS, ROUNDS, BucketWatch, Ending, Evidence, Kill, StoreWatch, read_calls
from .project import Model, furnish
from .service import unreliable_service

# One kill is aimed at each of these, so that even a short session has them all. The rest fall where they fall.
AIMED = ("in a model call", "in a read", "before an effect", "after an effect")
UNAIMED = {"one worker": 11, "server": 5, "all workers": 2, "server and all workers": 2}
FEWEST_KILLS = len(AIMED) + len(UNAIMED)
_RUNS_AT_ONCE = 20
_MISHAP_SHARE = 0.05


class Session:
    def __init__(self, project, server, *, seed, workers, bucket=None, report=lambda _: None):
        """With the objects of a `bucket`, which the environment names as the store, each worker has its own folder."""
        self._project, self._server, self._seed, self._size, self._report = project, server, seed, workers, report
        self._chance = random.Random(seed)
        self._evidence = Evidence()
        self._model = project.model.respond = Model(project.root)
        self._store = StoreWatch(project.store) if bucket is None else BucketWatch(bucket)
        self._apart = bucket is not None
        self._workers = {}
        self._names = (f"worker-{number}" for number in itertools.count(1))
        furnish(project)

    async def run(self, runs, kills):
        with unreliable_service(self._project.root / "effects.jsonl") as self._service:
            return await self._run(runs, kills)

    async def _run(self, runs, kills):
        kinds = [*AIMED, *UNAIMED, *self._chance.choices(list(UNAIMED), list(UNAIMED.values()), k=kills - FEWEST_KILLS)]
        self._chance.shuffle(kinds)
        self._operator = Operator(self._project, await self._project.temporal(), self._seed, self._workers)
        async with asyncio.TaskGroup() as self._group:
            self._hiring = [self._group.create_task(self._hire()) for _ in range(self._size)]
            answering = self._group.create_task(self._operator.work())
            for number, kind in enumerate(kinds):
                await self._while_moving(lambda: self._in_flight() > _RUNS_AT_ONCE)
                await self._strike(kind, range(runs * number // kills, runs * (number + 1) // kills))
                self._report(f"kill {number + 1} of {kills} ({kind}), {self._in_flight()} runs in flight")
            await self._while_moving(self._in_flight)
            await self._collect()
            answering.cancel()
        return self._evidence

    async def _strike(self, kind, batch):
        """Start the next few runs, so that no kill falls on an idle system, then kill and restart."""
        delay, downtime, lot = self._chance.uniform(0, 2), self._chance.uniform(0, 1), self._chance.random()
        if kind in AIMED:
            (self._project.root / "traps" / kind).touch()
        elif kind == "one worker":
            await until(lambda: len(self._workers) >= self._size - 1, "the workers")
        else:
            # A worker that starts while the server is down exits, by design.
            await asyncio.gather(*self._hiring)
        if kind == "all workers":
            self._operator.at_desk.clear()
        for number in batch:
            await self._start(number)
        await asyncio.sleep(delay)

        victims = await self._victims(kind, lot)
        self._evidence.kills.append(Kill(kind, victims, time.time(), self._in_flight()))
        if "server" in kind:
            self._server.kill()
        for name in victims:
            kill(self._workers.pop(name))
        self._evidence.stored |= await asyncio.to_thread(self._store.new_receipts)

        self._operator.at_desk.set()
        await until(lambda: not self._operator.held, "the answers to be acknowledged")
        await asyncio.sleep(downtime)
        if "server" in kind:
            await asyncio.to_thread(self._server.start)
        self._hiring += [self._group.create_task(self._hire()) for _ in victims]

    async def _victims(self, kind, lot):
        if kind in AIMED:
            caught = await until(lambda: next((self._project.root / "caught").iterdir(), None), f"a worker {kind}")
            await until(lambda: caught.name in self._workers, caught.name)
            caught.unlink()
            return (caught.name,)
        if kind == "all workers":
            await until(lambda: self._operator.held, "an ask to answer with no worker up")
        names = tuple(self._workers)
        return (names[int(lot * len(names))],) if kind == "one worker" else () if kind == "server" else names

    async def _hire(self):
        name = next(self._names)
        project = elsewhere(self._project, name) if self._apart else self._project
        self._workers[name] = await project.spawn(
            WORKER_NAME=name, WORLD=str(self._project.root), SERVICE=self._service
        )

    async def _start(self, number):
        """Start a run of each chain."""
        run, order, amount = f"run-{number}", f"order-{number}", 100 + number
        self._plan_mishaps(run, order, number)
        await insist(lambda: self._project.client.start("rounds", {"run": run, "amount": amount}, id=run))
        self._evidence.amounts[run] = amount
        await insist(lambda: self._project.client.start("order", {"run": order, "amount": amount}, id=order))
        self._evidence.orders.append(order)

    def _plan_mishaps(self, run, order, number):
        """The payments of any ten orders in a row meet every mishap. Other side effects meet one by chance."""
        chance = random.Random(f"{self._seed} {run}")
        places = itertools.product(range(1, ROUNDS + 1), ("task", "model"), ("pay", "note"))
        refs = [f"{order} task book", f"{order} task unbook", *(f"{run} {n} {by} {tool}" for n, by, tool in places)]
        planned = {ref: chance.choice(MISHAPS) for ref in refs if chance.random() < _MISHAP_SHARE}
        if number % 10 < len(MISHAPS):
            planned[f"{order} task pay"] = MISHAPS[number % 10]
        for ref, mishap in planned.items():
            (self._project.root / "planned" / ref).write_text(mishap)

    def _in_flight(self):
        """The runs that have yet to make their last call."""
        last = f"/{ROUNDS}/model/report"
        return len(self._evidence.amounts) - len({call.ref for call in self._model.calls if call.ref.endswith(last)})

    async def _while_moving(self, condition):
        """Wait while the condition holds, unless every run has come to a standstill."""
        progress, since = None, 0
        while condition():
            if progress != (now := (len(self._model.calls), len(self._operator.answers))):
                progress, since = now, time.monotonic()
            elif time.monotonic() - since > PATIENCE * 2:
                return
            await asyncio.sleep(0.1)

    async def _collect(self):
        evidence, client = self._evidence, self._project.client
        runs = [*evidence.amounts, *evidence.orders]
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE * 3):
                for run in reversed(runs):
                    with suppress(RunNotFoundError, RefusedError):
                        if (await insist(lambda run=run: client.result(run))).status == "FAILED":
                            # As its owner would. If this is taken, it pays for a booking that was undone.
                            await client.retry(run)
                            await client.result(run)
        for run in runs:
            with suppress(RunNotFoundError):
                record = await client.status(run)
                evidence.endings[run] = Ending(
                    " ".join(filter(None, (record.status, record.error, record.notice))),
                    record.output,
                    record.usage.repeated_calls,
                    {ask.id: ask.outcome for ask in record.approvals},
                    len(await self._project.histories(run)),
                )
        evidence.stored |= self._store.new_receipts()
        evidence.starts = [*read_calls(self._project.root / "starts.jsonl"), *self._model.calls]
        evidence.effects = read_calls(self._project.root / "effects.jsonl")
        evidence.mishaps = {file.name: file.read_text() for file in (self._project.root / "mishaps").iterdir()}
        evidence.answers = self._operator.answers

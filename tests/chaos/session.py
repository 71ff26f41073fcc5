"""A chaos session: it starts runs, workers and an operator, kills workers and the server, and cuts a worker off."""

import asyncio
import itertools
import random
import time
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager, suppress

from chainwright.schemas.errors import RefusedError, RunNotFoundError
from support.machines import elsewhere
from support.project import TEST_WAIT_SECONDS, kill, until

from .chains import BankModel, write_project
from .evidence import (
    FAILURES,
    ROUNDS,
    BucketResults,
    FolderResults,
    Kill,
    Partition,
    RunEnding,
    SessionLog,
    count_call_paths,
    read_calls,
)
from .scripted_operator import Operator, retry_while_down
from .service import unreliable_service
from .trips import run_trip

HEARTBEAT_TIMEOUT_SECONDS = 3
TARGETED_KILLS = (
    "in a model call",
    "in a quick read",
    "in a slow read",
    "before a quick effect",
    "after a quick effect",
    "after two quick effects in a row",
    "before a slow effect",
    "after a slow effect",
)
# Every session has each kind once, and draws the rest by these weights. The last three stall every run for seconds.
KILLS = {
    **dict.fromkeys(TARGETED_KILLS, 3),
    "one worker": 72,
    "server": 2,
    "all workers": 1,
    "server and all workers": 1,
}
FEWEST_KILLS = len(KILLS)
_PARTITION = "partition"
_PARTITION_SECONDS = (HEARTBEAT_TIMEOUT_SECONDS * 1.5, HEARTBEAT_TIMEOUT_SECONDS * 2.5)
_RUNS_AT_ONCE = 12
_FAILURE_SHARE = 0.05
_ORDERS_WITH_EVERY_FAILURE = 10


class ChaosSession:
    def __init__(self, project, server, *, seed, workers, bucket=None, network=None, report=lambda _: None):
        """With the objects of a `bucket`, which the environment names as the store, each worker has its own folder.

        With a `network`, one worker at a time lives in the namespace that can be cut off.
        """
        self._project, self._server, self._seed, self._size, self._report = project, server, seed, workers, report
        self._network = network
        self._rng = random.Random(seed)
        self._evidence = SessionLog()
        self._model = project.model.respond = BankModel(project.root)
        self._store = FolderResults(project.store) if bucket is None else BucketResults(bucket)
        self._separate_folders = bucket is not None
        self._workers = {}
        self._trips = []
        self._starting = set()
        self._may_start = True
        self._is_partitioned = False
        self._remote = None
        """The name of the worker that can be cut off."""
        self._spared = None
        """The worker that random kills of one worker leave alone, because a partition needs it."""
        self._locks = defaultdict(asyncio.Lock)
        self._names = (f"worker-{number}" for number in itertools.count(1))
        write_project(project)

    async def run(self, runs, kills, partitions=0):
        """Start at least this many runs of each chain, and more for as long as there are faults to inject."""
        kinds = [*KILLS, *self._rng.choices(list(KILLS), list(KILLS.values()), k=kills - FEWEST_KILLS)]
        kinds += [_PARTITION] * partitions
        self._rng.shuffle(kinds)
        self._temporal = await self._project.temporal()
        self._operator = Operator(self._project, self._temporal, self._seed, self._workers)
        with unreliable_service(self._project.root / "effects.jsonl") as self._service:
            async with asyncio.TaskGroup() as self._group:
                for number in range(self._size):
                    self._group.create_task(self._start_worker(remote=number == 0 and self._network is not None))
                answering = self._group.create_task(self._operator.work())
                faults = self._group.create_task(self._inject_faults(kinds, runs))
                await self._start_runs(faults)
                await self._wait_while(self._in_flight)
                await self._collect()
                answering.cancel()
        return self._evidence

    async def _start_runs(self, faults):
        """Keep runs in flight until the last fault, so that none hits an idle system."""
        for number in itertools.count():
            await self._wait_while(lambda: self._in_flight() >= _RUNS_AT_ONCE and not faults.done())
            if faults.done():
                break
            await self._start_order(number)
            await self._start_rounds(number)
            self._trips.append(self._group.create_task(run_trip(self._project, self._temporal, self._seed, number)))
        # Among the kills, few workers live long enough to see a tool time out.
        for extra in range(_ORDERS_WITH_EVERY_FAILURE):
            await self._start_order(number + extra)

    async def _inject_faults(self, kinds, runs):
        """Inject the faults in order. A targeted one waits for its call while the next ones go ahead."""
        async with asyncio.TaskGroup() as targeted:
            for number, kind in enumerate(kinds, 1):
                delay, draw = self._rng.uniform(0, 0.4), self._rng.random()
                await self._wait_for_progress(runs * number // len(kinds))
                await asyncio.sleep(delay)
                if kind == _PARTITION:
                    targeted.create_task(self._partition(draw))
                elif kind in TARGETED_KILLS:
                    targeted.create_task(self._kill_at(kind))
                elif kind == "one worker":
                    await until(lambda: len(self._workers) >= max(self._size - 1, 2), "the workers")
                    names = [name for name in self._workers if name != self._spared]
                    # The newest worker dies most often, so that the others live long enough to move the runs on.
                    await self._kill(kind, [names[-1 - int(draw**4 * len(names))]])
                else:
                    await self._stop_everything(kind, downtime=draw)
                self._report(f"fault {number} of {len(kinds)} ({kind}), {len(self._evidence.amounts)} runs started")

    async def _wait_for_progress(self, runs):
        """Wait until this many runs have started, and until there has been another call."""
        before = self._progress()
        await self._wait_while(lambda: len(self._evidence.amounts) < runs or self._progress() == before)

    async def _kill(self, kind, names):
        self._evidence.kills.append(Kill(kind, tuple(names), time.time(), self._in_flight()))
        for name in names:
            kill(self._workers.pop(name))
            self._group.create_task(self._start_worker(remote=name == self._remote))
        if "server" in kind:
            self._server.kill()
        async with self._locks["store"]:
            self._evidence.stored |= await asyncio.to_thread(self._store.new_receipts)

    async def _kill_at(self, place):
        async with self._locks[place]:
            while True:
                async with self._caught_call(place) as worker:
                    # Another kill may have come first.
                    if worker in self._workers:
                        return await self._kill(place, [worker])

    async def _stop_everything(self, kind, downtime):
        """Kill the server, all workers or both, and start them again."""
        if kind == "all workers":
            self._operator.may_answer.clear()
            await until(lambda: self._operator.held, "an ask to answer with no worker up")
        # A worker that starts while the server is down exits, by design.
        self._may_start = False
        await until(lambda: not self._starting, "the workers")
        await self._kill(kind, [] if kind == "server" else list(self._workers))
        self._operator.may_answer.set()
        await until(lambda: not self._operator.held, "the answers to be acknowledged")
        await asyncio.sleep(downtime)
        if "server" in kind:
            await asyncio.to_thread(self._server.start)
        self._may_start = True

    async def _partition(self, draw):
        """Cut a worker off just before a side effect. This is repeated until the worker survives it."""
        shortest, longest = _PARTITION_SECONDS
        seconds = shortest + draw * (longest - shortest)
        async with self._locks[_PARTITION]:
            # Half of the calls end at once. The others are still running when Temporal gives them to another worker.
            hold = len(self._evidence.partitions) % 2 * (seconds - 0.5)
            while True:
                worker = self._spared = await until(lambda: self._remote in self._workers and self._remote, "a worker")
                if await self._cut_off(worker, seconds, hold):
                    break
            # The worker gets time to send its stale results, as soon as TCP retransmits them.
            await asyncio.sleep(seconds)
            self._spared = None

    async def _cut_off(self, worker, seconds, hold):
        """Return whether the worker lived through the partition."""
        with ExitStack() as partition:
            async with self._caught_call(f"an effect of {worker}", lambda: worker not in self._workers) as caught:
                if not caught:
                    return False
                self._is_partitioned = True
                partition.callback(setattr, self, "_is_partitioned", False)
                partition.enter_context(self._network.partition())
                started = time.time()
                await asyncio.sleep(hold)
            error = await asyncio.to_thread(self._network.connection_error)
            assert error == "TimeoutError", f"the partition does not drop packets silently: {error or 'connected'}"
            await asyncio.sleep(started + seconds - time.time())
        if worker in self._workers:
            assert self._workers[worker].poll() is None, f"{worker} exited during a partition"
            self._evidence.partitions.append(Partition(worker, started, time.time()))
        return worker in self._workers

    @asynccontextmanager
    async def _caught_call(self, place, give_up=lambda: False):
        """Hold the next call that comes to this place until the block ends, and yield the name of its worker."""
        trap, folder = self._project.root / "traps" / place, self._project.root / "caught"
        trap.touch()
        await self._wait_while(lambda: trap.exists() and not give_up())
        trap.unlink(missing_ok=True)
        if not (caught := next(folder.glob(f"{place}@*"), None)):
            assert give_up(), f"no run makes progress, so no call was caught: {place}"
            yield None
            return
        worker = caught.name.partition("@")[2]
        await until(lambda: worker not in self._starting, worker)
        yield worker
        caught.unlink()

    async def _start_worker(self, *, remote):
        # This polls, because an event could be cleared again before its waiter wakes up.
        while not self._may_start or (remote and self._is_partitioned):
            await asyncio.sleep(0.02)
        self._starting.add(name := next(self._names))
        self._remote = name if remote else self._remote
        project = elsewhere(self._project, name) if self._separate_folders else self._project
        self._workers[name] = await project.spawn(
            self._network.forks if remote else None,
            CHAINWRIGHT_HEARTBEAT_TIMEOUT_SECONDS=str(HEARTBEAT_TIMEOUT_SECONDS),
            WORKER_NAME=name,
            WORLD=str(self._project.root),
            SERVICE=self._service,
        )
        self._starting.remove(name)

    async def _start_rounds(self, number):
        run, amount = f"run-{number}", 100 + number
        places = itertools.product(range(1, ROUNDS + 1), ("task", "model"), ("pay", "note"))
        self._plan_failures(run, [" ".join(map(str, place)) for place in places])
        await retry_while_down(lambda: self._project.client.start("rounds", {"run": run, "amount": amount}, id=run))
        self._evidence.amounts[run] = amount

    async def _start_order(self, number):
        """Start an order. The payments of any ten in a row have every kind of failure."""
        order, amount = f"order-{number}", 100 + number
        self._plan_failures(order, ["task book", "task unbook"])
        if (kind := number % _ORDERS_WITH_EVERY_FAILURE) < len(FAILURES):
            (self._project.root / "planned" / f"{order} task pay").write_text(FAILURES[kind])
        await retry_while_down(lambda: self._project.client.start("order", {"run": order, "amount": amount}, id=order))
        self._evidence.orders.append(order)

    def _plan_failures(self, run, places):
        rng = random.Random(f"{self._seed} {run}")
        for place in places:
            if rng.random() < _FAILURE_SHARE:
                (self._project.root / "planned" / f"{run} {place}").write_text(rng.choice(FAILURES))

    def _progress(self):
        """Return a value that changes with every call and every answer."""
        log = self._project.root / "starts.jsonl"
        return len(self._model.calls), len(self._operator.answers), log.exists() and log.stat().st_size

    def _in_flight(self):
        """Count the runs that have yet to make their last call."""
        return len(self._evidence.amounts) - len(self._model.finished_runs)

    async def _wait_while(self, condition):
        """Wait while the condition holds, unless no run makes progress any more."""
        progress, since = None, 0
        while condition():
            if progress != (now := self._progress()):
                progress, since = now, time.monotonic()
            elif time.monotonic() - since > TEST_WAIT_SECONDS * 2:
                return
            await asyncio.sleep(0.03)

    async def _collect(self):
        evidence, client = self._evidence, self._project.client
        async with asyncio.timeout(TEST_WAIT_SECONDS * 3):
            evidence.trips = await asyncio.gather(*self._trips)
        runs = [*evidence.amounts, *evidence.orders, *(trip.id for trip in evidence.trips)]
        with suppress(TimeoutError):
            async with asyncio.timeout(TEST_WAIT_SECONDS * 3):
                for run in reversed(runs):
                    with suppress(RunNotFoundError, RefusedError):
                        record = await retry_while_down(lambda run=run: client.result(run))
                        if record.status == "FAILED" and not run.startswith("trip"):
                            # Retry as a user would. If that is accepted, it pays for a booking that was undone.
                            await client.retry(run)
                            await client.result(run)
        # A branch has its asks in a record of its own.
        for run in dict.fromkeys([*runs, *(answer.run for answer in self._operator.answers)]):
            with suppress(RunNotFoundError):
                record, histories = await client.status(run), await self._project.histories(run)
                evidence.endings[run] = RunEnding(
                    " ".join(filter(None, (record.status, record.error, record.notice))),
                    record.output,
                    record.usage.repeated_calls,
                    {ask.id: ask.outcome for ask in record.approvals},
                    len(histories),
                    count_call_paths(histories),
                )
        evidence.stored |= self._store.new_receipts()
        evidence.starts = [*read_calls(self._project.root / "starts.jsonl"), *self._model.calls]
        evidence.effects = read_calls(self._project.root / "effects.jsonl")
        evidence.failures = {file.name: file.read_text() for file in (self._project.root / "failures").iterdir()}
        evidence.answers = self._operator.answers

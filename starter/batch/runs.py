"""One line's run: starting it unless an earlier try of the batch did, and waiting for its end."""

import asyncio
import logging
import re
import sqlite3
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from ...activities.handlers import HANDLERS
from ...activities.resume import ResumeRules
from ...runtime.project import Project
from ...runtime.settings import load_settings
from ...runtime.store.journal import Journal
from ...runtime.temporal.client import summary_of
from ...schemas import limits
from ...schemas.budget import Budget, with_overrides
from ...schemas.contracts import RunSummary
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.formats.policy import FILE_NAME as POLICY_FILE
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ...schemas.simulation import AdapterSpec
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.stored import JournalEntry, RunConfig
from ...schemas.values import ValueType
from ..connection import Connection
from ..runs.checks import request_digest
from ..runs.history import gave_up, rerun_id
from ..runs.reader import RunReader
from ..runs.record import RecordBuilder
from ..runs.retry import retry
from ..runs.start import CompiledDefinition, open_runs
from .versions import Versions

_LOOK_SECONDS = 3
_LONGEST_LOOK_SECONDS = 15
_PAGE = 500

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class Terms:
    """What every line is run with."""

    prepared: CompiledDefinition
    input_type: ValueType | None = None
    vars: dict[str, str] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    """Each line's own."""
    adapter: AdapterSpec | None = None


class LineRuns:
    def __init__(self, project: Project, terms: Terms) -> None:
        settings = load_settings(project)
        self.terms = terms
        self.is_kerf = isinstance(plan := terms.prepared.definition, Plan) and plan.origin == "kerf"
        self._link = Connection(project, settings, check_worker_once=True)
        self._lookout, self._launcher = open_runs(project, settings, self._link)
        self._model = settings.model
        self._announced: set[str] = set()
        self._durations: deque[float] = deque([0], maxlen=9)

    @property
    def lookout(self) -> RunReader:
        return self._lookout

    @cached_property
    def versions(self) -> Versions:
        return Versions(self._lookout.values, self.terms.prepared.definition, self._model, self.terms.adapter)

    @property
    def _patience(self) -> float:
        """Looking at lines that are slow because the machine is busy would make them slower still."""
        return min(max(2 * statistics.median_high(self._durations), _LOOK_SECONDS), _LONGEST_LOOK_SECONDS)

    async def start(self, run_id: str, given: Any, share: Budget) -> None:
        terms, budget = self.terms, with_overrides(self.terms.budget, share)
        await self._launcher.start(
            terms.prepared, given, input_type=terms.input_type, vars=terms.vars, id=run_id, budget=budget
        )

    async def retry(self, run_id: str, share: Budget) -> None:
        with self._link.translate_errors():
            await retry(self._lookout, self._launcher, run_id, with_overrides(self.terms.budget, share))

    async def earlier(self, batch_id: str) -> AsyncIterator[tuple[str, RunSummary]]:
        """The runs that earlier tries of the batch started, also for lines that its input no longer has."""
        # Only the part of the id that needs no escaping goes into the query.
        prefix = re.split(r"[^A-Za-z0-9 ._-]", f"{batch_id}.")[0]
        ours = []
        async for run_id, summary in self._listed(prefix):
            if is_of_batch(run_id, batch_id):
                ours += [run_id] if self.is_kerf else []
                yield run_id, summary
        reruns = {run_id: summary async for run_id, summary in self._listed("rerun-")} if ours else {}
        for run_id in ours:
            while (run_id := rerun_id(run_id)) in reruns:
                yield run_id, reruns[run_id]

    async def _listed(self, prefix: str) -> AsyncIterator[tuple[str, RunSummary]]:
        condition = "ExecutionStatus != 'ContinuedAsNew'" + (
            f" AND WorkflowId STARTS_WITH '{prefix}'" if prefix else ""
        )
        async for run, summary in self._lookout.list(condition, _PAGE):
            yield run.id, summary

    async def latest(self, name: str, on_run: Callable[[str, RunSummary], None]) -> tuple[str, RunSummary | None]:
        """The run that stands for a line now, with no summary if it is yet to be started. `on_run` sees each found."""
        run_id, summary = name, await self._summary(name)
        while summary:
            on_run(run_id, summary)
            no_answer, is_stale = await self._gave_up(summary), await self._is_stale(summary)
            if not (no_answer or is_stale or _fell_short(summary)):
                break
            later = await self._summary(following := successor(run_id, gave_up=no_answer))
            if no_answer and not later and (made := await self._side_effects(summary)):
                self._announce(
                    f"lines that ended with a fallback's error are not run again, since that would repeat {made}; "
                    "register the tool with idempotent=True if that is harmless, or use `chainwright flagged --rerun`"
                )
                break
            if not (later or no_answer or is_stale or await self._can_begin_anew(run_id, summary)):
                break
            if is_stale and not later:
                self._announce("the adapter has changed, so the rows that it had computed are computed again")
            run_id, summary = following, later
        if summary and (change := await self.versions.change(summary)):
            self._announce(
                f"{change}, and lines that have completed, are under way or have had a side effect keep it as it was; "
                "to run them all with the change, choose a new --id"
            )
        return run_id, summary

    async def ending(self, run_id: str, on_look: Callable[[RunRecord], None]) -> RunSummary:
        """A line that completes in the usual time costs one request. The others are looked at now and then."""
        handle = (await self._link.client()).get_workflow_handle(run_id, result_type=RunSummary)
        began = time.monotonic()
        with suppress(TimeoutError, WorkflowFailureError, RPCError):
            summary = await asyncio.wait_for(handle.result(), self._patience)
            self._durations.append(time.monotonic() - began)
            return summary
        reader, waiting, has_waited = RecordBuilder(), False, False
        while True:
            interval = _LONGEST_LOOK_SECONDS if waiting else self._patience
            async with aclosing(self._lookout.follow(run_id, interval, builder=reader)) as looks:
                async for sighting, record in looks:
                    if record.status.finished:
                        self._durations.extend([] if has_waited else [time.monotonic() - began])
                        return sighting.summary
                    on_look(record)
                    if waiting != (record.status is Status.WAITING_APPROVAL):
                        waiting, has_waited = not waiting, True
                        break

    async def record(self, run_id: str) -> RunRecord:
        with self._link.translate_errors():
            return (await self._lookout.read(run_id))[1]

    async def entries(self, summary: RunSummary) -> list[JournalEntry]:
        journal = Journal(self._lookout.values)
        return [entry for _, entry in await journal.entries(summary.journal)] if summary.journal else []

    async def _summary(self, run_id: str) -> RunSummary | None:
        with suppress(RunNotFoundError), self._link.translate_errors():
            return summary_of(await self._lookout.describe(run_id))
        return None

    async def _gave_up(self, summary: RunSummary) -> bool:
        """An outage of the model completes kerf's lines, with an error for a result."""
        if not (self.is_kerf and summary.status is Status.COMPLETED and summary.output):
            return False
        return gave_up((await self._lookout.values.load(summary.output)).as_json())

    async def _is_stale(self, summary: RunSummary) -> bool:
        """Whether a sweep's row is of an older adapter, and costs only computing time to make again."""
        if summary.simulation is None or summary.status is Status.BLOCKED or not await self.versions.change(summary):
            return False
        order = await self._lookout.values.load_record(AcceptedRequest, summary.simulation.order)
        return not order.acts_on_the_world

    async def _can_begin_anew(self, run_id: str, summary: RunSummary) -> bool:
        """Only where that repeats no side effect, and puts nothing to a person who has refused it."""
        kind = summary.failure and summary.failure.kind
        is_blocked = summary.status is Status.BLOCKED
        if summary.simulation:
            # A task that has a side effect asks before each run.
            return not (is_blocked and (await self.record(run_id)).approvals)
        if kind == "setup" and summary.pin is None:
            return True
        if not ((is_blocked or kind in ("task", "chain")) and summary.failure and summary.pin and summary.journal):
            return False
        pin = await self._lookout.values.load_record(RunConfig, summary.pin)
        # The edit may be the mend, and a retry would not see it.
        new_policy = POLICY_FILE in summary.failure.message and pin.policy != self.terms.prepared.policy
        if not (new_policy or (not is_blocked and await self.versions.change(summary))):
            return False
        asks = [entry.ask for entry in await self.entries(summary) if entry.ask]
        return not (any(ask.outcome in ("rejected", "expired") for ask in asks) or await self._side_effects(summary))

    async def _side_effects(self, summary: RunSummary) -> str | None:
        values = self._lookout.values
        pin = await values.load_record(RunConfig, summary.pin or "")
        return await ResumeRules(values, HANDLERS).side_effects(pin, await self.entries(summary))

    def _announce(self, warning: str) -> None:
        if warning not in self._announced:
            self._announced.add(warning)
            _log.warning("warning: %s", warning)


def _fell_short(summary: RunSummary) -> bool:
    return summary.status.finished and summary.status is not Status.COMPLETED


_DIGEST_CHARS = 20


class RunNames:
    def __init__(self, batch_id: str, shared: Any) -> None:
        """`shared` is what all the lines are run with, as JSON data."""
        if not batch_id.strip() or not batch_id.isprintable() or len(batch_id.encode()) > limits.BATCH_ID_BYTES:
            raise RefusedError(f"a batch's id is printable text of 1 to {limits.BATCH_ID_BYTES} bytes")
        self.batch_id, self._shared = batch_id, request_digest(shared)
        # A database with no name moves to a temporary file as it grows, so memory does not.
        self._counts = sqlite3.connect("")
        self._counts.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")

    def next(self, given: Any) -> str:
        """Equal lines each have a run of their own."""
        digest = request_digest(self._shared, given)[:_DIGEST_CHARS]
        times = 1 + sum(n for (n,) in self._counts.execute("SELECT times FROM seen WHERE digest = ?", (digest,)))
        self._counts.execute("REPLACE INTO seen VALUES (?, ?)", (digest, times))
        return f"{self.batch_id}.{digest}" + (f"-{times}" if times > 1 else "")

    def close(self) -> None:
        self._counts.close()


def is_of_batch(run_id: str, batch_id: str) -> bool:
    """Whether it is the id of a line's run, and not of a callee or of another batch whose id begins alike."""
    return bool(re.fullmatch(rf"{re.escape(batch_id)}\.[0-9a-f]{{{_DIGEST_CHARS}}}(-[0-9]+)?(\.try[0-9]+)?", run_id))


def successor(run_id: str, *, gave_up: bool) -> str:
    """For a line whose run cannot go on. After a fallback, it is the run that `flagged --rerun` would start too."""
    if gave_up or re.fullmatch(r"rerun-[0-9a-f]+", run_id):
        return rerun_id(run_id)
    stem, _, tries = run_id.rpartition(".try")
    return f"{stem}.try{int(tries) + 1}" if stem and re.fullmatch("[0-9]+", tries) else f"{run_id}.try2"

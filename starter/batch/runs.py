"""Finds, starts and waits for the run of one line of a batch.

A line's run id is derived from its content, not its position. Lines can therefore be added, removed and sorted between
two invocations of a batch, and an edited line counts as a new one.
"""

import asyncio
import logging
import re
import sqlite3
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

from cachetools import LRUCache
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from ...activities.handlers import HANDLERS
from ...activities.resume import ResumeRules
from ...compiler.chain.resolve import PinError, choose_models, with_model_vars
from ...runtime.project import Project
from ...runtime.settings import load_settings
from ...runtime.store.journal import Journal
from ...runtime.store.values import Values
from ...runtime.temporal.client import summary_of
from ...schemas import limits
from ...schemas.budget import Budget, with_overrides
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.formats.policy import FILE_NAME as POLICY_FILE
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import Plan, Task
from ...schemas.record import RunRecord, Status
from ...schemas.simulation import AdapterSpec
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.stored import ChildConfig, JournalEntry, ModelChoice, RunConfig
from ...schemas.summary import RunSummary
from ...schemas.values import ValueType
from ..connection import Connection
from ..runs.checks import request_digest
from ..runs.history import gave_up, rerun_id
from ..runs.record import RecordBuilder
from ..runs.retry import retry
from ..runs.start import CompiledDefinition, open_runs
from ..runs.waits import waits_long

_MIN_POLL_SECONDS = 3
_MAX_POLL_SECONDS = 15
_PAGE_SIZE = 500
_DIGEST_CHARS = 20
_CACHED_PINS = 64

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class LineConfig:
    """What every line of a batch is run with."""

    compiled: CompiledDefinition
    input_type: ValueType | None = None
    vars: dict[str, str] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    """The budget of each single line."""
    adapter: AdapterSpec | None = None
    labels: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    """A default model in place of the project's."""


class LineIds:
    """Derives each line's run id from its input and from `shared`, the JSON data that all lines have in common."""

    def __init__(self, batch_id: str, shared: Any) -> None:
        if not batch_id.strip() or not batch_id.isprintable() or len(batch_id.encode()) > limits.BATCH_ID_BYTES:
            raise RefusedError(f"a batch's id is printable text of 1 to {limits.BATCH_ID_BYTES} bytes")
        self.batch_id, self._shared = batch_id, request_digest(shared)
        # SQLite spills an unnamed database to a temporary file, so memory does not grow with the batch.
        self._counts = sqlite3.connect("")
        self._counts.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")

    def next(self, given: Any) -> str:
        """Return the run id for the next line. Repeats of an input are numbered, so that each has its own run."""
        digest = request_digest(self._shared, given)[:_DIGEST_CHARS]
        times = 1 + sum(n for (n,) in self._counts.execute("SELECT times FROM seen WHERE digest = ?", (digest,)))
        self._counts.execute("REPLACE INTO seen VALUES (?, ?)", (digest, times))
        return f"{self.batch_id}.{digest}" + (f"-{times}" if times > 1 else "")

    def close(self) -> None:
        self._counts.close()


class LineRuns:
    """The Temporal client side of a batch."""

    def __init__(self, project: Project, config: LineConfig) -> None:
        self.config = config
        self.is_kerf = isinstance(plan := config.compiled.definition, Plan) and plan.origin == "kerf"
        self._settings = load_settings(project)
        # Checking that the embedded worker is up to date takes longer than starting a run.
        self._connection = Connection(project, self._settings, check_worker_once=True)
        if config.model:
            self._settings = self._settings.model_copy(update={"model": config.model})
        self.reader, self._starter = open_runs(project, self._settings, self._connection)
        self._warnings: set[str] = set()
        self._recent_seconds: deque[float] = deque([0], maxlen=9)

    @cached_property
    def versions(self) -> "RunVersions":
        config = self.config
        return RunVersions(self.reader.values, config.compiled.definition, self._settings.model, config.adapter)

    async def start(self, run_id: str, given: Any, share: Budget) -> None:
        config, budget = self.config, with_overrides(self.config.budget, share)
        options = {"input_type": config.input_type, "vars": config.vars, "labels": config.labels}
        await self._starter.start(config.compiled, given, id=run_id, budget=budget, **options)

    async def retry(self, run_id: str, share: Budget) -> None:
        await retry(self.reader, self._starter, run_id, with_overrides(self.config.budget, share))

    async def wait(self, run_id: str, on_poll: Callable[[RunRecord], None]) -> RunSummary:
        """Wait for a run to end. One that completes in the usual time costs a single request; others are polled."""
        handle = (await self._connection.client()).get_workflow_handle(run_id, result_type=RunSummary)
        started = time.monotonic()
        with suppress(TimeoutError, WorkflowFailureError, RPCError):
            summary = await asyncio.wait_for(handle.result(), self._poll_seconds())
            self._recent_seconds.append(time.monotonic() - started)
            return summary
        builder, is_waiting, has_waited = RecordBuilder(), False, False
        while True:
            interval = _MAX_POLL_SECONDS if is_waiting else self._poll_seconds()
            async with aclosing(self.reader.follow(run_id, interval, builder=builder)) as polls:
                async for snapshot, record in polls:
                    if record.status.finished:
                        if not has_waited:
                            self._recent_seconds.append(time.monotonic() - started)
                        return snapshot.summary
                    on_poll(record)
                    if is_waiting != waits_long(record):
                        is_waiting, has_waited = not is_waiting, True
                        break

    async def record(self, run_id: str) -> RunRecord:
        with self._connection.translate_errors():
            return (await self.reader.read(run_id))[1]

    async def journal(self, summary: RunSummary) -> list[JournalEntry]:
        journal = Journal(self.reader.values)
        return [entry for _, entry in await journal.entries(summary.journal)] if summary.journal else []

    async def list_earlier(self, batch_id: str) -> AsyncIterator[tuple[str, RunSummary]]:
        """Yield the runs of earlier invocations of the batch, including those of lines that have since been removed."""
        # Only the part of the id that needs no escaping goes into the query.
        prefix = re.split(r"[^A-Za-z0-9 ._-]", f"{batch_id}.")[0]
        # The prefix also matches child workflows, and other batches whose id starts alike.
        line_id = re.compile(rf"{re.escape(batch_id)}\.[0-9a-f]{{{_DIGEST_CHARS}}}(-[0-9]+)?(\.try[0-9]+)?")
        kerf_runs = []
        async for run_id, summary in self._list(prefix):
            if line_id.fullmatch(run_id):
                kerf_runs += [run_id] if self.is_kerf else []
                yield run_id, summary
        reruns = {run_id: summary async for run_id, summary in self._list("rerun-")} if kerf_runs else {}
        for run_id in kerf_runs:
            while (run_id := rerun_id(run_id)) in reruns:
                yield run_id, reruns[run_id]

    async def find_current(
        self, line_id: str, on_found: Callable[[str, RunSummary], None]
    ) -> tuple[str, RunSummary | None]:
        """Return the id of the run that now represents a line, and its summary unless it has yet to be started.

        A run that cannot simply be retried is replaced by one with a new id, so this follows a chain of replacements.
        `on_found` is called for every run in that chain.
        """
        run_id, summary = line_id, await self.find(line_id)
        while summary:
            on_found(run_id, summary)
            fell_back, is_stale = await self._fell_back(summary), await self._is_stale(summary)
            failed = summary.status.finished and summary.status is not Status.COMPLETED
            if not (fell_back or is_stale or failed) or not await self.may_run_again(summary):
                break
            next_id = _replacement_id(run_id, fell_back=fell_back)
            if (replacement := await self.find(next_id)) is None:
                if fell_back and (effects := await self._side_effects(summary)):
                    self._warn_once(
                        f"lines that ended with a fallback's error are not run again, since that would repeat {effects}"
                        "; register the tool with idempotent=True if that is harmless, or use `chainwright flagged "
                        "--rerun`"
                    )
                    break
                if is_stale:
                    self._warn_once("the adapter has changed, so the rows that it had computed are computed again")
                elif not (fell_back or await self._should_replace(run_id, summary)):
                    break
            run_id, summary = next_id, replacement
        if summary and (change := await self.versions.describe_change(summary)):
            self._warn_once(
                f"{change}, and lines that have completed, are under way or have had a side effect keep it as it was; "
                "to run them all with the change, choose a new --id"
            )
        return run_id, summary

    async def may_run_again(self, summary: RunSummary) -> bool:
        """Return whether a line whose run has ended without a result gets another go. In a batch, each does."""
        return True

    async def _fell_back(self, summary: RunSummary) -> bool:
        """Return whether a kerf run completed with an error as its result, as it does during a model outage."""
        if not (self.is_kerf and summary.status is Status.COMPLETED and summary.output):
            return False
        return gave_up((await self.reader.values.load(summary.output)).as_json())

    async def _is_stale(self, summary: RunSummary) -> bool:
        """Return whether a simulation ran on an older adapter, and costs only computing time to repeat."""
        if not summary.simulation or summary.status is Status.BLOCKED:
            return False
        request = await self.reader.values.load_record(AcceptedRequest, summary.simulation.order)
        was, now = request.adapter, self.config.adapter
        if was and now:
            # Only reports show these two, and a release may reword those of a built-in adapter.
            was = was.replace(description=now.description, units=now.units)
        return was != now and not request.has_side_effects

    async def _should_replace(self, run_id: str, summary: RunSummary) -> bool:
        """Return whether an unsuccessful run should start over.

        That must not repeat a side effect, or ask again for an approval that was rejected.
        """
        kind = summary.failure and summary.failure.kind
        is_blocked = summary.status is Status.BLOCKED
        if summary.simulation:
            # A simulation with a side effect asks for approval before every run.
            return not (is_blocked and (await self.record(run_id)).approvals)
        if kind == "setup" and summary.pin is None:
            return True
        if not ((is_blocked or kind in ("task", "chain")) and summary.failure and summary.pin and summary.journal):
            return False
        # An edit since then may be the fix, and a retry would still use the pinned version.
        pin = await self.reader.values.load_record(RunConfig, summary.pin)
        has_new_policy = POLICY_FILE in summary.failure.message and pin.policy != self.config.compiled.policy
        if not (has_new_policy or (not is_blocked and await self.versions.describe_change(summary))):
            return False
        asks = [entry.ask for entry in await self.journal(summary) if entry.ask]
        return not (any(ask.outcome in ("rejected", "expired") for ask in asks) or await self._side_effects(summary))

    async def _side_effects(self, summary: RunSummary) -> str | None:
        pin = await self.reader.values.load_record(RunConfig, summary.pin or "")
        return await ResumeRules(self.reader.values, HANDLERS).side_effects(pin, await self.journal(summary))

    async def find(self, run_id: str) -> RunSummary | None:
        with suppress(RunNotFoundError), self._connection.translate_errors():
            return summary_of(await self.reader.describe(run_id))
        return None

    async def _list(self, prefix: str) -> AsyncIterator[tuple[str, RunSummary]]:
        query = "ExecutionStatus != 'ContinuedAsNew'" + (f" AND WorkflowId STARTS_WITH '{prefix}'" if prefix else "")
        async for run, summary in self.reader.list(query, _PAGE_SIZE):
            yield run.id, summary

    def _poll_seconds(self) -> float:
        """Return twice a line's usual time. Polling lines that are slow on a busy machine would slow them further."""
        return min(max(2 * statistics.median_high(self._recent_seconds), _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            _log.warning("warning: %s", warning)


def _replacement_id(run_id: str, *, fell_back: bool) -> str:
    """Return the id of the run that replaces this one. After a fallback, `flagged --rerun` uses the same id."""
    if fell_back or re.fullmatch(r"rerun-[0-9a-f]+", run_id):
        return rerun_id(run_id)
    stem, _, tries = run_id.rpartition(".try")
    return f"{stem}.try{int(tries) + 1}" if stem and re.fullmatch("[0-9]+", tries) else f"{run_id}.try2"


class _PinnedVersion(NamedTuple):
    pin: RunConfig
    plan: Plan
    default_model: str | None
    change: str | None


class RunVersions:
    """Compares runs with what a line would use now. `model` is the default model, if the client knows it."""

    def __init__(
        self, values: Values, definition: Plan | SimulationRequest, model: str | None, adapter: AdapterSpec | None
    ) -> None:
        self._values, self._definition, self._model, self._adapter = values, definition, model, adapter
        self._pins: LRUCache[str, _PinnedVersion] = LRUCache(_CACHED_PINS)

    async def describe_change(self, summary: RunSummary) -> str | None:
        """Return what has changed since this run started, or `None` if nothing has."""
        if summary.simulation:
            request = await self._values.load_record(AcceptedRequest, summary.simulation.order)
            return "the adapter has changed" if request.adapter != self._adapter else None
        return (await self._load(summary.pin)).change if summary.pin else None

    async def models_used(self, summary: RunSummary, entries: Sequence[JournalEntry]) -> str | None:
        """Return the models of the tasks that called one. A task's candidate models are joined by "or"."""
        if summary.pin is None:
            return None
        pin, plan, default_model, _ = await self._load(summary.pin)
        tasks, names = {task.id: task for task in plan.tasks}, []
        for entry in entries:
            if not (entry.usage.model_calls and (task := tasks.get(entry.task or ""))):
                continue
            if task.id in pin.choices:
                names.append(_model_names(pin.choices[task.id], task, requests=entry.usage.model_calls))
            else:
                names += _candidate_models(plan.callees.values(), pin, pin.vars, default_model)
        return ", ".join(dict.fromkeys(names)) or None

    async def _load(self, digest: str) -> _PinnedVersion:
        if digest not in self._pins:
            pin = await self._values.load_record(RunConfig, digest)
            plan = await self._values.load_record(Plan, pin.plan)
            if pin.library:
                model = (await self._values.load_record(ChildConfig, pin.library)).model
            elif "default_model" in pin.defaulted_vars:
                model = f"{pin.vars['default_provider']}/{pin.vars['default_model']}"
            else:
                model = None
            self._pins[digest] = _PinnedVersion(pin, plan, model, self._compare(pin, plan, model))
        return self._pins[digest]

    def _compare(self, pin: RunConfig, plan: Plan, model: str | None) -> str | None:
        if not isinstance(self._definition, Plan) or plan.replace(debug=self._definition.debug) != self._definition:
            return "the workflow has been edited"
        if model is None or self._model is None:
            return None
        plans = (plan, *plan.callees.values())
        before, now = (
            _candidate_models(plans, pin, with_model_vars(pin.given_vars, each), each) for each in (model, self._model)
        )
        return f"the model has changed from {model} to {self._model}" if before != now else None


def _candidate_models(
    plans: Iterable[Plan], pin: RunConfig, variables: Mapping[str, str], default_model: str | None
) -> list[str]:
    pin, names = pin.replace(vars=variables), []
    for plan in plans:
        # A child workflow's models may depend on vars that only its parent supplies.
        with suppress(PinError):
            choices = choose_models(plan, HANDLERS, pin, datetime.now(UTC), default_model, lambda _: None)
            names += [_model_names(choices[task.id], task) for task in plan.tasks if task.id in choices]
    return names


def _model_names(choice: ModelChoice, task: Task, requests: int | None = None) -> str:
    """Name a task's models. Its fallback model is included unless the number of `requests` rules that out."""
    retry = task.model.retry
    fell_back = (
        retry.fallback_model and retry.fallback_after > 0 and (requests is None or requests > retry.fallback_after)
    )
    models = dict.fromkeys((*choice.models, *([retry.fallback_model] if fell_back else [])))
    return " or ".join(f"{provider}/{model}" for model in models for provider in choice.providers)

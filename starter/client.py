"""The Python client."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from temporalio.service import RPCError, RPCStatusCode

from ..runtime.project import Project
from ..runtime.settings import load_settings
from ..runtime.temporal.client import RPC_TIMEOUT
from ..schemas.asks import AnswerAction
from ..schemas.budget import Budget
from ..schemas.contracts import SIMULATION_WORKFLOW
from ..schemas.errors import RefusedError
from ..schemas.evidence import Evidence
from ..schemas.record import Ask, Receipt, RunListing, RunRecord
from ..schemas.simulation import MeasurementSource
from ..schemas.values import ValueType
from .connection import Connection
from .definitions import ChainSource
from .evidence import load_evidence, with_chain_outcome
from .running_usage import with_running_children
from .runs import asks as inbox
from .runs import fork, retry
from .runs.reader import RunReader
from .runs.record import RecordBuilder
from .runs.start import RunStarter

_WATCH_SECONDS = 0.25
_WAIT_SECONDS = 3
_LONGEST_WAIT_SECONDS = 12
_ASKS_AT_ONCE = 12
_LISTED = (
    f"ExecutionStatus != 'ContinuedAsNew' AND (ParentWorkflowId IS NULL OR WorkflowType = '{SIMULATION_WORKFLOW}')"
)

_log = logging.getLogger("chainwright")


class Client:
    """Starts, follows, answers and stops a project's runs.

    `project` is a folder in the project, by default the working directory. The client uses the cluster in
    `TEMPORAL_ADDRESS`, or else starts the project's embedded server. It connects on first use, needs no closing, and
    belongs to one event loop. Warnings go to the `chainwright` logger.
    """

    def __init__(self, project: str | os.PathLike[str] | None = None) -> None:
        if project is not None and not Path(project).is_dir():
            raise RefusedError(f"the project folder {project} does not exist")
        self._project = Project.find(None if project is None else Path(project))
        self._settings = load_settings(self._project)
        self._link = Connection(self._project, self._settings, _log.info)
        self._lookout = RunReader(self._project, self._settings, self._link)
        self._launcher = RunStarter(self._project, self._settings, self._lookout)

    async def start(
        self,
        chain: ChainSource,
        input: Any = "",  # noqa: A002 - the chain format's own word
        *,
        input_type: ValueType | None = None,
        vars: Mapping[str, str] | None = None,  # noqa: A002
        id: str | None = None,  # noqa: A002
        strict: bool = False,
        continues: str | None = None,
        measurements: MeasurementSource | None = None,
        budget: Budget | None = None,
    ) -> str:
        """Start a run and return its id.

        `chain` is a name in `workflows/`, a file, or the definition itself. The input's type follows its value unless
        `input_type` is given. With `continues`, the id of a run whose result is a conversation, the input is the user's
        next message in it. Starting again with the same `id` and input returns the same run; with other input it raises
        `RefusedError`. Mistakes in the chain or the policy raise `InvalidChainError`, as do warnings under `strict`.
        The limits of `budget` replace those in the settings.

        For a simulation task, the input is an object that overrides its `inputs`, and `measurements` is a CSV file,
        or a `MeasurementFile` that also names its columns, units or span.
        """
        prepared = await self._launcher.prepare(chain, strict=strict)
        options = {"input_type": input_type, "vars": vars, "id": id, "budget": budget}
        return await self._launcher.start(prepared, input, continues=continues, measurements=measurements, **options)

    async def retry(self, run_id: str, *, budget: Budget | None = None) -> None:
        """Go on with a run that failed, was cancelled or reached its budget, or whose `map` collected errors.

        It keeps its id, its pinned chain and all that succeeded. The limits of `budget` replace the run's, and count
        what it has used so far. Raises `RefusedError` if going on could only end in the same way.
        """
        with self._link.reporting():
            await retry.retry(self._lookout, self._launcher, run_id, budget or Budget())

    async def fork(
        self,
        run_id: str,
        start: str,
        *,
        chain: ChainSource | None = None,
        vars: Mapping[str, str] | None = None,  # noqa: A002
        id: str | None = None,  # noqa: A002
        budget: Budget | None = None,
    ) -> str:
        """Start a new run with the variables and counters that an ended one had before a visit, and return its id.

        `start` is `TASK` for the last visit to it, or `TASK:2` for the second. The chain is read again from its file,
        unless `chain` names another, and `vars` are laid over the old run's.
        """
        options = {"chain": chain, "given": vars or {}, "new_id": id, "budget": budget}
        with self._link.reporting():
            return await fork.fork(self._project, self._lookout, self._launcher, run_id, start, **options)

    async def status(self, run_id: str) -> RunRecord:
        """The run as it is now. This needs no worker."""
        with self._link.reporting():
            _, record = await self._lookout.look(run_id, RecordBuilder())
            return await with_running_children(self._lookout, record)

    async def result(self, run_id: str) -> RunRecord:
        """Wait for the run to end, however it ends: look at the record's `status`."""
        async for record in self._changes(run_id, _WAIT_SECONDS, _LONGEST_WAIT_SECONDS):
            if record.status.finished:
                return record
            if record.notice:
                _log.warning("run %s: %s", run_id, record.notice)
        raise AssertionError("unreachable")

    def watch(self, run_id: str) -> AsyncIterator[RunRecord]:
        """The run's record now and whenever it changes, ending with the finished one."""
        return self._changes(run_id, _WATCH_SECONDS)

    async def cancel(self, run_id: str) -> None:
        """Ask an unfinished run to stop, and to kill its call in flight. `result` waits until it has."""
        with self._link.reporting():
            await self._lookout.describe(run_id)
            try:
                await (await self._link.active_client()).get_workflow_handle(run_id).cancel(rpc_timeout=RPC_TIMEOUT)
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise

    async def runs(self, *, limit: int = 20) -> list[RunListing]:
        """Unfinished runs, then those that ended most recently. The callees of `call` and `map` are left out."""
        found: list[RunListing] = []
        async with aclosing(self._lookout.list(_LISTED, min(max(limit, 1), 1_000))) as runs:
            async for run, _ in runs:
                if len(found) >= limit:
                    break
                found.append(run)
        return found

    async def approvals(self) -> list[Ask]:
        """The open asks of all runs, oldest first. This needs no worker."""
        return await inbox.open_asks(self._lookout)

    async def ask(self, ask_id: str) -> Ask:
        """One ask, open or closed."""
        return await inbox.find_ask(self._lookout, ask_id, RecordBuilder())

    async def answer(
        self, ask_id: str, action: AnswerAction, *, by: str = "", reason: str = "", value: Any = None, digest: str = ""
    ) -> Receipt:
        """Answer an ask, and say what really became of the answer.

        `value` is the edit for `approve`, the answer for `answer`, or the result for `done`. With `digest`, the answer
        counts only if the ask is about exactly what that digest was shown with.
        """
        fields = {"action": action, "by": by, "reason": reason, "value": value, "digest": digest}
        return await inbox.answer(self._lookout, ask_id, fields)

    async def evidence(self, run_id: str) -> Evidence:
        """A simulation task's rounds, checks and approvals so far. For a chain, those of the last task that it ran."""
        with self._link.reporting():
            sighting, record = await self._lookout.look(run_id, RecordBuilder())
        if progress := sighting.summary.simulation:
            return await load_evidence(self._lookout.values, record, progress)
        for child in filter(None, (sighting.summary.child, *(step.child for step in reversed(record.steps)))):
            # A callee may have run none.
            with suppress(RefusedError):
                return with_chain_outcome(await self.evidence(child), record)
        raise RefusedError(f'"{run_id}" is not a simulation task and has run none; `chainwright status` shows it')

    async def _changes(self, run_id: str, interval: float, longest: float = 0) -> AsyncIterator[RunRecord]:
        shown = None
        async for _, record in self._lookout.follow(run_id, RecordBuilder(), interval, longest=longest):
            asks = [(ask.id, len(ask.answers), ask.outcome) for ask in record.approvals[-_ASKS_AT_ONCE:]]
            progress = (
                record.status,
                record.task,
                record.notice,
                len(record.steps),
                record.warnings,
                asks,
                record.refusals,
                record.progress,
            )
            if progress != shown:
                shown = progress
                yield record

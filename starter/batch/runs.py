"""One line's run: starting it unless an earlier try of the batch did, and waiting for its end."""

import asyncio
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from temporalio.client import Client as Temporal
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from ...runtime.journal import Journal
from ...runtime.project import Project
from ...runtime.settings import load_settings
from ...runtime.summaries import summary_of
from ...schemas.budget import Budget
from ...schemas.contracts import Failure, Summary
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.pin import Pin
from ...schemas.plan import Plan
from ...schemas.policy import FILE_NAME as POLICY_FILE
from ...schemas.record import RunRecord, Status
from ...schemas.values import ValueType
from ..launcher import Launcher, Prepared
from ..link import Link
from ..lookout import Lookout
from ..past_runs import gave_up
from ..records import RecordReader
from ..redoing import retry
from ..side_effects import side_effects
from .names import successor

_LOOK_SECONDS = 3
_LONGEST_LOOK_SECONDS = 15

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class Terms:
    """What every line is run with."""

    prepared: Prepared
    input_type: ValueType | None = None
    vars: dict[str, str] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)


class _SteadyLink(Link):
    """Asks only once whether the embedded worker is current, which takes longer than to start a run."""

    _asked = False

    async def client(self, *, starting: bool = False) -> Temporal:
        first, self._asked = not self._asked, True
        return await super().client(starting=first)


class LineRuns:
    def __init__(self, project: Project, terms: Terms) -> None:
        settings = load_settings(project)
        self.terms = terms
        self.is_kerf = isinstance(plan := terms.prepared.definition, Plan) and plan.origin == "kerf"
        self._link = _SteadyLink(project, settings, _log.info)
        self._lookout = Lookout(project, settings, self._link)
        self._launcher = Launcher(project, settings, self._lookout)
        self._outdated: dict[str, bool] = {}
        self._warned_of_edit = False
        self._durations: deque[float] = deque([0], maxlen=9)

    @property
    def lookout(self) -> Lookout:
        return self._lookout

    @property
    def _patience(self) -> float:
        """Looking at lines that are slow because the machine is busy would make them slower still."""
        return min(max(2 * statistics.median_high(self._durations), _LOOK_SECONDS), _LONGEST_LOOK_SECONDS)

    async def start(self, run_id: str, given: Any) -> None:
        terms = self.terms
        await self._launcher.start(
            terms.prepared, given, input_type=terms.input_type, vars=terms.vars, id=run_id, budget=terms.budget
        )

    async def take_up(self, name: str, given: Any) -> tuple[str, Summary | None]:
        """Get a line going from wherever an earlier try left it. Gives its run, with its end if it is over."""
        run_id, summary = name, await self._summary(name)
        while summary and ((no_answer := await self._gave_up(summary)) or _fell_short(summary)):
            later = await self._summary(following := successor(run_id, gave_up=no_answer))
            if not (later or no_answer or await self._can_begin_anew(summary)):
                break
            run_id, summary = following, later
        if summary is None:
            await self.start(run_id, given)
            return run_id, None
        if not self._warned_of_edit and await self._is_outdated(summary):
            self._warn_of_edit()
        if _fell_short(summary):
            return run_id, await self._retry(run_id, summary)
        return run_id, summary if summary.status.finished else None

    async def ending(self, run_id: str, on_look: Callable[[RunRecord], None]) -> Summary:
        """A line that completes in the usual time costs one request. The others are looked at now and then."""
        handle = (await self._link.client()).get_workflow_handle(run_id, result_type=Summary)
        began = time.monotonic()
        with suppress(TimeoutError, WorkflowFailureError, RPCError):
            summary = await asyncio.wait_for(handle.result(), self._patience)
            self._durations.append(time.monotonic() - began)
            return summary
        reader, waiting, has_waited = RecordReader(), False, False
        while True:
            interval = _LONGEST_LOOK_SECONDS if waiting else self._patience
            async with aclosing(self._lookout.follow(run_id, reader, interval)) as looks:
                async for sighting, record in looks:
                    if record.status.finished:
                        self._durations.extend([] if has_waited else [time.monotonic() - began])
                        return sighting.summary
                    on_look(record)
                    if waiting != (record.status is Status.WAITING_APPROVAL):
                        waiting, has_waited = not waiting, True
                        break

    async def record(self, run_id: str) -> RunRecord:
        with self._link.reporting():
            return (await self._lookout.look(run_id, RecordReader()))[1]

    async def _summary(self, run_id: str) -> Summary | None:
        with suppress(RunNotFoundError), self._link.reporting():
            return summary_of(await self._lookout.describe(run_id))
        return None

    async def _gave_up(self, summary: Summary) -> bool:
        """An outage of the model completes kerf's lines, with an error for a result."""
        if not (self.is_kerf and summary.status is Status.COMPLETED and summary.output):
            return False
        return gave_up((await self._lookout.values.load(summary.output)).as_json())

    async def _can_begin_anew(self, summary: Summary) -> bool:
        """Only where that repeats no side effect. A task that has one asks before each run."""
        kind = summary.failure and summary.failure.kind
        if summary.simulation or (kind == "setup" and summary.pin is None):
            return True
        if kind not in ("task", "chain") or not (summary.failure and summary.pin and summary.journal):
            return False
        values = self._lookout.values
        pin = await values.load_record(Pin, summary.pin)
        # The edit may be the mend, and a retry would not see it.
        new_policy = POLICY_FILE in summary.failure.message and pin.policy != self.terms.prepared.policy
        if not (new_policy or await self._is_outdated(summary)):
            return False
        entries = [entry for _, entry in await Journal(values).entries(summary.journal)]
        return await side_effects(values, pin, entries) is None

    async def _retry(self, run_id: str, summary: Summary) -> Summary | None:
        try:
            with self._link.reporting():
                await retry(self._lookout, self._launcher, run_id, self.terms.budget)
        except RefusedError as error:
            failure = summary.failure or Failure(kind="stopped", message="the run was cancelled")
            told = failure.model_copy(update={"message": f"{failure.message}; not retried: {error}"})
            return summary.model_copy(update={"failure": told})
        return None

    async def _is_outdated(self, summary: Summary) -> bool:
        if summary.pin is None:
            return False
        values = self._lookout.values
        digest = (await values.load_record(Pin, summary.pin)).plan
        if digest not in self._outdated:
            plans = (await values.load_record(Plan, digest), self.terms.prepared.definition)
            pinned, present = (plan.model_copy(update={"debug": False}) for plan in plans)
            self._outdated[digest] = pinned != present
        return self._outdated[digest]

    def _warn_of_edit(self) -> None:
        if not self._warned_of_edit:
            self._warned_of_edit = True
            _log.warning(
                "warning: the workflow has been edited, and lines that have completed, are under way or have had a "
                "side effect keep it as it was; to run them all with the edit, choose a new --id"
            )


def _fell_short(summary: Summary) -> bool:
    return summary.status.finished and summary.status is not Status.COMPLETED

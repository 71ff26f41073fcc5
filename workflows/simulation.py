"""The life of a simulation: `SimulationWorkflow._execute` is the whole of it.

A simulation is planned, approved, and then computed in rounds. A round has up to four stages, and each stage is one
activity (see `activities/simulation_task/`). There are at most six rounds, so the workflow never continues as new.

As in `chain.py`, a change to the order of commands needs `workflow.patched`.
"""

from dataclasses import dataclass
from typing import Any

from temporalio import workflow

from ..schemas.asks import ClosedAsk
from ..schemas.contracts import SIMULATION_WORKFLOW, Failure, RunRef, RunSummary, SimulationProgress, SimulationStart
from ..schemas.record import ErrorKind, Status, StatusChange
from ..schemas.simulation_contracts import (
    BEGIN_TASK,
    RECEIVED_REASON,
    REPORT_TASK_LOSSES,
    STAGE_ACTIVITIES,
    SimulationLimits,
    SimulationStartInput,
    SimulationStartResult,
    StageInput,
    StageKind,
    StageResult,
)
from ..schemas.text import clip
from ..schemas.values import Handle
from .base import UNDECODABLE, BaseWorkflow
from .scheduling import ActivityCall, RunFailedError, TooManyLossesError, run_activity

_REASON_CHARS = 1_000


@dataclass
class _Round:
    """What the workflow knows about one round. The full `Result` stays in the store."""

    result: str
    outputs: Handle | None
    error: float | None = None
    verified: bool = False


@workflow.defn(name=SIMULATION_WORKFLOW, failure_exception_types=UNDECODABLE)
class SimulationWorkflow(BaseWorkflow):
    """Runs one simulation request."""

    _run: RunRef
    _limits: SimulationLimits

    def __init__(self) -> None:
        super().__init__()
        # A placeholder until the input is parsed, so that a bad input can be published like any other failure.
        self._request = SimulationStart(name="", order="", store="")
        self._timeline = [
            StatusChange(status=Status.RECEIVED, at=workflow.info().workflow_start_time, reason=RECEIVED_REASON)
        ]
        self._journal = ""
        self._stage_label: str | None = None
        self._rounds: list[_Round] = []
        self._seconds = 0.0
        self._asks = 0
        self._conclusion = ""

    @workflow.run
    async def run(self, *arguments: Any) -> RunSummary:
        return await self._run_to_completion(self._execute(arguments))

    async def _execute(self, arguments: tuple[Any, ...]) -> None:
        await self._start(_parse_request(arguments))
        await self._wait_for_approvals()
        rounds, advice = self._limits.rounds, "as requested"
        for number in range(1, rounds + 1):
            self._set_status(Status.EXECUTING, f"round {number}: {advice}")
            await self._run_stage("experiment", number)
            self._set_status(Status.VALIDATING, f"round {number}: checking the result")
            await self._verify_and_reproduce(number)
            feedback = await self._run_stage("feedback", number) if self._limits.loops else None
            if self._meets_goal(self._rounds[-1]):
                return
            advice = feedback.note if feedback else "use a finer step, a better method or a loop"
            if feedback is None or not feedback.passed:
                raise _failure("unreachable", f"{self._describe_shortfall()}; {advice}")
        raise _failure("unreachable", f"{self._describe_shortfall()} after {rounds} of {rounds} rounds")

    async def _start(self, request: SimulationStart) -> None:
        """Check the request on the worker, match it to an adapter, and open the approvals that it needs."""
        self._request = request
        self._publish()
        info = workflow.info()
        key = request.key or info.first_execution_run_id
        start = SimulationStartInput(start=request, key=key, started=info.workflow_start_time)
        call = ActivityCall(BEGIN_TASK, "authorise and plan", local=True)
        started = await run_activity(call, start, SimulationStartResult)
        self._run, self._journal = started.run, started.journal
        self._searchable |= started.searchable
        self._request = request.replace(order=started.run.pin)
        for status, reason in started.passed:
            self._set_status(status, reason)
        if started.rules is None:
            raise RunFailedError(started.failure or Failure(kind="internal", message="the task has no plan"))
        self._limits = started.rules
        for ask in started.asks:
            self._approvals.open(ask)

    async def _wait_for_approvals(self) -> None:
        if names := [ask.request.task for ask in self._approvals.waiting]:
            self._set_status(Status.WAITING_APPROVAL, f"needs {', '.join(names)}")
        while self._approvals.waiting:
            if (closed := await self._wait_for_answer()).outcome != "approved":
                raise _failure("blocked", f'the approval "{closed.ask.request.task}" {_describe_answer(closed)}')
            if self._approvals.waiting:
                self._publish()

    async def _verify_and_reproduce(self, number: int) -> None:
        """Check the latest round. A result that cannot be trusted ends the simulation."""
        limits, current = self._limits, self._rounds[-1]
        verification = await self._run_stage("verification", number)
        # In a loop, feedback can correct an unstable round. Any other failed check means that the adapter is wrong.
        if not verification.passed and not (limits.loops and verification.unstable):
            raise _failure("verification", f"round {number} failed verification: {verification.note}")
        if limits.reproduces and not (reproduction := await self._run_stage("reproduction", number)).passed:
            raise _failure("verification", f"round {number} could not be reproduced: {reproduction.note}")
        current.verified, current.error = verification.passed, verification.error
        self._conclusion = f"round {number}: {verification.note}" + (", and reproduced" if limits.reproduces else "")
        if limits.tolerance is None and current.error is not None:
            self._conclusion += "; the request set no tolerance"

    async def _run_stage(self, kind: StageKind, number: int) -> StageResult:
        """Run one stage to its end, asking an operator whenever it has lost its worker too often."""
        while (stage := await self._schedule_stage(kind, number)).ask:
            status = self._timeline[-1].status
            self._asks += 1
            self._approvals.open(stage.ask)
            self._set_status(Status.WAITING_APPROVAL, f"{self._stage_label} keeps losing its worker")
            if (closed := await self._wait_for_answer()).outcome != "retried":
                raise _failure("task", f"{self._stage_label} kept losing its worker, and {_describe_answer(closed)}")
            self._set_status(status, f"{self._stage_label} is tried again")
        self._journal = stage.journal
        self._seconds += stage.seconds
        if stage.failure or stage.result is None:
            raise RunFailedError(stage.failure or Failure(kind="internal", message=f"{kind} gave no result"))
        if kind == "experiment":
            self._rounds.append(_Round(stage.result, stage.outputs))
        else:
            self._rounds[-1].result, self._rounds[-1].outputs = stage.result, stage.outputs
        return stage

    async def _schedule_stage(self, kind: StageKind, number: int) -> StageResult:
        self._approvals.reject_unexpected()
        stage = StageInput(
            run=self._run,
            journal=self._journal,
            kind=kind,
            round=number,
            results=tuple(each.result for each in self._rounds),
            seconds_left=self._limits.seconds - self._seconds,
            asks=self._asks,
        )
        self._stage_label = label = stage.label
        self._update_details()
        call = ActivityCall(
            STAGE_ACTIVITIES[kind],
            label,
            label,
            seconds=stage.seconds_left,
            requests=self._limits.attempts,
            heartbeat_timeout=self._limits.heartbeat_timeout,
        )
        try:
            return await run_activity(call, stage, StageResult)
        except TooManyLossesError:
            return await run_activity(ActivityCall(REPORT_TASK_LOSSES, label, label, local=True), stage, StageResult)

    async def _wait_for_answer(self) -> ClosedAsk:
        answered = await self._wait_for_ask(self._run, self._journal, webhook=self._limits.webhook)
        assert answered is not None
        closed, self._journal = answered
        return closed

    def _meets_goal(self, current: _Round) -> bool:
        tolerance = self._limits.tolerance
        return current.verified and (tolerance is None or (current.error is not None and current.error <= tolerance))

    def _best_round(self) -> int:
        """Return the index of the latest verified round with the least error, or else of the last round."""
        latest_first = range(len(self._rounds))[::-1]
        verified = [index for index in latest_first if self._rounds[index].verified]
        return min(verified, key=lambda index: self._rounds[index].error or 0, default=latest_first[0])

    def _describe_shortfall(self) -> str:
        best = self._rounds[index := self._best_round()]
        if not best.verified or best.error is None:
            return "no round was stable and had an error to compare with the tolerance"
        tolerance = self._limits.tolerance
        return f"the least error, {best.error:.3g} in round {index + 1}, is above the tolerance of {tolerance:g}"

    def _set_status(self, status: Status, reason: str) -> None:
        self._add_to_timeline(status, reason)
        self._publish()

    def _add_to_timeline(self, status: Status, reason: str) -> None:
        self._timeline.append(StatusChange(status=status, at=workflow.now(), reason=clip(reason, _REASON_CHARS)))

    def _summary(self) -> RunSummary:
        progress = SimulationProgress(
            order=self._request.order,
            timeline=tuple(self._timeline),
            results=tuple(each.result for each in self._rounds),
            seconds=round(self._seconds, 4),
        )
        return RunSummary(
            chain=self._request.name,
            store=self._request.store,
            status=self._timeline[-1].status,
            started=workflow.info().workflow_start_time,
            journal=self._journal or None,
            task=self._stage_label,
            simulation=progress if self._request.order else None,
        )

    def _final_summary(self, status: Status, failure: Failure | None) -> RunSummary:
        completed = status is Status.COMPLETED
        reason = self._conclusion if completed else "cancelled on request"
        self._add_to_timeline(status, failure.message if failure else reason)
        summary = super()._final_summary(status, failure)
        if not self._rounds or summary.simulation is None:
            return summary
        reported = len(self._rounds) - 1 if completed else self._best_round()
        progress = summary.simulation.replace(reported=reported)
        return summary.replace(simulation=progress, output=self._rounds[reported].outputs)


def _parse_request(arguments: tuple[Any, ...]) -> SimulationStart:
    # The arguments are untyped, because ones that do not fit a signature would hang the run instead of failing it.
    try:
        (argument,) = arguments
        return SimulationStart.model_validate(argument)
    except ValueError:
        raise _failure("setup", "start a simulation task with `chainwright run` or the Python client") from None


def _failure(kind: ErrorKind, message: str) -> RunFailedError:
    return RunFailedError(Failure(kind=kind, message=message))


def _describe_answer(closed: ClosedAsk) -> str:
    if closed.outcome == "expired":
        return "expired unanswered"
    vote = closed.ask.votes[-1]
    return f"was {closed.outcome} by {vote.by or 'an operator'}" + (f": {vote.reason}" if vote.reason else "")

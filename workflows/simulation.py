"""The life of a simulation task. It has at most six rounds, so it never needs to continue as new."""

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
_ONE_RUN = "use a finer step, a better method or a loop"


@dataclass
class _Round:
    result: str
    outputs: Handle | None
    error: float | None = None
    verified: bool = False


@workflow.defn(name=SIMULATION_WORKFLOW, failure_exception_types=UNDECODABLE)
class SimulationWorkflow(BaseWorkflow):
    _run: RunRef
    _rules: SimulationLimits

    def __init__(self) -> None:
        super().__init__()
        self._start = SimulationStart(name="", order="", store="")
        self._timeline = [
            StatusChange(status=Status.RECEIVED, at=workflow.info().workflow_start_time, reason=RECEIVED_REASON)
        ]
        self._journal: str | None = None
        self._stage_label: str | None = None
        self._rounds: list[_Round] = []
        self._seconds = 0.0
        self._asks = 0
        self._conclusion = ""

    @workflow.run
    async def run(self, *arguments: Any) -> RunSummary:
        return await self._run_to_completion(self._carry_out(arguments))

    async def _carry_out(self, arguments: tuple[Any, ...]) -> None:
        self._start = _read_start(arguments)
        self._publish()
        await self._plan()
        await self._await_approvals()
        rules, advice = self._rules, "as requested"
        for number in range(1, rules.rounds + 1):
            self._change(Status.EXECUTING, f"round {number}: {advice}")
            await self._stage("experiment", number)
            self._change(Status.VALIDATING, f"round {number}: checking the result")
            met = await self._validate(number)
            feedback = await self._stage("feedback", number) if rules.loops else None
            if met:
                return
            if feedback is None or not feedback.passed:
                raise _failed("unreachable", f"{self._shortfall}; " + (feedback.note if feedback else _ONE_RUN))
            advice = feedback.note
        raise _failed("unreachable", f"{self._shortfall} after {rules.rounds} of {rules.rounds} rounds")

    async def _plan(self) -> None:
        info = workflow.info()
        key = self._start.key or info.first_execution_run_id
        beginning = SimulationStartInput(start=self._start, key=key, started=info.workflow_start_time)
        begun = await run_activity(
            ActivityCall(BEGIN_TASK, "authorise and plan", local=True), beginning, SimulationStartResult
        )
        self._run, self._journal = begun.run, begun.journal
        self._searchable |= begun.searchable
        self._start = self._start.model_copy(update={"order": begun.run.pin})
        for status, reason in begun.passed:
            self._change(status, reason)
        if begun.rules is None:
            raise RunFailedError(begun.failure or Failure(kind="internal", message="the task has no plan"))
        self._rules = begun.rules
        for request in begun.asks:
            self._approvals.open(request)

    async def _await_approvals(self) -> None:
        if self._approvals.waiting:
            self._change(
                Status.WAITING_APPROVAL, f"needs {', '.join(ask.request.task for ask in self._approvals.waiting)}"
            )
        while self._approvals.waiting:
            if (closed := await self._closed_ask()).outcome != "approved":
                raise _failed("blocked", f'the approval "{closed.ask.request.task}" {_told(closed)}')
            if self._approvals.waiting:
                self._publish()

    async def _validate(self, number: int) -> bool:
        """Whether the round meets the goal. A result that cannot be trusted ends the task."""
        rules, current = self._rules, self._rounds[-1]
        verification = await self._stage("verification", number)
        # In a loop, instability is a finding for feedback. Any other failed check means that the adapter is wrong.
        if not verification.passed and not (rules.loops and verification.unstable):
            raise _failed("verification", f"round {number} failed verification: {verification.note}")
        if rules.reproduces and not (reproduction := await self._stage("reproduction", number)).passed:
            raise _failed("verification", f"round {number} could not be reproduced: {reproduction.note}")
        current.verified, current.error = verification.passed, verification.error
        self._conclusion = f"round {number}: {verification.note}" + (", and reproduced" if rules.reproduces else "")
        if rules.tolerance is None and current.error is not None:
            self._conclusion += "; the request set no tolerance"
        within = rules.tolerance is None or (current.error is not None and current.error <= rules.tolerance)
        return current.verified and within

    async def _stage(self, kind: StageKind, number: int) -> StageResult:
        while (outcome := await self._try_stage(kind, number)).ask:
            status = self._timeline[-1].status
            self._asks += 1
            self._approvals.open(outcome.ask)
            self._change(Status.WAITING_APPROVAL, f"{self._stage_label} keeps losing its worker")
            if (closed := await self._closed_ask()).outcome != "retried":
                raise _failed("task", f"{self._stage_label} kept losing its worker, and {_told(closed)}")
            self._change(status, f"{self._stage_label} is tried again")
        self._journal = outcome.journal
        self._seconds += outcome.seconds
        if outcome.failure or outcome.result is None:
            raise RunFailedError(outcome.failure or Failure(kind="internal", message=f"{kind} gave no result"))
        if kind == "experiment":
            self._rounds.append(_Round(outcome.result, outcome.outputs))
        self._rounds[-1].result, self._rounds[-1].outputs = outcome.result, outcome.outputs
        return outcome

    async def _try_stage(self, kind: StageKind, number: int) -> StageResult:
        self._approvals.reject_unexpected()
        stage = StageInput(
            run=self._run,
            journal=self._journal or "",
            kind=kind,
            round=number,
            results=tuple(each.result for each in self._rounds),
            seconds_left=self._rules.seconds - self._seconds,
            asks=self._asks,
        )
        self._stage_label = label = stage.label
        self._update_details()
        job = ActivityCall(
            STAGE_ACTIVITIES[kind], label, label, seconds=stage.seconds_left, requests=self._rules.attempts
        )
        try:
            return await run_activity(job, stage, StageResult)
        except TooManyLossesError:
            return await run_activity(ActivityCall(REPORT_TASK_LOSSES, label, label, local=True), stage, StageResult)

    async def _closed_ask(self) -> ClosedAsk:
        ending = await self._wait_for_ask(self._run, self._journal or "", webhook=self._rules.webhook)
        assert ending is not None
        closed, self._journal = ending
        return closed

    @property
    def _best(self) -> int | None:
        """The index of the trusted round with the least error, or else of the last round."""
        trusted = [(each.error or 0, -index) for index, each in enumerate(self._rounds) if each.verified]
        return -min(trusted)[1] if trusted else len(self._rounds) - 1 if self._rounds else None

    @property
    def _shortfall(self) -> str:
        best = self._rounds[index := self._best or 0]
        if not best.verified or best.error is None:
            return "no round was stable and had an error to compare with the tolerance"
        tolerance = self._rules.tolerance
        return f"the least error, {best.error:.3g} in round {index + 1}, is above the tolerance of {tolerance:g}"

    def _change(self, status: Status, reason: str) -> None:
        self._note(status, reason)
        self._publish()

    def _note(self, status: Status, reason: str) -> None:
        self._timeline.append(StatusChange(status=status, at=workflow.now(), reason=clip(reason, _REASON_CHARS)))

    def _final_summary(self, status: Status, failure: Failure | None) -> RunSummary:
        completed = status is Status.COMPLETED
        self._note(status, failure.message if failure else self._conclusion if completed else "cancelled on request")
        summary, reported = super()._final_summary(status, failure), len(self._rounds) - 1 if completed else self._best
        if reported is None or summary.simulation is None:
            return summary
        progress = summary.simulation.model_copy(update={"reported": reported})
        return summary.model_copy(update={"simulation": progress, "output": self._rounds[reported].outputs})

    def _summary(self) -> RunSummary:
        progress = SimulationProgress(
            order=self._start.order,
            timeline=tuple(self._timeline),
            results=tuple(each.result for each in self._rounds),
            seconds=round(self._seconds, 4),
        )
        return RunSummary(
            chain=self._start.name,
            store=self._start.store,
            status=self._timeline[-1].status,
            started=workflow.info().workflow_start_time,
            journal=self._journal,
            task=self._stage_label,
            simulation=progress if self._start.order else None,
        )


def _read_start(arguments: tuple[Any, ...]) -> SimulationStart:
    try:
        (argument,) = arguments
        return SimulationStart.model_validate(argument)
    except ValueError:
        raise _failed("setup", "start a simulation task with `chainwright run` or the Python client") from None


def _failed(kind: ErrorKind, message: str) -> RunFailedError:
    return RunFailedError(Failure(kind=kind, message=message))


def _told(closed: ClosedAsk) -> str:
    if closed.outcome == "expired":
        return "expired unanswered"
    vote = closed.ask.votes[-1]
    return f"was {closed.outcome} by {vote.by or 'an operator'}" + (f": {vote.reason}" if vote.reason else "")

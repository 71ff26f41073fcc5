"""The life of a simulation: `SimulationWorkflow._execute` is the whole of it.

A simulation is planned, approved, and then computed in rounds. A round has up to four stages, and each stage is one
activity (see `activities/simulation_task/`). A study has steps instead, each of which runs some of its trials. Only a
study grows long enough to continue as new.

As in `chain.py`, a change to the order of commands needs `workflow.patched`.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from temporalio import workflow

from ..schemas.asks import AskRequest, ClosedAsk
from ..schemas.contracts import SIMULATION_WORKFLOW, ChildCommands, Failure, RunRef, SimulationStart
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
from ..schemas.study import StudyState
from ..schemas.summary import MEMO_SUMMARY, RunSummary, SimulationProgress
from ..schemas.text import clip
from ..schemas.values import Handle
from .base import UNDECODABLE, BaseWorkflow
from .children import Children
from .scheduling import ActivityCall, RunFailedError, TooManyLossesError, run_activity, stop_if_cancelled

_REASON_CHARS = 1_000
# A study may wait for thousands of approvals. The journal has them all, and its timeline only its two ends.
_TIMELINE_END = 10


@dataclass
class _Round:
    """What the workflow knows about one round. The full `Result` stays in the store."""

    result: str
    outputs: Handle | None
    error: float | None = None
    verified: bool = False
    unmet: str = ""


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
        self._started = workflow.info().workflow_start_time
        self._study: StudyState | None = None
        self._findings = StageResult(journal="")
        """What the study's trials show so far."""
        self._children = Children(self._publish)

    @workflow.run
    async def run(self, *arguments: Any) -> RunSummary:
        return await self._run_to_completion(self._execute(arguments))

    async def _execute(self, arguments: tuple[Any, ...]) -> None:
        await self._start(_parse_request(arguments))
        await self._wait_for_approvals()
        await (self._run_study() if self._limits.is_study else self._run_rounds())

    async def _run_rounds(self) -> None:
        rounds, advice = self._limits.rounds, "as requested"
        for number in range(1, rounds + 1):
            self._set_status(Status.EXECUTING, f"round {number}: {advice}")
            await self._run_stage("experiment", number)
            self._set_status(Status.VALIDATING, f"round {number}: checking the result")
            await self._verify_and_reproduce(number)
            feedback = await self._run_stage("feedback", number) if self._limits.loops else None
            if self._meets_goal(self._rounds[-1]):
                if unmet := self._rounds[-1].unmet:
                    raise _failure("unreachable", f"the result is verified, but {unmet}")
                return
            advice = feedback.note if feedback else "use a finer step, a better method or a loop"
            if feedback is None or not feedback.passed:
                raise _failure("unreachable", f"{self._describe_shortfall()}; {advice}")
        raise _failure("unreachable", f"{self._describe_shortfall()} after {rounds} of {rounds} rounds")

    async def _run_study(self) -> None:
        self._study = self._study or StudyState(key=self._run.key)
        if self._timeline[-1].status is not Status.EXECUTING:
            self._set_status(Status.EXECUTING, "running trials")
        try:
            while not (step := await self._run_stage("trials", 1)).finished:
                if step.ask:
                    await self._wait_to_go_on(step.ask)
                elif step.proposer:
                    await self._children.apply(ChildCommands(starts=(step.proposer,)), self._run.store)
                    await self._children.stop()
                else:
                    self._publish()
                self._continue_as_new_if_due()
        except asyncio.CancelledError:
            await self._children.stop()
            with suppress(RunFailedError, TooManyLossesError):
                self._take_findings(await self._schedule_stage("trials", 1, stopping=True))
            raise
        if not step.passed:
            raise _failure("unreachable", step.note)
        self._conclusion = step.note
        if self._limits.reproduces:
            self._set_status(Status.VALIDATING, "reproducing the trial that the answer rests on")
            if not (reproduction := await self._run_stage("reproduction", 1)).passed:
                raise _failure("verification", f"the answer could not be reproduced: {reproduction.note}")

    async def _wait_to_go_on(self, ask: AskRequest) -> None:
        assert self._study is not None
        self._asks += 1
        self._approvals.open(ask)
        self._set_status(Status.WAITING_APPROVAL, f"needs approval for {ask.task}")
        if (closed := await self._wait_for_answer()).outcome != "approved":
            raise _failure("blocked", f'the approval "{ask.task}" {_describe_answer(closed)}; {self._findings.note}')
        self._study = self._study.replace(approved=True)
        self._set_status(Status.EXECUTING, "running trials")

    def _take_findings(self, step: StageResult) -> None:
        # A step that keeps losing its worker has found nothing.
        if step.study:
            self._study, self._journal, self._findings = step.study, step.journal, step
            self._rounds = [_Round(step.result, None)] if step.result else []

    def _continue_as_new_if_due(self) -> None:
        info = workflow.info()
        if info.is_continue_as_new_suggested() or info.get_current_history_length() >= self._limits.history_events:
            # A cancel and queued signals belong to this execution, and would not reach the next.
            stop_if_cancelled()
            self._approvals.reject_queued()
            memo = {**workflow.memo(), MEMO_SUMMARY: self._with_asks(self._summary())}
            workflow.continue_as_new(self._request.replace(resumes=True), memo=memo)

    def _restore(self, summary: RunSummary) -> None:
        """Take over the state of a study that has continued as new, or that is being retried."""
        progress = summary.simulation
        assert progress is not None
        assert progress.study is not None
        self._study, self._asks, self._seconds = progress.study, progress.study.asks, progress.seconds
        self._timeline, self._started = list(progress.timeline), summary.started or self._started
        self._rounds = [_Round(result, None) for result in progress.results]
        self._journal, self._approvals.refusals = summary.journal or "", summary.refusals
        self._findings = StageResult(journal="", outputs=summary.output, note=summary.progress or "")

    async def _start(self, request: SimulationStart) -> None:
        """Check the request on the worker, match it to an adapter, and open the approvals that it needs."""
        self._request = request
        if request.resumes:
            self._restore(workflow.memo_value(MEMO_SUMMARY, type_hint=RunSummary))
        self._publish()
        key = self._study.key if self._study else request.key or workflow.info().first_execution_run_id
        start = SimulationStartInput(start=request, key=key, started=self._started)
        call = ActivityCall(BEGIN_TASK, "authorise and plan", local=True)
        started = await run_activity(call, start, SimulationStartResult)
        self._run, self._journal = started.run, self._journal or started.journal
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
        current.unmet = verification.unmet
        self._conclusion = f"round {number}: {verification.note}" + (", and reproduced" if limits.reproduces else "")
        if limits.tolerance is None and current.error is not None:
            self._conclusion += "; the request set no tolerance"

    async def _run_stage(self, kind: StageKind, number: int) -> StageResult:
        """Run one stage to its end, asking an operator whenever it has lost its worker too often."""
        while (stage := await self._schedule_stage(kind, number)).ask and not stage.study:
            status = self._timeline[-1].status
            self._asks += 1
            self._approvals.open(stage.ask)
            self._set_status(Status.WAITING_APPROVAL, f"{self._stage_label} keeps losing its worker")
            if (closed := await self._wait_for_answer()).outcome != "retried":
                raise _failure("task", f"{self._stage_label} kept losing its worker, and {_describe_answer(closed)}")
            self._set_status(status, f"{self._stage_label} is tried again")
        self._journal = stage.journal
        self._seconds += stage.seconds
        if stage.study:
            self._take_findings(stage)
            if stage.failure:
                raise RunFailedError(stage.failure.replace(message=f"{stage.failure.message}; {stage.note}"))
            return stage
        if stage.failure or stage.result is None:
            raise RunFailedError(stage.failure or Failure(kind="internal", message=f"{kind} gave no result"))
        if kind == "experiment":
            self._rounds.append(_Round(stage.result, stage.outputs))
        else:
            self._rounds[-1].result, self._rounds[-1].outputs = stage.result, stage.outputs
        return stage

    async def _schedule_stage(self, kind: StageKind, number: int, *, stopping: bool = False) -> StageResult:
        self._approvals.reject_unexpected()
        stage = StageInput(
            run=self._run,
            journal=self._journal,
            kind=kind,
            round=number,
            results=tuple(each.result for each in self._rounds),
            seconds_left=self._limits.seconds - (0 if self._study else self._seconds),
            asks=self._asks,
            study=self._study,
            stopping=stopping,
        )
        self._stage_label = label = stage.label
        call = ActivityCall(
            STAGE_ACTIVITIES[kind],
            label,
            label,
            seconds=stage.seconds_left,
            requests=self._limits.attempts,
            heartbeat_timeout=self._limits.heartbeat_timeout,
            ignores_cancel=stopping,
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
        if self._study:
            del self._timeline[_TIMELINE_END:-_TIMELINE_END]

    def _summary(self) -> RunSummary:
        progress = SimulationProgress(
            order=self._request.order,
            timeline=tuple(self._timeline),
            results=tuple(each.result for each in self._rounds),
            seconds=round(self._seconds, 4),
            study=self._study and self._study.replace(asks=self._asks),
        )
        summary = RunSummary(
            chain=self._request.name,
            store=self._request.store,
            status=self._timeline[-1].status,
            started=self._started,
            journal=self._journal or None,
            task=self._stage_label,
            simulation=progress if self._request.order else None,
        )
        if self._study is None:
            return summary
        found, parent = self._findings, workflow.info().parent
        return summary.replace(
            output=found.outputs,
            progress=found.note or None,
            usage=self._study.usage,
            parent=parent and parent.workflow_id,
        )

    def _final_summary(self, status: Status, failure: Failure | None) -> RunSummary:
        completed = status is Status.COMPLETED
        reason = (
            self._conclusion if completed else "; ".join(filter(None, ("cancelled on request", self._findings.note)))
        )
        # The cancel may have interrupted a side effect.
        failure = failure or (self._findings.failure if status is Status.CANCELLED else None)
        self._add_to_timeline(status, failure.message if failure else reason)
        summary = super()._final_summary(status, failure)
        if not self._rounds or summary.simulation is None:
            return summary
        if self._study:
            return summary.replace(simulation=summary.simulation.replace(reported=0))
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

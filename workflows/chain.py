"""The life of a run.

The workflow decides what is scheduled, asks people, and enforces the limits. It never sees a value or a template: each
activity does one call, then evaluates the task's branches and prepares the next task's input, and says where the run
goes.

Its commands depend on its input and history alone. A change that alters them needs `workflow.patched`, and the
histories in `tests/replay` must still replay.
"""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError

from ..schemas import limits
from ..schemas.contracts import (
    BEGIN_RUN,
    REPORT_LOSSES,
    Beginning,
    Begun,
    Failure,
    Outcome,
    Position,
    RunRequest,
    Summary,
    TaskStart,
)
from ..schemas.record import Status
from ..schemas.text import clip
from ..schemas.usage import Usage
from ..schemas.values import Handle
from ..schemas.visibility import CHAIN_WORKFLOW, MEMO_SUMMARY, TASK_WORKFLOW
from . import moves
from .run import UNDECODABLE, Run
from .scheduling import Job, LostTooOftenError, RunFailedError, perform, stop_if_cancelled

# Local activities reach the server together when their workflow task ends, in one message of at most 4 MB.
_LOCAL_ACTIVITIES = 500
_BY_NAME = {"chain", "input", "input_type", "vars"}


@workflow.defn(name=CHAIN_WORKFLOW, failure_exception_types=UNDECODABLE)
class ChainWorkflow(Run):
    _position: Position

    def __init__(self) -> None:
        super().__init__()
        # Nameless until the input is read, so that a bad input can be published like any other failure.
        self._request = RunRequest.model_construct(chain="")
        self._begun: Begun | None = None
        self._child: str | None = None
        self._output: Handle | None = None
        self._local_activities = 0

    @workflow.run
    async def run(self, *arguments: Any) -> Summary:
        return await self._live(self._interpret(arguments))

    async def _interpret(self, arguments: tuple[Any, ...]) -> None:
        self._request = _read_request(arguments)
        self._position = self._request.position or await self._begin()
        self._gate.waiting, self._gate.refusals = self._position.waiting, self._position.refusals
        self._publish()
        while True:
            if self._gate.waiting:
                await self._wait_for_people()
            elif (outcome := await self._take_step()).then == "end":
                self._output = outcome.value
                return
            # Unread answers would not reach the next execution.
            if self._history_is_long() and not self._gate.has_mail:
                self._continue_as_new()

    async def _begin(self) -> Position:
        info = workflow.info()
        beginning = Beginning(request=self._request, key=info.first_execution_run_id, started=info.workflow_start_time)
        self._begun = begun = await perform(Job(BEGIN_RUN, "pin the run", local=True), beginning, Begun)
        self._searchable = begun.searchable
        if begun.position is None:
            raise RunFailedError(begun.failure or Failure(kind="internal", message="the run did not begin"))
        return begun.position

    async def _take_step(self) -> Outcome:
        self._gate.refuse_strays()
        _check_step_limit(self._position)
        self._show()
        job, attempt = moves.next_job(self._position), self._position.attempt
        self._local_activities += job.local
        try:
            outcome = await perform(job, attempt, Outcome)
        except LostTooOftenError:
            outcome = await perform(Job(REPORT_LOSSES, job.label, job.task, local=True), attempt, Outcome)
        self._position = moves.after_activity(self._position, outcome)
        if outcome.failure:
            raise RunFailedError(outcome.failure)
        if outcome.ask:
            self._gate.open(outcome.ask)
            self._publish()
        if outcome.child:
            await self._simulate(outcome.child, job.label)
        return outcome

    async def _wait_for_people(self) -> None:
        attempt, webhook = self._position.attempt, self._position.rules.webhook
        if ending := await self._next_closed(
            attempt.run, attempt.journal, webhook=webhook, must_leave=self._history_is_long
        ):
            self._position = moves.after_ask(self._position, *ending)
            self._publish()

    async def _simulate(self, start: TaskStart, label: str) -> None:
        stop_if_cancelled()
        # Random, so that after a Reset it cannot collide with the child of the abandoned execution.
        stem = workflow.info().workflow_id.encode()[: limits.RUN_ID_BYTES - 9].decode(errors="ignore")
        self._child = f"{stem}.{workflow.uuid4().hex[:8]}"
        self._publish()
        # However the child ends, the next activity reads that from its memo.
        with suppress(ChildWorkflowError):
            await workflow.execute_child_workflow(
                TASK_WORKFLOW,
                start,
                id=self._child,
                task_timeout=workflow.info().task_timeout,
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                static_summary=label,
            )
        attempt = self._position.attempt.model_copy(update={"child": self._child})
        self._position, self._child = self._position.model_copy(update={"attempt": attempt}), None
        self._publish()

    def _history_is_long(self) -> bool:
        info = workflow.info()
        return (
            info.is_continue_as_new_suggested()
            or info.get_current_history_length() + self._local_activities >= self._position.rules.history_events
            or self._local_activities >= _LOCAL_ACTIVITIES
        )

    def _continue_as_new(self) -> None:
        # A cancel request belongs to this execution, and would not reach the next.
        stop_if_cancelled()
        position = self._position.model_copy(update={"waiting": self._gate.waiting, "refusals": self._gate.refusals})
        # The next execution may wait long for a worker, and its open ask must be visible meanwhile.
        memo = {**workflow.memo(), MEMO_SUMMARY: self._with_asks(self._summary())}
        workflow.continue_as_new(RunRequest(chain=self._request.chain, position=position), memo=memo)

    def _summary(self) -> Summary:
        position: Position | None = getattr(self, "_position", None)
        return Summary(
            chain=self._request.chain,
            store=position.attempt.run.store if position else self._request.store or "",
            status=Status.WAITING_APPROVAL if self._gate.waiting else Status.EXECUTING,
            started=position.attempt.run.started if position else workflow.info().workflow_start_time,
            journal=position.attempt.journal if position else self._begun and self._begun.journal,
            task=position.task.id if position else None,
            output=self._output,
            usage=position.usage if position else Usage(),
            child=self._child,
        )


def _read_request(arguments: tuple[Any, ...]) -> RunRequest:
    # Untyped, because arguments that do not fit a signature would leave the run hanging instead of failing it.
    fault = ""
    if len(arguments) == 1 and isinstance(given := arguments[0], dict):
        try:
            request = RunRequest.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            fault = f'; its "{problem["loc"][0]}" is wrong: {problem["msg"]}'
        else:
            if request.launch or request.position or given.keys() <= _BY_NAME:
                return request
        if unknown := sorted(given.keys() - _BY_NAME):
            fault = f'; it cannot have "{clip(unknown[0], 50)}"'
    shape = 'one JSON object like {"chain": "NAME", "input": "…"}, with "vars" and "input_type" if needed'
    raise RunFailedError(Failure(kind="setup", message=f"the input must be {shape}{fault}"))


def _check_step_limit(position: Position) -> None:
    # What an operator has just decided is applied even at the limit.
    if position.steps >= position.rules.max_steps and position.attempt.resolution is None:
        task = position.task.id
        message = (
            f'the run reached its limit of {position.rules.max_steps:,} steps before task "{task}"; bound the loop '
            "with an edge_traversed_at_least branch, or raise the max_steps setting"
        )
        raise RunFailedError(Failure(kind="step_limit", task=task, message=message))

"""The life of a run.

The workflow decides what is scheduled and enforces the limits. It never sees a value or a template: each activity does
one call, then evaluates the task's branches and prepares the next task's input, and says where the run goes.

Its commands depend on its input and history alone. A change that alters them needs `workflow.patched`, and the
histories in `tests/replay` must still replay.
"""

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.common import SearchAttributeKey
from temporalio.exceptions import ApplicationError

from ..schemas.contracts import (
    BEGIN_RUN,
    CALL_MODEL,
    CALL_TOOL,
    RUN_STEP,
    Attempt,
    Beginning,
    Begun,
    Brief,
    Failure,
    Outcome,
    Position,
    RunRequest,
    Summary,
)
from ..schemas.record import Status
from ..schemas.text import as_markdown, clip
from ..schemas.usage import Usage
from ..schemas.values import Handle
from ..schemas.visibility import CHAIN_ATTRIBUTE, MEMO_SUMMARY, STATUS_ATTRIBUTE, WORKFLOW_TYPE
from .scheduling import Job, RunFailedError, perform, stop_if_cancelled

_CHAIN = SearchAttributeKey.for_keyword(CHAIN_ATTRIBUTE)
_STATUS = SearchAttributeKey.for_keyword(STATUS_ATTRIBUTE)
_NEEDS_A_PERSON = ("outcome_unknown", "worker_lost")
# Local activities reach the server together when their workflow task ends, in one message of at most 4 MB.
_LOCAL_ACTIVITIES = 500


# The SDK raises these two for an input that it cannot decode at all.
@workflow.defn(name=WORKFLOW_TYPE, failure_exception_types=[KeyError, RuntimeError])
class ChainWorkflow:
    _request: RunRequest

    def __init__(self) -> None:
        self._journal: str | None = None
        self._usage = Usage()
        self._searchable = _CHAIN in workflow.info().typed_search_attributes
        self._local_activities = 0

    @workflow.run
    async def run(self, *arguments: Any) -> Summary:
        self._request = _read_request(arguments)
        try:
            output = await self._interpret()
        except asyncio.CancelledError:
            self._publish(Status.CANCELLED)
            raise
        except RunFailedError as error:
            failure = error.failure
        except Exception as error:
            # Any other exception would fail the workflow task, which Temporal retries for ever.
            failure = Failure(kind="internal", message=clip(f"{type(error).__name__}: {error}", 1_000))
        else:
            return self._publish(Status.COMPLETED, output=output)
        self._publish(Status.BLOCKED if failure.kind in _NEEDS_A_PERSON else Status.FAILED, failure=failure)
        raise ApplicationError(failure.message, type=failure.kind, non_retryable=True)

    async def _interpret(self) -> Handle | None:
        position = self._request.position or await self._begin()
        self._journal, self._usage = position.journal, position.usage
        self._publish(Status.EXECUTING)
        while True:
            _check_step_limit(position)
            outcome = await self._attempt(position)
            if outcome.failure:
                raise RunFailedError(outcome.failure)
            if outcome.then == "end":
                return outcome.value
            position = position.model_copy(
                update={
                    "journal": self._journal,
                    "at": outcome.next or position.at,
                    "attempt": position.attempt + 1 if outcome.then == "retry" else 0,
                    "steps": position.steps + 1,
                    "usage": self._usage,
                }
            )
            if self._history_is_long(position):
                # A cancel request belongs to this execution, and would not reach the next.
                stop_if_cancelled()
                workflow.continue_as_new(self._request.model_copy(update={"position": position}))

    async def _begin(self) -> Position:
        info = workflow.info()
        beginning = Beginning(request=self._request, key=info.first_execution_run_id, started=info.workflow_start_time)
        begun = await perform(Job(BEGIN_RUN, "pin the run", local=True), beginning, Begun)
        self._journal, self._searchable = begun.journal, begun.searchable
        if begun.position is None:
            raise RunFailedError(begun.failure or Failure(kind="internal", message="the run did not begin"))
        return begun.position

    async def _attempt(self, position: Position) -> Outcome:
        task = position.at.task
        workflow.set_current_details(f"Step {position.steps + 1}: {as_markdown(task.id)}")
        attempt = Attempt(
            run=position.run, journal=position.journal, task=task.id, input=position.at.input, number=position.attempt
        )
        while True:
            job = _next_job(task, attempt, position.rules.call_timeout)
            self._local_activities += job.local
            outcome = await perform(job, attempt, Outcome)
            self._journal = outcome.journal or self._journal
            self._usage += outcome.usage
            if outcome.then != "continue":
                return outcome
            attempt = attempt.model_copy(
                update={
                    "partial": outcome.value,
                    "seconds": attempt.seconds + outcome.seconds,
                    "usage": attempt.usage + outcome.usage,
                }
            )

    def _history_is_long(self, position: Position) -> bool:
        info = workflow.info()
        return (
            info.is_continue_as_new_suggested()
            or info.get_current_history_length() + self._local_activities >= position.rules.history_events
            or self._local_activities >= _LOCAL_ACTIVITIES
        )

    def _publish(self, status: Status, **ending: Any) -> Summary:
        request = self._request
        summary = Summary(
            chain=request.chain,
            store=request.store,
            status=status,
            started=request.position.run.started if request.position else workflow.info().workflow_start_time,
            journal=self._journal,
            usage=self._usage,
            **ending,
        )
        workflow.upsert_memo({MEMO_SUMMARY: summary})
        if self._searchable:
            workflow.upsert_search_attributes([_CHAIN.value_set(request.chain), _STATUS.value_set(status.value)])
        return summary


def _read_request(arguments: tuple[Any, ...]) -> RunRequest:
    # Untyped, because arguments that do not fit a signature would leave the run hanging instead of failing it.
    try:
        (argument,) = arguments
        return RunRequest.model_validate(argument)
    except ValueError:
        message = "this is not a Chainwright run request; start runs with `chainwright run` or the Python client"
        raise ApplicationError(message, type="setup", non_retryable=True) from None


def _check_step_limit(position: Position) -> None:
    if position.steps >= position.rules.max_steps:
        task = position.at.task.id
        message = (
            f'the run reached its limit of {position.rules.max_steps:,} steps before task "{task}"; bound the loop '
            "with an edge_traversed_at_least branch, or raise the max_steps setting"
        )
        raise RunFailedError(Failure(kind="step_limit", task=task, message=message))


def _next_job(task: Brief, attempt: Attempt, call_timeout: float) -> Job:
    seconds = call_timeout if task.timeout is None else task.timeout - attempt.seconds
    calls = attempt.value.calls
    # A chat answers the calls that its input ends with, but leaves alone a batch that another task began.
    answers_calls = calls is not None and (
        task.handler == "execute_tool_calls"
        or (task.handler == "chat_completion" and (calls.untouched or attempt.partial is not None))
    )
    if task.handler == "tools" or answers_calls:
        tool = calls.next if calls and answers_calls else task.tool
        return Job(CALL_TOOL, as_markdown(f"{task.id}: {tool}"), task.id, seconds=seconds)
    if task.handler in ("route", "chat_completion"):
        return Job(CALL_MODEL, as_markdown(task.id), task.id, seconds=seconds, requests=task.model_requests)
    return Job(RUN_STEP, as_markdown(task.id), task.id, local=True)

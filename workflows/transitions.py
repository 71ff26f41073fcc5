"""Pure functions of a run's state: which activity comes next, whether a limit stops it, and the state after it."""

from functools import partial

from ..schemas import limits
from ..schemas.asks import AskResult, ClosedAsk
from ..schemas.budget import (
    MODEL_LIMITS,
    TOOL_LIMITS,
    Budget,
    Limit,
    Usage,
    flag_of,
    format_amount,
    limits_of,
    reached_limit,
    remaining,
)
from ..schemas.contracts import (
    CALL_MODEL,
    CALL_TOOL,
    RUN_STEP,
    Continue,
    Failure,
    GoTo,
    Retry,
    StepInput,
    StepResult,
    WaitForAnswer,
    WaitUntil,
)
from ..schemas.run_state import WorkflowState
from ..schemas.text import as_markdown
from .scheduling import ActivityCall, RunFailedError

_BUDGET_LIMITS = {CALL_MODEL: MODEL_LIMITS, CALL_TOOL: TOOL_LIMITS}


def next_activity(state: WorkflowState) -> ActivityCall:
    """Return the activity for the next step. All three run the same code, and differ in their name and options."""
    task, attempt, rules = state.task, state.attempt, state.rules
    call = partial(ActivityCall, task=task.id, heartbeat_timeout=rules.heartbeat_timeout)
    if not attempt.is_overridden:
        seconds = rules.call_timeout if task.timeout is None else task.timeout - attempt.seconds
        if (tool := task.tool or attempt.pending_tool_call(task.activity_kind)) is not None:
            label = f"{task.id}: {tool}"
            checked = task.guarded if attempt.approval is None else attempt.approval.outcome != "approved"
            checked = checked if attempt.resolution is None else attempt.resolution.outcome != "retried"
            named = label if rules.labels_types else None
            return call(CALL_TOOL, as_markdown(label), seconds=seconds, quick=True, checked=checked, type_label=named)
        if task.uses_model:
            return call(CALL_MODEL, as_markdown(task.id), seconds=seconds, requests=task.model_requests)
    return call(RUN_STEP, as_markdown(task.id), local=True, type_label=task.id if rules.labels_types else None)


def check_limits(state: WorkflowState, call: ActivityCall) -> None:
    """Raise `RunFailedError` if the step limit or the budget forbids this activity."""
    # An operator's decision is applied even at a limit, and undos never stop halfway.
    if state.attempt.resolution is not None or state.undoing:
        return
    if state.steps >= state.rules.max_steps:
        message = (
            f'the run reached its limit of {state.rules.max_steps:,} steps before task "{state.task.id}"; bound the '
            "loop with max_visits (in a full task, an edge_traversed_at_least branch), or raise the max_steps setting"
        )
        raise RunFailedError(Failure(kind="step_limit", task=state.task.id, message=message))
    if limit := reached_limit(state.rules.budget, state.usage, _BUDGET_LIMITS.get(call.activity, ())):
        raise RunFailedError(_over_budget(state, limit))


def allowance_of(state: WorkflowState) -> Budget:
    """Return the budget that is left for the next step."""
    return Budget() if state.undoing else remaining(state.rules.budget, state.usage)


def with_own_budget(state: WorkflowState, failure: Failure) -> Failure:
    """Restate a child's budget failure with this run's figures, unless only the child has that limit."""
    limit = failure.limit
    return _over_budget(state, limit) if limit and limit in limits_of(state.rules.budget) else failure


def after_step(state: WorkflowState, result: StepResult) -> WorkflowState:
    """Return the state after a step."""
    task, attempt = state.task, state.attempt.replace(ledger=result.ledger or state.attempt.ledger)
    if result.journal is None:
        seconds, usage = attempt.seconds + result.seconds, attempt.usage + result.usage
        attempt = attempt.replace(seconds=seconds, usage=usage, warnings=result.warnings)
        attempt = attempt.replace(calls=result.calls or attempt.calls)
    else:
        # The attempt is over. Its journal entry has its time and usage, which must not be counted again.
        attempt = attempt.replace(journal=result.journal, seconds=0, usage=Usage(), warnings=(), wait=None, calls=None)
    match result.action:
        case Continue(conversation):
            attempt = attempt.replace(partial=conversation, approval=None, resolution=None, child=None)
        case Retry(conversation):
            attempt = attempt.next(conversation)
        case WaitForAnswer():
            attempt = attempt.replace(asks=attempt.asks + 1)
        case WaitUntil(wait):
            attempt = attempt.replace(wait=wait)
        case GoTo(following):
            task = following.task
            attempt = StepInput(
                run=attempt.run,
                journal=attempt.journal,
                task=task.id,
                input=following.input,
                warnings=following.warnings,
                skipped=following.skipped,
                asks=attempt.asks,
            )
    return state.replace(
        task=task,
        attempt=attempt,
        steps=state.steps + (result.journal is not None),
        usage=state.usage + result.usage,
        warnings=tuple(dict.fromkeys(state.warnings + result.warnings))[: limits.WARNINGS],
    )


def after_ask(state: WorkflowState, closed: ClosedAsk, journal: str) -> WorkflowState:
    """Return the state in which the next step gets the result of this ask."""
    request = closed.ask.request
    vote = closed.ask.votes[-1] if closed.ask.votes and closed.outcome != "expired" else None
    result = AskResult(
        kind=request.kind,
        outcome=closed.outcome,
        value=(vote and vote.value) or request.edit,
        vote=vote and vote.replace(value=None),
        note=closed.note,
        starts=request.starts,
        cause=request.cause,
    )
    attempt = state.attempt.replace(journal=journal)
    if request.kind in ("approval", "question"):
        attempt = attempt.replace(approval=result)
    elif request.kind == "failure" and closed.outcome == "retried":
        # The operator decided on the failure, not on the calls that succeeded before it, so their results are kept.
        attempt = attempt.next(attempt.partial)
    elif request.kind == "failure":
        attempt = attempt.replace(number=attempt.number + 1, resolution=result)
    elif request.kind == "repeat" and closed.outcome == "retried":
        attempt = attempt.replace(may_repeat=True)
    elif request.kind == "unknown_outcome" or closed.outcome != "retried":
        attempt = attempt.replace(resolution=result)
    return state.replace(attempt=attempt)


def _over_budget(state: WorkflowState, limit: Limit) -> Failure:
    allowed = format_amount(limit, limits_of(state.rules.budget)[limit])
    used, task = format_amount(limit, getattr(state.usage, limit)), state.task.id
    message = f'the run reached its budget of {allowed} ({flag_of(limit)}) at task "{task}", having used {used}'
    return Failure(kind="budget", task=task, limit=limit, message=message)

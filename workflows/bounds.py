"""The step limit and the budget, checked before each activity."""

from ..schemas.budget import MODEL_LIMITS, TOOL_LIMITS, Limit, amount, flag_of, limits_of, reached
from ..schemas.contracts import CALL_MODEL, CALL_TOOL, Failure, Position
from .scheduling import Job, RunFailedError

_LIMITS = {CALL_MODEL: MODEL_LIMITS, CALL_TOOL: TOOL_LIMITS}


def check(position: Position, job: Job) -> None:
    # What an operator has just decided is applied even at a limit.
    if position.attempt.resolution is not None:
        return
    if position.steps >= position.rules.max_steps:
        task = position.task.id
        message = (
            f'the run reached its limit of {position.rules.max_steps:,} steps before task "{task}"; bound the loop '
            "with an edge_traversed_at_least branch, or raise the max_steps setting"
        )
        raise RunFailedError(Failure(kind="step_limit", task=task, message=message))
    if limit := reached(position.rules.budget, position.usage, _LIMITS.get(job.activity, ())):
        raise RunFailedError(over_budget(position, limit))


def explained(position: Position, failure: Failure) -> Failure:
    """Word a child's budget failure with this run's figures, unless the limit that it reached was its own."""
    limit = failure.limit
    return over_budget(position, limit) if limit and limit in limits_of(position.rules.budget) else failure


def over_budget(position: Position, limit: Limit) -> Failure:
    task = position.task.id
    allowed, used = (
        amount(limit, limits_of(position.rules.budget)[limit]),
        amount(limit, getattr(position.usage, limit)),
    )
    message = f'the run reached its budget of {allowed} ({flag_of(limit)}) at task "{task}", having used {used}'
    return Failure(kind="budget", task=task, limit=limit, message=message)

"""How a run's position changes, and which activity comes next. Values in, values out."""

from ..schemas import limits
from ..schemas.asks import ClosedAsk, Settlement
from ..schemas.contracts import CALL_MODEL, CALL_TOOL, RUN_STEP, Attempt, Brief, Entrance, Outcome, Position
from ..schemas.plan import MODEL_HANDLERS
from ..schemas.text import as_markdown
from ..schemas.usage import Usage
from .scheduling import Job


def next_job(position: Position) -> Job:
    task, attempt = position.task, position.attempt
    seconds = position.rules.call_timeout if task.timeout is None else task.timeout - attempt.seconds
    # An operator has spoken for the whole attempt, so no call is left to make.
    decided = attempt.resolution is not None and attempt.resolution.kind != "unknown_outcome"
    if not decided and (tool := _tool_to_call(task, attempt)) is not None:
        return Job(CALL_TOOL, as_markdown(f"{task.id}: {tool}"), task.id, seconds=seconds)
    if not decided and task.handler in MODEL_HANDLERS:
        return Job(CALL_MODEL, as_markdown(task.id), task.id, seconds=seconds, requests=task.model_requests)
    return Job(RUN_STEP, as_markdown(task.id), task.id, local=True)


def _tool_to_call(task: Brief, attempt: Attempt) -> str | None:
    calls = attempt.value.calls
    if task.tool is not None or calls is None:
        return task.tool
    # A chat answers the calls that its input ends with, but leaves alone a batch that another task began.
    finishes_chat = task.handler == "chat_completion" and (calls.untouched or attempt.partial is not None)
    return calls.next if task.handler == "execute_tool_calls" or finishes_chat else None


def after_activity(position: Position, outcome: Outcome) -> Position:
    attempt = position.attempt
    # The journal grows exactly when an attempt is over. What it used is then on record, and not to be counted again.
    over = outcome.journal is not None
    attempt = attempt.model_copy(
        update={
            "journal": outcome.journal or attempt.journal,
            "seconds": 0 if over else attempt.seconds + outcome.seconds,
            "usage": Usage() if over else attempt.usage + outcome.usage,
            "asks": attempt.asks + (outcome.then == "ask"),
            "warnings": () if over else outcome.warnings,
            "ledger": outcome.ledger or attempt.ledger,
        }
    )
    if outcome.then == "continue":
        attempt = attempt.model_copy(
            update={"partial": outcome.value, "approval": None, "resolution": None, "child": None}
        )
    elif outcome.then == "retry":
        attempt = attempt.next(outcome.value)
    elif outcome.next is not None:
        attempt = _first_attempt(attempt, outcome.next)
    return position.model_copy(
        update={
            "task": outcome.next.task if outcome.next else position.task,
            "attempt": attempt,
            "steps": position.steps + over,
            "usage": position.usage + outcome.usage,
            "warnings": tuple(dict.fromkeys(position.warnings + outcome.warnings))[: limits.WARNINGS],
        }
    )


def after_ask(position: Position, closed: ClosedAsk, journal: str) -> Position:
    request = closed.ask.request
    vote = closed.ask.votes[-1] if closed.ask.votes and closed.outcome != "expired" else None
    settlement = Settlement(
        kind=request.kind,
        outcome=closed.outcome,
        value=(vote and vote.value) or request.edit,
        vote=vote and vote.model_copy(update={"value": None}),
        note=closed.note,
        starts=request.starts,
        cause=request.cause,
    )
    attempt = position.attempt.model_copy(update={"journal": journal})
    if request.kind in ("approval", "question"):
        attempt = attempt.model_copy(update={"approval": settlement})
    elif request.kind == "failure" and closed.outcome == "retried":
        # The operator was shown the failure, not the calls that had succeeded before it, so those stand.
        attempt = attempt.next(attempt.partial)
    elif request.kind == "failure":
        attempt = attempt.model_copy(update={"number": attempt.number + 1, "resolution": settlement})
    elif request.kind == "unknown_outcome" or closed.outcome != "retried":
        attempt = attempt.model_copy(update={"resolution": settlement})
    return position.model_copy(update={"attempt": attempt})


def _first_attempt(last: Attempt, entrance: Entrance) -> Attempt:
    return Attempt(
        run=last.run,
        journal=last.journal,
        task=entrance.task.id,
        input=entrance.input,
        warnings=entrance.warnings,
        asks=last.asks,
    )

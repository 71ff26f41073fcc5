"""Where a run that has ended goes on, for `retry` and for a callee that its caller takes up again."""

from dataclasses import dataclass

from ..schemas.contracts import Attempt, Brief, Position, Resumption, Summary
from ..schemas.journal import Entry
from ..schemas.pin import Pin
from ..schemas.plan import MODEL_HANDLERS, Plan
from ..schemas.record import Status
from .journal import Journal
from .values import Values


@dataclass(frozen=True)
class WayOn:
    resume: str
    """Digest of the `Resumption`."""
    redone: tuple[Entry, ...] = ()
    """Finished attempts that it goes back over."""


async def way_on(values: Values, summary: Summary) -> WayOn | None:
    """None if going on would only end the same way, or the run has not said where it stood."""
    if summary.position is None:
        return WayOn(summary.resume) if summary.resume else None
    position = summary.position.model_copy(update={"steps": 0, "waiting": (), "refusals": ()})
    attempt, kind = position.attempt, summary.failure and summary.failure.kind
    paused = any(ask.request.kind == "failure" for ask in summary.waiting)
    if not paused and (summary.status is Status.CANCELLED or kind in ("budget", "step_limit", "setup")):
        return await _at(values, position)

    plan = await values.load_record(Plan, (await values.load_record(Pin, attempt.run.pin)).plan)
    raised, asks_model = position.task.handler == "raise_error", position.task.handler in MODEL_HANDLERS
    if paused or (kind == "task" and not raised):
        # Numbered past the author's own retries, which is how a `map` knows an operator's order.
        number = max(attempt.number, _retries(plan, attempt.task)) + 1
        again = attempt.next(attempt.partial).model_copy(update={"number": number})
        return await _at(values, position.model_copy(update={"attempt": again}))
    if kind not in (None, "task", "chain"):
        return None
    course = [entry for _, entry in await Journal(values).course(attempt.journal, inherited=False)]
    last = course[-1]
    # A model's reply that matched no branch may be another the next time.
    if kind == "chain" and last.task == attempt.task and last.output and not last.next and asks_model:
        return await _back_to(values, plan, position, (last,))
    if (index := _cause(course, routed=raised)) is None:
        return None
    return await _back_to(values, plan, position, tuple(course[index:]))


async def _at(values: Values, position: Position) -> WayOn:
    return WayOn(await values.save_record(Resumption(position=position)))


def _cause(course: list[Entry], *, routed: bool) -> int | None:
    """The last map that collected errors or, with `routed`, the last failure that `on_failure` took."""
    later: set[str | None] = set()
    found = None
    for index in reversed(range(len(course))):
        if (entry := course[index]).output is None:
            continue
        # A later visit has superseded this one.
        wanted = entry.task not in later and (entry.failed_items > 0 or (routed and entry.error is not None))
        # Of failures in a row, the others came from handling the first.
        if found is not None and not (wanted and entry.error and course[found].error):
            break
        found = index if wanted else None
        later.add(entry.task)
    return found


async def _back_to(values: Values, plan: Plan, position: Position, redone: tuple[Entry, ...]) -> WayOn:
    entry, last = redone[0], position.attempt
    task = entry.task or ""
    # The worker fills in the task's brief and its input, which may need a template.
    attempt = Attempt(
        run=last.run,
        journal=last.journal,
        task=task,
        input=last.input,
        number=max(entry.attempt, _retries(plan, task)) + 1,
        asks=last.asks,
        ledger=entry.ledger,
    )
    back = position.model_copy(update={"task": Brief(id=task, handler="noop"), "attempt": attempt})
    return WayOn(await values.save_record(Resumption(position=back, rewind=entry.parent)), redone)


def _retries(plan: Plan, task: str) -> int:
    return next(each.retries for each in plan.tasks if each.id == task)

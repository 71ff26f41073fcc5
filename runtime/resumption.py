"""Where a run that has ended goes on, for `retry` and for a callee that its caller takes up again."""

from dataclasses import dataclass

from ..schemas.contracts import Attempt, Brief, Position, Resumption, Summary
from ..schemas.journal import Entry
from ..schemas.ledger import Prospect
from ..schemas.pin import Pin
from ..schemas.plan import MODEL_HANDLERS, Plan
from ..schemas.record import Status
from .effects import side_effects
from .journal import Journal
from .values import Values

# These end a run between two activities, or in one that can simply run again.
_INTERRUPTIONS = ("budget", "step_limit", "setup", "store", "internal")


async def way_on(values: Values, summary: Summary) -> str | None:
    """The digest of a `Resumption`. None if going on would only end the same way, or nothing says where it stood."""
    if summary.position is None:
        return summary.resume
    position = summary.position.model_copy(update={"steps": 0, "waiting": (), "refusals": ()})
    attempt, kind = position.attempt, summary.failure and summary.failure.kind
    paused = any(ask.request.kind == "failure" for ask in summary.waiting)
    if not paused and summary.status is Status.CANCELLED:
        # Its simulation task was cancelled with it, which is no result.
        return await _at(values, position.model_copy(update={"attempt": attempt.model_copy(update={"child": None})}))
    if not paused and kind in _INTERRUPTIONS:
        return await _at(values, position)

    pin = await values.load_record(Pin, attempt.run.pin)
    plan = await values.load_record(Plan, pin.plan)
    # A person may answer otherwise the next time, while the policy is pinned.
    was_asked = kind == "blocked" and bool(attempt.approval or attempt.ledger or attempt.child)
    if paused or was_asked or kind == "outcome_unknown" or (kind == "task" and position.task.handler != "raise_error"):
        # Numbered past the author's own retries, which is how a `map` knows an operator's order.
        number = max(attempt.number, _retries(plan, attempt.task)) + 1
        again = attempt.next(attempt.partial).model_copy(update={"number": number})
        return await _at(values, position.model_copy(update={"attempt": again}))
    rewind = await rewind_of(values, summary)
    return await _back_to(values, plan, position, rewind.entry) if rewind and not rewind.obstacle else None


@dataclass(frozen=True)
class Rewind:
    """The earlier attempt that a retry would have to go back to."""

    entry: Entry
    obstacle: str | None = None
    """The calls since then that forbid it: they would be made again, or may have undone what came before."""
    fork_from: str | None = None
    """The task from which a fork would do what a retry cannot."""


async def rewind_of(values: Values, summary: Summary) -> Rewind | None:
    position, kind = summary.position, summary.failure and summary.failure.kind
    if position is None or kind not in (None, "task", "chain"):
        return None
    attempt, handler = position.attempt, position.task.handler
    course = [entry for _, entry in await Journal(values).course(attempt.journal, inherited=False)]
    last = course[-1]
    # A model's reply that matched no branch may be another the next time.
    if kind == "chain" and last.task == attempt.task and last.output and not last.next and handler in MODEL_HANDLERS:
        return Rewind(last)
    if (index := _cause(course, routed=handler == "raise_error")) is None:
        return None
    pin, cause, since = await values.load_record(Pin, attempt.run.pin), course[index], course[index + 1 :]
    obstacle = await side_effects(values, pin, since)
    earlier = [entry for entry in course[:index] if entry.usage.tool_calls and entry.output]
    acting = [entry for entry in earlier if await side_effects(values, pin, [entry])]
    # A tool that undoes something is often idempotent. So every tool counts where there may have been work to undo,
    # which for a child workflow includes its parent's.
    if not obstacle and (acting or (summary.failure and (earlier or summary.parent))):
        obstacle = next((f'a tool in "{entry.task}"' for entry in since if entry.usage.tool_calls), None)
    return Rewind(cause, obstacle, (acting or earlier or [cause])[0].task)


async def has_effects(values: Values, summary: Summary) -> bool:
    """Return whether a run that has ended may have made a side effect."""
    if (position := summary.position) is None:
        # It never began, or was terminated and left no record of how far it came.
        return summary.pin is not None
    entries = [entry for _, entry in await Journal(values).entries(position.attempt.journal)]
    pin = await values.load_record(Pin, position.attempt.run.pin)
    return position.attempt.usage.tool_calls > 0 or await side_effects(values, pin, entries) is not None


async def prospect_of(values: Values, summary: Summary) -> Prospect | None:
    """For a callee with no way on. It starts anew only where that repeats no side effect, ask or callee of its own."""
    if summary.position is None:
        return None
    entries = [entry for _, entry in await Journal(values).entries(summary.position.attempt.journal)]
    # Over the calls that it has made, a person can still lead it elsewhere. A simulation task may have asked one.
    if any(entry.ask or (entry.child and not entry.ledger) for entry in entries):
        return None
    if any(entry.ledger for entry in entries) or await has_effects(values, summary):
        return "none"
    return "anew" if summary.usage.model_calls or summary.usage.tool_calls else "none"


async def _at(values: Values, position: Position) -> str:
    return await values.save_record(Resumption(position=position))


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


async def _back_to(values: Values, plan: Plan, position: Position, entry: Entry) -> str:
    last, task = position.attempt, entry.task or ""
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
    return await values.save_record(Resumption(position=back, rewind=entry.parent))


def _retries(plan: Plan, task: str) -> int:
    return next(each.retries for each in plan.tasks if each.id == task)

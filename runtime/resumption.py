"""Where a run that has ended goes on, for `retry` and for a callee that its caller takes up again."""

from ..schemas.contracts import Attempt, Brief, Position, Resumption, Summary
from ..schemas.journal import Entry
from ..schemas.ledger import Prospect
from ..schemas.pin import Pin
from ..schemas.plan import MODEL_HANDLERS, Plan
from ..schemas.record import Status
from .effects import made_in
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
        return await _back_to(values, plan, position, last)
    if (index := _cause(course, routed=raised)) is None:
        return None
    if course[index].error and await _was_overcome(values, pin, plan, course[index:]):
        return None
    return await _back_to(values, plan, position, course[index])


async def _was_overcome(values: Values, pin: Pin, plan: Plan, since: list[Entry]) -> bool:
    """Whether the run came back from this failure to its usual course, and made a side effect there."""
    tasks, usual = {task.id: task for task in plan.tasks}, [since[0].task or ""]
    for name in usual:
        usual += {branch.goto for branch in tasks[name].branches if branch.goto in tasks} - set(usual)
    for entry in since[1:]:
        if entry.task in usual[1:] and not entry.ask:
            called = entry.ledger and entry.usage.tool_calls
            if called or await made_in(values, pin.tools, tasks[entry.task], entry):
                return True
    return False


async def prospect_of(values: Values, summary: Summary) -> Prospect | None:
    """For a callee with no way on. It starts anew only where that repeats no side effect, ask or callee of its own."""
    if summary.position is None:
        return None
    attempt = summary.position.attempt
    entries = [entry for _, entry in await Journal(values).entries(attempt.journal)]
    # Over the calls that it has made, a person can still lead it elsewhere. A simulation task may have asked one.
    if any(entry.ask or (entry.child and not entry.ledger) for entry in entries):
        return None
    pin = await values.load_record(Pin, attempt.run.pin)
    tasks = {task.id: task for task in (await values.load_record(Plan, pin.plan)).tasks}
    for entry in entries:
        if entry.ledger or (entry.task and await made_in(values, pin.tools, tasks[entry.task], entry)):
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

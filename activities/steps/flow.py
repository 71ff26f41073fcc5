"""The end of an attempt: its journal entry, and where the run goes from it."""

from datetime import UTC, datetime
from typing import Any

from ...compiler.templates import TemplateError
from ...schemas import limits
from ...schemas.contracts import Brief, Entrance, Failure, Outcome
from ...schemas.journal import Entry
from ...schemas.plan import END
from ...schemas.text import clip
from ...schemas.values import Handle, Value
from .branches import next_task
from .errors import AttemptError, FatalError, OverBudgetError, StopError
from .inputs import prepare
from .refusals import is_routed
from .scene import Done, Scene, Work
from .tool_chain import is_pure
from .troubles import about_failure

_LABEL_CHARS = 100


async def enter(scene: Scene, incoming: Handle) -> Entrance:
    task = scene.task
    tool = str(task.tool) if task.tool else None
    if task.handler == "tool_chain" and not is_pure(scene.services, task):
        tool = ", ".join(step.tool for step in task.steps)
    brief = Brief(
        id=task.id,
        handler=task.handler,
        tool=tool and clip(tool, _LABEL_CHARS),
        timeout=task.timeout,
        model_requests=scene.retry.requests,
    )
    warnings: list[str] = []
    prepared = await prepare(scene, incoming, warnings.append)
    return Entrance(task=brief, input=prepared, warnings=tuple(warnings))


async def succeed(work: Work, done: Done) -> Outcome:
    scene, task = work.scene, work.scene.task
    evaluated, handle = done.eval, await scene.values.save_text(done.eval)
    if done.detour is not None:
        target = None if done.detour == END else done.detour
        return await _move(work, _entry(work, output=done.output, eval=handle, next=target), done.output)
    if done.unless_routed and not await is_routed(scene, done):
        raise done.unless_routed
    printed = target = fatal = None
    field = "eval"
    try:
        if task.eval_template is not None:
            own = scene.at(scene.state.with_result(task.id, done.output, handle))
            evaluated = await own.render_data_text(task.eval_template)
            handle = await scene.values.save_text(evaluated)
        field = "print"
        if task.print_template is not None:
            own = scene.at(scene.state.with_result(task.id, done.output, handle))
            printed = await scene.values.save_text(await own.render(task.print_template, strict=False))
        target = next_task(task, evaluated, scene.state.counters)
    except TemplateError as error:
        fatal = FatalError(task.id, f"{field}: {error}")
    except FatalError as error:
        fatal = error
    # The handler's work is done and paid for, so it is on record even if the run ends here.
    entry = _entry(work, output=done.output, eval=handle, printed=printed, next=target)
    return await _move(work, entry, done.output, fatal and fatal.failure)


async def fail(work: Work, error: AttemptError) -> tuple[Outcome, str]:
    """The outcome of a failed attempt, and its error text."""
    scene, task = work.scene, work.scene.task
    if isinstance(error, StopError):
        text = clip(f'task "{task.id}": {error}', limits.ERROR_CHARS)
        head, _ = await scene.services.journal.append(_entry(work, error=text))
        return outcome(
            work, then="fail", journal=head, failure=Failure(kind=error.kind, task=task.id, message=text)
        ), text
    text = clip(f'task "{task.id}" failed: {error}', limits.ERROR_CHARS)
    if isinstance(error, OverBudgetError):
        head, _ = await scene.services.journal.append(_entry(work, error=text))
        return outcome(work, then="retry", journal=head, value=work.attempt.partial), text
    last = error.final or work.attempt.number >= task.retries
    if last and task.on_failure is not None:
        carried = error.carried or work.attempt.input
        return await _move(work, _entry(work, error=text, output=carried, next=task.on_failure), carried), text
    head, _ = await scene.services.journal.append(_entry(work, error=text))
    if not last:
        return outcome(work, then="retry", journal=head), text
    if task.pauses:
        return outcome(work, then="ask", journal=head, ask=await about_failure(work, text)), text
    cause = f"\nIt was handling an earlier failure: {scene.state.first_error}" if scene.state.first_error else ""
    failure = Failure(kind="task", task=task.id, message=text + cause)
    return outcome(work, then="fail", journal=head, failure=failure), text


async def _move(work: Work, entry: Entry, output: Handle, failure: Failure | None = None) -> Outcome:
    scene = work.scene
    head, state = await scene.services.journal.append(entry)
    if failure is not None:
        return outcome(work, then="fail", journal=head, failure=failure)
    if entry.next is None:
        return outcome(work, then="end", journal=head, value=await _typed(scene, output))
    try:
        entrance = await enter(scene.at(state, scene.pinned.tasks[entry.next]), output)
    except FatalError as error:
        return outcome(work, then="fail", journal=head, failure=error.failure)
    return outcome(work, then="move", journal=head, next=entrance)


async def _typed(scene: Scene, output: Handle) -> Handle:
    """An untyped input gets a type when it becomes the result."""
    if output.type != "any":
        return output
    value = await scene.values.load(output)
    if isinstance(value.data, bool | int | float):
        return await scene.values.save_text(await scene.render("{{.}}", value))
    return output.model_copy(update={"type": Value.of(value.data).type})


def _entry(work: Work, **result: Any) -> Entry:
    attempt = work.attempt
    return Entry(
        parent=attempt.journal,
        task=attempt.task,
        attempt=attempt.number,
        input=attempt.input if work.scene.pinned.plan.debug else None,
        at=datetime.now(UTC),
        seconds=round(attempt.seconds + work.seconds, 3),
        usage=attempt.usage + work.usage,
        child=attempt.child or work.callee,
        warnings=work.warnings,
        ledger=work.ledger,
        failed_items=work.failed_items,
        **result,
    )


def outcome(work: Work, **where: Any) -> Outcome:
    seconds = round(work.seconds, 3)
    return Outcome(seconds=seconds, usage=work.usage, ledger=work.ledger, warnings=work.warnings, **where)

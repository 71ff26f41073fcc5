"""The life of a step: `run_step` is the whole of it.

A step is one activity. It runs the task's handler, which makes at most one call. If that ends the attempt, the step
also picks the branch, appends an entry to the journal and prepares the next task's input. So a turn of an agent loop is
two activities, and no template or large value is ever handled in the workflow.
"""

from datetime import UTC, datetime
from typing import Any

from ..compiler.templates import TemplateError
from ..schemas import limits
from ..schemas.asks import AskDetail, AskKind, AskResult
from ..schemas.base import Frozen
from ..schemas.call_log import CallLog
from ..schemas.contracts import Action, Fail, Failure, Finish, GoTo, Retry, StepResult, WaitForAnswer
from ..schemas.plan import END, undo_id
from ..schemas.stored import JournalEntry
from ..schemas.text import clip
from ..schemas.values import Handle, Value
from .asks.create import NEVER_EXPIRES, create_ask, who_and_why
from .branches import as_case, is_routed, next_task
from .context import Done, StepContext
from .errors import AttemptError, FatalError, NotStartedError, OverBudgetError, StopError
from .evaluation import instead_of_asking
from .handlers.undo import undo_of_visit
from .inputs import prepare_task
from .repeats import ask_before_repeating, instead_of_repeating

_OPERATOR_CHOICES = "Try again, give its result, or fail it?"


class StepOutcome(Frozen):
    """The result of a step and, if its attempt has failed, the error text for the Temporal UI."""

    result: StepResult
    error: str | None = None


async def run_step(ctx: StepContext) -> StepOutcome:
    """Run the task's handler, and return what the workflow does next."""
    task = ctx.task
    if ctx.step.skipped:
        return StepOutcome(result=await _leave_task(ctx, ctx.step.input, task.on_skipped, skipped=True))
    try:
        if ctx.step.resolution and ctx.step.is_overridden:
            result = await _apply_operator_decision(ctx, ctx.step.resolution)
        elif task.max_visits and ctx.step.number == 0 and ctx.state.kept_visits.get(task.id, 0) >= task.max_visits:
            # The failure is final, so a further attempt is one that an operator has asked for.
            raise AttemptError(f"it has reached its max_visits of {task.max_visits}", final=True)
        elif task.undoes and (problem := ctx.state.undos[-1].problem):
            raise AttemptError(problem)
        else:
            result = await ask_before_repeating(ctx) or await ctx.handler.run(ctx)
        if not isinstance(result, Done):
            # The attempt is not over: it has more calls to make, or waits for a person or a child workflow.
            calls = await ctx.values.save_record(_call_log(ctx)) if ctx.calls else None
            return StepOutcome(result=_result(ctx, result).replace(calls=calls))
        return StepOutcome(result=await _succeed(ctx, result))
    except NotStartedError:
        return StepOutcome(result=StepResult(then="fail"))
    except AttemptError as error:
        stops = isinstance(error, StopError)
        text = clip(f'task "{ctx.task.id}"{"" if stops else " failed"}: {error}', limits.ERROR_CHARS)
        return StepOutcome(result=await _fail(ctx, error, text), error=text)


async def report_losses(ctx: StepContext) -> StepOutcome:
    """Ask an operator about a step that keeps losing its worker."""
    problem = f'A call of task "{ctx.task.id}" lost its worker {limits.LOSSES} times, and may be what kills it.'
    ask = await _ask_operator(ctx, "lost_worker", f"{problem} The worker's log may say. ")
    return StepOutcome(result=_result(ctx, ask))


async def report_cancel(ctx: StepContext) -> StepOutcome:
    """Describe the side effect that a cancel has interrupted, if the step was making one."""
    interrupted = await ctx.handler.on_cancel(ctx) if ctx.handler.on_cancel else None
    return StepOutcome(result=StepResult(then="fail", failure=interrupted, warnings=ctx.warnings))


async def _succeed(ctx: StepContext, done: Done) -> StepResult:
    """Render the task's `eval` and `print`, and follow the branch that matches."""
    task = ctx.task
    # An eval that is always the same says nothing, and a short task has no branch that tests it.
    evaluated = "" if task.short and ctx.handler.evals == (done.eval,) else done.eval
    eval_handle = await ctx.values.save_text(evaluated)
    if done.goto is not None:
        return await _leave_task(ctx, done.output, done.goto, eval=eval_handle)
    if done.unless_routed and task.short:
        if (refused := task.on_expired if evaluated == "expired" else task.on_denied) is None:
            raise done.unless_routed
        return await _leave_task(ctx, done.output, refused, eval=eval_handle)
    if done.unless_routed and not await is_routed(ctx, done):
        raise done.unless_routed
    ctx.undos += await undo_of_visit(ctx, done.output)
    printed = target = failure = None
    field = "switch" if task.short else "eval"
    try:
        if task.eval_template is not None:
            after = ctx.at(ctx.state.with_result(task.id, done.output, eval_handle))
            evaluated = await after.render_data_text(task.eval_template)
            evaluated = await as_case(after, evaluated) if task.short else evaluated
            eval_handle = await ctx.values.save_text(evaluated)
        field = "print"
        if task.print_template is not None:
            after = ctx.at(ctx.state.with_result(task.id, done.output, eval_handle))
            printed = await ctx.values.save_text(await after.render(task.print_template, strict=False))
        target = next_task(task, evaluated, ctx.state.counters)
    except TemplateError as error:
        failure = FatalError(task.id, f"{field}: {error}").failure
    except FatalError as error:
        failure = error.failure
    # The handler's work is done and paid for, so it is recorded even if the run fails here.
    return await _leave_task(ctx, done.output, target, failure, eval=eval_handle, printed=printed)


async def _fail(ctx: StepContext, error: AttemptError, text: str) -> StepResult:
    """Record the failed attempt, then retry the task, follow `on_failure`, ask an operator or end the run."""
    task, step = ctx.task, ctx.step
    is_last = error.final or step.number >= task.retries
    if is_last and task.on_failure is not None and not isinstance(error, StopError | OverBudgetError):
        return await _leave_task(ctx, error.carried or step.input, task.on_failure, error=text)
    if task.undoes and step.resolution and step.resolution.kind == "failure":
        ctx.warn(f'"{task.undoes}" was not undone: {error}')
        return await _leave_task(ctx, step.input, None, error=text)
    head, _ = await ctx.services.journal.append(_entry(ctx, error=text))
    if isinstance(error, StopError) and not task.undoes:
        action = Fail(Failure(kind=error.kind, task=task.id, message=text))
    elif isinstance(error, OverBudgetError):
        action = Retry(step.partial)
    elif not is_last:
        action = Retry(step.partial if ctx.handler.loops else None)
    elif task.pauses:
        action = await _ask_operator(ctx, "failure", f"{text}\n")
    else:
        cause = f"\nIt was handling an earlier failure: {ctx.state.first_error}" if ctx.state.first_error else ""
        action = Fail(Failure(kind="task", task=task.id, message=text + cause))
    return _result(ctx, action, head)


async def _leave_task(
    ctx: StepContext, output: Handle, target: str | None, failure: Failure | None = None, **recorded: Any
) -> StepResult:
    """Record the end of this visit, then prepare the next task or end the run."""
    target = None if target == END else target
    undone = ctx.state.undos[-1].id if ctx.task.undoes and "error" not in recorded else None
    head, state = await ctx.services.journal.append(_entry(ctx, output=output, next=target, undone=undone, **recorded))
    if ctx.task.is_undoing and state.undos:
        target, output = undo_id(state.undos[-1].task), state.undos[-1].input
    if failure is not None:
        return _result(ctx, Fail(failure), head)
    if target is None:
        return _result(ctx, Finish(await _with_type(ctx, output)), head)
    try:
        return _result(ctx, GoTo(await prepare_task(ctx.at(state, ctx.loaded.tasks[target]), output)), head)
    except FatalError as error:
        return _result(ctx, Fail(error.failure), head)


async def _with_type(ctx: StepContext, output: Handle) -> Handle:
    """Give a type to an untyped input that has become the run's result."""
    if output.type != "any":
        return output
    value = await ctx.values.load(output)
    if isinstance(value.data, bool | int | float):
        return await ctx.values.save_text(await ctx.render("{{.}}", value))
    return output.replace(type=Value.of(value.data).type)


async def _ask_operator(ctx: StepContext, kind: AskKind, problem: str) -> WaitForAnswer:
    given, schema_of = ctx.step.input, ctx.handler.result_schema
    detail = AskDetail(
        question=problem + _OPERATOR_CHOICES,
        arguments=None if given.type == "chat_history" else given,
        value_schema=schema_of(ctx.task) if schema_of else None,
    )
    return await create_ask(ctx, kind, NEVER_EXPIRES, detail)


async def _apply_operator_decision(ctx: StepContext, decision: AskResult) -> Done:
    """Fail the task, or finish it with the result that the operator gave in place of its call's."""
    if decision.kind == "repeat":
        return await instead_of_repeating(ctx, decision)
    if decision.outcome == "failed" and decision.kind == "failure" and ctx.task.undoes:
        raise AttemptError(f"given up{who_and_why(decision)}")
    if decision.outcome == "failed" and decision.kind == "failure":
        raise FatalError(ctx.task.id, f"given up{who_and_why(decision)}\n{ctx.state.latest_error}", "task")
    if decision.outcome == "failed":
        raise AttemptError(f"its call kept losing its worker, and was given up{who_and_why(decision)}")
    return await ctx.handler.use_result(ctx, decision.value or await ctx.values.save(Value.of(None)))


def _entry(ctx: StepContext, **fields: Any) -> JournalEntry:
    step = ctx.step
    return JournalEntry(
        parent=step.journal,
        task=step.task,
        attempt=step.number,
        input=step.input if ctx.plan.debug else None,
        at=datetime.now(UTC),
        seconds=round(step.seconds + ctx.seconds, 3),
        usage=step.usage + ctx.usage,
        child=step.child or ctx.child,
        warnings=ctx.warnings,
        ledger=ctx.ledger,
        failed_items=ctx.failed_items,
        undos=ctx.undos,
        undoing=ctx.task.is_undoing,
        given=step.input,
        calls=_call_log(ctx) if ctx.calls or step.calls else None,
        **fields,
    )


def _call_log(ctx: StepContext) -> CallLog:
    return CallLog(earlier=ctx.step.calls, calls=tuple(ctx.calls))


def _result(ctx: StepContext, action: Action, journal: str | None = None) -> StepResult:
    if ctx.pin.evaluation and isinstance(action, WaitForAnswer):
        action = instead_of_asking(action)
    seconds = round(ctx.seconds, 3)
    return StepResult.of(
        action, journal=journal, seconds=seconds, usage=ctx.usage, ledger=ctx.ledger, warnings=ctx.warnings
    )

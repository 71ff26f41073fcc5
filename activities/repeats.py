"""Asks an operator before a retry repeats a side effect that the run's undos have left in place.

`resume.py` lists those visits when it goes back, and the run carries the list in `RunRef.lasting`.
"""

from ..schemas.asks import AskDetail, AskResult
from ..schemas.contracts import WaitForAnswer
from ..schemas.stored import LastingVisit, LastingVisits, visit_key
from .asks.create import NEVER_EXPIRES, create_ask, who_and_why
from .context import Done, StepContext
from .errors import AttemptError


async def lasting_visit(ctx: StepContext) -> LastingVisit | None:
    """Return the visit from before a retry that the current one repeats, if its effects are still in place."""
    if ctx.run.lasting is None:
        return None
    visits = (await ctx.values.load_record(LastingVisits, ctx.run.lasting)).visits
    return visits.get(visit_key(ctx.task.id, ctx.state.kept_visits.get(ctx.task.id, 0)))


async def ask_before_repeating(ctx: StepContext) -> WaitForAnswer | None:
    """Return the ask, unless the visit repeats nothing or an operator has allowed it. A branch asks for itself."""
    step = ctx.step
    if step.may_repeat or step.settling or step.stopping or not ((visit := await lasting_visit(ctx)) and visit.effects):
        return None
    if visit.output is None:
        question = f'Before the retry, task "{ctx.task.id}" stopped halfway, and may have left this in place: '
        choices = "Run it again, give its result, or fail it?"
    else:
        question = f'Before the retry, task "{ctx.task.id}" succeeded, and this was not undone: '
        choices = "Run it again, take it as done with its earlier result, or fail it?"
    given = None if step.input.type == "chat_history" else step.input
    detail = AskDetail(question=f"{question}{visit.effects}.\n{choices}", arguments=given)
    return await create_ask(ctx, "repeat", NEVER_EXPIRES, detail)


async def instead_of_repeating(ctx: StepContext, decision: AskResult) -> Done:
    """Fail the task, or finish it with the operator's result, which by default is the earlier one."""
    if decision.outcome == "failed":
        raise AttemptError(f"its repetition was refused{who_and_why(decision)}", final=True)
    visit = await lasting_visit(ctx)
    assert visit is not None, "the ask was about this visit"
    assert decision.value is not None, "an answer that gives no result has the value null"
    if visit.output is None or (await ctx.values.load(decision.value)).data is not None:
        return await ctx.handler.use_result(ctx, decision.value)
    return Done(visit.output, (await ctx.values.load(visit.eval)).data if visit.eval else "")

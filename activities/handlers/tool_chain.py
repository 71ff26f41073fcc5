"""The `tool_chain` handler, which runs the steps of a kerf workflow. Together they are one call, or none if pure."""

from collections.abc import Awaitable, Sequence
from typing import Any

from ...compiler.handlers import UNKNOWN
from ...runtime.secrets import given_to_call, masking_warning
from ...runtime.stopwatch import Stopwatch
from ...runtime.telemetry import genai
from ...runtime.telemetry.spans import tool_span
from ...schemas.asks import AskDetail, AskResult, NoAnswer
from ...schemas.budget import Usage
from ...schemas.contracts import Failure, WaitForAnswer
from ...schemas.plan import ToolStep
from ...schemas.values import Handle, Value
from .. import evaluation
from ..calls.log import log_tool_call
from ..calls.side_effects import (
    INTERRUPTED,
    CallId,
    ToolCallResult,
    ask_about_outcome,
    declared_failed,
    interrupted_call,
    operator_decision,
)
from ..calls.tool import mask_result
from ..context import Done, StepContext, TaskContext
from ..errors import AttemptError, StopError
from ..once import ClaimedCall, stable_id
from ..tools.errors import DeniedError, NoAnswerError, ToolError
from .base import Handler

_EVAL = "tools_executed"
_FAILED_MIDWAY = NoAnswer(message="an earlier attempt failed at some step, and the steps can only run from the first")


async def run_tool_chain(ctx: StepContext) -> Done | WaitForAnswer:
    steps, value = ctx.task.steps, (await ctx.values.load(steps_input(ctx))).as_json()
    if ctx.services.tool_chains.is_pure(steps):
        try:
            running = ctx.services.tool_chains.run_pure(value, steps)
            output = await _in_span(ctx, running, value, None, Stopwatch(ctx.call_seconds))
        except (ToolError, TimeoutError) as error:
            raise AttemptError(str(error) if isinstance(error, ToolError) else ctx.timeout_message) from None
        return Done(await _save_output(ctx, output), _EVAL)

    if ctx.pin.evaluation:
        for tool in sorted({step.tool for step in steps} - await ctx.services.tool_chains.read_only()):
            evaluation.refuse_unless_allowed(ctx, tool)
    call_id = CallId.of(ctx, None, repeatable=True)

    async def make(call: ClaimedCall[ToolCallResult]) -> ToolCallResult | WaitForAnswer:
        if unknown := _why_unsafe_to_run(ctx, call.earlier_starts):
            if (decision := operator_decision(ctx, call.earlier_starts)) is None:
                return await _ask_operator(ctx, call_id.key, unknown, call.earlier_starts)
            if decision.outcome != "retried":
                return await call.finish(lambda: _as_decided(ctx, decision))
        return await _run_steps(ctx, call, value, call_id.key)

    result = await ctx.once(call_id.claim(input_digest(ctx)), ToolCallResult, make)
    if isinstance(result, WaitForAnswer):
        return result
    log_tool_call(ctx, ", ".join(step.tool for step in steps), steps_input(ctx), call_id.key, result)
    if result.usage.denied_calls:
        raise StopError(result.error or "", "blocked")
    if result.value is None:
        raise AttemptError(result.error or ctx.timeout_message)
    return Done(result.value, _EVAL)


async def _run_steps(
    ctx: StepContext, call: ClaimedCall[ToolCallResult], value: Any, key: str
) -> ToolCallResult | WaitForAnswer:
    steps, stopwatch = ctx.task.steps, Stopwatch(ctx.call_seconds)
    given, has_effects = [value, [step.params for step in steps]], bool(_side_effects(ctx, steps))
    result = ToolCallResult(request=input_digest(ctx), usage=Usage(tool_calls=1, repeated_calls=call.earlier_starts))
    async with ctx.services.tool_chains.reserve() as runner:
        await call.start(repeatable=not has_effects, despite_cancel=ctx.must_finish(repeatable=not has_effects))
        try:
            with given_to_call(given):
                running = runner.run(value, steps, key, ctx.pin.policy, ctx.run_info)
                value = await _in_span(ctx, running, value, key, stopwatch)
        except DeniedError as error:
            acted = bool(_side_effects(ctx, steps[: error.steps_run]))
            result = result.replace(error=str(error), usage=Usage(tool_calls=int(acted), denied_calls=1))
        except (ToolError, TimeoutError) as error:
            result = (
                result.replace(error=str(error)) if isinstance(error, ToolError) else result.replace(timed_out=True)
            )
            if has_effects and isinstance(error, NoAnswerError | TimeoutError):
                cause = NoAnswer(message=result.error or ctx.timeout_message)
                return await _ask_operator(ctx, key, cause, call.earlier_starts + 1)
    result = result.replace(seconds=round(stopwatch.used, 3))

    async def build_result() -> ToolCallResult:
        if not result.succeeded:
            return result
        masked, changed = await mask_result(ctx, value, given)
        warning = masking_warning(f"the result of {ctx.task.id}") if changed else None
        return result.replace(value=await _save_output(ctx, masked), warning=warning)

    return await call.finish(build_result)


def _why_unsafe_to_run(ctx: StepContext, earlier_starts: int) -> NoAnswer | None:
    """Return the reason why running the steps from the first could repeat a side effect, if it could."""
    if earlier_starts and _side_effects(ctx, ctx.task.steps):
        return INTERRUPTED
    return _FAILED_MIDWAY if ctx.step.number and _side_effects(ctx, ctx.task.steps[:-1]) else None


async def _ask_operator(ctx: StepContext, key: str, cause: NoAnswer, starts: int) -> WaitForAnswer:
    detail = AskDetail(question="", arguments=steps_input(ctx))
    return await ask_about_outcome(ctx, _side_effects(ctx, ctx.task.steps), detail, key, cause, starts)


async def _as_decided(ctx: StepContext, decision: AskResult) -> ToolCallResult:
    result = ToolCallResult(request=input_digest(ctx), usage=Usage(tool_calls=1))
    if decision.outcome == "failed":
        return result.replace(error=declared_failed(decision))
    output = decision.value and (await ctx.values.load(decision.value)).data
    return result.replace(value=await _save_output(ctx, output))


async def _interrupted(ctx: StepContext) -> Failure | None:
    call_id, effects = CallId.of(ctx, None, repeatable=True), _side_effects(ctx, ctx.task.steps)
    return await interrupted_call(ctx, effects, call_id.key, call_id.claim(input_digest(ctx))) if effects else None


def steps_input(ctx: StepContext) -> Handle:
    """Return the value that the first step gets."""
    wrap = ctx.task.wrap
    return (ctx.state.variable(wrap.variable) if wrap and wrap.variable else None) or ctx.step.input


def input_digest(ctx: StepContext) -> str:
    """Return the digest of that value, which is part of the claim's name."""
    return stable_id(steps_input(ctx).encode().decode())[:16]


def _side_effects(ctx: StepContext, steps: Sequence[ToolStep]) -> str:
    """Name those of the steps that have side effects."""
    return ", ".join(dict.fromkeys(step.tool for step in steps if step.tool in ctx.pin.step_effects))


async def _in_span(ctx: StepContext, running: Awaitable[Any], given: Any, key: str | None, stopwatch: Stopwatch) -> Any:
    """Await the steps in one span, within the task's time limit."""
    if not ctx.task.steps:
        return await running
    with tool_span("tool_chain", key, given) as span:
        span.set_attributes({genai.TOOL_CHAIN_STEPS: [step.tool for step in ctx.task.steps]})
        async with stopwatch.running():
            result = await running
        span.set_content(genai.TOOL_CALL_RESULT, result)
        return result


async def _save_output(ctx: StepContext, output: Any) -> Handle:
    wrap = ctx.task.wrap
    return await ctx.values.save(Value.of(output if wrap is None else {wrap.key: output, **wrap.beside}))


def _tool_label(ctx: TaskContext) -> str | None:
    # Pure steps need no claim and no activity of their own.
    return None if ctx.services.tool_chains.is_pure(ctx.task.steps) else ", ".join(step.tool for step in ctx.task.steps)


TOOL_CHAIN = Handler(
    name="tool_chain",
    run=run_tool_chain,
    activity="tool",
    output=UNKNOWN,
    in_chains=False,
    label=lambda task: " → ".join(step.tool for step in task.steps) or task.handler,
    tool_label=_tool_label,
    on_cancel=_interrupted,
)

"""The `tool_chain` handler. All of its steps together are one call, or none if they are pure."""

from collections.abc import Awaitable, Sequence
from typing import Any

from ...runtime import genai
from ...runtime.secrets import given_to_call, masking_note
from ...runtime.spans import tool_span
from ...runtime.stopwatch import Stopwatch
from ...schemas.asks import AskDetail, NoAnswer
from ...schemas.contracts import Failure
from ...schemas.plan import Plan, Task, ToolStep
from ...schemas.usage import Usage
from ...schemas.values import Handle, Value
from ..calls import Call, claimed, name_of
from ..kerf.lending import why_not_lent
from ..tools.errors import DeniedError, NoAnswerError, ToolError
from .errors import AttemptError, MustAskError, StopError
from .masking import masked_result
from .scene import Done, Scene, Services, Work
from .side_effects import (
    WORKER_DIED,
    CallId,
    ToolResult,
    ask_operator,
    cancelled_call,
    declared_failed,
    operator_decision,
)

_EVAL = "tools_executed"
_FAILED_MIDWAY = NoAnswer(message="an earlier attempt failed at some step, and the steps can only run from the first")


def is_pure(services: Services, task: Task) -> bool:
    """Whether the task can do without a claim and an activity of its own."""
    return services.tool_chains.is_pure(task.steps)


async def survey(services: Services, plan: Plan) -> list[str]:
    """Warnings about the project's files. Until a worker has looked at its tools files, no step counts as pure."""
    tasks = [task for each in (plan, *plan.callees.values()) for task in each.tasks]
    warnings = await services.tool_chains.survey() if any(task.steps for task in tasks) else ()
    lends = any(task.extraction.lends_mcp for task in tasks)
    return [*warnings, *(why_not_lent(services.project.root) if lends else ())]


async def step_effects(services: Services, plan: Plan) -> tuple[str, ...]:
    """Return the tools of the plan's steps that have side effects."""
    used = {step.tool for each in (plan, *plan.callees.values()) for task in each.tasks for step in task.steps}
    return tuple(sorted(used & await services.tool_chains.side_effects())) if used else ()


async def run_tool_chain(work: Work) -> Done:
    scene, task = work.scene, work.scene.task
    value = (await scene.values.load(_given(work))).as_json()
    if is_pure(scene.services, task):
        try:
            steps = scene.services.tool_chains.run_pure(value, task.steps)
            result = await _watched(work, steps, value, None, Stopwatch(work.call_seconds))
        except (ToolError, TimeoutError) as error:
            raise AttemptError(str(error) if isinstance(error, ToolError) else work.out_of_time) from None
        return Done(await _save(scene, result), _EVAL)

    call_id = CallId.of(work, None, repeatable=True)
    async with claimed(scene.values.store, scene.run.key, call_id.claim(_request(work)), ToolResult) as call:
        made = call.result or await _as_decided(work, call, call_id.key) or await _make(work, call, value, call_id.key)
    if made.warning:
        work.warn(made.warning)
    work.seconds += made.seconds
    work.usage += made.usage
    if made.usage.denied_calls:
        raise StopError(made.error or "", "blocked")
    if made.value is None:
        raise AttemptError(made.error or work.out_of_time)
    return Done(made.value, _EVAL)


async def cancelled_steps(work: Work) -> Failure | None:
    """Describe the side effects of a `tool_chain` that a cancel has interrupted."""
    call_id, effects = CallId.of(work, None, repeatable=True), _effects(work, work.scene.task.steps)
    return await cancelled_call(work, effects, call_id.key, call_id.claim(_request(work))) if effects else None


def _given(work: Work) -> Handle:
    wrap = work.scene.task.wrap
    return (work.scene.state.variable(wrap.variable) if wrap and wrap.variable else None) or work.attempt.input


def _request(work: Work) -> str:
    return name_of(_given(work).encode().decode())[:16]


def _effects(work: Work, steps: Sequence[ToolStep]) -> str:
    """Name those of the steps that have side effects."""
    return ", ".join(dict.fromkeys(step.tool for step in steps if step.tool in work.scene.pinned.pin.step_effects))


async def _as_decided(work: Work, call: Call[ToolResult], key: str) -> ToolResult | None:
    """Where running the steps could repeat a side effect, ask an operator. None means that they are to run."""
    steps = work.scene.task.steps
    if call.earlier_starts and _effects(work, steps):
        doubt = WORKER_DIED
    elif work.attempt.number and _effects(work, steps[:-1]):
        doubt = _FAILED_MIDWAY
    else:
        return None
    if (decision := operator_decision(work, call.earlier_starts)) is None:
        raise await _question(work, key, doubt, call.earlier_starts)
    if decision.outcome == "retried":
        return None

    async def keep() -> ToolResult:
        if decision.outcome == "failed":
            return ToolResult(request=_request(work), error=declared_failed(decision), usage=Usage(tool_calls=1))
        result = decision.value and (await work.scene.values.load(decision.value)).data
        return ToolResult(request=_request(work), value=await _save(work.scene, result), usage=Usage(tool_calls=1))

    return await call.finish(keep)


async def _question(work: Work, key: str, cause: NoAnswer, starts: int) -> MustAskError:
    detail = AskDetail(question="", arguments=_given(work))
    return await ask_operator(work, _effects(work, work.scene.task.steps), detail, key, cause, starts)


async def _make(work: Work, call: Call[ToolResult], value: Any, key: str) -> ToolResult:
    scene, given = work.scene, [value, [step.params for step in work.scene.task.steps]]
    failure: dict[str, Any] = {}
    usage = Usage(tool_calls=1, repeated_calls=call.earlier_starts)
    has_effects, stopwatch = bool(_effects(work, scene.task.steps)), Stopwatch(work.call_seconds)
    async with scene.services.tool_chains.reserve() as runner:
        await call.start(repeatable=not has_effects)
        try:
            steps = runner.run(value, scene.task.steps, key, scene.pinned.pin.policy)
            with given_to_call(given):
                value = await _watched(work, steps, value, key, stopwatch)
        except DeniedError as error:
            failure = {"error": str(error)}
            acted = bool(_effects(work, scene.task.steps[: error.steps_run]))
            usage = Usage(tool_calls=int(acted), denied_calls=1)
        except (ToolError, TimeoutError) as error:
            failure = {"error": str(error)} if isinstance(error, ToolError) else {"timed_out": True}
            if has_effects and isinstance(error, NoAnswerError | TimeoutError):
                cause = NoAnswer(message=failure.get("error", work.out_of_time))
                raise await _question(work, key, cause, call.earlier_starts + 1) from None

    async def keep() -> ToolResult:
        seconds = round(stopwatch.used, 3)
        masked, changed = (None, False) if failure else await masked_result(scene, value, given)
        saved = None if failure else await _save(scene, masked)
        warning = masking_note(f"the result of {scene.task.id}") if changed else None
        return ToolResult(request=_request(work), value=saved, seconds=seconds, usage=usage, warning=warning, **failure)

    return await call.finish(keep)


async def _watched(work: Work, steps: Awaitable[Any], given: Any, key: str | None, stopwatch: Stopwatch) -> Any:
    """Within the task's time, and in one span."""
    if not (tools := [step.tool for step in work.scene.task.steps]):
        return await steps
    with tool_span("tool_chain", key, given) as watch:
        watch.note({genai.TOOL_CHAIN_STEPS: tools})
        async with stopwatch.running():
            result = await steps
        watch.show(genai.TOOL_CALL_RESULT, result)
        return result


async def _save(scene: Scene, result: Any) -> Handle:
    wrap = scene.task.wrap
    return await scene.values.save(Value.of(result if wrap is None else {wrap.key: result, **wrap.beside}))

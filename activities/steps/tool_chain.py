"""The `tool_chain` handler. All of its steps together are one repeatable call, or none if they are pure."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any

from ...runtime import genai
from ...runtime.secrets import given_to_call, masking_note
from ...runtime.spans import tool_span
from ...schemas.plan import Plan, Task
from ...schemas.usage import Usage
from ...schemas.values import Handle, Value
from ..calls import Call, claimed, name_of
from ..kerf.lending import why_not_lent
from ..tools.errors import ToolError
from .errors import AttemptError
from .masking import masked_result
from .scene import Done, Scene, Services, Work
from .side_effects import ToolResult

_EVAL = "tools_executed"


def is_pure(services: Services, task: Task) -> bool:
    """Whether the task can do without a claim and an activity of its own."""
    return services.tool_chains.is_pure(task.steps)


async def survey(services: Services, plan: Plan) -> list[str]:
    """Warnings about the project's files. Until a worker has looked at its tools files, no step counts as pure."""
    tasks = [task for each in (plan, *plan.callees.values()) for task in each.tasks]
    warnings = await services.tool_chains.survey() if any(task.steps for task in tasks) else ()
    lends = any(task.extraction.lends_mcp for task in tasks)
    return [*warnings, *(why_not_lent(services.project.root) if lends else ())]


async def run_tool_chain(work: Work) -> Done:
    scene, task = work.scene, work.scene.task
    named = scene.state.variable(task.wrap.variable) if task.wrap and task.wrap.variable else None
    given = named or work.attempt.input
    value = (await scene.values.load(given)).as_json()
    if is_pure(scene.services, task):
        try:
            result = await _watched(work, scene.services.tool_chains.run_pure(value, task.steps), value, None)
        except (ToolError, TimeoutError) as error:
            raise AttemptError(str(error) if isinstance(error, ToolError) else work.out_of_time) from None
        return Done(await _save(scene, result), _EVAL)

    key = name_of(scene.run.lineage or scene.run.key, *work.place, None)
    request = name_of(given.encode().decode())[:16]
    name = name_of(key, work.attempt.number, request)
    async with claimed(scene.values.store, scene.run.key, name, ToolResult) as call:
        made = call.result or await _make(work, call, value, key, request)
    if made.warning:
        work.warn(made.warning)
    work.seconds += made.seconds
    work.usage += made.usage
    if made.value is None:
        raise AttemptError(made.error or work.out_of_time)
    return Done(made.value, _EVAL)


async def _make(work: Work, call: Call[ToolResult], value: Any, key: str, request: str) -> ToolResult:
    scene, given = work.scene, [value, [step.params for step in work.scene.task.steps]]
    failure: dict[str, Any] = {}
    async with scene.services.tool_chains.reserve() as runner:
        await call.start(repeatable=True)
        began = time.monotonic()
        try:
            steps = runner.run(value, scene.task.steps, key, scene.pinned.pin.policy)
            with given_to_call(given):
                value = await _watched(work, steps, value, key)
        except ToolError as error:
            failure = {"error": str(error)}
        except TimeoutError:
            failure = {"timed_out": True}
        seconds = round(time.monotonic() - began, 3)

    async def keep() -> ToolResult:
        usage = Usage(tool_calls=1, repeated_calls=call.earlier_starts)
        masked, changed = (None, False) if failure else await masked_result(scene, value, given)
        saved = None if failure else await _save(scene, masked)
        warning = masking_note(f"the result of {scene.task.id}") if changed else None
        return ToolResult(request=request, value=saved, seconds=seconds, usage=usage, warning=warning, **failure)

    return await call.finish(keep)


async def _watched(work: Work, steps: Awaitable[Any], given: Any, key: str | None) -> Any:
    """Within the task's time, and in one span."""
    if not (tools := [step.tool for step in work.scene.task.steps]):
        return await steps
    with tool_span("tool_chain", key, given) as watch:
        watch.note({genai.TOOL_CHAIN_STEPS: tools})
        async with asyncio.timeout(work.call_seconds):
            result = await steps
        watch.show(genai.TOOL_CALL_RESULT, result)
        return result


async def _save(scene: Scene, result: Any) -> Handle:
    wrap = scene.task.wrap
    return await scene.values.save(Value.of(result if wrap is None else {wrap.key: result, **wrap.beside}))

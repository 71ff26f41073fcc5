"""The `tools` handler."""

from typing import Any

from ...compiler.templates import TemplateError
from ...schemas.plan import ToolName
from ...schemas.values import Handle
from ..tools.toolbox import ToolError
from .errors import AttemptError
from .invoking import Invocation, Returned, invoke
from .refusals import denied
from .scene import Done, Work


async def run_tool(work: Work, written: ToolName) -> Done:
    scene = work.scene
    tool = scene.pinned.catalogue.completed(written, scene.task.scope.args)
    if not tool.name:
        raise AttemptError(f'give tools.tool_name: "{tool.provider}" is not a provider with exactly one tool')
    if problem := scene.pinned.catalogue.args_problem(tool, scene.task.scope.args):
        raise AttemptError(f"{tool}: {problem}")

    async def keep(returned: Returned) -> dict[str, Any]:
        result = returned.result
        return {} if isinstance(result, ToolError) else {"value": await scene.values.save(result)}

    given = (await work.load()).as_json()
    result = await invoke(work, Invocation(tool, given, work.attempt.input.encode().decode(), keep))
    if result.value is None:
        raise AttemptError(f"{tool}: {work.out_of_time if result.timed_out else result.error}")
    if result.usage.denied_calls:
        return await denied(work, (await scene.values.load(result.value)).data)
    return await with_result(work, result.value)


async def with_result(work: Work, result: Handle) -> Done:
    scene = work.scene
    if scene.task.output_template is None:
        return Done(result, "tools_executed")
    try:
        text = await scene.render(scene.task.output_template, await scene.values.load(result))
    except TemplateError as error:
        raise AttemptError(f"output_template: {error}") from None
    return Done(await scene.values.save_text(text), text)

"""The `tools` handler."""

from datetime import datetime
from typing import Any

from ...compiler.templates import TemplateError
from ...schemas.plan import ToolName
from ...schemas.values import Value
from ..tools.toolbox import ToolError
from .errors import AttemptError
from .invoking import Invocation, invoke
from .scene import Done, Work


async def run_tool(work: Work, tool: ToolName) -> Done:
    scene = work.scene

    async def keep(given: Value | ToolError, _: datetime) -> dict[str, Any]:
        return {"error": str(given)} if isinstance(given, ToolError) else {"value": await scene.values.save(given)}

    given = (await work.load()).as_json()
    result = await invoke(work, Invocation(tool, given, work.attempt.input.encode().decode()), keep)
    if result.value is None:
        raise AttemptError(f"{tool}: {work.out_of_time if result.timed_out else result.error}")
    if scene.task.output_template is None:
        return Done(result.value, "tools_executed")
    try:
        text = await scene.render(scene.task.output_template, await scene.values.load(result.value))
    except TemplateError as error:
        raise AttemptError(f"output_template: {error}") from None
    return Done(await scene.values.save_text(text), text)

"""The `tools` handler: calls one fixed tool with the task's input."""

from typing import Any

from pydantic import Field

from ...compiler.findings import quoted
from ...compiler.handlers import UNKNOWN
from ...compiler.templates import TemplateError
from ...compiler.verbs import Expansion, Verb
from ...schemas.contracts import Wait
from ...schemas.formats.short_task import CanBeDenied, CanExpire, TakesInput
from ...schemas.plan import ToolName
from ...schemas.values import Handle
from ..calls.side_effects import ToolCallResult
from ..calls.tool import ToolOutcome, ToolRequest, call_tool, interrupted_tool_call
from ..context import Done, StepContext
from ..errors import AttemptError
from ..tools.errors import ToolError
from .base import Handler


class ToolTask(TakesInput, CanBeDenied, CanExpire):
    """Calls one tool."""

    tool: str = Field("", description="Calls this tool, written as `provider.name`, with the task's input.")


async def run_tool(ctx: StepContext) -> Done | Wait:
    tool = _tool(ctx)
    if not tool.name:
        raise AttemptError(f'give tools.tool_name: "{tool.provider}" is not a provider with exactly one tool')
    if problem := ctx.loaded.tools.args_problem(tool, ctx.task.scope.args):
        raise AttemptError(f"{tool}: {problem}")

    async def save(outcome: ToolOutcome) -> dict[str, Any]:
        return {} if isinstance(outcome.result, ToolError) else {"value": await ctx.values.save(outcome.result)}

    given = (await ctx.input()).as_json()
    result = await call_tool(
        ctx, ToolRequest(tool, given, ctx.step.input.encode().decode(), save, saved=ctx.step.value)
    )
    if not isinstance(result, ToolCallResult):
        return result
    if result.value is None:
        raise AttemptError(f"{tool}: {ctx.timeout_message if result.timed_out else result.error}")
    if result.usage.denied_calls:
        return await ctx.denied((await ctx.values.load(result.value)).data)
    return await _use_result(ctx, result.value)


def _tool(ctx: StepContext) -> ToolName:
    assert ctx.task.tool is not None, "validation requires a tool"
    return ctx.loaded.tools.with_name(ctx.task.tool, ctx.task.scope.args)


async def _use_result(ctx: StepContext, result: Handle) -> Done:
    if ctx.task.output_template is None:
        return Done(result, "tools_executed")
    try:
        text = await ctx.render(ctx.task.output_template, await ctx.values.load(result))
    except TemplateError as error:
        raise AttemptError(f"output_template: {error}") from None
    return Done(await ctx.values.save_text(text), text)


def _expand(task: ToolTask, full: Expansion) -> None:
    provider, _, name = task.tool.strip().partition(".")
    if not (provider and name) or "{{" in task.tool:
        message = f"tool must be a fixed provider.name, such as crm.lookup for tools/crm.py, not {quoted(task.tool)}"
        full.error("missing_tools", ("tool",), message)
    full.give("tools.name", provider, "tool")
    full.give("tools.tool_name", name, "tool")
    full.output = full.tool_result(provider, name)


TOOLS = Handler(
    name="tools",
    run=run_tool,
    activity="tool",
    reads=("tools.name", "tools.tool_name", "tools.args", "output_template", "transition.on_denied"),
    output=UNKNOWN,
    evals=("tools_executed",),
    rejects_dead_branches=False,
    needs_tool=True,
    label=lambda task: str(task.tool),
    tool_label=lambda ctx: str(ctx.task.tool),
    on_cancel=lambda ctx: interrupted_tool_call(ctx, _tool(ctx)),
    use_result=_use_result,
    verb=Verb("tool", ToolTask, _expand),
)

"""Decides whether a tool call may be made: by the policy, and by a person where the policy requires approval."""

from dataclasses import dataclass
from typing import Any

from ...compiler.policy.evaluate import decide
from ...schemas.asks import AskDetail
from ...schemas.contracts import WaitForAnswer
from ...schemas.plan import ToolName
from ...schemas.values import Value
from ..asks.create import create_ask, why_refused
from ..context import StepContext
from ..tools.arguments import coerce_arguments


@dataclass(frozen=True)
class Authorized:
    """The call may be made with this input, which an approver may have edited."""

    input: Any
    edited: bool


@dataclass(frozen=True)
class Denied:
    """The call must not be made. The explanation takes the place of its result."""

    explanation: str


async def authorize(ctx: StepContext, tool: ToolName, given: Any) -> Authorized | Denied | WaitForAnswer:
    approval = ctx.step.approval
    if approval and approval.outcome not in ("approved", "edited"):
        return Denied(f"The call of {tool} was not made: {why_refused(approval)}")
    if edit := approval and approval.value:
        given = (await ctx.values.load(edit)).as_json()
    if (gated := ctx.loaded.tools.gated(tool)) is None:
        gated = ctx.services.tools.guards(tool.provider)
    schema = ctx.loaded.tools.parameters(tool)
    # The policy sees the arguments as the tool will get them, or a list written as text would slip past its rules.
    arguments = coerce_arguments(given, schema)
    decision = decide(ctx.pin.policy, tool.provider, tool.name, arguments, ctx.task.scope.args, gated=gated)
    if decision.action == "deny":
        return Denied(f"The call of {tool} was not made: it is denied by {decision.why}")
    if decision.action == "approve" and not (approval and approval.outcome == "approved"):
        detail = await describe_call(ctx, tool, given, f"May {tool} be called? It needs approval by {decision.why}.")
        return await create_ask(ctx, "approval", decision.gate, detail.replace(value_schema=schema))
    return Authorized(given, edited=bool(edit))


async def describe_call(ctx: StepContext, tool: ToolName, given: Any, question: str = "") -> AskDetail:
    """Return the content of an ask about this call."""
    return AskDetail(
        question=question,
        arguments=await ctx.values.save(Value.of(given)),
        provider=tool.provider,
        tool=tool.name,
        fixed_args=ctx.task.scope.args,
    )

"""Whether a tool call may be made: the policy's word, and a person's where the policy wants one."""

from dataclasses import dataclass
from typing import Any

from ...compiler.policy_decisions import decide
from ...schemas.asks import AskDetail, Settlement
from ...schemas.plan import ToolName
from ...schemas.values import Value
from ..tools.arguments import converted
from .asks import draw_up, who_and_why
from .errors import MustAskError
from .scene import Work


@dataclass(frozen=True)
class Cleared:
    input: Any
    edited: bool


@dataclass(frozen=True)
class Denied:
    explanation: str
    """It stands in for the tool's result."""


async def clear(work: Work, tool: ToolName, given: Any) -> Cleared | Denied:
    scene, settled = work.scene, work.attempt.approval
    if settled and settled.outcome not in ("approved", "edited"):
        return Denied(f"The call of {tool} was not made: {refusal(settled)}")
    if edit := settled and settled.value:
        given = (await scene.values.load(edit)).as_json()
    if (gated := scene.pinned.catalogue.gated(tool)) is None:
        gated = scene.services.toolbox.guards(tool.provider)
    schema = scene.pinned.catalogue.parameters(tool)
    # The policy judges what the tool will get, or a list written as text would slip past its rules.
    arguments = converted(given, schema)
    decision = decide(scene.pinned.pin.policy, tool.provider, tool.name, arguments, scene.task.scope.args, gated=gated)
    if decision.action == "deny":
        return Denied(f"The call of {tool} was not made: it is denied by {decision.why}")
    if decision.action == "approve" and not (settled and settled.outcome == "approved"):
        detail = await about_call(work, tool, given, f"May {tool} be called? It needs approval by {decision.why}.")
        raise MustAskError(
            await draw_up(work, "approval", decision.gate, detail.model_copy(update={"value_schema": schema}))
        )
    return Cleared(given, edited=bool(edit))


async def about_call(work: Work, tool: ToolName, given: Any, question: str) -> AskDetail:
    return AskDetail(
        question=question,
        arguments=await work.scene.values.save(Value.of(given)),
        provider=tool.provider,
        tool=tool.name,
        fixed_args=work.scene.task.scope.args,
    )


def refusal(settled: Settlement) -> str:
    """Say who refused an approval, and why."""
    if settled.outcome == "expired":
        return "nobody approved it in time"
    if settled.outcome == "denied":
        return f"an approver changed its arguments, and those are denied by {settled.note}"
    return f"it was rejected{who_and_why(settled)}"

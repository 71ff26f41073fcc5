"""The policy's word on the project's tools in a `tool_chain`."""

from collections.abc import Callable
from typing import Any

from ....compiler.policy.evaluate import decide, may_refuse
from ....runtime.json_data import to_jsonable
from ....schemas.formats.policy import Policy
from ..errors import DeniedError

Tool = Callable[[Any, Any], Any]


def guarded(policy: Policy, provider: str, name: str, tool: Tool) -> Tool:
    """A `tool_chain` is one call, which cannot stop halfway for a person. So what needs approval is refused too."""
    if not may_refuse(policy, provider, name, {}):
        return tool

    def run(value: Any, params: Any) -> Any:
        decision = decide(policy, provider, name, to_jsonable(value), to_jsonable(params or {}))
        if decision.action == "allow":
            return tool(value, params)
        refusal = DeniedError(
            f"{provider}.{name} is denied by {decision.why}"
            if decision.action == "deny"
            else f"{provider}.{name} needs approval by {decision.why}, and a kerf workflow cannot ask; "
            "allow it there, or call it from a chain"
        )
        refusal.tool = name
        raise refusal

    return run

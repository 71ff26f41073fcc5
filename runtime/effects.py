"""Which side effects an attempt has made with its own calls."""

from collections.abc import Sequence

from ..schemas.journal import Entry
from ..schemas.plan import Task
from ..schemas.tools import ToolSpec
from .values import Values

SIMULATED = "whatever the simulation's adapter does"
MODELS_CALLS = "the model's tool calls"


async def made_in(values: Values, tools: Sequence[ToolSpec], task: Task, entry: Entry) -> list[str]:
    """A name for each. `tools` are the run's pinned ones."""
    if task.handler == "simulate":
        return [SIMULATED]
    if not entry.usage.tool_calls or task.handler == "tool_chain":
        return []
    if task.tool is not None:
        return [str(task.tool)] if has_effect(tools, task) else []
    if entry.output is None or entry.output.type != "chat_history":
        return [MODELS_CALLS] if _unsafe(tools, "") else []
    messages = (await values.load(entry.output)).data.messages
    # A chat that answered calls has put its own reply after them.
    before = messages[:-1] if task.handler == "chat_completion" and entry.error is None else messages
    calls = next((message.calls for message in reversed(before) if message.calls), ())
    return [call.function.name for call in calls if _unsafe(tools, call.function.name)]


def has_effect(tools: Sequence[ToolSpec], task: Task) -> bool:
    """Whether this is a `tools` task whose tool is not known to be repeatable."""
    if task.tool is None:
        return False
    return _unsafe(tools, str(task.tool)) or all(tool.provider != task.tool.provider for tool in tools)


def _unsafe(tools: Sequence[ToolSpec], name: str) -> bool:
    """Whether a tool that this name can mean is not repeatable. No name means any."""
    return any(not tool.repeatable and name in ("", tool.qualified, tool.provider, tool.name) for tool in tools)

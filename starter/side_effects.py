"""Naming the side effects of finished attempts, before a retry or a fork makes them again."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..runtime.values import Values
from ..schemas.journal import Entry
from ..schemas.pin import Library, Pin
from ..schemas.plan import Plan, Task
from ..schemas.tools import ToolSpec

_MOST_NAMED = 10


async def side_effects(values: Values, pin: Pin, entries: Iterable[Entry]) -> str | None:
    """Such as `crm.refund in "pay" (2 times)`."""
    tasks = {task.id: task for task in (await values.load_record(Plan, pin.plan)).tasks}
    found: Counter[str] = Counter()
    for entry in entries:
        if (task := tasks.get(entry.task or "")) and (entry.usage.tool_calls or task.handler == "simulate"):
            found.update(f'{name} in "{task.id}"' for name in await _made(values, pin, task, entry))
    named = [name if count == 1 else f"{name} ({count:,} times)" for name, count in found.items()]
    more = [f"{len(named) - _MOST_NAMED:,} more"] if len(named) > _MOST_NAMED else []
    return ", ".join([*named[:_MOST_NAMED], *more]) or None


async def _made(values: Values, pin: Pin, task: Task, entry: Entry) -> list[str]:
    if task.handler == "simulate":
        return ["whatever the simulation's adapter does"]
    if task.callee is not None:
        tools = (await values.load_record(Library, pin.library or "")).tools
        return [f'the calls of the workflow "{task.callee.workflow}"'] if _unsafe(tools, "") else []
    if task.tool is not None:
        listed = any(tool.provider == task.tool.provider for tool in pin.tools)
        return [str(task.tool)] if _unsafe(pin.tools, str(task.tool)) or not listed else []
    if task.handler == "tool_chain":
        return []
    if entry.output is None or entry.output.type != "chat_history":
        return ["the model's tool calls"] if _unsafe(pin.tools, "") else []
    messages = (await values.load(entry.output)).data.messages
    # A chat that answered calls has put its own reply after them.
    before = messages[:-1] if task.handler == "chat_completion" and entry.error is None else messages
    calls = next((message.calls for message in reversed(before) if message.calls), ())
    return [call.function.name for call in calls if _unsafe(pin.tools, call.function.name)]


def _unsafe(tools: Sequence[ToolSpec], name: str) -> bool:
    """Whether a tool that this name can mean is not repeatable. No name means any."""
    return any(not tool.repeatable and name in ("", tool.qualified, tool.provider, tool.name) for tool in tools)

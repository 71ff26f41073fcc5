"""Which side effects an attempt has made, as its journal entry tells."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..schemas.journal import Entry
from ..schemas.pin import Library, Pin
from ..schemas.plan import Plan, Task
from ..schemas.tools import ToolSpec
from .values import Values

SIMULATED = "whatever the simulation's adapter does"
MODELS_CALLS = "the model's tool calls"
_MOST_NAMED = 10


async def side_effects(values: Values, pin: Pin, entries: Iterable[Entry]) -> str | None:
    """Name the side effects of these entries, as in `crm.refund in "pay" (2 times)`."""
    tasks = {task.id: task for task in (await values.load_record(Plan, pin.plan)).tasks}
    found: Counter[str] = Counter()
    for entry in entries:
        if task := tasks.get(entry.task or ""):
            names = Counter(f'{name} in "{task.id}"' for name in await made_in(values, pin, task, entry))
            found = found | names if task.callee else found + names
    named = [name if count == 1 else f"{name} ({count:,} times)" for name, count in found.items()]
    more = [f"{len(named) - _MOST_NAMED:,} more"] if len(named) > _MOST_NAMED else []
    return ", ".join([*named[:_MOST_NAMED], *more]) or None


async def made_in(values: Values, pin: Pin, task: Task, entry: Entry) -> list[str]:
    """Name each side effect. For a `call` or a `map`, these are the ones that its children can have made."""
    tools = pin.tools
    if entry.ask:
        return []
    if task.callee:
        return await _of_callees(values, pin, task.callee.workflow, used_tools=entry.usage.tool_calls > 0)
    if task.handler == "simulate":
        return [SIMULATED]
    if not entry.usage.tool_calls:
        return []
    if task.handler == "tool_chain":
        return [step.tool for step in task.steps if step.tool in pin.step_effects]
    if task.tool is not None:
        return [str(task.tool)] if _has_effect(tools, task) else []
    if entry.output is None or entry.output.type != "chat_history":
        return [MODELS_CALLS] if _unsafe(tools, "") else []
    messages = (await values.load(entry.output)).data.messages
    # A chat that answered calls has put its own reply after them.
    before = messages[:-1] if task.handler == "chat_completion" and entry.error is None else messages
    calls = next((message.calls for message in reversed(before) if message.calls), ())
    return [call.function.name for call in calls if _unsafe(tools, call.function.name)]


async def _of_callees(values: Values, pin: Pin, workflow: str, *, used_tools: bool) -> list[str]:
    """The children's own journals would be exact, but a map can have too many of those to read."""
    library = await values.load_record(Library, pin.library or "")
    unsafe = {tool.provider for tool in library.tools if not tool.repeatable}
    unsafe |= {"*"} if unsafe.intersection(library.own_providers) else set()
    found, reached = [], [workflow]
    for name in reached:
        plan = await values.load_record(Plan, library.plans[name])
        offered = any(unsafe.intersection(task.scope.selection or ()) for task in plan.tasks)
        for task in plan.tasks:
            if task.callee and task.callee.workflow not in reached:
                reached.append(task.callee.workflow)
            elif task.handler == "simulate":
                found.append(f'{SIMULATED} through "{name}"')
            elif used_tools and task.steps:
                found += [f'{step.tool} through "{name}"' for step in task.steps if step.tool in library.step_effects]
            elif used_tools and _has_effect(library.tools, task):
                found.append(f'{task.tool} through "{name}"')
            elif used_tools and offered and (task.handler == "execute_tool_calls" or task.scope.selection):
                found.append(f'{MODELS_CALLS} through "{name}"')
    return list(dict.fromkeys(found))


def _has_effect(tools: Sequence[ToolSpec], task: Task) -> bool:
    """Whether this is a `tools` task whose tool is not known to be repeatable."""
    if task.tool is None:
        return False
    return _unsafe(tools, str(task.tool)) or all(tool.provider != task.tool.provider for tool in tools)


def _unsafe(tools: Sequence[ToolSpec], name: str) -> bool:
    """Whether a tool that this name can mean is not repeatable. No name means any."""
    return any(not tool.repeatable and name in ("", tool.qualified, tool.provider, tool.name) for tool in tools)

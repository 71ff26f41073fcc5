"""Naming the side effects of finished attempts, before a retry or a fork makes them again."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ..compiler.pinning import names_provider, providers_used
from ..runtime.effects import MODELS_CALLS, SIMULATED, has_effect, made_in
from ..runtime.values import Values
from ..schemas.journal import Entry
from ..schemas.pin import Library, Pin
from ..schemas.plan import Plan

_MOST_NAMED = 10


async def side_effects(values: Values, pin: Pin, entries: Iterable[Entry]) -> str | None:
    """Such as `crm.refund in "pay" (2 times)`."""
    return in_words(await counted(values, pin, entries))


async def counted(values: Values, pin: Pin, entries: Iterable[Entry]) -> Counter[str]:
    tasks = {task.id: task for task in (await values.load_record(Plan, pin.plan)).tasks}
    found: Counter[str] = Counter()
    for entry in entries:
        if entry.ask or (task := tasks.get(entry.task or "")) is None:
            continue
        if task.callee is None:
            found.update(f'{name} in "{task.id}"' for name in await made_in(values, pin.tools, task, entry))
        else:
            # How often is in the callees' own journals, and a map can have too many of those to read.
            names = await _of_callees(values, pin, task.callee.workflow, used_tools=entry.usage.tool_calls > 0)
            found |= Counter({f'{name} in "{task.id}"': 1 for name in names})
    return found


def in_words(found: Mapping[str, int]) -> str | None:
    named = [name if count == 1 else f"{name} ({count:,} times)" for name, count in found.items()]
    more = [f"{len(named) - _MOST_NAMED:,} more"] if len(named) > _MOST_NAMED else []
    return ", ".join([*named[:_MOST_NAMED], *more]) or None


async def _of_callees(values: Values, pin: Pin, workflow: str, *, used_tools: bool) -> list[str]:
    """Those that the workflow, and any that it calls, can make."""
    library = await values.load_record(Library, pin.library or "")
    unsafe = {tool.provider for tool in library.tools if not tool.repeatable}
    own = unsafe.intersection(library.own_providers)
    found, reached = [], [workflow]
    for name in reached:
        plan = await values.load_record(Plan, library.plans[name])
        offered = providers_used(plan, own) or any(names_provider(plan, provider) for provider in unsafe - own)
        for task in plan.tasks:
            if task.callee and task.callee.workflow not in reached:
                reached.append(task.callee.workflow)
            elif task.handler == "simulate":
                found.append(f'{SIMULATED} through "{name}"')
            elif used_tools and has_effect(library.tools, task):
                found.append(f'{task.tool} through "{name}"')
            elif used_tools and offered and (task.handler == "execute_tool_calls" or task.scope.selection):
                found.append(f'{MODELS_CALLS} through "{name}"')
    return found

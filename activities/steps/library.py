"""What a run and all that it can come to call have in common: their tools are listed once, at the outermost start."""

from collections.abc import Sequence

from ...compiler.pinning import idle_rules, names_provider, providers_lacking, providers_used
from ...compiler.spending import recursive_calls, unbounded_plans
from ...schemas.pin import Library
from ...schemas.plan import Plan
from ...schemas.policy import Policy
from ...schemas.tools import ToolSpec
from . import simulating
from .scene import Services
from .tool_chain import step_effects


async def gather(services: Services, plan: Plan, model: str | None, max_steps: int) -> Library:
    own, plans = services.toolbox.providers(), (plan, *plan.callees.values())
    used = {name for each in plans for name in _providers(each, own, services.toolbox.built_in())}
    listing = await services.toolbox.list(used)
    tools = listing.tools
    if any(simulates(each, own) for each in plans):
        tools += tuple(simulating.simulation_tools(await services.laboratory.catalogue()))
    return Library(
        plans={name: await services.values.save_record(callee) for name, callee in plan.callees.items()},
        tools=tools,
        own_providers=tuple(own),
        unavailable=listing.unavailable,
        model=model,
        max_steps=max_steps,
        unbounded=tuple(each.id for each in unbounded_plans(plan)),
        recursive=tuple(dict.fromkeys(plan.callees[name].id for name, _ in recursive_calls(plan.callees))),
        step_effects=await step_effects(services, plan),
    )


def tools_of(plan: Plan, library: Library) -> tuple[ToolSpec, ...]:
    built_in = {tool.provider for tool in library.tools} - set(library.own_providers)
    used = _providers(plan, library.own_providers, sorted(built_in))
    return tuple(tool for tool in library.tools if tool.provider in used)


def simulates(plan: Plan, own: Sequence[str]) -> bool:
    return simulating.PROVIDER not in own and names_provider(plan, simulating.PROVIDER)


def warnings_of(services: Services, plan: Plan, library: Library, policy: Policy | None) -> list[str]:
    known = [*library.own_providers, *services.toolbox.built_in(), simulating.PROVIDER]
    lacking = {name for each in (plan, *plan.callees.values()) for name in providers_lacking(each, known)}
    absent = dict.fromkeys(sorted(lacking)[:20], "tools/, mcp.json and the settings have no provider of that name")
    warnings = [f'the tools of "{name}" are left out: {why}' for name, why in (library.unavailable | absent).items()]
    return warnings + (idle_rules(policy, known, library.tools) if policy else [])


def _providers(plan: Plan, own: Sequence[str], built_in: Sequence[str]) -> set[str]:
    return {*providers_used(plan, own), *(name for name in built_in if names_provider(plan, name))}

"""The start of a run: pinning everything that it depends on, and preparing its first task."""

import asyncio
from datetime import UTC, datetime

from ...compiler import macros
from ...compiler.callees import plan_of
from ...compiler.formats import compile_definition
from ...compiler.pinning import (
    PinError,
    choose_models,
    idle_rules,
    names_provider,
    project_policy,
    providers_used,
    with_model_vars,
)
from ...runtime.inputs import checked_vars, typed_input
from ...runtime.plain_json import plain_text
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.values import Values
from ...schemas import limits
from ...schemas.contracts import Attempt, Beginning, Begun, Failure, Position, Rules, RunRef, RunRequest
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.journal import Entry
from ...schemas.pin import Caller, Launch, Pin
from ...schemas.plan import Plan
from ...schemas.policy import Policy
from ...schemas.text import clip
from . import simulating
from .errors import FatalError
from .flow import enter
from .scene import Pinned, Scene, Services


async def begin(services: Services, project: Project, settings: Settings, beginning: Beginning) -> Begun:
    request = beginning.request
    try:
        policy = await asyncio.to_thread(project_policy, project.policy_file)
        if request.launch is None:
            launch = await _launch_by_name(services.values, project, settings, request)
        else:
            launch = await services.values.load_record(Launch, request.launch)
    except RefusedError as error:
        return Begun(failure=Failure(kind="setup", message=plain_text(clip(str(error), limits.ERROR_CHARS))))
    return await _pin(services, settings, beginning, launch, policy or launch.policy)


async def _launch_by_name(values: Values, project: Project, settings: Settings, request: RunRequest) -> Launch:
    """For a run started outside the client. Only the worker's own `workflows/` can be named, never a path."""
    if (file := await asyncio.to_thread(project.definition, request.chain)) is None:
        raise project.no_definition(request.chain)
    compiled = await asyncio.to_thread(compile_definition, file, home=project)
    if (plan := plan_of(request.chain, compiled)) is None:
        raise InvalidChainError(compiled.findings)
    given = await values.save(typed_input(request.input, request.input_type))
    caller = Caller(principal="unknown", scope=settings.network_scope)
    return Launch(plan=await values.save_record(plan), input=given, caller=caller, vars=checked_vars(request.vars))


async def _pin(
    services: Services, settings: Settings, beginning: Beginning, launch: Launch, policy: Policy | None
) -> Begun:
    values = services.values
    plan = await values.load_record(Plan, launch.plan)
    own = services.toolbox.providers()
    listing = await services.toolbox.list(providers_used(plan, own))
    simulates = simulating.PROVIDER not in own and names_provider(plan, simulating.PROVIDER)
    tools = (*listing.tools, *(simulating.simulation_tools(await services.laboratory.catalogue()) if simulates else ()))
    warnings = [f'the tools of "{provider}" are left out: {why}' for provider, why in listing.unavailable.items()]
    warnings += idle_rules(policy, own, listing.tools) if policy else []
    head, state = await services.journal.append(
        Entry(
            output=launch.input,
            warnings=tuple(clip(each, limits.ERROR_CHARS) for each in warnings),
            at=datetime.now(UTC),
        )
    )

    default_model = launch.model or settings.model
    system, arch = macros.host()
    pin = Pin(
        plan=launch.plan,
        vars=with_model_vars(launch.vars, default_model),
        caller=launch.caller,
        tools=tools,
        simulates=simulates,
        policy=policy,
        os=system,
        arch=arch,
        call_timeout=settings.call_timeout_seconds,
    )
    try:
        choices = choose_models(plan, pin, beginning.started, default_model, services.backends.problem)
        needs = {name: services.backends.variables(name) for choice in choices.values() for name in choice.providers}
        pin = pin.model_copy(update={"choices": choices, "needs": needs})
        run = RunRef(
            key=beginning.key, store=values.store.id, pin=await values.save_record(pin), started=beginning.started
        )
        entrance = await enter(Scene(services, run, Pinned(pin, plan), plan.tasks[0], state), launch.input)
    except PinError as error:
        message = clip(str(error), limits.ERROR_CHARS)
        return Begun(journal=head, failure=Failure(kind="setup", task=error.task, message=message))
    except FatalError as error:
        return Begun(journal=head, failure=error.failure)

    rules = Rules(
        max_steps=launch.max_steps or settings.max_steps,
        call_timeout=settings.call_timeout_seconds,
        history_events=settings.history_events,
        webhook=settings.webhook_url is not None,
    )
    attempt = Attempt(run=run, journal=head, task=entrance.task.id, input=entrance.input)
    return Begun(position=Position(rules=rules, task=entrance.task, attempt=attempt))

"""The start of a run: pinning everything that it depends on, and preparing its first task."""

import asyncio
import os
from datetime import UTC, datetime

from ...compiler import macros
from ...compiler.callees import plan_of
from ...compiler.formats import compile_definition
from ...compiler.pinning import PinError, choose_models, project_policy, with_model_vars
from ...runtime.inputs import checked_vars, typed_input
from ...runtime.plain_json import plain_text
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.values import Values
from ...schemas import limits
from ...schemas.budget import MODEL_LIMITS, Budget, limits_of, overlaid
from ...schemas.contracts import Attempt, Beginning, Begun, Failure, Position, Rules, RunRef, RunRequest
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.journal import Entry
from ...schemas.pin import Caller, Launch, Library, ModelChoice, Pin
from ...schemas.plan import Plan, RetryRules
from ...schemas.text import clip
from ..models.default_retry import default_retry
from . import library as libraries
from .errors import FatalError
from .flow import enter
from .pricing import require_prices
from .resuming import resume
from .scene import Pinned, Scene, Services
from .tool_chain import survey


async def begin(services: Services, project: Project, settings: Settings, beginning: Beginning) -> Begun:
    request = beginning.request
    if request.resume is not None:
        return await resume(services, request.resume, request.budget)
    try:
        if request.launch is None:
            launch = await _launch_by_name(services.values, project, settings, request)
        else:
            launch = await services.values.load_record(Launch, request.launch)
        # A callee has its caller's policy, and its share as its whole budget.
        if launch.kin is None:
            policy = await asyncio.to_thread(project_policy, project.policy_file) or launch.policy
            launch = launch.model_copy(update={"policy": policy, "budget": overlaid(settings.budget, launch.budget)})
        retry = default_retry(settings.retry)
    except RefusedError as error:
        return Begun(failure=Failure(kind="setup", message=plain_text(clip(str(error), limits.ERROR_CHARS))))
    return await _pin(services, settings, beginning, launch, retry)


async def _launch_by_name(values: Values, project: Project, settings: Settings, request: RunRequest) -> Launch:
    """For a run started outside the client. Only the worker's own `workflows/` can be named, never a path."""
    if (file := await asyncio.to_thread(project.definition, request.chain)) is None:
        raise project.no_definition(request.chain)
    compiled = await asyncio.to_thread(compile_definition, file, home=project)
    if (plan := plan_of(request.chain, compiled)) is None:
        raise InvalidChainError(compiled.findings)
    return Launch(
        plan=await values.save_record(plan),
        input=await values.save(typed_input(request.input, request.input_type)),
        caller=Caller(principal="unknown", scope=settings.network_scope),
        vars=checked_vars(request.vars),
        budget=request.budget,
        source=os.path.relpath(file, project.root),  # noqa: ASYNC240 - it reads no file
    )


async def _pin(
    services: Services, settings: Settings, beginning: Beginning, launch: Launch, retry: RetryRules
) -> Begun:
    values, kin, fork = services.values, launch.kin, launch.fork
    plan = await values.load_record(Plan, launch.plan)
    if kin is None:
        model, max_steps = launch.model or settings.model, launch.max_steps or settings.max_steps
        library = await libraries.gather(services, plan, model, max_steps)
        library = library.model_copy(update={"retry": retry})
        warnings = libraries.warnings_of(services, plan, library, launch.policy) + await survey(services, plan)
    else:
        library, warnings = await services.library(kin.library), []
    head, state = await services.journal.append(
        Entry(
            output=launch.input,
            inherits=fork and fork.journal,
            warnings=tuple(clip(each, limits.ERROR_CHARS) for each in warnings),
            at=datetime.now(UTC),
        )
    )

    system, arch = macros.host()
    run_vars = with_model_vars(launch.vars, library.model)
    pin = Pin(
        plan=launch.plan,
        vars=run_vars,
        defaulted_vars=tuple(name for name in run_vars if name not in launch.vars),
        caller=launch.caller,
        tools=libraries.tools_of(plan, library),
        simulates=libraries.simulates(plan, library.own_providers),
        policy=launch.policy,
        os=system,
        arch=arch,
        call_timeout=settings.call_timeout_seconds,
        retry=library.retry,
        library=kin and kin.library,
        depth=kin.depth if kin else 0,
        source=launch.source,
        step_effects=library.step_effects,
    )
    started = kin.started if kin else beginning.started
    try:
        choices = _choose(services, plan, pin, library, started, launch.budget)
        pin = pin.model_copy(update={"choices": choices, "needs": _needs(services, library, choices)})
        if plan.callees:
            library = _try_callees(services, plan, pin, library, started, launch.budget)
            pin = pin.model_copy(update={"library": await values.save_record(library)})
        run = RunRef(
            key=kin.key if kin else beginning.key,
            store=values.store.id,
            pin=await values.save_record(pin),
            started=started,
            lineage=kin and kin.lineage,
            called_from=kin and kin.site,
        )
        pinned = Pinned(pin, plan)
        first = pinned.tasks[fork.task] if fork else plan.tasks[0]
        entrance = await enter(Scene(services, run, pinned, first, state), state.incoming)
    except PinError as error:
        message = clip(str(error), limits.ERROR_CHARS)
        return Begun(journal=head, failure=Failure(kind="setup", task=error.task, message=message))
    except FatalError as error:
        return Begun(journal=head, failure=error.failure)

    rules = Rules(
        max_steps=library.max_steps,
        call_timeout=settings.call_timeout_seconds,
        history_events=settings.history_events,
        webhook=settings.webhook_url is not None,
        budget=_bounded(launch.budget, plan, library),
    )
    attempt = Attempt(run=run, journal=head, task=entrance.task.id, input=entrance.input, warnings=entrance.warnings)
    return Begun(position=Position(rules=rules, task=entrance.task, attempt=attempt))


def _bounded(budget: Budget, plan: Plan, library: Library) -> Budget:
    """Add the default limits for a plan that could go on calling for ever."""
    given = limits_of(budget).keys()
    if plan.id not in library.unbounded or given & MODEL_LIMITS:
        return budget
    # A loop ends at the step limit, but each level of a recursion has steps of its own.
    tool_calls = limits.RECURSIVE_TOOL_CALLS if plan.id in library.recursive and not given else None
    return overlaid(budget, Budget(model_calls=limits.UNBOUNDED_MODEL_CALLS, tool_calls=tool_calls))


def _choose(
    services: Services, plan: Plan, pin: Pin, library: Library, started: datetime, budget: Budget
) -> dict[str, ModelChoice]:
    def problem(provider: str) -> str | None:
        # The outermost run could reach it, so a callee waits for a worker that can.
        return None if provider in library.needs else services.backends.problem(provider)

    choices = choose_models(plan, pin, started, library.model, problem)
    if budget.cost is not None:
        require_prices(services.backends, plan, choices)
    return choices


def _needs(services: Services, library: Library, choices: dict[str, ModelChoice]) -> dict[str, tuple[str, ...]]:
    providers = dict.fromkeys(name for choice in choices.values() for name in choice.providers)
    return {name: library.needs.get(name) or services.backends.variables(name) for name in providers}


def _try_callees(
    services: Services, plan: Plan, pin: Pin, library: Library, started: datetime, budget: Budget
) -> Library:
    """So that a callee which cannot start costs no call. What depends on a caller's `vars` shows only when it does."""
    plans = (plan, *plan.callees.values())
    passed = {name for each in plans for task in each.tasks if task.callee for name in task.callee.vars}
    needs = dict(pin.needs)
    for name, callee in plan.callees.items():
        try:
            needs |= _needs(services, library, _choose(services, callee, pin, library, started, budget))
        except PinError as error:
            written = callee.model_dump_json(exclude_defaults=True)
            if not any(var in written for var in passed):
                caller = next(task for task in plan.tasks if task.callee)
                direct = (task for task in plan.tasks if task.callee and task.callee.workflow == name)
                raise PinError(next(direct, caller).id, f'the workflow "{name}" cannot run: {error}') from None
    return library.model_copy(update={"needs": needs})

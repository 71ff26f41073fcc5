"""The first activity of a run: it pins everything that the run depends on, and prepares the first task.

For a retry it restores the state of the run that ended instead.
"""

import asyncio
import os
from collections.abc import Sequence
from datetime import UTC, datetime

from ..compiler import macros
from ..compiler.chain.loops import recursive_calls, unbounded_plans
from ..compiler.chain.resolve import (
    PinError,
    choose_models,
    missing_providers,
    misspelt_rules,
    names_provider,
    project_policy,
    providers_used,
    tools_named,
    with_model_vars,
)
from ..compiler.compile import compile_definition
from ..compiler.durations import parse_duration
from ..compiler.link import plan_of
from ..runtime.inputs import checked_vars, typed_input, unfit_input
from ..runtime.project import SETTINGS_FILE
from ..runtime.settings import RetrySettings
from ..schemas import limits
from ..schemas.budget import MODEL_LIMITS, Budget, limits_of, with_overrides
from ..schemas.contracts import Failure, RunRef, StepInput
from ..schemas.errors import InvalidChainError, RefusedError
from ..schemas.formats.policy import Policy
from ..schemas.plan import Plan, RetryRules, Task, ToolSpec
from ..schemas.run_state import ResumePoint, RunLimits, RunRequest, StartInput, StartResult, WorkflowState
from ..schemas.stored import Caller, ChildConfig, JournalEntry, ModelChoice, RunConfig, StartRequest
from ..schemas.text import clip, valid_unicode
from .asks.announce import has_receivers
from .calls.simulation import SIMULATION_PROVIDER, simulation_tools
from .calls.usage import require_prices
from .context import TaskContext
from .errors import FatalError
from .inputs import prepare_task
from .loaded_run import LoadedRun
from .services import Services
from .tools.mcp.config import mcp_file_warnings

_LISTED_PROVIDERS = 20


async def start_run(services: Services, start: StartInput) -> StartResult:
    """Return the run's initial state, or the reason why it cannot start."""
    given, settings = start.request, services.settings
    if given.resume is not None:
        return await _resume(services, given.resume, given.budget)
    try:
        if given.launch is None:
            request = await _request_by_name(services, given)
        else:
            request = await services.values.load_record(StartRequest, given.launch)
        # A child workflow has its parent's policy, and its share of the parent's budget.
        if request.kin is None:
            policy = await asyncio.to_thread(project_policy, services.project.policy_file) or request.policy
            request = request.replace(policy=policy, budget=with_overrides(settings.budget, request.budget))
        retry = _default_retry(settings.retry)
    except RefusedError as error:
        return StartResult(failure=Failure(kind="setup", message=valid_unicode(clip(str(error), limits.ERROR_CHARS))))

    plan = await services.values.load_record(Plan, request.plan)
    if plan.input_schema and request.fork is None:
        data = (await services.values.load(request.input)).as_json()
        if problem := await services.renderer.schema_problem(data, plan.input_schema):
            return StartResult(failure=Failure(kind="setup", message=unfit_input(plan.id, problem)))
    if request.kin is None:
        shared = await _pin_for_all_children(services, plan, request, retry)
        warnings = await _start_warnings(services, plan, shared, request.policy)
    else:
        shared, warnings = await services.child_config(request.kin.library), []
    first_entry = JournalEntry(
        output=request.input,
        attachments=request.attachments,
        inherits=request.fork and request.fork.journal,
        variables=request.kin and request.kin.variables,
        warnings=tuple(clip(each, limits.ERROR_CHARS) for each in warnings),
        at=datetime.now(UTC),
    )
    head, _ = await services.journal.append(first_entry)
    try:
        if request.kin is None:
            await _require_tools(services, plan, shared)
        return StartResult(position=await _initial_state(services, start, request, plan, shared, head))
    except PinError as error:
        message = clip(str(error), limits.ERROR_CHARS)
        return StartResult(journal=head, failure=Failure(kind="setup", task=error.task, message=message))
    except FatalError as error:
        return StartResult(journal=head, failure=error.failure)


async def pin_workflow(
    services: Services, name: str, model: str | None, policy: Policy | None, budget: Budget
) -> tuple[StartRequest, ChildConfig]:
    """Pin one of the project's workflows as a root run would be, for a study to start as its child."""
    request = await _request_by_name(services, RunRequest(chain=name[: limits.CHAIN_NAME_CHARS] or "?"))
    plan = await services.values.load_record(Plan, request.plan)
    retry = _default_retry(services.settings.retry)
    shared = await _pin_for_all_children(services, plan, request.replace(model=model), retry)
    policy = await asyncio.to_thread(project_policy, services.project.policy_file) or policy
    budget = _with_default_limits(with_overrides(services.settings.budget, budget), plan, shared)
    return request.replace(policy=policy, budget=budget), shared


async def _request_by_name(services: Services, given: RunRequest) -> StartRequest:
    """Compile the chain of a run that no client started. Only the worker's `workflows/` can be named, never a path."""
    project, values = services.project, services.values
    if (file := await asyncio.to_thread(project.definition, given.chain)) is None:
        raise project.definition_not_found(given.chain)
    compiled = await asyncio.to_thread(compile_definition, file, services.handlers, project=project)
    if (plan := plan_of(given.chain, compiled)) is None:
        raise InvalidChainError(compiled.findings)
    return StartRequest(
        plan=await values.save_record(plan),
        input=await values.save(typed_input(given.input, given.input_type)),
        caller=Caller(principal="unknown", scope=services.settings.network_scope),
        vars=checked_vars(given.vars),
        budget=given.budget,
        source=os.path.relpath(file, project.root),  # noqa: ASYNC240 - it reads no file
    )


async def _pin_for_all_children(
    services: Services, plan: Plan, request: StartRequest, retry: RetryRules
) -> ChildConfig:
    """List the tools of the plan and of every child workflow, so that the whole tree of runs sees the same ones."""
    own, plans = services.tools.providers(), (plan, *plan.callees.values())
    used = {name for each in plans for name in _providers(each, own, services.tools.built_in())}
    listing = await services.tools.list(used)
    tools = listing.tools
    if any(_simulates(each, own) for each in plans):
        tools += tuple(simulation_tools(await services.adapters.listing()))
    step_tools = {step.tool for task in _all_tasks(plan) for step in task.steps}
    return ChildConfig(
        plans={name: await services.values.save_record(child) for name, child in plan.callees.items()},
        tools=tools,
        own_providers=tuple(own),
        unavailable=listing.unavailable,
        model=request.model or services.settings.model,
        max_steps=request.max_steps or services.settings.max_steps,
        retry=retry,
        unbounded=tuple(each.id for each in unbounded_plans(plan, services.handlers)),
        recursive=tuple(dict.fromkeys(plan.callees[name].id for name, _ in recursive_calls(plan.callees))),
        step_effects=tuple(sorted(step_tools & await services.tool_chains.side_effects())) if step_tools else (),
    )


async def _start_warnings(services: Services, plan: Plan, shared: ChildConfig, policy: Policy | None) -> list[str]:
    """Return warnings about tools that are missing or did not load, and about policy rules that match nothing."""
    known = [*shared.own_providers, *services.tools.built_in(), SIMULATION_PROVIDER]
    missing = sorted({name for each in (plan, *plan.callees.values()) for name in missing_providers(each, known)})
    absent = dict.fromkeys(
        missing[:_LISTED_PROVIDERS], "tools/, mcp.json and the settings have no provider of that name"
    )
    warnings = [f'the tools of "{name}" are left out: {why}' for name, why in (shared.unavailable | absent).items()]
    warnings += misspelt_rules(policy, known, shared.tools) if policy else []
    # This also loads the tools files. Until a worker has done that, no step of a `tool_chain` counts as pure.
    if any(task.steps for task in _all_tasks(plan)):
        warnings += await services.tool_chains.load_warnings()
    if any(task.extraction.lends_mcp for task in _all_tasks(plan)):
        warnings += mcp_file_warnings(services.project.root)
    return warnings


async def _require_tools(services: Services, plan: Plan, shared: ChildConfig) -> None:
    """Raise `PinError` if a short task names a tool that does not exist, before any other task has an effect.

    A provider that is only unavailable gets a warning, because the run may not need it or may have an `on_failure`.
    """
    known = {*shared.own_providers, *services.tools.built_in(), SIMULATION_PROVIDER}
    listed = {name for tool in shared.tools for name in (tool.provider, tool.qualified)}
    for key, each in ((None, plan), *plan.callees.items()):
        for task, name in ((one, name) for one in each.tasks if one.short for name in tools_named(one)):
            provider, _, tool = name.partition(".")
            is_unlisted = name not in listed and name not in shared.unavailable and provider != SIMULATION_PROVIDER
            is_suspect = provider not in known or (provider in listed and is_unlisted)
            if is_suspect and (why := await services.tools.why_missing(provider, tool)):
                error = PinError(task.id, why)
                raise error if key is None else _child_cannot_run(plan, key, error)


async def _initial_state(
    services: Services, start: StartInput, request: StartRequest, plan: Plan, shared: ChildConfig, head: str
) -> WorkflowState:
    parent, settings = request.kin, services.settings
    started = parent.started if parent else start.started
    pin = await _pin(services, request, plan, shared, started)
    has_undos = any(task.is_undoing for task in plan.tasks)
    run = RunRef(
        key=parent.key if parent else start.key,
        store=services.values.store.id,
        pin=await services.values.save_record(pin),
        started=started,
        lineage=parent and parent.lineage,
        called_from=parent and parent.site,
        settles=has_undos or bool(parent and parent.settles),
        owner=parent and parent.owner,
        lasting=parent and parent.lasting,
    )
    loaded, state = LoadedRun(pin, plan), await services.journal.state(head)
    task = loaded.tasks[request.fork.task] if request.fork else plan.tasks[0]
    first = await prepare_task(TaskContext(services, run, loaded, task, state), state.incoming)
    run_limits = RunLimits(
        max_steps=shared.max_steps,
        call_timeout=settings.call_timeout_seconds,
        history_events=settings.history_events,
        undoes=has_undos and plan.branch_of is None,
        webhook=has_receivers(settings, services.environ),
        budget=_with_default_limits(request.budget, plan, shared),
        heartbeat_timeout=settings.heartbeat_timeout_seconds,
        labels_types=services.labels_types,
    )
    attempt = StepInput(
        run=run, journal=head, task=task.id, input=first.input, warnings=first.warnings, skipped=first.skipped
    )
    return WorkflowState(rules=run_limits, task=first.task, attempt=attempt)


async def _pin(
    services: Services, request: StartRequest, plan: Plan, shared: ChildConfig, started: datetime
) -> RunConfig:
    """Return the run's pin. Raises `PinError` if a task's models or macros cannot be resolved."""
    system, arch = macros.host()
    run_vars, parent = with_model_vars(request.vars, shared.model), request.kin
    pin = RunConfig(
        plan=request.plan,
        vars=run_vars,
        defaulted_vars=tuple(name for name in run_vars if name not in request.vars),
        caller=request.caller,
        tools=_tools_of(plan, shared),
        simulates=_simulates(plan, shared.own_providers),
        policy=request.policy,
        os=system,
        arch=arch,
        call_timeout=services.settings.call_timeout_seconds,
        retry=shared.retry,
        library=parent and parent.library,
        depth=parent.depth if parent else 0,
        source=request.source,
        step_effects=shared.step_effects,
        origin=request.origin,
        evaluation=request.evaluation,
        inherited_scopes=request.inherited_scopes,
        conversations=request.conversations,
    )

    def provider_problem(provider: str) -> str | None:
        # The root run could reach this provider, so a child does not fail but waits for a worker that can.
        return None if provider in shared.needs else services.models.problem(provider)

    def resolve(each: Plan) -> tuple[dict[str, ModelChoice], dict[str, tuple[str, ...]]]:
        choices = choose_models(each, services.handlers, pin, started, shared.model, provider_problem)
        if request.budget.cost is not None:
            require_prices(services.models, each, choices)
        providers = dict.fromkeys(name for choice in choices.values() for name in choice.providers)
        return choices, {name: shared.needs.get(name) or services.models.variables(name) for name in providers}

    choices, needs = resolve(plan)
    pin = pin.replace(choices=choices, needs=needs)
    if not plan.callees:
        return pin
    # Children are resolved now, so that one which cannot start costs no call.
    passed_vars = {name for task in _all_tasks(plan) if task.callee for name in task.callee.vars}
    for name, child in plan.callees.items():
        try:
            needs = needs | resolve(child)[1]
        except PinError as error:
            # If it depends on vars that its parent passes, it can be resolved only when it starts.
            if not any(var in child.model_dump_json(exclude_defaults=True) for var in passed_vars):
                raise _child_cannot_run(plan, name, error) from None
    return pin.replace(library=await services.values.save_record(shared.replace(needs=needs)))


def _child_cannot_run(plan: Plan, name: str, error: PinError) -> PinError:
    calls = [task for task in plan.tasks if task.callee]
    direct, child = (task for task in calls if task.callee and name in task.callee.workflows), plan.callees[name]
    which = f'the branch "{child.id}"' if child.branch_of else f'the workflow "{name}"'
    return PinError(next(direct, calls[0]).id, f"{which} cannot run: {error}")


def _with_default_limits(budget: Budget, plan: Plan, shared: ChildConfig) -> Budget:
    """Add the default limits for a plan that could make calls without end."""
    given = limits_of(budget).keys()
    if plan.id not in shared.unbounded or given & MODEL_LIMITS:
        return budget
    # A loop ends at the step limit, but each level of a recursion has steps of its own.
    tool_calls = limits.RECURSIVE_TOOL_CALLS if plan.id in shared.recursive and not given else None
    return with_overrides(budget, Budget(model_calls=limits.UNBOUNDED_MODEL_CALLS, tool_calls=tool_calls))


def _all_tasks(plan: Plan) -> list[Task]:
    return [task for each in (plan, *plan.callees.values()) for task in each.tasks]


def _tools_of(plan: Plan, shared: ChildConfig) -> tuple[ToolSpec, ...]:
    built_in = {tool.provider for tool in shared.tools} - set(shared.own_providers)
    used = _providers(plan, shared.own_providers, sorted(built_in))
    return tuple(tool for tool in shared.tools if tool.provider in used)


def _providers(plan: Plan, own: Sequence[str], built_in: Sequence[str]) -> set[str]:
    return {*providers_used(plan, own), *(name for name in built_in if names_provider(plan, name))}


def _simulates(plan: Plan, own: Sequence[str]) -> bool:
    return SIMULATION_PROVIDER not in own and names_provider(plan, SIMULATION_PROVIDER)


async def _resume(services: Services, digest: str, budget: Budget) -> StartResult:
    """Return the state at a retry's resume point, with the new budget."""
    point = await services.values.load_record(ResumePoint, digest)
    state = point.position
    try:
        if budget.cost is not None:
            await _require_all_prices(services, state.attempt.run)
        if point.rewind is not None:
            state = await _rewind(services, point)
    except PinError as error:
        return StartResult(failure=Failure(kind="setup", task=error.task, message=str(error)))
    except FatalError as error:
        return StartResult(failure=error.failure)
    run_limits = state.rules.replace(budget=with_overrides(state.rules.budget, budget))
    return StartResult(position=state.replace(rules=run_limits, reported=state.usage))


async def _require_all_prices(services: Services, run: RunRef) -> None:
    loaded = await services.load_run(run)
    require_prices(services.models, loaded.plan, loaded.pin.choices)
    for name, child in loaded.plan.callees.items():
        shared = await services.child_config(loaded.pin.library or "")
        try:
            choices = choose_models(child, services.handlers, loaded.pin, run.started, shared.model, lambda _: None)
        except PinError:
            # Its models depend on the vars that its parent passes, so it checks them when it starts.
            continue
        try:
            require_prices(services.models, child, choices)
        except PinError as error:
            raise _child_cannot_run(loaded.plan, name, error) from None


async def _rewind(services: Services, point: ResumePoint) -> WorkflowState:
    """Restore the variables at an earlier journal entry, and prepare the task that is visited again from there."""
    state, attempt = point.position, point.position.attempt
    loaded = await services.load_run(attempt.run)
    rewind = JournalEntry(
        parent=attempt.journal,
        rewind=point.rewind,
        next=attempt.task,
        stopped_at=point.stopped_at,
        at=datetime.now(UTC),
    )
    head, restored = await services.journal.append(rewind)
    ctx = TaskContext(services, attempt.run, loaded, loaded.tasks[attempt.task], restored)
    again = await prepare_task(ctx, restored.incoming)
    warnings = (*attempt.warnings, *again.warnings)
    attempt = attempt.replace(journal=head, input=again.input, warnings=warnings, skipped=again.skipped)
    return state.replace(task=again.task, attempt=attempt)


def _default_retry(settings: RetrySettings) -> RetryRules:
    """Return the settings' `[retry]` as rules. Raises `RefusedError` for a wait that is not a duration."""
    waits = {}
    for name in ("initial_backoff", "max_backoff", "rate_limit_min_wait"):
        try:
            nanoseconds = parse_duration(getattr(settings, name) or "0")
        except ValueError as error:
            raise RefusedError(f"{SETTINGS_FILE}: retry.{name}: {error}") from None
        if nanoseconds > 0:
            waits[name] = nanoseconds / 1e9
    asks_once = settings.max_attempts == 1 and "max_attempts" in settings.model_fields_set
    return RetryRules(max_attempts=settings.max_attempts, jitter=settings.jitter, asks_once=asks_once, **waits)

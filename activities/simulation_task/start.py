"""The first activity of a simulation: it checks the request, matches it to an adapter and creates its approvals."""

from datetime import UTC, datetime
from typing import get_args

from ...schemas import limits
from ...schemas.asks import AskDetail, AskRequest
from ...schemas.contracts import Failure, RunRef
from ...schemas.errors import RefusedError
from ...schemas.plan import ApprovalRules
from ...schemas.record import Status
from ...schemas.simulation import AdapterSpec, Level
from ...schemas.simulation_contracts import (
    AcceptedRequest,
    SimulationLimits,
    SimulationStartInput,
    SimulationStartResult,
)
from ...schemas.stored import JournalEntry
from ...schemas.text import clip
from ...schemas.values import Value
from ..asks.announce import has_receivers
from ..asks.create import new_ask
from ..once import stable_id
from ..services import Services
from ..simulation.registry import AdapterListing
from ..simulation.request import accept_request
from .proposer import pin_proposer


async def start_simulation(services: Services, start: SimulationStartInput) -> SimulationStartResult:
    """Return the simulation's limits and approvals, or the failure that keeps it from running."""
    values, refusal = services.values, None
    accepted = await values.load_record(AcceptedRequest, start.start.order)
    if start.start.resumes:
        run = RunRef(key=start.key, store=values.store.id, pin=start.start.order, started=start.started)
        return SimulationStartResult(run=run, journal="", rules=_limits(services, accepted))
    try:
        accepted = await pin_proposer(services, await accept_request(services.adapters, accepted))
    except RefusedError as error:
        refusal = Failure(kind="setup", message=clip(str(error), limits.ERROR_CHARS))
    run = RunRef(key=start.key, store=values.store.id, pin=await values.save_record(accepted), started=start.started)
    head, _ = await services.journal.append(JournalEntry(warnings=tuple(accepted.warnings), at=datetime.now(UTC)))
    if refusal:
        return SimulationStartResult(run=run, journal=head, failure=refusal)

    adapter, caller, domain = accepted.adapter, accepted.caller, accepted.request.domain
    passed = (
        (Status.AUTHORIZED, f"submitted by {caller.principal} in the scope {caller.scope}"),
        (Status.DISCOVERING_RESOURCES, f"looking for an adapter for {domain}"),
    )
    unmet = _unmet_needs(accepted, adapter) if adapter else [_no_adapter(domain, await services.adapters.listing())]
    if unmet or adapter is None:
        failure = Failure(kind="blocked", message=clip("; ".join(unmet), limits.ERROR_CHARS))
        return SimulationStartResult(run=run, journal=head, passed=passed, failure=failure)

    if study := accepted.study:
        work = f"up to {study.max_evaluations:,} trials of {adapter.name} {adapter.version}, each"
    else:
        rounds = f"up to {accepted.rounds} rounds" if accepted.loops else "one run"
        work = f"{rounds} of {adapter.name} {adapter.version},"
    passed += ((Status.PLANNING, f"{work} within {accepted.runtime_ms:,} ms"),)
    asks = await _create_approvals(services, run, accepted, adapter)
    return SimulationStartResult(run=run, journal=head, passed=passed, rules=_limits(services, accepted), asks=asks)


def _limits(services: Services, accepted: AcceptedRequest) -> SimulationLimits:
    return SimulationLimits(
        seconds=accepted.runtime_ms / 1000,
        attempts=accepted.attempts,
        rounds=accepted.rounds,
        loops=accepted.loops,
        reproduces=not accepted.has_side_effects,
        tolerance=accepted.tolerance,
        webhook=has_receivers(services.settings, services.environ),
        heartbeat_timeout=services.settings.heartbeat_timeout_seconds,
        is_study=accepted.study is not None,
        history_events=services.settings.history_events if accepted.study else 0,
    )


def _no_adapter(domain: str, listing: AdapterListing) -> str:
    domains = ", ".join(adapter.domain for adapter in listing.adapters)
    return "; ".join((f"no adapter has the domain {domain}; there are {domains}", *listing.unavailable.values()))


def _unmet_needs(accepted: AcceptedRequest, adapter: AdapterSpec) -> list[str]:
    """Describe each capability, evidence level or mode that the request needs and the adapter lacks."""
    request, unmet = accepted.request, []
    if absent := [name for name in request.required_capabilities if name not in adapter.capabilities]:
        unmet.append(f"{adapter.domain} lacks {', '.join(absent)}: it has {', '.join(adapter.capabilities)}")
    # The higher level needs a reproduction, which would repeat the side effects.
    levels = get_args(Level)[:1] if adapter.has_side_effects else get_args(Level)
    if (level := request.evidence_requirements.minimum_level) not in levels:
        unmet.append(f"{adapter.domain} cannot reach the level {clip(level, 100)}: it reaches {', '.join(levels)}")
    if (mode := request.execution_policy.mode) not in adapter.modes:
        unmet.append(f"{adapter.domain} has no mode {mode}: it has {', '.join(adapter.modes)}")
    return unmet


async def _create_approvals(
    services: Services, run: RunRef, accepted: AcceptedRequest, adapter: AdapterSpec
) -> tuple[AskRequest, ...]:
    request, anyone = accepted.request, ApprovalRules(expires=services.settings.task_approval_seconds)
    needed = [(name, f'Grant "{name}"?', anyone) for name in request.approval_requirements]
    if (spend := request.resource_budget.max_external_usd) > 0:
        others = anyone.replace(excluded=accepted.caller.principal)
        needed.append(("external spend", f"May this task spend up to {spend:,} USD?", others))
    # A study asks before each trial instead.
    if adapter.has_side_effects and not accepted.study:
        modes = " and ".join(mode for mode in adapter.modes if mode != "SIMULATION")
        needed.append(("outside action", f"May {adapter.name} run once? It declares {modes} action.", anyone))
    if not needed:
        return ()
    shown = {"domain": request.domain, "task_type": request.task_type, "mode": request.execution_policy.mode}
    arguments = await services.values.save(
        Value("json", {**shown, "inputs": request.inputs, "constraints": accepted.constraints})
    )
    objective = f"Objective: {request.objective}"
    if accepted.chooses_inputs:
        fixed = f"other than {', '.join(accepted.given)} " if accepted.given else ""
        objective += f"\nThe solver's inputs {fixed}may be changed to meet the tolerance."
    asks = []
    for number, (name, question, rules) in enumerate(needed):
        detail = AskDetail(question=f"{question}\n{objective}", arguments=arguments)
        ask = await new_ask(services, stable_id(run.key, number), "approval", name, rules, detail)
        asks.append(ask.replace(takes_value=False))
    return tuple(asks)

"""The start of a task: authorising it, matching it to an adapter, and drawing up its approvals."""

from datetime import UTC, datetime
from typing import get_args

from ...runtime.settings import Settings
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
from ..asks.create import new_ask
from ..once import stable_id
from ..services import Services
from .registry import AdapterListing
from .request import accept_request

_LEVELS: tuple[str, ...] = get_args(Level)


async def begin(services: Services, settings: Settings, beginning: SimulationStartInput) -> SimulationStartResult:
    values = services.values
    order, refusal = await values.load_record(AcceptedRequest, beginning.start.order), None
    try:
        order = await accept_request(services.adapters, order)
    except RefusedError as error:
        refusal = Failure(kind="setup", message=clip(str(error), limits.ERROR_CHARS))
    run = RunRef(
        key=beginning.key, store=values.store.id, pin=await values.save_record(order), started=beginning.started
    )
    head, _ = await services.journal.append(JournalEntry(warnings=tuple(order.warnings), at=datetime.now(UTC)))
    if refusal:
        return SimulationStartResult(run=run, journal=head, failure=refusal)

    passed = [
        (Status.AUTHORIZED, f"submitted by {order.caller.principal} in the scope {order.caller.scope}"),
        (Status.DISCOVERING_RESOURCES, f"looking for an adapter for {order.request.domain}"),
    ]
    adapter = order.adapter
    if adapter is None or _lacks(order, adapter):
        missing = _lacks(order, adapter) if adapter else [_no_adapter(order, await services.adapters.catalogue())]
        failure = Failure(kind="blocked", message=clip("; ".join(missing), limits.ERROR_CHARS))
        return SimulationStartResult(run=run, journal=head, passed=tuple(passed), failure=failure)

    rules = SimulationLimits(
        seconds=order.runtime_ms / 1000,
        attempts=order.attempts,
        rounds=order.rounds,
        loops=order.loops,
        reproduces=not order.acts_on_the_world,
        tolerance=order.tolerance,
        webhook=settings.webhook_url is not None,
    )
    rounds = f"up to {order.rounds} rounds" if order.loops else "one run"
    passed.append((Status.PLANNING, f"{rounds} of {adapter.name} {adapter.version}, within {order.runtime_ms:,} ms"))
    asks = await _approvals(services, run, order, ApprovalRules(expires=settings.task_approval_seconds))
    return SimulationStartResult(run=run, journal=head, passed=tuple(passed), rules=rules, asks=asks)


def _no_adapter(order: AcceptedRequest, listing: AdapterListing) -> str:
    domains = ", ".join(sorted(each.domain for each in listing.adapters))
    broken = "".join(f"; {why}" for why in listing.unavailable.values())
    return f"no adapter has the domain {order.request.domain}; there are {domains}{broken}"


def _lacks(order: AcceptedRequest, adapter: AdapterSpec) -> list[str]:
    request, lacking = order.request, []
    if absent := [name for name in request.required_capabilities if name not in adapter.capabilities]:
        lacking.append(f"{adapter.domain} lacks {', '.join(absent)}: it has {', '.join(adapter.capabilities)}")
    # Reproducing it would mean acting a second time.
    levels = _LEVELS[:1] if adapter.acts_on_the_world else _LEVELS
    if (level := request.evidence_requirements.minimum_level) not in levels:
        lacking.append(f"{adapter.domain} cannot reach the level {clip(level, 100)}: it reaches {', '.join(levels)}")
    if (mode := request.execution_policy.mode) not in adapter.modes:
        lacking.append(f"{adapter.domain} has no mode {mode}: it has {', '.join(adapter.modes)}")
    return lacking


async def _approvals(
    services: Services, run: RunRef, order: AcceptedRequest, gate: ApprovalRules
) -> tuple[AskRequest, ...]:
    request, spend = order.request, order.request.resource_budget.max_external_usd
    needed = [(name, f'Grant "{name}"?', gate) for name in request.approval_requirements]
    if spend > 0:
        others = gate.model_copy(update={"excluded": order.caller.principal})
        needed.append(("external spend", f"May this task spend up to {spend:,} USD?", others))
    if order.adapter and order.acts_on_the_world:
        modes = " and ".join(mode for mode in order.adapter.modes if mode != "SIMULATION")
        needed.append(("outside action", f"May {order.adapter.name} run once? It declares {modes} action.", gate))
    if not needed:
        return ()
    shown = {"domain": request.domain, "task_type": request.task_type, "mode": request.execution_policy.mode}
    arguments = await services.values.save(
        Value("json", {**shown, "inputs": request.inputs, "constraints": order.constraints})
    )
    objective = f"Objective: {request.objective}"
    if order.chooses_inputs:
        fixed = f"other than {', '.join(order.given)} " if order.given else ""
        objective += f"\nThe solver's inputs {fixed}may be changed to meet the tolerance."
    asks = []
    for number, (name, question, own_gate) in enumerate(needed):
        detail = AskDetail(question=f"{question}\n{objective}", arguments=arguments)
        ask = await new_ask(services, stable_id(run.key, number), "approval", name, own_gate, detail)
        asks.append(ask.model_copy(update={"takes_value": False}))
    return tuple(asks)

"""Builds a simulation's envelope and evidence from its published summary and the store."""

from collections.abc import Sequence
from typing import Any

from ..runtime.store.values import Values
from ..schemas.contracts import RunSummary, SimulationProgress
from ..schemas.evidence import ChainOutcome, Evidence
from ..schemas.record import RunRecord
from ..schemas.simulation import Result
from ..schemas.simulation_contracts import AcceptedRequest


async def load_envelope(values: Values, summary: RunSummary, progress: SimulationProgress) -> dict[str, Any]:
    """Return the `uim-task/1.0` envelope: the request with its defaults, and the simulation's status."""
    accepted = await values.load_record(AcceptedRequest, progress.order)
    request = accepted.request.model_dump(mode="json")
    results = await _load_results(values, progress.results)
    shown = results[-1 if progress.reported is None else progress.reported] if results else None
    echoed = ("objective", "domain", "task_type", "required_capabilities", "approval_requirements")
    return {
        "task_id": accepted.task_id,
        "protocol_version": request["protocol_version"],
        "originator": accepted.caller.principal,
        "authorized_principal": accepted.caller.principal,
        "network_scope": accepted.caller.scope,
        **{name: request[name] for name in (*echoed, "evidence_requirements", "execution_policy")},
        # The first round of a single run has the inputs that were chosen for it.
        "inputs": results[0].inputs if results else request["inputs"],
        "constraints": accepted.constraints,
        "resource_budget": {**request["resource_budget"], "max_runtime_ms": accepted.runtime_ms},
        "expected_outputs": list(accepted.adapter.outputs) if accepted.adapter else [],
        "status": summary.status.value,
        "reason": summary.failure.message if summary.failure else progress.timeline[-1].reason,
        "notes": list(shown.notes) if shown else [],
        "warnings": accepted.warnings,
        "created_at": accepted.created_at.isoformat(),
        "trace_id": accepted.trace_id,
        "result_references": [result.id for result in results],
    }


async def load_evidence(values: Values, record: RunRecord, progress: SimulationProgress) -> Evidence:
    """Return the evidence of the rounds that have been computed so far."""
    results = await _load_results(values, progress.results)
    return Evidence(
        format="chainwright-evidence/1",
        run_id=record.id,
        envelope=record.envelope or {},
        timeline=progress.timeline,
        approvals=record.approvals,
        results=results,
        reported=None if progress.reported is None else results[progress.reported].id,
        tolerance=(await values.load_record(AcceptedRequest, progress.order)).tolerance,
        computing_seconds=progress.seconds,
    )


def with_chain_outcome(evidence: Evidence, chain: RunRecord) -> Evidence:
    """Return the evidence with the outcome of a chain that ran the simulation, directly or through a child."""
    known = {ask.id for each in (evidence, *evidence.chains) for ask in each.approvals}
    outcome = ChainOutcome(
        run_id=chain.id,
        chain=chain.chain,
        status=chain.status,
        error=chain.error,
        approvals=tuple(ask for ask in chain.approvals if ask.id not in known),
    )
    return evidence.replace(chains=(outcome, *evidence.chains))


async def _load_results(values: Values, digests: Sequence[str]) -> tuple[Result, ...]:
    return tuple([await values.load_record(Result, digest) for digest in digests])

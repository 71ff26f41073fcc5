"""A simulation task's envelope and evidence, from its summary and the store."""

from collections.abc import Sequence
from typing import Any

from ..runtime.values import Values
from ..schemas.contracts import Summary, TaskProgress
from ..schemas.evidence import Evidence
from ..schemas.order import Order
from ..schemas.record import RunRecord
from ..schemas.simulation import Result


async def envelope_of(values: Values, summary: Summary, progress: TaskProgress) -> dict[str, Any]:
    order = await values.load_record(Order, progress.order)
    request = order.request.model_dump(mode="json")
    echoed = ("objective", "domain", "task_type", "inputs", "required_capabilities", "approval_requirements")
    return {
        "task_id": order.task_id,
        "protocol_version": "uim-task/1.0",
        "originator": order.caller.principal,
        "authorized_principal": order.caller.principal,
        "network_scope": order.caller.scope,
        **{name: request[name] for name in (*echoed, "evidence_requirements", "execution_policy")},
        "constraints": order.constraints,
        "resource_budget": {**request["resource_budget"], "max_runtime_ms": order.runtime_ms},
        "expected_outputs": list(order.adapter.outputs) if order.adapter else [],
        "status": summary.status.value,
        "reason": summary.failure.message if summary.failure else progress.timeline[-1].reason,
        "created_at": order.created_at.isoformat(),
        "trace_id": order.trace_id,
        "result_references": [result.id for result in await _results(values, progress.results)],
    }


async def evidence_of(values: Values, record: RunRecord, progress: TaskProgress) -> Evidence:
    results = await _results(values, progress.results)
    return Evidence(
        format="chainwright-evidence/1",
        run_id=record.id,
        envelope=record.envelope or {},
        timeline=progress.timeline,
        approvals=record.approvals,
        results=results,
        reported=None if progress.reported is None else results[progress.reported].id,
        tolerance=(await values.load_record(Order, progress.order)).tolerance,
        computing_seconds=progress.seconds,
    )


async def _results(values: Values, digests: Sequence[str]) -> tuple[Result, ...]:
    return tuple([await values.load_record(Result, digest) for digest in digests])

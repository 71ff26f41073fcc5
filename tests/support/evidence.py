"""Evidence that is put together in the test's process, and changes to it."""

import uuid
from datetime import UTC, datetime

from chainwright.schemas.evidence import Evidence
from chainwright.schemas.simulation import Experiment, result_digest
from support.rounds import record
from support.simulations import COOLING

NOW = datetime(2025, 1, 2, tzinfo=UTC)


def render(evidence):
    """Return the report's page. Importing matplotlib takes a second, which only a process that draws should spend."""
    from chainwright.starter.report import page

    return page.render(evidence)


def result_of(spec, number, inputs, experiment):
    own = {"id": str(uuid.UUID(int=number, version=4)), "libraries": {"python": "3.11.2"}}
    return record(spec, inputs, experiment, number).replace(**own)


def evidence_of(results, status="COMPLETED", tolerance=None, adapter=None, **envelope):
    texts = ("task_id", "trace_id", "originator", "network_scope", "created_at", "objective", "reason")
    sections = ("constraints", "resource_budget", "execution_policy", "evidence_requirements")
    envelope = {
        **{name: f"the {name}" for name in texts},
        **{name: {} for name in sections},
        "domain": results[0].domain if results else COOLING,
        "task_type": "SIMULATION",
        "status": status,
        "inputs": results[0].inputs if results else {},
        "approval_requirements": [],
        "result_references": [result.id for result in results],
        **envelope,
    }
    return Evidence(
        format="chainwright-evidence/1",
        run_id="run-1",
        envelope=envelope,
        timeline=[{"status": status, "at": NOW, "reason": envelope["reason"]}],
        approvals=(),
        results=results,
        reported=results[-1].id if results else None,
        tolerance=tolerance,
        computing_seconds=0.5,
        adapter=adapter,
    ).with_digest()


def edited(evidence, edit):
    """Return the evidence after `edit` has changed its JSON, with the digests recomputed to match."""
    data = evidence.model_dump(mode="json")
    edit(data)
    for result in data["results"]:
        made_by = (result["domain"], result["adapter"], result["adapter_version"])
        result["digest"] = result_digest(*made_by, result["inputs"], Experiment(**result["experiment"]))
    return Evidence.model_validate(data).with_digest()

"""The evidence of studies that are run in the test's process, on an adapter that takes no time."""

import asyncio
import math
from functools import partial
from typing import Literal

from pydantic import BaseModel

from chainwright.activities.simulation.request import accept_request
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.activities.simulation_task.trials import compute_trial
from chainwright.activities.study.methods import conclude, search
from chainwright.schemas import Check, Verification
from chainwright.schemas.evidence import StudyEvidence
from chainwright.schemas.formats.simulation_task import SimulationRequest
from chainwright.schemas.simulation_contracts import AcceptedRequest
from chainwright.schemas.stored import Caller
from chainwright.starter import Adapter
from support.evidence import NOW, evidence_of
from support.rounds import InProcessRegistry

TIMES = list(range(20))
# A slow wave that the model lacks makes neighbouring residuals alike.
READINGS = [round(50 * math.exp(-0.2 * time) + 0.3 * math.sin(time / 2), 3) for time in TIMES]
CONSTRAINTS = {
    "OPTIMIZATION": {
        "vary": {"rate": {"low": 0.05, "high": 3, "log": True}, "shape": {"choices": ["exponential", "hyperbola"]}},
        "minimize": "cost",
        "require": {"end": {"max": 10}},
        "max_evaluations": 12,
    },
    "CALIBRATION": {
        "fit": {"rate": [0.01, 1], "start": [10, 100]},
        "observed": {"level": READINGS},
        "compare": {"shape": ["exponential", "hyperbola"]},
        "max_evaluations": 200,
    },
    "UNCERTAINTY": {
        "distributions": {"start": {"uniform": [49, 51]}, "rate": {"normal": [0.2, 0.02]}},
        "require": {"end": {"max": 20}},
        "samples": 32,
    },
}


class Tank(Adapter):
    """A tank that drains.

    dh/dt = -k h
    """

    domain = "TANK"
    outputs = ("level", "end", "cost")
    units = {"rate": "1/h", "start": "cm", "level": "cm", "end": "cm", "times": "h", "cost": "€"}  # noqa: RUF012

    class Inputs(BaseModel):
        rate: float = 0.2
        start: float = 50
        shape: Literal["exponential", "hyperbola"] = "exponential"
        times: list[float] = TIMES

    def run(self, inputs):
        def level(time):
            decay = inputs.rate * time
            return inputs.start * (math.exp(-decay) if inputs.shape == "exponential" else 1 / (1 + decay))

        return {"level": list(map(level, inputs.times)), "end": level(5), "cost": 100 * inputs.rate}

    def verify(self, inputs, experiment):
        return Verification(checks=[Check(name="laminar flow", passed=inputs.rate < 2)])


def study_evidence(kind, status=None, **changes):
    runner, constraints = AdapterRunner(Tank), CONSTRAINTS[kind] | changes
    adapters, trials, results = InProcessRegistry(runner), [], {}
    request = SimulationRequest(objective="A test", domain="TANK", task_type=kind, constraints=constraints)
    caller = Caller(principal="tester", scope="local")
    draft = AcceptedRequest(request=request, caller=caller, task_id="", trace_id="", created_at=NOW)

    async def evaluate(candidates):
        for each in candidates:
            trial, results[each.number] = await compute_trial(adapters, accepted, each, partial(asyncio.sleep, 0), "id")
            trials.append(trial)
        return trials[-len(candidates) :]

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop:
        accepted = loop.run(accept_request(adapters, draft))
        search(accepted.study, (), lambda candidates: loop.run(evaluate(candidates)))
    found = conclude(accepted.study, trials)
    answer = [results[found.trial].replace(reproduction=runner.reproduce(results[found.trial]))] if found.trial else []
    if "best" in found.output:
        found.output["best"]["outputs"] = answer[0].outputs
    status = status or ("FAILED" if found.failed else "COMPLETED")
    envelope = {"domain": "TANK", "task_type": kind, "inputs": {}, "constraints": accepted.constraints}
    reason = found.summary if status in ("FAILED", "COMPLETED") else "stopped by ana"
    evidence = evidence_of(answer, status, adapter=runner.spec, reason=reason, **envelope)
    return evidence.replace(study=StudyEvidence(question=accepted.study, trials=trials, conclusion=found)).with_digest()

"""Rounds of a simulation, computed in the test's own process."""

import asyncio
from contextlib import nullcontext
from datetime import UTC, datetime

from chainwright.activities.simulation.computation import Computation
from chainwright.activities.simulation.request import accept_request
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.schemas.formats.simulation_task import SimulationRequest
from chainwright.schemas.simulation import Result, result_digest
from chainwright.schemas.simulation_contracts import AcceptedRequest
from chainwright.schemas.stored import Caller


def record(spec, inputs, experiment, number=1):
    return Result(
        id="00000000-0000-4000-8000-000000000000",
        round=number,
        domain=spec.domain,
        adapter=spec.name,
        adapter_version=spec.version,
        inputs=inputs,
        experiment=experiment,
        digest=result_digest(spec.domain, spec.name, spec.version, inputs, experiment),
        libraries={},
    )


def one_round(apparatus, given, number=1):
    """A verified result, as it reads back from the store."""
    inputs = apparatus.normalise(given)
    result = Result.model_validate_json(record(apparatus.spec, inputs, apparatus.run(inputs), number).encode())
    result = result.model_copy(update={"verification": apparatus.verify(result.inputs, result.experiment)})
    assert Result.model_validate_json(result.encode()) == result
    return result


def run_loop(apparatus, inputs, tolerance, most=6):
    rounds = []
    while len(rounds) < most:
        rounds.append(last := one_round(apparatus, inputs, len(rounds) + 1))
        done = last.verification.holds and last.error <= tolerance
        if done or (proposal := apparatus.feedback(rounds, tolerance)) is None:
            break
        rounds[-1] = last.model_copy(update={"feedback": proposal})
        inputs = {**last.inputs, **proposal.changes}
    return rounds


def failed(result):
    """The notes of the checks that failed, by name."""
    return {check.name: check.note for check in result.verification.checks if not check.passed}


class InProcess:
    """A laboratory with one adapter, which computes in the test's own process."""

    def __init__(self, adapter):
        self.apparatus, self.libraries = AdapterRunner(adapter), {}

    def __getattr__(self, method):
        async def call(*arguments):
            return getattr(self.apparatus, method)(*arguments)

        return call

    async def spec(self, _):
        return self.apparatus.spec

    async def normalise(self, _, inputs):
        return self.apparatus.normalise(inputs)

    def reserve(self, _):
        return nullcontext(self)


async def run_task(adapter, inputs, **fields):
    """The last result of a task, and whether the task completes on it. It is not reproduced."""
    laboratory = InProcess(adapter)
    request = SimulationRequest(objective="A test", domain=adapter.domain, inputs=inputs, **fields)
    caller = Caller(principal="tester", scope="local")
    order = await accept_request(
        laboratory,
        AcceptedRequest(request=request, caller=caller, task_id="", trace_id="", created_at=datetime.now(UTC)),
    )
    computation, rounds = Computation(laboratory, order, order.runtime_ms / 1000, lambda: asyncio.sleep(0)), []
    while True:
        result = await computation.verify(await computation.experiment("id", rounds))
        mendable = result.verification.holds or result.verification.unstable
        if result.meets(order.tolerance) or not mendable or len(rounds) + 1 == order.rounds:
            return result, result.meets(order.tolerance)
        rounds.append(await computation.feedback([*rounds, result]))
        if rounds[-1].feedback is None:
            return result, False

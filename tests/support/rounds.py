"""Rounds of a simulation, computed in the test's own process."""

import asyncio
from contextlib import nullcontext
from datetime import UTC, datetime

from chainwright.activities.simulation.adapter import AdapterError
from chainwright.activities.simulation.request import accept_request
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.activities.simulation_task.stages import Computation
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


def one_round(runner, given, number=1):
    """Return a verified result, as it reads back from the store."""
    inputs = runner.normalise(given)
    result = Result.model_validate_json(record(runner.spec, inputs, runner.run(inputs), number).encode())
    result = result.replace(verification=runner.verify(result.inputs, result.experiment))
    assert Result.model_validate_json(result.encode()) == result
    return result


def run_loop(runner, inputs, tolerance, most=6):
    rounds = []
    while len(rounds) < most:
        rounds.append(last := one_round(runner, inputs, len(rounds) + 1))
        done = last.verification.holds and last.error <= tolerance
        if done or (proposal := runner.feedback(rounds, tolerance)) is None:
            break
        rounds[-1] = last.replace(feedback=proposal)
        inputs = {**last.inputs, **proposal.changes}
    return rounds


def failed(result):
    """Return the notes of the checks that failed, by name."""
    return {check.name: check.note for check in result.verification.checks if not check.passed}


class InProcessRegistry:
    """Stands in for an `AdapterRegistry` and its processes, with one adapter that computes in the test's process."""

    def __init__(self, runner):
        self._runner, self.libraries = runner, {}

    async def spec(self, _):
        return self._runner.spec

    async def normalise(self, _, inputs, trial=False):
        return self._runner.normalise(inputs)

    async def reproduction_tolerance(self, _, inputs):
        return self._runner.reproduction_tolerance(inputs)

    def reserve(self, *_, **__):
        return nullcontext(self)

    def __getattr__(self, method):
        async def call(*arguments, **options):
            try:
                return getattr(self._runner, method)(*arguments, **options)
            except ArithmeticError as error:
                raise AdapterError(str(error)) from error

        return call


async def run_simulation(adapter, inputs, **fields):
    """Return a simulation's last result, and whether the simulation would complete on it. It is not reproduced."""
    adapters = InProcessRegistry(AdapterRunner(adapter))
    request = SimulationRequest(objective="A test", domain=adapter.domain, inputs=inputs, **fields)
    caller = Caller(principal="tester", scope="local")
    accepted = await accept_request(
        adapters,
        AcceptedRequest(request=request, caller=caller, task_id="", trace_id="", created_at=datetime.now(UTC)),
    )
    computation, rounds = Computation(adapters, accepted, accepted.runtime_ms / 1000, lambda: asyncio.sleep(0)), []
    while True:
        result = await computation.verify(await computation.experiment("id", rounds))
        can_improve = result.verification.holds or result.verification.unstable
        if result.meets(accepted.tolerance) or not can_improve or len(rounds) + 1 == accepted.rounds:
            return result, result.meets(accepted.tolerance)
        rounds.append(await computation.feedback([*rounds, result]))
        if rounds[-1].feedback is None:
            return result, False

"""Rounds of a simulation, computed in the test's own process."""

from chainwright.schemas.simulation import Result, result_digest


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

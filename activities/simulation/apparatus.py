"""An adapter with the rules that hold for all of them. It computes in the calling process."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...runtime.plain_json import plain, plain_text
from ...schemas import limits
from ...schemas.simulation import Check, Experiment, Proposal, Result, Verification, result_digest
from ...schemas.text import clip
from .adapter import Adapter
from .declaration import defines, spec_of
from .errors import AdapterError, InputError
from .inputs import normalise, parse
from .records import differences, not_finite, tidy_experiment, tidy_verification

REPRODUCTION_TOLERANCE = 1e-9
_HALVING_SAFETY = 3
"""Roache's factor for two grids, on top of assuming only first order."""


class Apparatus:
    def __init__(self, adapter: type[Adapter]) -> None:
        self._adapter = adapter
        self.spec = spec_of(adapter)

    def normalise(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return normalise(self._adapter.Inputs, inputs)

    def run(self, inputs: Mapping[str, Any]) -> Experiment:
        return self._run(parse(self._adapter.Inputs, inputs))

    def verify(self, inputs: Mapping[str, Any], experiment: Experiment) -> Verification:
        if lost := not_finite(experiment):
            return Verification(checks=(lost,), unstable=True)
        parsed = parse(self._adapter.Inputs, inputs)
        try:
            if self._adapter.step_input:
                verification = self._halve(parsed, self._adapter.step_input, experiment)
            else:
                verification = tidy_verification(self._adapter().verify(parsed, experiment))
        except KeyError as error:
            if not any(error.args == (name,) and name not in experiment.outputs for name in self.spec.outputs):
                raise
            return Verification(checks=(_missing(error.args),))
        missing = [name for name in self.spec.outputs if name not in {**experiment.outputs, **verification.outputs}]
        if not missing or (verification.checks and not verification.holds):
            return verification
        return verification.model_copy(update={"checks": (*verification.checks, _missing(missing))})

    def reproduce(self, result: Result) -> Check:
        if obstacle := self._obstacle(result):
            return Check(name="reproduction", passed=False, note=obstacle)
        stored, again = _comparable(result.experiment), _comparable(self.run(result.inputs))
        found = [each for part in stored for each in differences(stored[part], again[part], part)]
        largest, _, place = max(found, default=(0, 0, ""))
        passed = largest <= REPRODUCTION_TOLERANCE
        note = f"the largest relative difference is in {place}" if found else "identical"
        return Check(
            name="reproduction",
            passed=passed,
            measured=largest if math.isfinite(largest) else None,
            limit=REPRODUCTION_TOLERANCE,
            note=note if passed else f"a second run differs in {place}; take any seed from the inputs",
        )

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        proposal = self._adapter().feedback(rounds, tolerance) if defines(self._adapter, "feedback") else None
        if proposal is None:
            return None
        if not isinstance(proposal, Proposal):
            raise AdapterError(f"it must return a Proposal or None, not {type(proposal).__name__}")
        before = rounds[-1].inputs
        try:
            after = self.normalise({**before, **plain(proposal.changes)})
        except InputError as error:
            raise AdapterError(f"it proposed inputs that its own model refuses: {error}") from None
        changes = {key: value for key, value in after.items() if key in proposal.changes or value != before.get(key)}
        # The same inputs would give the same round again.
        why = clip(plain_text(proposal.why), limits.ERROR_CHARS)
        return None if after == before else Proposal(changes=changes, why=why)

    def _run(self, parsed: Any) -> Experiment:
        return tidy_experiment(self._adapter().run(parsed))

    def _obstacle(self, result: Result) -> str | None:
        spec = self.spec
        made_by = (result.domain, result.adapter, result.adapter_version)
        if result_digest(*made_by, result.inputs, result.experiment) != result.digest:
            return "the record does not match its digest, so it was changed after it was made"
        if made_by != (spec.domain, spec.name, spec.version):
            return f"it was made by {result.adapter} {result.adapter_version}, and this is {spec.name} {spec.version}"
        if spec.acts_on_the_world:
            return f"{spec.name} acts on the world, so it is not run again"
        return None

    def _halve(self, parsed: Any, step_input: str, experiment: Experiment) -> Verification:
        # Not validated again: half of the least step that a request may ask for is still a fair check.
        step = getattr(parsed, step_input) / 2
        finer = self._run(parsed.model_copy(update={step_input: step}))
        if lost := not_finite(finer):
            return Verification(checks=(lost,), unstable=True, weak=True)
        names = self.spec.outputs or tuple(experiment.outputs)
        coarse, fine = ({name: each.outputs[name] for name in names} for each in (experiment, finer))
        found = list(differences(coarse, fine, "outputs", floor=1))
        largest, _, place = max(found, default=(0, 0, "nothing"))
        limit, comparable = self._adapter.step_tolerance, math.isfinite(largest)
        note = f"{step_input} = {step:g} moves {place} the most"
        if not comparable:
            note = f"{step_input} = {step:g} changes the shape or text of {place}; leave it out of `outputs`"
        check = Check(name="step halving", passed=largest <= limit, measured=largest, limit=limit, note=note)
        moved = max((absolute for _, absolute, _ in found), default=0)
        return tidy_verification(
            Verification(
                checks=(check,),
                error=2 * _HALVING_SAFETY * moved if comparable else None,
                unstable=comparable and not check.passed,
                notes=("Step halving is weaker evidence: it shows that the solver converges, not that it is right.",),
                weak=True,
            )
        )


def _missing(names: Sequence[str]) -> Check:
    return Check(name="declared outputs", passed=False, note=f"the adapter did not give {', '.join(names)}")


def _comparable(experiment: Experiment) -> dict[str, Any]:
    return {"outputs": experiment.outputs, "series": [series.model_dump() for series in experiment.series]}

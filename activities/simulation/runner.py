"""An adapter with the rules that hold for all of them. It computes in the calling process."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...runtime.json_data import to_jsonable
from ...schemas import limits
from ...schemas.simulation import (
    VERIFICATION_REVISION,
    Check,
    Experiment,
    Proposal,
    Result,
    Verification,
    result_digest,
)
from ...schemas.simulation_contracts import DEFAULT_RUNTIME_MS
from ...schemas.text import clip, valid_unicode
from .adapter import Adapter, AdapterError, InputError, defines, spec_of
from .halving import StepHalving, shorter_step
from .inputs import normalise, parse
from .results import differences, not_finite, tidy_experiment, tidy_verification

REPRODUCTION_TOLERANCE = 1e-9
DEFAULT_SECONDS = DEFAULT_RUNTIME_MS / 1000


class AdapterRunner:
    def __init__(self, adapter: type[Adapter]) -> None:
        self._adapter = adapter
        self.spec = spec_of(adapter)

    def normalise(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return normalise(self._adapter.Inputs, inputs)

    def run(self, inputs: Mapping[str, Any], recorded: Experiment | None = None) -> Experiment:
        """With `recorded`, an earlier run of the same inputs, the series are thinned so that the two compare."""
        return tidy_experiment(self._adapter().run(parse(self._adapter.Inputs, inputs)), recorded)

    def verify(
        self,
        inputs: Mapping[str, Any],
        experiment: Experiment,
        seconds: float = DEFAULT_SECONDS,
        recorded: Verification | None = None,
    ) -> Verification:
        """Step halving takes a share of `seconds`, or goes as far as it did for the `recorded` verification."""
        try:
            if lost := not_finite(experiment):
                verification = Verification(checks=(lost,), unstable=True)
            elif self._adapter.step_input:
                halving = self._halving(inputs, self._adapter.step_input, experiment)
                verification = tidy_verification(halving.verify(seconds, recorded and recorded.halvings))
            else:
                verification = self._own_verification(inputs, experiment, recorded)
        except KeyError as error:
            if not any(error.args == (name,) and name not in experiment.outputs for name in self.spec.outputs):
                raise
            verification = Verification(checks=(_missing(error.args),))
        missing = [name for name in self.spec.outputs if name not in {**experiment.outputs, **verification.outputs}]
        added = [_missing(missing)] if missing and (verification.holds or not verification.checks) else []
        return verification.model_copy(
            update={"checks": (*verification.checks, *added), "revision": VERIFICATION_REVISION}
        )

    def reproduce(self, result: Result) -> Check:
        if obstacle := self._obstacle(result):
            return Check(name="reproduction", passed=False, note=obstacle)
        stored, again = _comparable(result.experiment), _comparable(self.run(result.inputs, result.experiment))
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
        if self.spec.step_input and not self.spec.loop:
            return self._shorten_step(rounds[-1], self.spec.step_input)
        proposal = self._adapter().feedback(rounds, tolerance) if defines(self._adapter, "feedback") else None
        if proposal is None:
            return None
        if not isinstance(proposal, Proposal):
            raise AdapterError(f"it must return a Proposal or None, not {type(proposal).__name__}")
        before = rounds[-1].inputs
        wanted = {name: value for name, value in to_jsonable(proposal.changes).items() if name not in rounds[-1].fixed}
        try:
            after = self.normalise({**before, **wanted})
        except InputError as error:
            raise AdapterError(f"it proposed inputs that its own model refuses: {error}") from None
        changes = {key: value for key, value in after.items() if key in wanted or value != before.get(key)}
        # The same inputs would give the same round again.
        why = clip(valid_unicode(proposal.why), limits.ERROR_CHARS)
        return None if after == before else Proposal(changes=changes, why=why)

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

    def _own_verification(
        self, inputs: Mapping[str, Any], experiment: Experiment, recorded: Verification | None
    ) -> Verification:
        """What the adapter's `verify` gives, failed if it changed an output that it was to check."""
        shown = experiment.model_copy(update={"outputs": copy.deepcopy(experiment.outputs)})
        given = self._adapter().verify(parse(self._adapter.Inputs, inputs), shown)
        verification = tidy_verification(given, recorded)
        after = {**to_jsonable(shown.outputs), **verification.outputs}
        changed = [name for name, value in experiment.outputs.items() if name not in after or after[name] != value]
        if not changed:
            return verification
        note = f"`verify` changed {', '.join(changed)}, which `run` gave; give its own value another name"
        check = Check(name="outputs unchanged", passed=False, note=clip(note, limits.ERROR_CHARS))
        own = {name: value for name, value in verification.outputs.items() if name not in experiment.outputs}
        changes = {"checks": (*verification.checks, check), "outputs": own, "unstable": False}
        return verification.model_copy(update=changes)

    def _halving(self, inputs: Mapping[str, Any], step_input: str, experiment: Experiment) -> StepHalving:
        parsed = parse(self._adapter.Inputs, inputs)

        def run(step: float) -> Experiment:
            # Not validated again: a step below the least that a request may ask for is still a fair check.
            given = self._adapter().run(parsed.model_copy(update={step_input: step}, deep=True))
            # Thinning a long series would take more time than computing it.
            return tidy_experiment(given.model_copy(update={"series": ()}) if isinstance(given, Experiment) else given)

        outputs = {name: experiment.outputs[name] for name in self.spec.outputs or experiment.outputs}
        return StepHalving(run, step_input, getattr(parsed, step_input), outputs, self._adapter.step_tolerance)

    def _shorten_step(self, last: Result, step_input: str) -> Proposal | None:
        """The feedback of an adapter that has no loop."""
        if last.verification is None:
            return None
        changes = {step_input: shorter_step(last.inputs[step_input], last.verification)}
        try:
            self.normalise({**last.inputs, **changes})
        except InputError:
            return None
        return Proposal(changes=changes, why="step halving found the step too long")


def _missing(names: Sequence[str]) -> Check:
    return Check(name="declared outputs", passed=False, note=f"the adapter did not give {', '.join(names)}")


def _comparable(experiment: Experiment) -> dict[str, Any]:
    return {"outputs": experiment.outputs, "series": [series.model_dump() for series in experiment.series]}

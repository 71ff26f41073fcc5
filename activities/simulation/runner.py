"""`AdapterRunner`: calls an adapter in this process, and enforces the rules that hold for all adapters."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...runtime.json_data import to_jsonable
from ...schemas.simulation import (
    DEFAULT_RUNTIME_MS,
    VERIFICATION_REVISION,
    Check,
    Experiment,
    Proposal,
    Result,
    Verification,
)
from .adapter import Adapter, AdapterError, InputError, adapter_spec, normalise_inputs, overrides, parse_inputs
from .halving import StepHalving, shorter_step
from .results import (
    IDENTICAL,
    ReproductionTolerance,
    clean_experiment,
    clean_text,
    clean_tolerance,
    clean_verification,
    differences,
    non_finite_check,
)

DEFAULT_SECONDS = DEFAULT_RUNTIME_MS / 1000


class AdapterRunner:
    """Validates what goes into an adapter, and makes what comes out fit to store.

    `report --check` passes what is on record as `recorded`, so that the new result can be compared with it.
    """

    def __init__(self, adapter: type[Adapter]) -> None:
        self._adapter = adapter
        self.spec = adapter_spec(adapter)

    def normalise(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return normalise_inputs(self._adapter.Inputs, inputs)

    def reproduction_tolerance(self, inputs: Mapping[str, Any]) -> ReproductionTolerance:
        if not overrides(self._adapter, "reproduction_tolerance"):
            return ReproductionTolerance()
        return clean_tolerance(self._adapter().reproduction_tolerance(self._parse(inputs)))

    def run(self, inputs: Mapping[str, Any], recorded: Experiment | None = None) -> Experiment:
        given = self._adapter().run(self._parse(inputs))
        return clean_experiment(given, recorded and (recorded.series, self.reproduction_tolerance(inputs)))

    def verify(
        self,
        inputs: Mapping[str, Any],
        experiment: Experiment,
        seconds: float = DEFAULT_SECONDS,
        recorded: Verification | None = None,
    ) -> Verification:
        """Verify an experiment. Step halving takes a share of `seconds`, or halves as often as `recorded` did."""
        try:
            if diverged := non_finite_check(experiment):
                verification = Verification(checks=(diverged,), unstable=True)
            elif self._adapter.step_input:
                halving = self._step_halving(inputs, self._adapter.step_input, experiment)
                verification = clean_verification(halving.verify(seconds, recorded and recorded.halvings))
            else:
                verification = self._call_verify(inputs, experiment, recorded)
        except KeyError as error:
            # Looking up a declared output that `run` did not give fails a check. Any other `KeyError` is a crash.
            if not any(error.args == (name,) and name not in experiment.outputs for name in self.spec.outputs):
                raise
            verification = Verification(checks=(_missing_outputs(error.args),))
        missing = [name for name in self.spec.outputs if name not in {**experiment.outputs, **verification.outputs}]
        added = [_missing_outputs(missing)] if missing and (verification.holds or not verification.checks) else []
        return verification.replace(checks=(*verification.checks, *added), revision=VERIFICATION_REVISION)

    def reproduce(self, result: Result) -> Check:
        """Run a stored result's inputs again, and compare the outputs and series."""
        if reason := self._why_not_reproducible(result):
            return Check(name="reproduction", passed=False, note=reason)
        tolerance = self.reproduction_tolerance(result.inputs)
        stored, again = _comparable(result.experiment), _comparable(self.run(result.inputs, result.experiment))
        floor = tolerance.absolute / tolerance.relative
        found = [each for part in stored for each in differences(stored[part], again[part], part, floor)]
        largest, _, path = max(found, default=(0, 0, ""))
        passed = largest <= tolerance.relative
        note = f"the largest relative difference is in {path}" if found else IDENTICAL
        return Check(
            name="reproduction",
            passed=passed,
            measured=largest if math.isfinite(largest) else None,
            limit=tolerance.relative,
            note=note if passed else f"a second run differs in {path}; take any seed from the inputs",
        )

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        """Return the validated changes for the next round, or `None` if nothing would change."""
        last = rounds[-1]
        if self.spec.step_input and not self.spec.loop:
            return self._shorten_step(last, self.spec.step_input)
        proposal = self._adapter().feedback(rounds, tolerance) if overrides(self._adapter, "feedback") else None
        if proposal is None:
            return None
        if not isinstance(proposal, Proposal):
            raise AdapterError(f"it must return a Proposal or None, not {type(proposal).__name__}")
        wanted = {name: value for name, value in to_jsonable(proposal.changes).items() if name not in last.fixed}
        try:
            inputs = self.normalise({**last.inputs, **wanted})
        except InputError as error:
            raise AdapterError(f"it proposed inputs that its own model refuses: {error}") from None
        if inputs == last.inputs:
            return None
        changes = {name: value for name, value in inputs.items() if name in wanted or value != last.inputs.get(name)}
        return Proposal(changes=changes, why=clean_text(proposal.why))

    def _parse(self, inputs: Mapping[str, Any]) -> Any:
        return parse_inputs(self._adapter.Inputs, inputs)

    def _why_not_reproducible(self, result: Result) -> str | None:
        spec = self.spec
        if not result.matches_digest:
            return "the record does not match its digest, so it was changed after it was made"
        if (result.domain, result.adapter, result.adapter_version) != (spec.domain, spec.name, spec.version):
            return f"it was made by {result.adapter} {result.adapter_version}, and this is {spec.name} {spec.version}"
        if spec.has_side_effects:
            return f"{spec.name} acts on the world, so it is not run again"
        return None

    def _call_verify(
        self, inputs: Mapping[str, Any], experiment: Experiment, recorded: Verification | None
    ) -> Verification:
        """Call the adapter's own `verify`, and fail it if it changed an output that it was meant to check."""
        copied = experiment.replace(outputs=copy.deepcopy(experiment.outputs))
        given = self._adapter().verify(self._parse(inputs), copied)
        verification = clean_verification(given, recorded and (recorded.series, self.reproduction_tolerance(inputs)))
        after = {**to_jsonable(copied.outputs), **verification.outputs}
        changed = [name for name, value in experiment.outputs.items() if name not in after or after[name] != value]
        if not changed:
            return verification
        note = f"`verify` changed {', '.join(changed)}, which `run` gave; give its own value another name"
        check = Check(name="outputs unchanged", passed=False, note=clean_text(note))
        own = {name: value for name, value in verification.outputs.items() if name not in experiment.outputs}
        return verification.replace(checks=(*verification.checks, check), outputs=own, unstable=False)

    def _step_halving(self, inputs: Mapping[str, Any], step_input: str, experiment: Experiment) -> StepHalving:
        parsed = self._parse(inputs)

        def run(step: float) -> Experiment:
            # The copy is not validated, because a step below the minimum for a request is still a fair check.
            given = self._adapter().run(parsed.model_copy(update={step_input: step}, deep=True))
            # The series are dropped, because thinning a long one takes more time than computing it.
            return clean_experiment(given.replace(series=()) if isinstance(given, Experiment) else given)

        outputs = {name: experiment.outputs[name] for name in self.spec.outputs or experiment.outputs}
        return StepHalving(run, step_input, getattr(parsed, step_input), outputs, self._adapter.step_tolerance)

    def _shorten_step(self, last: Result, step_input: str) -> Proposal | None:
        """Return the feedback for an adapter that is verified by step halving and has no loop."""
        if last.verification is None:
            return None
        changes = {step_input: shorter_step(last.inputs[step_input], last.verification)}
        try:
            self.normalise({**last.inputs, **changes})
        except InputError:
            return None
        return Proposal(changes=changes, why="step halving found the step too long")


def _missing_outputs(names: Sequence[str]) -> Check:
    return Check(name="declared outputs", passed=False, note=f"the adapter did not give {', '.join(names)}")


def _comparable(experiment: Experiment) -> dict[str, Any]:
    return {"outputs": experiment.outputs, "series": [series.model_dump() for series in experiment.series]}

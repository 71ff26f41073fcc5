"""Checks a study's constraints against its adapter, and turns them into the `Study` that is stored."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ...compiler.findings import format_path
from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.formats.study import (
    Axis,
    CalibrationConstraints,
    Constraints,
    OptimizationConstraints,
    Spread,
    StudyConstraints,
    UncertaintyConstraints,
)
from ...schemas.simulation import AdapterSpec
from ...schemas.study import Calibration, Choices, Distribution, Optimization, Range, Requirement, Study, Uncertainty
from ..tools.errors import suggest
from .adapter import InputError
from .names import steps_of, with_values

if TYPE_CHECKING:
    from .registry import AdapterRegistry

_DEFAULT_SAMPLES = 256
# A study fails if more than 1% of its samples do, and that share lies beyond this many standard deviations.
_TAIL = 2.326
_WHOLE_MODEL = "inputs: "
"""The start of an `InputError` that is about no single input."""

_Path = tuple[str, ...]
_Domain = Range | Choices | Distribution


class ConstraintError(RefusedError):
    """A constraint does not fit the adapter. `path` leads to it in the request."""

    def __init__(self, path: _Path, problem: str, form: str = "{name} {problem}") -> None:
        self.path = ("constraints", *path)
        super().__init__(form.format(name=format_path(self.path), problem=problem))


def requirements(adapter: AdapterSpec, written: Constraints) -> dict[str, Requirement]:
    for name in written.require:
        _check_output(adapter, ("require", name), name)
    return {name: Requirement(min=each.min, max=each.max) for name, each in written.require.items()}


async def accept_study(
    adapters: "AdapterRegistry", adapter: AdapterSpec, request: SimulationRequest, written: StudyConstraints
) -> tuple[Study, dict[str, Any]]:
    """Return the study and the inputs that stay fixed. Raises `ConstraintError`, or `InputError` for a fixed input."""
    varied = _VariedInputs(adapter, request.inputs)
    common = {name: getattr(written, name) for name in ("seed", "parallel", "approve_every")}
    common["require"] = requirements(adapter, written)
    study: Study
    match written:
        case OptimizationConstraints():
            goal = "maximize" if written.minimize is None else "minimize"
            _check_output(adapter, (goal,), output := getattr(written, goal))
            study = Optimization(
                kind="OPTIMIZATION",
                vary={name: varied.axis(("vary", name), axis) for name, axis in written.vary.items()},
                output=output,
                maximize=goal == "maximize",
                proposer=written.proposer,
                max_evaluations=written.max_evaluations,
                **common,
            )
        case CalibrationConstraints():
            study = _calibration(adapter, request, written, varied, common)
        case _:
            assert isinstance(written, UncertaintyConstraints)
            spreads = written.distributions.items()
            study = Uncertainty(
                kind="UNCERTAINTY",
                distributions={name: varied.distribution(("distributions", name), each) for name, each in spreads},
                max_evaluations=written.samples or min(_DEFAULT_SAMPLES, written.max_evaluations),
                **common,
            )
    await varied.check_values(adapters)
    return study, varied.fixed


def check_size(study: Study) -> None:
    """Refuse a calibration whose trials would not fit in a worker's memory."""
    if isinstance(study, Calibration):
        values = sum(len(each) if isinstance(each, tuple) else 1 for each in study.observed.values())
        if values * study.max_evaluations > limits.COMPARED_VALUES:
            raise ConstraintError(
                ("max_evaluations",),
                f"({study.max_evaluations:,}) times the {values:,} measured values may be at most "
                f"{limits.COMPARED_VALUES:,}; lower it, or keep every second or tenth reading",
            )


def _calibration(
    adapter: AdapterSpec,
    request: SimulationRequest,
    written: CalibrationConstraints,
    varied: "_VariedInputs",
    common: dict[str, Any],
) -> Calibration:
    fit = {}
    for name, axis in written.fit.items():
        fit[name] = found = varied.axis(("fit", name), axis)
        if isinstance(found, Choices) or found.integer:
            raise ConstraintError(("fit", name), 'has separate values, which no fit finds; list them under "compare"')
    for name, values in written.compare.items():
        varied.axis(("compare", name), Axis(choices=values))
    for name in written.observed:
        _check_output(adapter, ("observed", name), name)
    # Unlike the model, the request still tells a number from a list of one.
    observed = dict(request.constraints.get("observed", {}))
    if written.match is not None:
        if not written.measurements:
            raise ConstraintError(("match",), "has no measurements to compare its series with; give --measurements")
        if written.match in observed:
            raise ConstraintError(("match",), 'is also under "observed"; give the series another name')
        observed[written.match] = [value for _, value in written.measurements]
    study = Calibration(
        kind="CALIBRATION",
        fit=fit,
        observed=observed,
        compare={name: tuple(values) for name, values in written.compare.items()},
        max_residual=written.max_residual,
        match=written.match,
        times=tuple(time for time, _ in written.measurements or ()),
        max_evaluations=written.max_evaluations,
        **common,
    )
    if (structures := math.prod(map(len, study.compare.values()))) > study.max_evaluations:
        raise ConstraintError(("compare",), f"gives {structures:,} models to fit, which is more than max_evaluations")
    check_size(study)
    return study


def _check_output(adapter: AdapterSpec, path: _Path, name: str) -> None:
    # An adapter need not declare its outputs. A wrong name then fails each trial.
    if adapter.outputs and name not in adapter.outputs and (root := steps_of(name)[0]) not in adapter.outputs:
        raise ConstraintError(path, f"names no output of {adapter.domain}; {suggest(root[:100], adapter.outputs, '')}")


class _VariedInputs:
    """Collects the inputs that a study varies, and checks each against the adapter's input model."""

    def __init__(self, adapter: AdapterSpec, fixed: Mapping[str, Any]) -> None:
        self.fixed = dict(fixed)
        self._adapter = adapter
        self._domains: dict[_Path, _Domain] = {}

    def axis(self, path: _Path, axis: Axis) -> Range | Choices:
        kinds = self._add_name(path)
        found: Range | Choices
        if axis.low is None or axis.high is None:
            found = Choices(choices=tuple(axis.choices or ()))
        else:
            found = Range(low=axis.low, high=axis.high, log=axis.log, integer=_is_integer(path, kinds))
            if found.integer and not (found.low.is_integer() and found.high.is_integer()):
                raise ConstraintError(path, "is a whole number, so the ends of its range must be too")
        self._domains[path] = found
        return found

    def distribution(self, path: _Path, spread: Spread) -> Distribution:
        kind, parameters = next((kind, pair) for kind, pair in spread if pair)
        integer = _is_integer(path, self._add_name(path))
        if integer and kind == "uniform" and not all(end.is_integer() for end in parameters):
            raise ConstraintError(path, "is a whole number, so the ends of its range must be too")
        found = Distribution.model_validate({"kind": kind, "parameters": parameters, "integer": integer})
        self._domains[path] = found
        return found

    async def check_values(self, adapters: "AdapterRegistry") -> None:
        """Give the input model the extremes of each input in turn, with the others at a middle value."""
        samples = {path: _samples(domain) for path, domain in self._domains.items()}
        middle = {path[-1]: values[0] for path, values in samples.items()}
        errors: list[InputError | None] = []
        for path, values in samples.items():
            for value in values:
                errors.append(error := await self._error_of(adapters, {**middle, path[-1]: value}))
                # A rule between several inputs may exclude some trials, which then fail. It refuses no range.
                if error and not str(error).startswith(_WHOLE_MODEL):
                    raise self._placed(error, {**middle, path[-1]: value})
        if all(errors):
            raise InputError(str(errors[0]))

    async def _error_of(self, adapters: "AdapterRegistry", values: dict[str, Any]) -> InputError | None:
        try:
            await adapters.normalise(self._adapter.domain, with_values(self.fixed, values))
        except InputError as error:
            return error
        return None

    def _placed(self, error: InputError, values: dict[str, Any]) -> Exception:
        """Return the error as that of the constraint that caused it, unless a fixed input did."""
        for path in self._domains:
            if str(error).startswith(prefix := f"inputs.{path[-1]}: "):
                problem = str(error).removeprefix(prefix).partition("; inputs")[0]
                return ConstraintError(path, f"reaches {values[path[-1]]!r:.60}, and the input {problem}")
        return error

    def _add_name(self, path: _Path) -> list[dict[str, Any]]:
        """Check that the name is an input that is not set elsewhere, and return the schemas of its values."""
        schema, name = self._adapter.input_schema, path[-1]
        root, *inner = steps = steps_of(name)
        found = list(_alternatives(schema, schema))
        for step in steps:
            known = [key for each in found for key in each.get("properties", ())]
            if not (found := [kind for each in found for kind in _alternatives(_member(each, step), schema)]):
                advice = suggest(str(step)[:100], known, "remove it")
                raise ConstraintError(path, f"names no input of {self._adapter.domain}; {advice}")
        if not inner and self.fixed.get(name) is not None:
            raise ConstraintError(path, "is also in inputs, which holds what stays fixed; keep one")
        for other in self._domains:
            if all(mine == theirs for mine, theirs in zip(steps, steps_of(other[-1]), strict=False)):
                raise ConstraintError(path, f"is also set by constraints.{format_path(other)}; keep one")
        default = schema.get("properties", {}).get(root, {}).get("default")
        if inner and root not in self.fixed and default is not None:
            self.fixed[root] = default
        try:
            with_values(self.fixed, {name: None})
        except (LookupError, TypeError):
            raise ConstraintError(path, f"is a part of {root}, so inputs must give the whole of that") from None
        return found


def _alternatives(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each kind of value that a JSON Schema allows, other than null."""
    if schema is True:
        yield {}
    elif isinstance(schema, dict) and "$ref" in schema:
        yield from _alternatives(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    elif isinstance(schema, dict) and (members := schema.get("anyOf") or schema.get("oneOf")):
        for member in members:
            yield from _alternatives(member, root)
    elif isinstance(schema, dict) and schema.get("type") != "null":
        yield schema


def _member(schema: dict[str, Any], step: str | int) -> Any:
    if isinstance(step, str):
        return schema.get("properties", {}).get(step, schema.get("additionalProperties"))
    fixed = schema.get("prefixItems", ())
    return fixed[step] if step < len(fixed) else schema.get("items")


def _is_integer(path: _Path, kinds: list[dict[str, Any]]) -> bool:
    types = {each.get("type", "number") for each in kinds if "enum" not in each}
    if not types & {"number", "integer"}:
        raise ConstraintError(path, 'is not a number that has a range; an optimization can give it {"choices": [...]}')
    return "number" not in types


def _samples(domain: _Domain) -> list[Any]:
    """Return a middle value of an input, followed by its extremes."""
    if isinstance(domain, Choices):
        return list(domain.choices)
    if isinstance(domain, Range) or domain.kind == "uniform":
        low, high = (domain.low, domain.high) if isinstance(domain, Range) else domain.parameters
        values = [low + (high - low) / 2, low, high]
    else:
        mean, deviation = domain.parameters
        values = [mean + sign * _TAIL * deviation for sign in (0, -1, 1)]
        values = list(map(math.exp, values)) if domain.kind == "lognormal" else values
    return [round(value) for value in values] if domain.integer else values

"""The `constraints` of a study, as users write them. `schemas/study.py` has the form in which they are stored."""

import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictBool, StrictStr, model_validator

from .. import limits
from ..base import Frozen


def float_to_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _pair_to_range(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if len(value) != 2:
        raise ValueError('must be [low, high]; a list of values to pick from is written {"choices": [...]}')
    return {"low": value[0], "high": value[1]}


def _distinct(values: list[Any]) -> list[Any]:
    if len({json.dumps(float_to_int(value), sort_keys=True) for value in values}) < len(values):
        raise ValueError("has a value twice")
    return values


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Pair = Annotated[list[_Number], Field(min_length=2, max_length=2)]
_Whole = Annotated[int, Field(strict=True, ge=0, le=2**32 - 1), BeforeValidator(float_to_int)]
_Count = Annotated[int, Field(strict=True, ge=1, le=limits.TRIALS), BeforeValidator(float_to_int)]
_Parallel = Annotated[int, Field(strict=True, ge=1, le=limits.PARALLEL_TRIALS), BeforeValidator(float_to_int)]
_Values = Annotated[list[Any], Field(min_length=1, max_length=limits.CHOICES), AfterValidator(_distinct)]
_Observed = Annotated[
    Annotated[list[_Number], Field(min_length=1)],
    BeforeValidator(_as_list, json_schema_input_type=float | list[float]),
]


class _Closed(Frozen):
    model_config = ConfigDict(extra="forbid")


class Limits(_Closed):
    """The limits that an output has to stay within."""

    min: _Number | None = None
    max: _Number | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError('needs "min", "max" or both')
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("has its min above its max")
        return self


class Axis(_Closed):
    """The values that an input may take: a range, or `choices`."""

    low: _Number | None = None
    high: _Number | None = None
    log: StrictBool = Field(default=False, description="Search the range evenly in the logarithm.")
    choices: _Values | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.choices is not None:
            if self.model_fields_set != {"choices"}:
                raise ValueError('has both "choices" and a range; keep one')
        elif self.low is None or self.high is None:
            raise ValueError('needs "low" and "high", or "choices"')
        elif not 0 < self.high - self.low < float("inf"):
            raise ValueError("needs its low end below its high end; an input that stays fixed belongs in inputs")
        elif self.log and self.low <= 0:
            raise ValueError('needs its low end above 0, since it has "log"')
        elif self.low > 0 and self.high / self.low == float("inf"):
            raise ValueError("spans more than 308 powers of ten; narrow it")
        return self


class Spread(_Closed):
    """The distribution of an input. It has exactly one key."""

    normal: _Pair | None = Field(default=None, description="The mean and the standard deviation.")
    lognormal: _Pair | None = Field(default=None, description="The mean and the standard deviation of the logarithm.")
    uniform: _Pair | None = Field(default=None, description="The low and the high end.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(given := [pair for _, pair in self if pair]) != 1:
            raise ValueError('needs exactly one of "normal", "lognormal" and "uniform"')
        first, second = given[0]
        if self.uniform and not 0 < second - first < float("inf"):
            raise ValueError("needs its low end below its high end")
        if not self.uniform and second <= 0:
            raise ValueError("needs a standard deviation above 0")
        if self.lognormal and abs(first) + 7 * second > 700:
            raise ValueError("is too large; its two numbers describe the logarithm of the input")
        return self


_Axis = Annotated[Axis, BeforeValidator(_pair_to_range, json_schema_input_type=tuple[float, float] | Axis)]
_Axes = Annotated[dict[str, _Axis], Field(min_length=1, max_length=limits.VARIED_INPUTS)]


class Constraints(Frozen):
    """The constraints that every request may have."""

    # The adapter names its tolerance, so any other key that holds a number is checked once the adapter is known.
    model_config = ConfigDict(extra="ignore", json_schema_extra={"additionalProperties": {"type": "number"}})

    require: dict[str, Limits] = Field(default_factory=dict, description="Limits on outputs.")


class StudyConstraints(Constraints):
    """The constraints that every study may have."""

    main_key: ClassVar[str]
    """The key that names the inputs to vary."""

    seed: _Whole = Field(default=0, description="The same seed gives the same trials.")
    parallel: _Parallel | None = Field(default=None, description="Trials at once; by default one for each processor.")
    approve_every: _Count | None = Field(default=None, description="Ask a person after each so many trials.")


class OptimizationConstraints(StudyConstraints):
    """Find the inputs that give the best output."""

    main_key = "vary"

    vary: _Axes
    minimize: StrictStr | None = Field(default=None, description="An output.")
    maximize: StrictStr | None = Field(default=None, description="An output.")
    max_evaluations: _Count = 40
    proposer: StrictStr | None = Field(default=None, description="A name in workflows/ that chooses the trials.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.minimize is None) == (self.maximize is None):
            raise ValueError('needs exactly one of "minimize" and "maximize", with the name of an output')
        return self


class CalibrationConstraints(StudyConstraints):
    """Estimate the inputs that explain data."""

    main_key = "fit"

    fit: _Axes
    observed: dict[str, _Observed] = Field(default_factory=dict, description="The measured values of outputs.")
    match: StrictStr | None = Field(default=None, description="The series to compare with the measurements.")
    measurements: list[_Pair] | None = Field(default=None, description="[x, y] pairs; --measurements sets them.")
    compare: dict[str, _Values] = Field(default_factory=dict, description="Inputs that choose the model's structure.")
    max_residual: Annotated[_Number, Field(gt=0)] | None = Field(default=None, description="The greatest RMS misfit.")
    max_evaluations: _Count = 500

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.observed and self.match is None:
            raise ValueError('needs data: "observed", or "match" with --measurements')
        if self.measurements is not None and self.match is None:
            raise ValueError('has measurements, and needs "match" to name the series that they are compared with')
        return self


class UncertaintyConstraints(StudyConstraints):
    """Find how uncertain inputs spread the outputs."""

    main_key = "distributions"

    distributions: Annotated[dict[str, Spread], Field(min_length=1, max_length=limits.VARIED_INPUTS)]
    samples: _Count | None = Field(default=None, description="By default 256, or max_evaluations if that is less.")
    max_evaluations: _Count = limits.TRIALS

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.samples and self.samples > self.max_evaluations:
            raise ValueError("has more samples than its max_evaluations allows")
        return self


STUDY_FORMATS: dict[str, type[StudyConstraints]] = {
    "OPTIMIZATION": OptimizationConstraints,
    "CALIBRATION": CalibrationConstraints,
    "UNCERTAINTY": UncertaintyConstraints,
}


def constraints_format(task_type: Any, constraints: Any) -> type[Constraints]:
    """Return the model of a request's constraints. Without its main key, a study's name may be an adapter's loop."""
    study = STUDY_FORMATS.get(task_type) if isinstance(task_type, str) else None
    return study if study and study.main_key in constraints else Constraints

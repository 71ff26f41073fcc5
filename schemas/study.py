"""What a study asks, the trials that it runs, and what it finds, as they are stored."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from .base import Frozen

Inputs = dict[str, Any]


def as_number(value: Any) -> float | None:
    """Return an output as a float, or `None` if it is no number."""
    return float(value) if isinstance(value, int | float) else None


class Range(Frozen):
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False
    """Search it evenly in the logarithm. `low` is then above zero."""
    integer: bool = False


class Choices(Frozen):
    choices: tuple[Any, ...]


class Distribution(Frozen):
    kind: Literal["normal", "uniform", "lognormal"]
    parameters: tuple[float, float]
    """The mean and standard deviation (of the logarithm, for `lognormal`), or the two ends for `uniform`."""
    integer: bool = False


class Requirement(Frozen):
    """The limits that an output has to stay within."""

    min: float | None = None
    max: float | None = None

    def miss(self, value: Any) -> float:
        """Return how far the value is outside, relative to the limit that it passes. It is 0 for a value within."""
        if (number := as_number(value)) is None:
            return math.inf
        if self.min is not None and number < self.min:
            return (self.min - number) / (abs(self.min) or 1)
        if self.max is not None and number > self.max:
            return (number - self.max) / (abs(self.max) or 1)
        return 0


class _Study(Frozen):
    max_evaluations: int
    seed: int = 0
    require: dict[str, Requirement] = Field(default_factory=dict)

    def miss(self, outputs: Mapping[str, Any]) -> float:
        """Return how far the outputs are from meeting `require`. It is 0 if they meet it."""
        return sum(requirement.miss(outputs.get(name)) for name, requirement in self.require.items())


class Optimization(_Study):
    kind: Literal["OPTIMIZATION"]
    vary: dict[str, Range | Choices]
    output: str
    """The output to minimize or maximize."""
    maximize: bool = False


class Calibration(_Study):
    kind: Literal["CALIBRATION"]
    fit: dict[str, Range]
    observed: dict[str, float | tuple[float, ...]]
    compare: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    """Inputs that choose the model's structure. Each combination of their values is fitted."""
    max_residual: float | None = None


class Uncertainty(_Study):
    """A study whose number of samples is its `max_evaluations`."""

    kind: Literal["UNCERTAINTY"]
    distributions: dict[str, Distribution]


Study = Annotated[Optimization | Calibration | Uncertainty, Field(discriminator="kind")]


class Candidate(Frozen):
    """A trial that has yet to run."""

    number: int
    """Its place in the study, from 1."""
    round: int
    """The search's round that chose it. A search that resumes replays only its last round."""
    method: str
    """What chose it, such as `Sobol` or `COBYQA`."""
    inputs: Inputs
    """The inputs that the study varies."""


class Trial(Candidate):
    """An experiment and its verification. It has outputs only if both succeeded, and otherwise an error."""

    outputs: dict[str, Any] | None = None
    error: str = ""


class Conclusion(Frozen):
    """What a study's trials show."""

    output: dict[str, Any] = Field(default_factory=dict)
    """The task's output. After a failure it holds what was found, which is no answer."""
    summary: str
    """The finding in a sentence, or why there is none."""
    failed: bool = False
    trial: int | None = None
    """The number of the trial that the finding rests on, which is the one to reproduce."""
    notes: tuple[str, ...] = ()
    importance: dict[str, dict[str, float]] = Field(default_factory=dict)
    """For each output of an uncertainty study, the share of its variance that each input explains alone."""

"""What a study asks, the trials that it runs, and what it finds, as they are stored."""

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from .base import Frozen
from .budget import Budget, Usage
from .formats.policy import Policy
from .stored import Origin

Inputs = dict[str, Any]


def as_number(value: Any) -> float | None:
    """Return an output as a float, or `None` if it is no number that a float can hold."""
    return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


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
    parallel: int | None = None
    """How many trials run at once. By default, one for each of the worker's processors."""
    approve_every: int | None = None

    def miss(self, outputs: Mapping[str, Any]) -> float:
        """Return how far the outputs are from meeting `require`. It is 0 if they meet it."""
        return sum(requirement.miss(outputs.get(name)) for name, requirement in self.require.items())


class Optimization(_Study):
    kind: Literal["OPTIMIZATION"]
    vary: dict[str, Range | Choices]
    output: str
    """The output to minimize or maximize."""
    maximize: bool = False
    proposer: str | None = None
    """The workflow that chooses the trials, if the built-in search does not."""


class Calibration(_Study):
    kind: Literal["CALIBRATION"]
    fit: dict[str, Range]
    observed: dict[str, float | tuple[float, ...]]
    compare: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    """Inputs that choose the model's structure. Each combination of their values is fitted."""
    max_residual: float | None = None
    match: str | None = None
    """The series that is compared with measurements. `observed` has their values under this name."""
    times: tuple[float, ...] = ()
    """Where on that series' x axis they were measured."""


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
    """The outputs that are single numbers or that the study names. The `Result` has all of them."""
    error: str = ""
    result: str | None = None
    """The digest of its `Result`, with the series and the checks, unless the adapter gave none."""
    seconds: float = 0
    repeats: int = 0
    """How often it was started again after losing its worker."""
    unknown: bool = False
    """The adapter acts on the world, and it started and gave no result."""


class TrialPage(Frozen):
    """The trials that one step of a study finished, as a node of a linked list."""

    parent: str | None = None
    trials: tuple[Trial, ...]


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


class ProposerConfig(Frozen):
    """What a study's proposer inherits from whoever started the study, and what the worker has pinned for it."""

    vars: dict[str, str] = Field(default_factory=dict)
    model: str | None = None
    policy: Policy | None = None
    budget: Budget = Budget()
    """For all of its rounds together."""
    depth: int = 0
    """How many workflows have called one another to start the study."""
    plan: str = ""
    """The digest of its `Plan`, as `library` is that of its `ChildConfig`."""
    library: str = ""
    origin: Origin | None = None
    """Set if a chain started the study."""


class Proposals(Frozen):
    """The outcome of a proposer's round."""

    accepted: tuple[Candidate, ...] = ()
    refused: tuple[dict[str, str], ...] = ()
    """The first few that were refused, each as `{proposal, why}`."""


class ProposerRun(Frozen):
    """The child workflow of a proposer's round that has not completed."""

    id: str
    key: str
    running: bool = False
    resume: str | None = None
    """The digest of the `ResumePoint`, if it has ended and can resume."""
    usage: Usage = Usage()
    """The part of its usage that the study has counted."""


class StudyState(Frozen):
    """The state of a study between two steps. It is in the run's summary, from which a new execution takes it."""

    key: str
    """The prefix of the study's calls in the store."""
    page: str | None = None
    """The digest of the newest `TrialPage`."""
    trials: int = 0
    conclusion: str | None = None
    """The digest of the `Conclusion` of these trials."""
    seconds: float = 0
    usage: Usage = Usage()
    asks: int = 0
    """The number of asks that the study has opened. It makes the next one's id unique."""
    asked: str | None = None
    """Identifies the trials that a person was last asked about, and `approved` says whether they may run."""
    approved: bool = False
    rounds: int = 0
    """The proposer's completed rounds, of which the last `idle_rounds` gave nothing new."""
    idle_rounds: int = 0
    proposals: str | None = None
    """The digest of the last round's `Proposals`."""
    proposer: ProposerRun | None = None

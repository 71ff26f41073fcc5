"""What adapters and the engine exchange, as it is stored. All numbers in it are finite."""

import hashlib
import json
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pydantic import Field

from .base import Frozen

Mode = Literal["SIMULATION", "PHYSICAL", "EXTERNAL"]
Level = Literal["NUMERICAL_SIMULATION", "REPRODUCED_NUMERICAL_RESULT"]

COMMON_CAPABILITIES = ("SIMULATION", "VERIFICATION", "REPRODUCTION")
VERIFICATION_REVISION = 2
"""Raise it when a release verifies the same experiment with other checks, so that earlier evidence still holds."""


class Loop(Frozen):
    """An adapter's loop: the `task_type` that asks for it, and the constraint that sets its tolerance."""

    task_type: str
    tolerance: str
    """The name of a key in the request's `constraints`."""
    default_tolerance: float
    least_tolerance: float = 0
    greatest_tolerance: float | None = None


class AdapterSpec(Frozen):
    domain: str
    name: str
    version: str
    description: str = ""
    capabilities: tuple[str, ...]
    """With the common ones."""
    modes: tuple[Mode, ...]
    input_schema: dict[str, Any]
    outputs: tuple[str, ...]
    loop: Loop | None = None
    max_runtime_ms: int | None = None
    step_input: str | None = None
    """The key in `inputs` of the step, if the adapter is verified by step halving."""
    source_digest: str = ""
    """Changes with the adapter's file and the shared code beside it. It is empty for a built-in adapter."""

    @property
    def acts_on_the_world(self) -> bool:
        return any(mode != "SIMULATION" for mode in self.modes)


class Series(Frozen):
    """A curve to plot. Curves with the same two labels share a plot."""

    name: str
    x_label: str
    y_label: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    points: bool = False
    """Draw it as separate points, as for measurements."""


class Experiment(Frozen):
    """What an adapter's `run` gives."""

    outputs: dict[str, Any]
    series: tuple[Series, ...] = ()
    notes: tuple[str, ...] = ()


class Check(Frozen):
    """One thing that was verified. If it passed, `measured` is at most `limit`."""

    name: str
    passed: bool
    measured: float | None = None
    limit: float | None = None
    note: str = ""
    at_least: bool = False
    """`limit` is the least that `measured` may be, and not the most."""


class Verification(Frozen):
    """What an adapter's `verify` gives. It holds if it has checks and all of them passed."""

    checks: tuple[Check, ...]
    error: float | None = None
    """What is held against the tolerance. It must not be less than the true error."""
    unstable: bool = False
    """The checks failed because of the inputs that feedback chooses, so a loop goes on."""
    outputs: dict[str, Any] = Field(default_factory=dict)
    """Outputs that only the check can know, such as a reference value."""
    series: tuple[Series, ...] = ()
    notes: tuple[str, ...] = ()
    weak: bool = False
    """It is the step-halving check, which shares its solver with the experiment."""
    summary: str = ""
    """What matters more than the solver's error, such as a fit's misfit. It leads the task's reason and its report."""
    halvings: int = 0
    """How often the step-halving check halved the step. The engine sets it."""
    revision: int = 1
    """The `VERIFICATION_REVISION` of the release that made it. The engine sets it."""

    @property
    def holds(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)


class Proposal(Frozen):
    """What an adapter's `feedback` gives: the inputs to change for the next round, and why."""

    changes: dict[str, Any]
    why: str


class Result(Frozen):
    """The record of one experiment. It grows as the round goes on."""

    id: str
    """A UUID."""
    round: int
    """From 1."""
    domain: str
    adapter: str
    adapter_version: str
    inputs: dict[str, Any]
    experiment: Experiment
    digest: str
    """SHA-256 of the domain, adapter, version, inputs and experiment: see `result_digest`."""
    libraries: dict[str, str]
    verification: Verification | None = None
    reproduction: Check | None = None
    feedback: Proposal | None = None
    fixed: tuple[str, ...] = ()
    """For feedback in a single run: the inputs that the request gave, to which a change is ignored."""
    chosen: tuple[str, ...] = ()
    """The inputs that a single run's request left open, and that were changed from their defaults."""

    @property
    def outputs(self) -> dict[str, Any]:
        return {**self.experiment.outputs, **(self.verification.outputs if self.verification else {})}

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.experiment.notes, *(self.verification.notes if self.verification else ()))

    @property
    def error(self) -> float | None:
        return self.verification.error if self.verification else None

    @property
    def level(self) -> Level | None:
        if self.verification is None or not self.verification.holds:
            return None
        reproduced = self.reproduction is not None and self.reproduction.passed
        return "REPRODUCED_NUMERICAL_RESULT" if reproduced else "NUMERICAL_SIMULATION"

    def meets(self, tolerance: float | None) -> bool:
        """Whether it is verified, and within the tolerance if there is one."""
        return self.level is not None and (tolerance is None or (self.error is not None and self.error <= tolerance))


def result_digest(domain: str, adapter: str, version: str, inputs: dict[str, Any], experiment: Experiment) -> str:
    """Over JSON with sorted keys, no spaces and ASCII only, leaving out the experiment's fields that are empty."""
    content = [domain, adapter, version, inputs, experiment.model_dump(mode="json", exclude_defaults=True)]
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@dataclass(frozen=True)
class MeasurementFile:
    """A table of times and temperatures. What is left as `None` must be plain from the file itself."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    time: str | int | None = None
    """The column's name, or its number from 1. Likewise `temperature`."""
    temperature: str | int | None = None
    time_unit: str | None = None
    """Such as `s`, `min` or `h`; for clock times, `hh:mm`, `mm:ss`, `dd/mm/yyyy` or `mm/dd/yyyy`."""
    temperature_unit: str | None = None
    """`C`, `F` or `K`."""
    start: str | float | None = None
    """Earlier readings are left out, and time counts from here. A time as the file has them, or a duration."""
    end: str | float | None = None
    """Later readings are left out."""


MeasurementSource = MeasurementFile | str | os.PathLike[str]
"""A path alone stands for a file that needs no options."""

"""The records that adapters and the engine exchange, as they are stored. All numbers in them are finite.

Every adapter's process imports this module, so it must stay light.
"""

import hashlib
import json
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pydantic import Field

from .base import Frozen

Mode = Literal["SIMULATION", "PHYSICAL", "EXTERNAL"]
Level = Literal["NUMERICAL_SIMULATION", "REPRODUCED_NUMERICAL_RESULT"]

DISCOVERY_LOOP = "ADAPTIVE_DISCOVERY_LOOP"
DEFAULT_RUNTIME_MS = 10_000
VERIFICATION_REVISION = 2
"""Increase this when a release verifies an experiment with other checks, so that earlier evidence still holds."""


class Loop(Frozen):
    """An adapter's loop: the `task_type` that asks for it, and the constraint that sets its tolerance."""

    task_type: str
    tolerance: str
    """The name of a key in the request's `constraints`."""
    default_tolerance: float
    least_tolerance: float = 0
    greatest_tolerance: float | None = None


class AdapterSpec(Frozen):
    """What an adapter declares about itself."""

    domain: str
    name: str
    version: str
    description: str = ""
    capabilities: tuple[str, ...]
    """The adapter's own capabilities, and those that every adapter has."""
    modes: tuple[Mode, ...]
    input_schema: dict[str, Any]
    outputs: tuple[str, ...]
    loop: Loop | None = None
    max_runtime_ms: int | None = None
    step_input: str | None = None
    """The key in `inputs` of the step, if the adapter is verified by step halving."""
    source_digest: str = ""
    """A digest of the adapter's file and the shared code beside it. It is empty for a built-in adapter."""
    units: dict[str, str] = Field(default_factory=dict)

    @property
    def has_side_effects(self) -> bool:
        return any(mode != "SIMULATION" for mode in self.modes)

    def why_study_cannot_go_on(self, now: "AdapterSpec") -> str | None:
        """Return why a study that began with this adapter cannot use it as it is `now`, or `None` if it can."""
        if (now.version, now.source_digest) == (self.version, self.source_digest):
            return None
        return f"the adapter for {self.domain} has changed since the study began; restore it, or start a new study"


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
    """The result of an adapter's `run`."""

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
    """`limit` is a lower bound for `measured`, not an upper one."""


class Verification(Frozen):
    """The result of an adapter's `verify`. It holds if it has checks and all of them passed."""

    checks: tuple[Check, ...]
    error: float | None = None
    """The number that is compared with the tolerance. It must not be less than the true error."""
    unstable: bool = False
    """The checks failed because of inputs that feedback can change, so a loop continues."""
    outputs: dict[str, Any] = Field(default_factory=dict)
    """Outputs that only the check can know, such as a reference value."""
    series: tuple[Series, ...] = ()
    notes: tuple[str, ...] = ()
    weak: bool = False
    """The check was step halving, which shares its solver with the experiment."""
    summary: str = ""
    """A finding that matters more than the solver's error, such as a fit's misfit. It leads the reason and report."""
    halvings: int = 0
    """How often the step-halving check halved the step. The engine sets it."""
    revision: int = 1
    """The `VERIFICATION_REVISION` of the release that made it. The engine sets it."""

    @property
    def holds(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)


class Proposal(Frozen):
    """The result of an adapter's `feedback`: the inputs to change for the next round, and why."""

    changes: dict[str, Any]
    why: str


class Result(Frozen):
    """The record of one round. Each stage of the round adds its part."""

    id: str
    """A UUID."""
    round: int
    """The round's number, from 1."""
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
    """The inputs that a single run's request gave. Feedback's changes to them are ignored."""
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

    @property
    def matches_digest(self) -> bool:
        made_by = (self.domain, self.adapter, self.adapter_version)
        return self.digest == result_digest(*made_by, self.inputs, self.experiment)

    def meets(self, tolerance: float | None) -> bool:
        """Return whether the result is verified, and within the tolerance if there is one."""
        return self.level is not None and (tolerance is None or (self.error is not None and self.error <= tolerance))


def result_digest(domain: str, adapter: str, version: str, inputs: dict[str, Any], experiment: Experiment) -> str:
    """Return the SHA-256 of compact ASCII JSON with sorted keys, leaving out the experiment's empty fields."""
    content = [domain, adapter, version, inputs, experiment.model_dump(mode="json", exclude_defaults=True)]
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


class DataFile(Frozen):
    """The file that a request's measurements were read from."""

    name: str
    digest: str
    """The SHA-256 of its bytes."""


@dataclass(frozen=True)
class MeasurementFile:
    """A table of times and temperatures. An option that is `None` must be clear from the file itself."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    time: str | int | None = None
    """The column's name, or its number from 1. Likewise `temperature`."""
    temperature: str | int | None = None
    time_unit: str | None = None
    """A unit such as `s`, `min` or `h`; for clock times, `hh:mm`, `mm:ss`, `dd/mm/yyyy` or `mm/dd/yyyy`."""
    temperature_unit: str | None = None
    """`C`, `F` or `K`."""
    start: str | float | None = None
    """Earlier readings are left out, and time counts from here. It is a time in the file's format, or a duration."""
    end: str | float | None = None
    """Later readings are left out."""


MeasurementSource = MeasurementFile | str | os.PathLike[str]
"""A path alone stands for a file that needs no options."""

"""A simulation's complete evidence, which `chainwright report` shows, exports and checks."""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import Field

from .base import Frozen
from .record import Ask, Status, StatusChange
from .simulation import AdapterSpec, DataFile, Result
from .study import Conclusion, Requirement, Study, Trial


class ChainOutcome(Frozen):
    """The state of a chain that ran the simulation. The chain may have rejected the result, or failed after it."""

    run_id: str
    chain: str
    status: Status
    error: str | None
    approvals: tuple[Ask, ...]
    """Its own, and those of its child workflows that ran no simulation."""
    missing: tuple[str, ...] = ()
    """The ids of its children that Temporal has deleted, or has yet to start."""


class StudyEvidence(Frozen):
    """What a study asked, every trial that it ran, and what they show."""

    question: Study
    trials: tuple[Trial, ...]
    conclusion: Conclusion


class Evidence(Frozen):
    """Everything that a simulation computed, and who approved it."""

    format: Literal["chainwright-evidence/1"]
    run_id: str
    envelope: dict[str, Any]
    timeline: tuple[StatusChange, ...]
    approvals: tuple[Ask, ...]
    results: tuple[Result, ...]
    """One result for each round. A study has only that of the trial on which its answer rests."""
    reported: str | None
    """The id of the simulation's answer: the last result if it completed, or else the best."""
    tolerance: float | None
    """The bound that the reported result's error had to meet, if there was one."""
    computing_seconds: float
    chains: tuple[ChainOutcome, ...] = ()
    """For the evidence of a chain: that chain, then its child workflows down to the one that ran the simulation."""
    adapter: AdapterSpec | None = None
    """It is `None` if no adapter had the domain, and in evidence that the first release exported."""
    data_file: DataFile | None = None
    require: dict[str, Requirement] = Field(default_factory=dict)
    """The limits on the outputs of a simulation that is no study."""
    study: StudyEvidence | None = None
    digest: str = ""
    """The SHA-256 of the four fields above."""
    others: tuple["Evidence", ...] = ()
    """For a chain or a sweep: the simulations that began before this one, oldest first."""
    sweep: str | None = None
    """The id of the batch, if this is the evidence of one."""

    @property
    def tasks(self) -> tuple["Evidence", ...]:
        """Every simulation that the evidence covers, oldest first."""
        return (*self.others, self)

    @property
    def shown(self) -> Result | None:
        """The reported result, or else the last."""
        last = self.results[-1] if self.results else None
        return next((result for result in self.results if result.id == self.reported), last)

    def with_digest(self) -> Self:
        content = self.model_dump(
            mode="json", include={"adapter", "data_file", "require", "study"}, exclude_defaults=True
        )
        text = json.dumps(content, sort_keys=True, separators=(",", ":"))
        return self.replace(digest=hashlib.sha256(text.encode()).hexdigest() if content else "")

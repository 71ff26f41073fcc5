"""What a run publishes in its memo and search attributes, so that clients can read it without a worker.

The rules of `contracts.py` hold here too.
"""

from datetime import datetime

from .asks import OpenAsk, RefusedAnswer
from .base import Frozen
from .budget import Usage
from .contracts import Failure
from .events import WaitState
from .record import Status, StatusChange
from .run_state import WorkflowState
from .study import StudyState
from .values import Handle

MEMO_SUMMARY = "chainwright"
MEMO_REQUEST = "chainwright_request"
MEMO_CURRENT = "chainwright_current"
"""The memo key of a run that a client of this release has started. See `has_change` in `workflows/scheduling.py`."""
MEMO_SCOPE = "chainwright_scope"
"""The memo key for the caller's scope. A run without it belongs to the `network_scope` setting."""
MEMO_HOLDER = "chainwright_holder"
"""The memo key for the principal of the token that started a run, or `""`. Earlier releases' runs lack it."""
MEMO_LABELS = "chainwright_labels"

CHAIN_ATTRIBUTE = "ChainwrightChain"
STATUS_ATTRIBUTE = "ChainwrightStatus"
WAITING_ATTRIBUTE = "ChainwrightWaitingFor"
LABELS_ATTRIBUTE = "ChainwrightLabels"
RUN_ATTRIBUTES = (CHAIN_ATTRIBUTE, STATUS_ATTRIBUTE, WAITING_ATTRIBUTE)
"""The search attributes that every run sets if the namespace has them all."""
SEARCH_ATTRIBUTES = dict.fromkeys(RUN_ATTRIBUTES, "Keyword") | {LABELS_ATTRIBUTE: "KeywordList"}


class SimulationProgress(Frozen):
    """The part of a run's summary that only a simulation has."""

    order: str
    timeline: tuple[StatusChange, ...]
    results: tuple[str, ...] = ()
    """The digest of each round's `Result`."""
    reported: int | None = None
    """The index of the result whose outputs the simulation reports."""
    seconds: float = 0
    study: StudyState | None = None
    """Set once a study has its first approvals. Its only result is that of the trial on which its answer rests."""


class RunSummary(Frozen):
    """The workflow's result. It is also kept in the memo, so that clients can read a run without a worker."""

    chain: str
    store: str
    status: Status
    started: datetime | None = None
    """The start of the run's first execution."""
    journal: str | None = None
    task: str | None = None
    output: Handle | None = None
    failure: Failure | None = None
    usage: Usage = Usage()
    waiting: tuple[OpenAsk, ...] = ()
    refusals: tuple[RefusedAnswer, ...] = ()
    """The last few answers and events that were refused."""
    wait: WaitState | None = None
    """What a `WAITING` run is waiting for."""
    child: str | None = None
    """The id of the simulation that a chain is waiting for."""
    simulation: SimulationProgress | None = None
    pin: str | None = None
    """The digest of a chain's `RunConfig`."""
    parent: str | None = None
    """The id of the parent workflow."""
    progress: str | None = None
    adopted: tuple[str, ...] = ()
    """The ids of running children that an earlier execution started, which Temporal does not list as this one's."""
    position: WorkflowState | None = None
    """The state in which a chain ended."""
    resume: str | None = None
    """For a retry that has not started yet: the digest of its `ResumePoint`."""
    warnings: tuple[str, ...] = ()
    """A copy of the state's field, as is `reported`."""
    reported: Usage = Usage()
    calls: str | None = None
    """The digest of the `CallLog` of the attempt that the journal does not have yet."""

    @property
    def was_terminated(self) -> bool:
        """Whether Temporal ended the run, which then could not publish its last state."""
        return self.failure is not None and self.failure.kind == "stopped"

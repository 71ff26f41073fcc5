"""What a simulation task's workflow and its activities say to each other. The rules of `contracts` hold here too."""

from datetime import datetime
from typing import Literal

from .asks import AskRequest
from .base import Frozen
from .contracts import Failure, RunRef, SimulationStart
from .record import Status
from .values import Handle

BEGIN_TASK = "begin_task"
REPORT_TASK_LOSSES = "report_task_losses"
RECEIVED_REASON = "the request is well formed"

StageKind = Literal["experiment", "verification", "reproduction", "feedback"]
STAGE_ACTIVITIES: dict[StageKind, str] = {
    "experiment": "run_experiment",
    "verification": "verify_result",
    "reproduction": "reproduce_result",
    "feedback": "give_feedback",
}


class TaskBeginning(Frozen):
    start: SimulationStart
    key: str
    started: datetime


class TaskRules(Frozen):
    """The limits that the workflow enforces."""

    seconds: float
    attempts: int
    rounds: int = 1
    loops: bool = False
    reproduces: bool = True
    tolerance: float | None = None
    webhook: bool = False


class TaskBegun(Frozen):
    """How far planning came, and the plan or why there is none."""

    run: RunRef
    """Its `pin` is the digest of the worker's `Order`."""
    journal: str
    passed: tuple[tuple[Status, str], ...] = ()
    rules: TaskRules | None = None
    asks: tuple[AskRequest, ...] = ()
    failure: Failure | None = None
    searchable: bool = False


class Stage(Frozen):
    """One quarter of a round."""

    run: RunRef
    journal: str
    kind: StageKind
    round: int
    results: tuple[str, ...]
    """The digest of each round's `Result` so far."""
    seconds_left: float
    asks: int = 0

    @property
    def label(self) -> str:
        return f"round {self.round}: {self.kind}"


class StageOutcome(Frozen):
    journal: str
    seconds: float = 0
    result: str | None = None
    """Digest of the round's `Result`, with this stage's part added."""
    outputs: Handle | None = None
    note: str = ""
    passed: bool = True
    """The verification or reproduction holds; or the feedback has something to try."""
    unstable: bool = False
    error: float | None = None
    failure: Failure | None = None
    ask: AskRequest | None = None

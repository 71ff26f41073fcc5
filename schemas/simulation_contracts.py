"""The inputs and results of a simulation's activities, and its stored request. The rules of `contracts` apply."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from .asks import AskRequest
from .base import Frozen
from .contracts import ChildStart, Failure, RunRef, SimulationStart
from .formats.simulation_task import SimulationRequest
from .limits import HEARTBEAT_TIMEOUT_SECONDS
from .record import Status
from .simulation import DEFAULT_RUNTIME_MS, AdapterSpec, DataFile
from .stored import Caller
from .study import ProposerConfig, Requirement, Study, StudyState
from .values import Handle

BEGIN_TASK = "begin_task"
REPORT_TASK_LOSSES = "report_task_losses"
RECEIVED_REASON = "the request is well formed"

StageKind = Literal["experiment", "verification", "reproduction", "feedback", "trials"]
STAGE_ACTIVITIES: dict[StageKind, str] = {
    "experiment": "run_experiment",
    "verification": "verify_result",
    "reproduction": "reproduce_result",
    "feedback": "give_feedback",
    "trials": "run_trials",
}

_DEFAULT_ROUNDS = 4


class AcceptedRequest(Frozen):
    """A request with its caller and adapter, as it is stored. Other records refer to it as `order`."""

    request: SimulationRequest
    """The request, with its inputs normalised if there is an adapter. A study's inputs are normalised per trial."""
    adapter: AdapterSpec | None = None
    caller: Caller
    task_id: str
    trace_id: str
    created_at: datetime
    given: tuple[str, ...] | None = None
    """The inputs that the request itself gave. It is `None` until they are normalised, and in older records."""
    format_warnings: tuple[str, ...] = ()
    """The compiler's warnings about the request, if no command has shown them."""
    data_file: DataFile | None = None
    require: dict[str, Requirement] = Field(default_factory=dict)
    """The limits on the outputs of a request that is no study."""
    study: Study | None = None
    proposer: ProposerConfig = ProposerConfig()
    timeout: float | None = None
    """The seconds that a chain's task has left for the whole of a study."""
    trials_key: str | None = None
    """A chain sets this key for a study's trials, so that a further attempt at its task finds them finished."""
    in_evaluation: bool = False
    """The chain that started it is part of an evaluation, so it asks nobody."""

    @property
    def loops(self) -> bool:
        loop = self.adapter and self.adapter.loop
        return loop is not None and self.study is None and self.request.task_type == loop.task_type

    @property
    def constraints(self) -> dict[str, Any]:
        """The request's constraints, with their defaults."""
        loop = self.adapter and self.adapter.loop
        defaults: dict[str, Any] = {"max_iterations": _DEFAULT_ROUNDS} if self.loops else {}
        if self.study:
            count = "samples" if self.study.kind == "UNCERTAINTY" else "max_evaluations"
            defaults |= {count: self.study.max_evaluations, "seed": self.study.seed}
        # An older record has no `given`, and its single run had no default tolerance.
        if loop and (self.loops or self.given is not None):
            defaults[loop.tolerance] = loop.default_tolerance
        return {**defaults, **self.request.constraints}

    @property
    def chooses_inputs(self) -> bool:
        """Whether this is a single run that may change inputs that the request left open, to meet its tolerance."""
        if self.adapter is None or self.given is None or self.loops:
            return False
        left_open = self.request.inputs.keys() - self.given
        return bool(left_open) if self.adapter.loop else self.adapter.step_input in left_open

    @property
    def warnings(self) -> list[str]:
        """A warning for each part of the request that has no effect."""
        request, found = self.request, list(self.format_warnings)
        if self.adapter and request.task_type != "SIMULATION" and not (self.loops or self.study):
            hint = f'; its loop is "{self.adapter.loop.task_type}"' if self.adapter.loop else ""
            found.append(f'{request.domain} has no loop called "{request.task_type}", so it runs once{hint}')
        return found

    @property
    def rounds(self) -> int:
        return int(self.constraints["max_iterations"]) if self.loops else 1

    @property
    def tolerance(self) -> float | None:
        loop = self.adapter and self.adapter.loop
        return self.constraints.get(loop.tolerance) if loop else None

    @property
    def runtime_ms(self) -> int:
        own = self.adapter.max_runtime_ms if self.adapter else None
        return self.request.resource_budget.max_runtime_ms or own or DEFAULT_RUNTIME_MS

    @property
    def has_side_effects(self) -> bool:
        return self.adapter is not None and self.adapter.has_side_effects

    @property
    def attempts(self) -> int:
        return 1 if self.has_side_effects else self.request.resource_budget.max_attempts


class SimulationStartInput(Frozen):
    """The input of a simulation's first activity."""

    start: SimulationStart
    key: str
    started: datetime


class SimulationLimits(Frozen):
    """The limits that the workflow enforces."""

    seconds: float
    attempts: int
    rounds: int = 1
    loops: bool = False
    reproduces: bool = True
    tolerance: float | None = None
    webhook: bool = False
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT_SECONDS
    is_study: bool = False
    """`seconds` and `attempts` are then those of each trial."""
    history_events: int = 0


class SimulationStartResult(Frozen):
    """The simulation's limits and approvals, or the failure that keeps it from running."""

    run: RunRef
    """`run.pin` is the digest of the `AcceptedRequest` as the worker checked it."""
    journal: str
    passed: tuple[tuple[Status, str], ...] = ()
    """The statuses that the activity went through, each with its reason."""
    rules: SimulationLimits | None = None
    asks: tuple[AskRequest, ...] = ()
    failure: Failure | None = None
    searchable: bool = False


class StageInput(Frozen):
    """The input of one stage of a round, or of one step of a study."""

    run: RunRef
    journal: str
    kind: StageKind
    round: int
    results: tuple[str, ...]
    """The digest of each round's `Result` so far."""
    seconds_left: float
    asks: int = 0
    study: StudyState | None = None
    stopping: bool = False
    """The study is cancelled, so the step computes nothing and only records what has finished."""

    @property
    def label(self) -> str:
        if self.study:
            return "trials" if self.kind == "trials" else self.kind
        return f"round {self.round}: {self.kind}"


class StageResult(Frozen):
    """What the workflow needs to know about a stage that has ended, or the ask that it must wait for."""

    journal: str
    seconds: float = 0
    result: str | None = None
    """The digest of the round's `Result`, with this stage's part added."""
    outputs: Handle | None = None
    note: str = ""
    passed: bool = True
    """The verification or reproduction holds, or the feedback has something to try, or the study has an answer."""
    unstable: bool = False
    error: float | None = None
    failure: Failure | None = None
    ask: AskRequest | None = None
    unmet: str = ""
    """How the outputs miss the request's `require`."""
    study: StudyState | None = None
    proposer: ChildStart | None = None
    """The child workflow that has to run before the study's next step."""
    finished: bool = False
    """The study needs no more trials."""

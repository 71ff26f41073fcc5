"""The input of a chain's workflow, and the state that it begins with, continues as new with and resumes from.

The rules of `contracts.py` hold here too.
"""

from datetime import datetime
from typing import Any

from pydantic import Field

from . import limits
from .asks import ClosedAsk, OpenAsk, RefusedAnswer
from .base import Frozen
from .budget import Budget, Usage
from .contracts import Failure, StepInput, TaskOptions
from .values import ValueType


class RunLimits(Frozen):
    """The limits that the workflow enforces. They are fixed at the start of a run."""

    max_steps: int
    call_timeout: float
    history_events: int
    webhook: bool = False
    """New asks are announced, to the webhook or to people."""
    budget: Budget = Budget()
    labels_types: bool = False
    """A local activity's type holds its task. Temporal does not encrypt types, so an encrypted run's does not."""
    heartbeat_timeout: float = limits.HEARTBEAT_TIMEOUT_SECONDS
    undoes: bool = False
    """The plan has undos, and is not a branch, whose undos are its parent's."""


class Undoing(Frozen):
    """Why and where a run has stopped, while it runs its undos."""

    failure: Failure | None = None
    """`None` if the run was cancelled."""
    task: TaskOptions
    attempt: StepInput
    waiting: tuple[OpenAsk, ...] = ()


class WorkflowState(Frozen):
    """The state of a run between two steps. Continue-as-new passes on this and nothing else."""

    rules: RunLimits
    task: TaskOptions
    attempt: StepInput
    steps: int = 0
    """The number of finished attempts, which `max_steps` limits."""
    usage: Usage = Usage()
    waiting: tuple[OpenAsk, ...] = ()
    refusals: tuple[RefusedAnswer, ...] = ()
    decided: tuple[ClosedAsk, ...] = ()
    """The last few closed asks, for the Temporal UI. Only continue-as-new sets this."""
    warnings: tuple[str, ...] = ()
    """The run's first few warnings, which a parent workflow passes on."""
    reported: Usage = Usage()
    """The part of `usage` that the parent had already counted when it resumed this run."""
    undoing: Undoing | None = None
    children: tuple[str, ...] = ()
    """The ids of the detached children that were running when the workflow continued as new."""


class ResumePoint(Frozen):
    """The state from which a retry resumes a run that has ended. It is kept in the store."""

    position: WorkflowState
    rewind: str | None = None
    """If set, the retry repeats the last visit to the state's task, which started after this journal entry."""
    stopped_at: str | None = None
    """As in `JournalEntry`."""
    repeats: str | None = None
    """The side effects since that entry that were not undone."""


class RunRequest(Frozen):
    """The input of a chain's workflow. A client sets `launch`; a start from the web UI sets `chain` and `input`."""

    chain: str = Field(min_length=1, max_length=limits.CHAIN_NAME_CHARS)
    input: Any = ""
    input_type: ValueType | None = None
    vars: dict[str, str] = Field(default_factory=dict)
    budget: Budget = Budget()

    launch: str | None = None
    """The digest of the `StartRequest`."""
    store: str | None = None
    position: WorkflowState | None = None
    """Set by continue-as-new."""
    resume: str | None = None
    """The digest of a retry's `ResumePoint`."""
    published: bool = False
    """The client has set the memo and the search attributes, so the workflow need not set them as it starts."""


class StartInput(Frozen):
    """The input of a run's first activity."""

    request: RunRequest
    key: str
    started: datetime
    stored_only: bool = False
    """As in `StepInput`."""


class StartResult(Frozen):
    """The result of a run's first activity: the initial state, or the reason why the run cannot start."""

    position: WorkflowState | None = None
    failure: Failure | None = None
    journal: str | None = None
    searchable: bool = False
    """The namespace has our search attributes. Setting one that it lacks would fail every workflow task."""
    published: bool = False
    """A copy of the request's field. In histories that were recorded without it, the workflow publishes."""

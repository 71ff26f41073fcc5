"""The records that a chain's run keeps in the store: its start request, its pin, its journal and its map items."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from .asks import ClosedAsk
from .base import Frozen
from .budget import Budget, Limit, Usage
from .call_log import CallLog
from .formats.policy import Policy
from .plan import CallSite, RetryRules, Think, ToolSpec
from .record import ErrorKind
from .values import Handle

ItemState = Literal["running", "done", "failed", "starved", "cancelled"]
"""A `starved` item has used up its share of the budget; a `cancelled` one was stopped by its parent. Both resume."""
RestartPolicy = Literal["anew", "none"]
"""For a child workflow that would fail in the same way if it resumed: whether it may start again under a new key."""


class Caller(Frozen):
    """The submitter of a run. A request's own fields are checked against this and grant nothing."""

    principal: str
    scope: str
    authenticated: bool = False
    """The HTTP API has checked a token. Otherwise `principal` is only the name of a user's account."""


class Origin(Frozen):
    """What the run at the top was started with. Tools get this, because a child's own vars can be a model's text."""

    run_id: str = ""
    """Empty if the run itself is at the top, as the fork of a child workflow is."""
    vars: dict[str, str] = Field(default_factory=dict)


class ParentLink(Frozen):
    """A child workflow's link to its parent. It is the same after a Reset, so the child finds its calls finished."""

    key: str
    lineage: str
    started: datetime
    library: str
    """The digest of the `ChildConfig`."""
    depth: int
    site: CallSite | None = None
    settles: bool = False
    owner: str | None = None
    """These two are for the child's `RunRef`."""
    variables: str | None = None
    """For a branch: the entry of the parent's journal whose variables it reads."""
    lasting: str | None = None
    """For a branch: its `RunRef.lasting`."""


class ForkOrigin(Frozen):
    """The point in another run at which a fork starts."""

    journal: str
    """The entry whose variables and counters the fork starts with."""
    task: str


class EvaluationRules(Frozen):
    """Marks a run of `chainwright eval` and its child workflows. They ask nobody, and call only tools that read."""

    allowed_tools: tuple[str, ...] = ()
    """Patterns for the names of the other tools that they may call."""


class StartRequest(Frozen):
    """The run that a client or a parent workflow asks for."""

    plan: str
    """The digest of the `Plan`."""
    input: Handle
    caller: Caller
    vars: dict[str, str] = Field(default_factory=dict)
    model: str | None = None
    """The caller's default model. Without it the worker's applies, and likewise for `max_steps`."""
    max_steps: int | None = None
    policy: Policy | None = None
    """The caller's policy. It applies only if the worker has none, because the tools are the worker's."""
    budget: Budget = Budget()
    """Limits that override those in the worker's settings."""
    kin: ParentLink | None = None
    fork: ForkOrigin | None = None
    source: str | None = None
    """The definition's file, relative to the project's root."""
    origin: Origin | None = None
    evaluation: EvaluationRules | None = None
    attachments: Handle | None = None
    inherited_scopes: tuple[str, ...] = ()
    """As in `RunConfig`."""
    conversations: dict[str, Handle] = Field(default_factory=dict)


class ModelChoice(Frozen):
    """A task's model settings, with macros expanded and defaults filled in."""

    models: tuple[str, ...]
    providers: tuple[str, ...]
    max_tokens: int | None = None
    think: Think | None = None


class RunConfig(Frozen):
    """A run's pin: everything from outside that decides what it does, recorded once at its start."""

    plan: str
    """The digest of the `Plan`."""
    caller: Caller
    vars: dict[str, str] = Field(default_factory=dict)
    tools: tuple[ToolSpec, ...] = ()
    simulates: bool = False
    """The provider `simulation` is the built-in one, and not a tools file of that name."""
    policy: Policy | None = None
    choices: dict[str, ModelChoice] = Field(default_factory=dict)
    """The model settings of each task that uses a model, by task id."""
    needs: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The names of the environment variables that each model provider was configured with. Values are never stored."""
    os: str
    arch: str
    call_timeout: float
    retry: RetryRules = RetryRules()
    """The rules for tasks that have no `retry_policy`."""
    library: str | None = None
    """The digest of the `ChildConfig`, if the plan has child workflows."""
    depth: int = 0
    source: str | None = None
    defaulted_vars: tuple[str, ...] = ()
    """The names in `vars` that the caller did not give."""
    step_effects: tuple[str, ...] = ()
    """The tools of `tool_chain` steps that have side effects."""
    origin: Origin | None = None
    """Set for a child workflow, and for a run that has taken over the vars of one."""
    conversations: dict[str, Handle] = Field(default_factory=dict)
    """In a run that continues another: the conversation that each `llm` or `agent` goes on with, by task id."""
    evaluation: EvaluationRules | None = None
    inherited_scopes: tuple[str, ...] = ()
    """The scopes of the runs that an operator forked or continued this one from."""

    @property
    def file_scopes(self) -> tuple[str, ...]:
        """The scopes whose attachments the run may use."""
        return (self.caller.scope, *self.inherited_scopes)

    @property
    def given_vars(self) -> dict[str, str]:
        """The vars without those that came from the default model."""
        return {name: value for name, value in self.vars.items() if name not in self.defaulted_vars}

    @property
    def trusted_vars(self) -> dict[str, str]:
        """The vars that no model can have set. They are unknown for a child that an earlier release started."""
        if self.origin:
            return self.origin.vars
        return {} if self.depth else self.given_vars


class ChildConfig(Frozen):
    """The plans, tools and settings that a root run pins for itself and all of its child workflows."""

    plans: dict[str, str]
    """The digest of each child's plan, by name."""
    tools: tuple[ToolSpec, ...] = ()
    own_providers: tuple[str, ...] = ()
    """The project's own tool providers, which `*` selects."""
    unavailable: dict[str, str] = Field(default_factory=dict)
    """The reason for each provider that could not be listed."""
    model: str | None = None
    needs: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    max_steps: int
    retry: RetryRules = RetryRules()
    unbounded: tuple[str, ...] = ()
    """The ids of the plans, the root's included, that could call models without end."""
    recursive: tuple[str, ...] = ()
    """The ids of the plans that can call themselves, directly or through others."""
    step_effects: tuple[str, ...] = ()


class Undo(Frozen):
    """The call that undoes one visit which has succeeded."""

    id: str
    task: str
    """The id of the task that was visited, or its `path_in_branch`."""
    input: Handle
    at: datetime
    problem: str | None = None
    """Why the call cannot be made."""


class LastingVisit(Frozen):
    """A visit that a retry has gone back over, although its side effects were not undone."""

    effects: str | None = None
    """Their description. A `parallel` has `branches` instead."""
    output: Handle | None = None
    """Set if the visit succeeded, as is `eval`."""
    eval: Handle | None = None
    undo: str | None = None
    """The id of the visit's undo, if it has one that an operator gave up."""
    branches: dict[str, str] = Field(default_factory=dict)
    """The digest of each branch's `LastingVisits`."""


class LastingVisits(Frozen):
    """The lasting visits of one run or branch, each under its `visit_key`."""

    visits: dict[str, LastingVisit]


def visit_key(task: str, kept_visits: int) -> str:
    """Return a name for a visit that is the same before and after a retry has gone back over it."""
    return f"{task}:{kept_visits}"


class JournalEntry(Frozen):
    """One attempt, closed ask or rewind in a run's journal, which is a linked list.

    The first entry has no parent and no task, and its `output` is the run's input.
    """

    parent: str | None = None
    task: str | None = None
    attempt: int = 0
    input: Handle | None = None
    """The task's input. It is set exactly when the chain sets `debug`."""
    output: Handle | None = None
    """The task's output, or the value that `on_failure` passes on. It is set exactly when the visit is over."""
    eval: Handle | None = None
    error: str | None = None
    printed: Handle | None = None
    next: str | None = None
    ask: ClosedAsk | None = None
    child: str | None = None
    warnings: tuple[str, ...] = ()
    at: datetime
    seconds: float = 0
    usage: Usage = Usage()
    ledger: str | None = None
    """The digest of the last `MapDelta` of a `call` or a `map`."""
    failed_items: int = 0
    """The number of errors that a `map` collected."""
    inherits: str | None = None
    """In a fork's first entry: the entry of the other run whose variables and counters it starts with."""
    rewind: str | None = None
    """A retry restores the variables and counters at this entry, and repeats the last visit to `next`."""
    given: Handle | None = None
    """The task's input. Entries of earlier releases lack this and `calls`."""
    calls: CallLog | None = None
    skipped: bool = False
    """The task's `if` was false. `output` is the value that it passed on, and sets no variable."""
    variables: str | None = None
    """In a branch's first entry: the entry of its parent's journal whose variables it starts with."""
    attachments: Handle | None = None
    """In the first entry: the list of the files that the run was started with."""
    undos: tuple[Undo, ...] = ()
    """The undos of this visit and its branches, oldest first. The entry that starts the undos has all that are due."""
    undoing: bool = False
    """The entry is from the undos of a run that has stopped. It sets no variable."""
    undone: str | None = None
    """The id of the `Undo` that this attempt has carried out."""
    stopped_at: str | None = None
    """In a rewind to a visit that was undone: the task at which the run had stopped. All later calls are new ones."""


class MapItem(Frozen):
    """The state of one child workflow of a `map` or a `parallel`. A `call` has a single item."""

    index: int
    state: ItemState
    run: str
    """The child's workflow id."""
    key: str
    """The prefix of the child's calls in the store."""
    attempt: int = 0
    """The parent's attempt that last started the child."""
    share: Budget = Budget()
    has_all: bool = False
    """The share is the whole remaining budget."""
    usage: Usage = Usage()
    """Everything that the child has used under this key."""
    output: Handle | None = None
    error: str | None = None
    resume: str | None = None
    """The digest of the `ResumePoint`, if the child can resume."""
    prospect: RestartPolicy | None = None
    """With neither this nor `resume`, the child starts again under the same key and finds its calls finished."""
    execution: str | None = None
    """Temporal's run id of the execution whose end this item records."""
    limit: Limit | None = None
    """The limit that a `starved` child reached."""
    blocked: bool = False
    """The child failed because a person or a policy refused something."""
    has_effects: bool = False
    """The child has made side effects, so it must never start again under a new key."""
    unknown: str | None = None
    """A description of the side effect that the child was stopped in, until an operator has decided its outcome."""
    error_kind: ErrorKind | None = None
    repeats: str | None = None
    """For a child that has undone its work: the side effects without an undo, which it repeats if it resumes."""
    lineage: str | None = None
    """A branch's `RunRef.lineage`. It stays the same when a retry takes the branch over into a new visit."""
    undos: tuple[Undo, ...] = ()
    """The undos of a branch, oldest first. The run at the top carries them out."""
    lasting: str | None = None
    """For a branch of a run with undos: its side effects that have no undo."""
    position: str | None = None
    """For a branch with undos or lasting side effects: the digest of the `WorkflowState` in which it ended."""
    pin: str | None = None
    journal: str | None = None
    """With `pin`, this lets a reader see how a child got its `output`, without asking Temporal about each child."""

    def failed_in(self, attempt: int) -> bool:
        return self.state == "failed" and self.attempt == attempt


class MapInput(Frozen):
    """The input of a `call` or a `map`, and the vars that each child gets."""

    input: Handle
    vars: dict[str, str] = Field(default_factory=dict)
    branches: tuple[str, ...] = ()
    """For a `parallel`: the name of each item."""
    variables: str | None = None
    """For a `parallel`: the journal entry whose variables the branches read."""


class MapDelta(Frozen):
    """The items that one step changed, as a node of a linked list. The first node has `terms` and no parent."""

    parent: str | None = None
    terms: MapInput | None = None
    items: tuple[MapItem, ...] = ()

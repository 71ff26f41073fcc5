"""What a run is started with, and what it is pinned to. Both live in the store."""

from datetime import datetime

from pydantic import Field

from .base import Frozen
from .budget import Budget
from .plan import CallSite, RetryRules, Think
from .policy import Policy
from .tools import ToolSpec
from .values import Handle


class Caller(Frozen):
    """Who really submitted a run. A request's own fields are checked against this and grant nothing."""

    principal: str
    scope: str


class Library(Frozen):
    """What the outermost run has pinned for the runs that it calls."""

    plans: dict[str, str]
    """Digests, by name."""
    tools: tuple[ToolSpec, ...] = ()
    """Of all the plans together."""
    own_providers: tuple[str, ...] = ()
    """Those that `*` selects."""
    unavailable: dict[str, str] = Field(default_factory=dict)
    model: str | None = None
    needs: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    max_steps: int
    retry: RetryRules = RetryRules()
    unbounded: tuple[str, ...] = ()
    """The ids of the plans, the outermost included, that could ask models for ever."""
    recursive: tuple[str, ...] = ()
    """The ids of those that can come to call themselves."""
    step_effects: tuple[str, ...] = ()


class Kin(Frozen):
    """A callee's place under its caller. It is the same after a Reset, so the callee finds its calls made."""

    key: str
    lineage: str
    started: datetime
    library: str
    depth: int
    site: CallSite | None = None


class Fork(Frozen):
    journal: str
    """The entry whose variables and counters the run begins with."""
    task: str


class Launch(Frozen):
    """What the caller asked for."""

    plan: str
    """Digest of the `Plan`."""
    input: Handle
    caller: Caller
    vars: dict[str, str] = Field(default_factory=dict)
    model: str | None = None
    """The caller's default model; the worker's applies without it, and likewise for `max_steps`."""
    max_steps: int | None = None
    policy: Policy | None = None
    """The caller's. It applies if the worker has none, since the tools that it guards are the worker's."""
    budget: Budget = Budget()
    """Laid over the worker's."""
    kin: Kin | None = None
    fork: Fork | None = None
    source: str | None = None
    """The definition's file, from the project's root."""


class ModelChoice(Frozen):
    """A task's model settings, with macros expanded and defaults filled in."""

    models: tuple[str, ...]
    providers: tuple[str, ...]
    max_tokens: int | None = None
    think: Think | None = None


class Pin(Frozen):
    """Everything from outside that decides a run's course, recorded once at its start."""

    plan: str
    caller: Caller
    vars: dict[str, str] = Field(default_factory=dict)
    tools: tuple[ToolSpec, ...] = ()
    simulates: bool = False
    """The provider `simulation` is the built-in one, and not a tools file of that name."""
    policy: Policy | None = None
    choices: dict[str, ModelChoice] = Field(default_factory=dict)
    """By task id."""
    needs: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """By provider: the names of the environment variables that it was reached with. Never their values."""
    os: str
    arch: str
    call_timeout: float
    retry: RetryRules = RetryRules()
    """For the tasks that have no `retry_policy`."""
    library: str | None = None
    """Digest of the `Library`, if the plan calls others."""
    depth: int = 0
    source: str | None = None
    defaulted_vars: tuple[str, ...] = ()
    """Those of `vars` that the caller did not give."""
    step_effects: tuple[str, ...] = ()
    """The tools of `tool_chain` steps that have side effects."""

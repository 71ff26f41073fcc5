"""What a running Python tool can know about its call. Every tool process imports this, so it must load quickly."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of the API token that started a run."""

    principal: str
    scope: str


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInfo:
    """Whom a run serves. No model can set any of it, so in a child workflow it describes the run at the top."""

    run_id: str = ""
    vars: Mapping[str, str] = field(default_factory=dict)
    """The vars that the run was started with, and none that a `call` or a `map` has computed."""
    caller: Caller | None = None
    """`None` unless the run was started with a token."""


NO_RUN = RunInfo()


@dataclass(frozen=True, slots=True)
class CurrentCall(RunInfo):
    """The call that a tool is serving, and its run."""

    idempotency_key: str = ""
    """The same for every attempt of one call, and different for every other call."""
    policy: Mapping[str, str] = field(default_factory=dict)
    """The task's `tools_policies` entry for this provider."""


def call_in_run(run: RunInfo, key: str, policy: Mapping[str, str]) -> CurrentCall:
    """Return a call whose mappings are read-only, so that one step of a kerf workflow cannot change another's."""
    return CurrentCall(
        key, MappingProxyType(policy), run_id=run.run_id, vars=MappingProxyType(run.vars), caller=run.caller
    )


# A process serves one call at a time. Unlike a context variable, a global is visible to threads that a tool starts.
_current: CurrentCall | None = None

activity_call: ContextVar[CurrentCall | None] = ContextVar("activity_call", default=None)
"""The call that a user's activity is serving, in a worker that serves many at once."""


def current_call() -> CurrentCall:
    """Return the call that this tool is serving."""
    if (call := activity_call.get() or _current) is None:
        raise RuntimeError(
            "current_call() works only while Chainwright is calling a tool; use it inside the tool, "
            "and in a unit test call the tool under set_current_call"
        )
    return call


@contextlib.contextmanager
def set_current_call(call: CurrentCall) -> Iterator[None]:
    """Make `current_call` return this call within the block, as a unit test of a tool needs."""
    global _current
    outer, _current = _current, call
    try:
        yield
    finally:
        _current = outer

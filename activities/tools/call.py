"""What a running tool may know about its call."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CurrentCall:
    idempotency_key: str
    """The same for every attempt of one call, and different for every other call."""
    policy: Mapping[str, str]
    """The task's `tools_policies` entry for this provider."""


# A process serves one call at a time. Unlike a context variable, a global reaches the threads that a tool starts.
_current: CurrentCall | None = None


def current_call() -> CurrentCall:
    """The call that this tool is serving."""
    if _current is None:
        raise RuntimeError("current_call() works only while Chainwright is calling a tool; use it inside the tool")
    return _current


@contextlib.contextmanager
def serving(call: CurrentCall) -> Iterator[None]:
    global _current
    _current = call
    try:
        yield
    finally:
        _current = None

"""What a running tool may know about its call."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any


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
def set_current_call(call: CurrentCall) -> Iterator[None]:
    global _current
    _current = call
    try:
        yield
    finally:
        _current = None


if TYPE_CHECKING:
    import asyncio

# One loop for the life of the process, since clients and pools made in one call are bound to it.
_loop: "asyncio.AbstractEventLoop | None" = None


def wait_for_result(result: Any) -> Any:
    global _loop
    if inspect.isasyncgen(result):
        result = _collect(result)
    if not inspect.isawaitable(result):
        return result
    import asyncio

    if _loop is None or _loop.is_closed():
        _loop = asyncio.new_event_loop()
    if _loop.is_running():
        # An async tool runs another through `manager.run_tool_chain`, and holds the loop while it waits.
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, _await(result)).result()
    asyncio.set_event_loop(_loop)
    return _loop.run_until_complete(result)


async def _collect(items: Any) -> list[Any]:
    return [item async for item in items]


async def _await(result: Any) -> Any:
    return await result

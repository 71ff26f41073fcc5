"""Waiting for the result of an `async` tool, in a process that is otherwise synchronous."""

import inspect
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

# One loop for the life of the process, since clients and pools made in one call are bound to it.
_loop: "asyncio.AbstractEventLoop | None" = None


def finished(result: Any) -> Any:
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

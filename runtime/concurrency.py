"""Applies an async function to many items, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def map_concurrently(work: Callable[[T], Awaitable[R]], items: Iterable[T], at_once: int = 8) -> list[R]:
    """Return the results in the order of the items. An error is raised only after the work in flight has ended."""
    pending, results = list(items), []
    for start in range(0, len(pending), at_once):
        for result in await asyncio.gather(*map(work, pending[start : start + at_once]), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


async def filter_concurrently(test: Callable[[T], Awaitable[object]], items: list[T]) -> list[T]:
    return [item for item, passes in zip(items, await map_concurrently(test, items), strict=True) if passes]

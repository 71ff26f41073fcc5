"""The rendering in progress: its dialect and its limits, which any function may need."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Literal

from ...schemas import limits
from .errors import CallError, TemplateError

LIST_ITEMS = limits.VALUE_BYTES // 8
CALL_DEPTH = 10_000

Dialect = Literal["message", "input", "data"]
"""What is rendered: a message for people, text that a task works on, or data."""

_DIALECT = ContextVar[Dialect]("dialect", default="message")
_IN_CONDITION = ContextVar("in_condition", default=False)
_DEADLINE = ContextVar[float]("deadline")


def for_data() -> bool:
    """Whether this is a data template."""
    return _DIALECT.get() == "data"


def strict() -> bool:
    """Whether the run acts on the result, so that what Go would silently get wrong must be right or an error."""
    return _DIALECT.get() != "message"


def allows_missing() -> bool:
    """Whether any function may be given a missing value here, as in Go."""
    return not strict() or (_IN_CONDITION.get() and not for_data())


def refuse_if_strict(problem: str) -> None:
    """Call this before giving the made-up value with which Go would go on."""
    if strict():
        raise CallError(problem)


def forgiving() -> AbstractContextManager[None]:
    """Hide a function's error as Sprig does, unless the run acts on the result."""
    return nullcontext() if strict() else suppress(CallError)


@contextmanager
def condition() -> Iterator[None]:
    """Mark the pipeline of an `if`, a `with` or a `range`, or a function whose result is piped to `default`."""
    token = _IN_CONDITION.set(True)
    try:
        yield
    finally:
        _IN_CONDITION.reset(token)


@contextmanager
def rendering(dialect: Dialect) -> Iterator[None]:
    chosen = _DIALECT.set(dialect)
    deadline = _DEADLINE.set(time.monotonic() + limits.TEMPLATE_SECONDS)
    try:
        yield
    except RecursionError:
        raise TemplateError("a value is nested too deeply, or contains itself") from None
    except MemoryError:
        raise TemplateError("the template needs more memory than it may use") from None
    finally:
        _DIALECT.reset(chosen)
        _DEADLINE.reset(deadline)


def check_time() -> None:
    if time.monotonic() > _DEADLINE.get():
        raise TemplateError(f"the template ran for more than the limit of {limits.TEMPLATE_SECONDS} seconds")


def check_bytes(size: int) -> None:
    if size > limits.VALUE_BYTES:
        raise TemplateError(f"the template makes more text than the limit of {limits.VALUE_BYTES // limits.MIB} MiB")


def check_items(count: int) -> None:
    if count > LIST_ITEMS:
        raise TemplateError(f"the template makes a list longer than the limit of {LIST_ITEMS:,} items")

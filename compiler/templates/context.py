"""The mode and the limits of the render in progress. They are context variables because any function may need them."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Literal

from ...schemas import limits
from .errors import FunctionError, TemplateError

MAX_LIST_ITEMS = limits.VALUE_BYTES // 8
MAX_CALL_DEPTH = 10_000

RenderMode = Literal["message", "input", "data"]
"""What is being rendered: a message for people, text that a task works on, or data.

A message follows Go, which prints a placeholder or makes up a value after a mistake. The other two modes are strict:
the run acts on their result, so it must be right or an error.
"""

_MODE = ContextVar[RenderMode]("mode", default="message")
_AS_JSON = ContextVar("as_json", default=False)
_IN_CONDITION = ContextVar("in_condition", default=False)
_DEADLINE = ContextVar[float]("deadline")


@contextmanager
def render_context(mode: RenderMode, *, as_json: bool = False) -> Iterator[None]:
    """Set the mode and start the time limit. Running out of stack or memory becomes a `TemplateError`."""
    mode_token, json_token = _MODE.set(mode), _AS_JSON.set(as_json)
    deadline_token = _DEADLINE.set(time.monotonic() + limits.TEMPLATE_SECONDS)
    try:
        yield
    except RecursionError:
        raise TemplateError("a value is nested too deeply, or contains itself") from None
    except MemoryError:
        raise TemplateError("the template needs more memory than it may use") from None
    finally:
        _MODE.reset(mode_token)
        _AS_JSON.reset(json_token)
        _DEADLINE.reset(deadline_token)


@contextmanager
def in_condition() -> Iterator[None]:
    """Mark code that tests a value: the pipeline of an `if`, `with` or `range`, or a call piped to `default`."""
    token = _IN_CONDITION.set(True)
    try:
        yield
    finally:
        _IN_CONDITION.reset(token)


def is_data_template() -> bool:
    return _MODE.get() == "data"


def prints_json() -> bool:
    """Return whether lists and dicts print as JSON, as in short tasks, and not as Go prints them."""
    return _AS_JSON.get()


def is_strict() -> bool:
    return _MODE.get() != "message"


def allows_missing() -> bool:
    """Return whether any function may be given a missing value at this point, as in Go."""
    return not is_strict() or (_IN_CONDITION.get() and not is_data_template())


def fail_if_strict(problem: str) -> None:
    """Raise in a strict template. Call this before returning the fallback value that Go would use."""
    if is_strict():
        raise FunctionError(problem)


def suppress_unless_strict() -> AbstractContextManager[None]:
    """Hide a function's error, as Sprig does, unless the template is strict."""
    return nullcontext() if is_strict() else suppress(FunctionError)


def check_time() -> None:
    if time.monotonic() > _DEADLINE.get():
        raise TemplateError(f"the template ran for more than the limit of {limits.TEMPLATE_SECONDS} seconds")


def check_bytes(size: int) -> None:
    if size > limits.VALUE_BYTES:
        raise TemplateError(f"the template makes more text than the limit of {limits.VALUE_BYTES // limits.MIB} MiB")


def check_items(count: int) -> None:
    if count > MAX_LIST_ITEMS:
        raise TemplateError(f"the template makes a list longer than the limit of {MAX_LIST_ITEMS:,} items")

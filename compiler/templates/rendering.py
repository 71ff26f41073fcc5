"""The rendering in progress: its dialect and its limits, which any function may need."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ...schemas import limits
from .errors import TemplateError

LIST_ITEMS = limits.VALUE_BYTES // 8
CALL_DEPTH = 10_000

_FOR_DATA = ContextVar("for_data", default=False)
_DEADLINE = ContextVar[float]("deadline")

for_data = _FOR_DATA.get
"""Whether this is a data template."""


@contextmanager
def rendering(*, data: bool) -> Iterator[None]:
    dialect = _FOR_DATA.set(data)
    deadline = _DEADLINE.set(time.monotonic() + limits.TEMPLATE_SECONDS)
    try:
        yield
    except RecursionError:
        raise TemplateError("a value is nested too deeply, or contains itself") from None
    except MemoryError:
        raise TemplateError("the template needs more memory than it may use") from None
    finally:
        _FOR_DATA.reset(dialect)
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

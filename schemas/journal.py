"""The journal: a run's attempts and closed asks, as a linked list in the store."""

from datetime import datetime

from .asks import ClosedAsk
from .base import Frozen
from .usage import Usage
from .values import Handle


class Entry(Frozen):
    """One attempt, one `ask`, or a `rewind`. The first has no parent and no task: its `output` is the run's input."""

    parent: str | None = None
    task: str | None = None
    attempt: int = 0
    input: Handle | None = None
    """Only under `debug`, which it also stands for."""
    output: Handle | None = None
    """The task's output, or the value that `on_failure` carries. Set exactly when the visit is over."""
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
    """Of a `call` or a `map`."""
    failed_items: int = 0
    """How many errors a `map` collected."""
    inherits: str | None = None
    """In the first entry of a fork: the entry of the other run whose variables and counters it begins with."""
    rewind: str | None = None
    """A retry goes back to the variables and counters at this entry, to take up the last visit to `next` again."""

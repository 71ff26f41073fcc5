"""The ledger of one visit to a `call` or a `map`: what has become of each item, as a linked list in the store."""

from typing import Literal

from pydantic import Field

from .base import Frozen
from .budget import Budget, Limit
from .usage import Usage
from .values import Handle

ItemState = Literal["running", "done", "failed", "starved", "cancelled"]
"""`starved` has used up its share of the budget, and `cancelled` was stopped by its caller. Both are to go on."""
Prospect = Literal["anew", "none"]
"""Of a callee that would fail in the same way if it went on: it may start anew under another key, or it may not."""


class Item(Frozen):
    """A `call` has one."""

    index: int
    state: ItemState
    run: str
    """The id of its callee."""
    key: str
    """Names the callee's calls in the store."""
    attempt: int = 0
    """The caller's attempt that started it last."""
    share: Budget = Budget()
    has_all: bool = False
    """Its share is all that was left of the budget."""
    usage: Usage = Usage()
    """All that the callee has used under this key."""
    output: Handle | None = None
    error: str | None = None
    resume: str | None = None
    """Digest of the `Resumption`, if the callee can go on."""
    prospect: Prospect | None = None
    """With neither this nor `resume`, it is started again under its key, and finds its calls made."""
    execution: str | None = None
    """Temporal's run id of the execution whose ending this is."""
    limit: Limit | None = None
    """The limit that a starved one reached."""
    blocked: bool = False
    """It failed because a person or a policy refused something."""
    has_effects: bool = False
    """It has made side effects, so it must never start again under another key."""
    unknown: str | None = None
    """Names a side effect that it was stopped in, whose outcome no operator has settled yet."""

    def failed_in(self, attempt: int) -> bool:
        return self.state == "failed" and self.attempt == attempt


class Terms(Frozen):
    """What every item's callee is started with."""

    input: Handle
    vars: dict[str, str] = Field(default_factory=dict)


class Page(Frozen):
    """The items that have changed. The first page has the terms in place of a parent."""

    parent: str | None = None
    terms: Terms | None = None
    items: tuple[Item, ...] = ()

"""Decides which items of a `map` start next, and with what share of the budget.

The remaining budget is split among the children, so that together they cannot exceed it. A child that uses up its share
is `starved`: it stops, and resumes with a new share. Only a child that had the whole remaining budget can end the run.
"""

from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from ..runtime.store.map_state import MapState
from ..schemas.budget import Budget, Usage, limits_of
from ..schemas.plan import ChildSpec
from ..schemas.stored import MapItem

# The assumed need of an item, until one has ended. A share that is too small costs a pause, and one that is too large
# costs concurrency.
_ASSUMED_NEED = Usage(input_tokens=16_000, cost=0.25, model_calls=1, tool_calls=1)


class ItemStart(NamedTuple):
    """An item to start or resume."""

    item: int
    share: Budget
    has_all: bool = False
    """The share is the whole remaining budget."""


def items_to_start(
    state: MapState, spec: ChildSpec, total: int, attempt: int, left: Budget, unlimited: Collection[int]
) -> list[ItemStart]:
    """Return the items to start now, given the number of items, the parent's attempt and its remaining budget.

    The `unlimited` branches make no call that the budget limits, so they need no share and hold up no other.
    """
    running = [item for item in state.having("running").values() if item.index not in unlimited]
    waiting = partial(_waiting, state, spec, total, attempt)
    starts = [ItemStart(index, Budget()) for index in waiting() if index in unlimited] if unlimited else []
    if state.having("starved"):
        return starts + _resume_starved(state, running, left)
    indexes = list(islice((index for index in waiting() if index not in unlimited), spec.concurrency - len(running)))
    shares = split_budget(left, (item.share for item in running), len(indexes), state.largest)
    if indexes and not running and len(shares) <= 1:
        return [*starts, ItemStart(indexes[0], left, bool(limits_of(left)))]
    return starts + [ItemStart(*each) for each in zip(indexes, shares, strict=False)]


def _waiting(state: MapState, spec: ChildSpec, total: int, attempt: int) -> Iterable[int]:
    """Return the indexes of the items that are due, in the order in which they start."""
    if not spec.collects:
        # Interrupted items ask an operator, so they go first and alone: another item's failure would cancel their asks.
        if any(item.unknown for item in state.having("running").values()):
            return ()
        if interrupted := state.interrupted():
            return [item.index for item in interrupted]
    # A map that collects errors has only failures of this attempt, unless an operator retries it.
    failed = state.having("failed").values() if attempt else ()
    retriable = (item for item in failed if item.prospect != "none" or not spec.collects)
    again = (item.index for item in retriable if item.attempt < attempt)
    new = (index for index in range(0 if spec.branches else len(state.items), total) if index not in state.items)
    return chain(again, state.having("cancelled"), new)


def _resume_starved(state: MapState, running: Collection[MapItem], left: Budget) -> list[ItemStart]:
    starved = state.having("starved")
    if not running:
        # Only with the whole remaining budget can a child tell whether the budget itself is reached.
        return [ItemStart(min(starved), left, has_all=True)]
    if any(item.limit and item.limit not in limits_of(left) for item in starved.values()):
        # The child has reached a default limit of its own, so no share would help.
        return []
    # Each share is enough for a call of any kind, so that no child starves again at once.
    need = Usage(**{name: max(used, getattr(state.largest or _ASSUMED_NEED, name)) for name, used in _ASSUMED_NEED})
    shares = split_budget(left, (item.share for item in running), len(starved), need)
    return [ItemStart(*each) for each in zip(sorted(starved), shares, strict=False)]


def split_budget(left: Budget, reserved: Iterable[Budget], wanted: int, need: Usage | None) -> list[Budget]:
    """Return equal shares of the unreserved budget, for as many of `wanted` runs as get at least `need` each."""
    free = limits_of(left)
    for share in reserved:
        for name, amount in limits_of(share).items():
            free[name] = max(free.get(name, 0) - amount, 0)
    count = wanted
    for name, amount in free.items():
        if each := getattr(need or _ASSUMED_NEED, name):
            count = min(count, int(amount / each))
    if count <= 0:
        return []
    share = {name: amount / count if name == "cost" else amount // count for name, amount in free.items()}
    return [Budget.model_validate(share)] * count

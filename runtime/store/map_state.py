"""The state of the items of a `call` or a `map`. It is stored as deltas, so a step's cost does not grow with them."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from ...schemas.budget import Usage
from ...schemas.stored import ItemState, MapDelta, MapInput, MapItem, Undo
from .values import Values

_CACHED_STATES = 2_000
_CACHED_SECONDS = 600


@dataclass
class MapState:
    """The items of one visit to a `call`, a `map` or a `parallel`."""

    given: MapInput
    head: str | None = None
    items: dict[int, MapItem] = field(default_factory=dict)
    """The items that have been started, by index. Those of a map start in order."""
    largest: Usage | None = None
    """The highest usage of any item that has completed or used up its share."""
    inputs: list[Any] | None = None
    """A map's list, once it is loaded. A `call` has none."""
    _by_state: defaultdict[ItemState, dict[int, MapItem]] = field(default_factory=lambda: defaultdict(dict))
    _unsaved: dict[int, MapItem] = field(default_factory=dict)

    def having(self, state: ItemState) -> dict[int, MapItem]:
        return self._by_state[state]

    def interrupted(self) -> list[MapItem]:
        """Return the items that ended in the middle of a side effect."""
        return [item for state in ("failed", "cancelled") for item in self.having(state).values() if item.unknown]

    def name_of(self, index: int) -> str | None:
        """Return what messages call an item. The only item of a `call` has no name."""
        if self.given.branches:
            return f'branch "{self.given.branches[index]}"'
        return None if self.inputs is None else f"item {index}"

    def undos(self) -> tuple[Undo, ...]:
        """Return the undos of all branches, oldest first. Those of one branch keep their order, whatever the clocks."""
        return tuple(heapq.merge(*(item.undos for item in self.items.values() if item.undos), key=lambda undo: undo.at))

    def update(self, item: MapItem) -> None:
        if earlier := self.items.get(item.index):
            del self._by_state[earlier.state][item.index]
        self.items[item.index] = self._by_state[item.state][item.index] = self._unsaved[item.index] = item
        if item.state in ("done", "starved"):
            self.largest = Usage(
                **{name: max(used, getattr(self.largest or Usage(), name)) for name, used in item.usage}
            )

    def take_changes(self) -> tuple[MapItem, ...]:
        changes, self._unsaved = tuple(self._unsaved.values()), {}
        return changes


class MapStates:
    """Loads and saves map states."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._cached: TTLCache[str, MapState] = TTLCache(_CACHED_STATES, _CACHED_SECONDS)

    async def take(self, head: str) -> MapState:
        """Return the state at this delta. The caller owns it and may change it."""
        if (state := self._cached.pop(head, None)) is not None:
            return state
        deltas = [await self._values.load_record(MapDelta, head)]
        while (given := deltas[-1].terms) is None:
            deltas.append(await self._values.load_record(MapDelta, deltas[-1].parent or ""))
        state = MapState(given, head)
        for delta in reversed(deltas):
            for item in delta.items:
                state.update(item)
        state.take_changes()
        return state

    async def save(self, state: MapState, *, cache: bool) -> str:
        """Store the changes and return their digest. With `cache`, the next `take` gets this object."""
        if (changes := state.take_changes()) or state.head is None:
            delta = MapDelta(parent=state.head, terms=None if state.head else state.given, items=changes)
            state.head = await self._values.save_record(delta)
        if cache:
            self._cached[state.head] = state
        return state.head

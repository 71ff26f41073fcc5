"""Reading and extending the ledgers of `call` and `map`. A step costs the same however many items there are."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from ..schemas.ledger import Item, ItemState, Page, Terms
from ..schemas.usage import Usage
from .values import Values

_CACHED_LEDGERS = 2_000
_CACHED_SECONDS = 600


@dataclass
class Ledger:
    terms: Terms
    head: str | None = None
    items: dict[int, Item] = field(default_factory=dict)
    """Those that have been started, which are the first ones."""
    largest: Usage | None = None
    """The most of each kind that an item has used, once one has run to its end or out of its share."""
    inputs: list[Any] | None = None
    """A map's list, once someone has loaded it."""
    _by_state: defaultdict[ItemState, dict[int, Item]] = field(default_factory=lambda: defaultdict(dict))
    _unsaved: dict[int, Item] = field(default_factory=dict)

    def having(self, state: ItemState) -> dict[int, Item]:
        return self._by_state[state]

    def note(self, item: Item) -> None:
        if earlier := self.items.get(item.index):
            del self._by_state[earlier.state][item.index]
        self.items[item.index] = self._by_state[item.state][item.index] = self._unsaved[item.index] = item
        if item.state in ("done", "starved"):
            self.largest = Usage(
                **{name: max(used, getattr(self.largest or Usage(), name)) for name, used in item.usage}
            )

    def take_changes(self) -> tuple[Item, ...]:
        changes, self._unsaved = tuple(self._unsaved.values()), {}
        return changes


class Ledgers:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._kept: TTLCache[str, Ledger] = TTLCache(_CACHED_LEDGERS, _CACHED_SECONDS)

    async def take(self, head: str) -> Ledger:
        """The ledger at this page. It is the caller's own to change."""
        if (ledger := self._kept.pop(head, None)) is not None:
            return ledger
        pages = [await self._values.load_record(Page, head)]
        while (terms := pages[-1].terms) is None:
            pages.append(await self._values.load_record(Page, pages[-1].parent or ""))
        ledger = Ledger(terms, head)
        for page in reversed(pages):
            for item in page.items:
                ledger.note(item)
        ledger.take_changes()
        return ledger

    async def save(self, ledger: Ledger, *, keep: bool) -> str:
        """The new head. With `keep`, the caller gives the ledger up, and the next `take` is spared the reading."""
        if (changes := ledger.take_changes()) or ledger.head is None:
            page = Page(parent=ledger.head, terms=None if ledger.head else ledger.terms, items=changes)
            ledger.head = await self._values.save_record(page)
        if keep:
            self._kept[ledger.head] = ledger
        return ledger.head

"""Reads and appends to a study's trials. They are a linked list of pages, so storage grows linearly."""

from collections.abc import Sequence

from cachetools import TTLCache

from ...schemas import limits
from ...schemas.study import Trial, TrialPage
from .values import Values

_CACHED_TRIALS = 3 * limits.TRIALS
_CACHE_SECONDS = 600


class TrialPages:
    """The trials in one store, with a cache of those of the studies that are running."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._cache: TTLCache[str, tuple[Trial, ...]] = TTLCache(_CACHED_TRIALS, _CACHE_SECONDS, getsizeof=len)

    async def load(self, head: str | None) -> tuple[Trial, ...]:
        """Return the trials up to this page, in order. This takes them out of the cache."""
        pages: list[TrialPage] = []
        while head is not None and head not in self._cache:
            pages.append(await self._values.load_record(TrialPage, head))
            head = pages[-1].parent
        return (*self._cache.pop(head or "", ()), *(trial for page in reversed(pages) for trial in page.trials))

    async def append(self, head: str | None, trials: Sequence[Trial]) -> str | None:
        """Store further trials, and return the new head."""
        return await self._values.save_record(TrialPage(parent=head, trials=tuple(trials))) if trials else head

    def keep(self, head: str | None, trials: Sequence[Trial]) -> None:
        """Cache all the trials up to this page, for the study's next step."""
        if head is not None:
            self._cache[head] = tuple(trials)

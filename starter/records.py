"""Building a run's record from a sighting and the journal."""

from typing import Any

from ..runtime.journal import Journal
from ..runtime.values import Values
from ..schemas.errors import UnavailableError
from ..schemas.journal import Entry
from ..schemas.record import RunRecord, Step
from ..schemas.usage import Usage
from ..schemas.values import Handle
from .sightings import Sighting


class RecordReader:
    """Reads one run, again and again. Each journal entry is loaded once."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._journal = Journal(values)
        self._steps: list[Step] = []
        self._usage = Usage()
        self._warnings: tuple[str, ...] = ()
        self._head: str | None = None

    async def record(self, sighting: Sighting, url: str | None, notice: str | None) -> RunRecord:
        summary, store = sighting.summary, self._values.store
        if summary.store not in ("", store.id):
            raise UnavailableError(
                f'the values of run "{sighting.listing.id}" are in another store (id {summary.store}) than '
                f"{store.folder} (id {store.id}); point CHAINWRIGHT_STORE at the folder that its workers use"
            )
        if summary.journal is not None:
            await self._catch_up(summary.journal)
        failure = summary.failure
        return RunRecord.model_construct(
            **dict(sighting.listing),
            url=url,
            task=sighting.task,
            notice=notice,
            output=await self._json(summary.output),
            output_type=summary.output.type if summary.output else None,
            error=failure.message if failure else None,
            error_kind=failure.kind if failure else None,
            steps=tuple(self._steps),
            prints=tuple(step.printed for step in self._steps if step.printed is not None),
            warnings=self._warnings,
            approvals=(),
            # A run that ends inside an attempt has made calls that no entry covers.
            usage=max(summary.usage, self._usage, key=lambda usage: usage.model_calls + usage.tool_calls),
        )

    async def _catch_up(self, head: str) -> None:
        for digest, entry in await self._journal.entries(head, after=self._head):
            if entry.task is None:
                # The walk reached the first entry, so this is a first reading, or a Reset has cut the journal back.
                self._steps, self._usage, self._warnings = [], Usage(), entry.warnings
            else:
                self._steps.append(await self._step(entry, entry.task))
                self._usage += entry.usage
            self._head = digest

    async def _step(self, entry: Entry, task: str) -> Step:
        return Step.model_construct(
            task=task,
            attempt=entry.attempt,
            failed=entry.error is not None,
            eval=await self._json(entry.eval),
            error=entry.error,
            printed=await self._json(entry.printed),
            input=await self._json(entry.input),
            output=await self._json(entry.output if entry.input and entry.error is None else None),
            seconds=entry.seconds,
            usage=entry.usage,
            ended_at=entry.at,
        )

    async def _json(self, handle: Handle | None) -> Any:
        return None if handle is None else (await self._values.load(handle)).as_json()

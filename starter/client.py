"""The public Python client. It is a thin facade over `runs/`, which the commands and the HTTP API use too."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from ..runtime.inputs import checked_event
from ..runtime.project import Project
from ..runtime.settings import load_settings
from ..schemas import limits
from ..schemas.asks import AnswerAction
from ..schemas.budget import Budget
from ..schemas.errors import RefusedError
from ..schemas.events import EventReceipt
from ..schemas.evidence import Evidence
from ..schemas.live import Reset, Token
from ..schemas.record import Ask, Receipt, RunListing, RunRecord
from ..schemas.simulation import MeasurementSource
from ..schemas.values import ValueType
from ..schemas.view import RunView, StepView
from .definitions import ChainSource
from .runs import asks
from .runs.attachments import FileSource
from .runs.events import send_event
from .runs.evidence import load_evidence
from .runs.fork import fork
from .runs.retry import retry
from .runs.search import run_filter
from .runs.show import show_run, show_step
from .runs.start import cancel, open_runs
from .runs.stream import stream


def find_project(folder: str | os.PathLike[str] | None) -> Project:
    """Return the project that this folder is in, by default the working directory's."""
    if folder is not None and not Path(folder).is_dir():
        raise RefusedError(f"the project folder {folder} does not exist")
    return Project.find(None if folder is None else Path(folder))


class Client:
    """Starts, follows, answers and stops a project's runs.

    `project` is a folder in the project, by default the working directory. The client uses the cluster in
    `TEMPORAL_ADDRESS`, or else starts the project's embedded server. It connects on first use, needs no closing, and
    belongs to one event loop. Warnings go to the `chainwright` logger.
    """

    def __init__(self, project: str | os.PathLike[str] | None = None) -> None:
        found = find_project(project)
        self._reader, self._starter = open_runs(found, load_settings(found))

    async def start(
        self,
        chain: ChainSource,
        input: Any = "",  # noqa: A002 - the chain format's own word
        *,
        input_type: ValueType | None = None,
        vars: Mapping[str, str] | None = None,  # noqa: A002
        id: str | None = None,  # noqa: A002
        strict: bool = False,
        continues: str | None = None,
        measurements: MeasurementSource | None = None,
        budget: Budget | None = None,
        labels: Mapping[str, str] | None = None,
        attach: Sequence[FileSource] = (),
    ) -> str:
        """Start a run and return its id.

        `chain` is a name in `workflows/`, a file, or the definition itself. The input's type follows its value unless
        `input_type` is given. With `continues`, an ended run's id, the input is the next message in its conversation,
        and its vars are kept. Starting again with the same `id` and input returns the same run; with other input it
        raises `RefusedError`. Errors in the chain or the policy raise `InvalidChainError`, as do warnings under
        `strict`. The limits of `budget` replace those in the settings. `runs` finds a run by its `labels`.
        `attach` lists PDFs, images and text files, each as a path or as a pair of its name and its bytes.

        For a simulation task, the input is an object that overrides its `inputs`, and `measurements` is a CSV file,
        or a `MeasurementFile` that also names its columns, units or span.
        """
        compiled = await self._starter.compile(chain, strict=strict)
        options = {"input_type": input_type, "vars": vars, "id": id, "budget": budget, "labels": labels}
        return await self._starter.start(
            compiled, input, continues=continues, attach=attach, measurements=measurements, **options
        )

    async def retry(self, run_id: str, *, budget: Budget | None = None, max_evaluations: int | None = None) -> None:
        """Resume a run that failed, was cancelled or reached its budget, or whose `map` collected errors.

        The run keeps its id, its pinned chain and all that succeeded. The limits of `budget` replace the run's, and
        count what it has used so far. Raises `RefusedError` if the run could only end in the same way again.
        A study keeps its trials, and `max_evaluations` raises its bound, also after it has completed.
        """
        await retry(self._reader, self._starter, run_id, budget or Budget(), max_evaluations)

    async def fork(
        self,
        run_id: str,
        start: str,
        *,
        chain: ChainSource | None = None,
        vars: Mapping[str, str] | None = None,  # noqa: A002
        id: str | None = None,  # noqa: A002
        budget: Budget | None = None,
    ) -> str:
        """Start a new run with the variables and counters that an ended one had before a visit, and return its id.

        `start` is `TASK` for the last visit to it, or `TASK:2` for the second. The chain is read again from its file,
        unless `chain` names another. `vars` override the old run's.
        """
        options = {"chain": chain, "variables": vars or {}, "new_id": id, "budget": budget}
        return await fork(self._reader, self._starter, run_id, start, **options)

    async def status(self, run_id: str) -> RunRecord:
        """Return the run's current record. This needs no worker."""
        return await self._reader.status(run_id)

    async def result(self, run_id: str) -> RunRecord:
        """Wait for the run to end and return its record. A failed run raises nothing, so check the `status`."""
        return await self._reader.result(run_id)

    def watch(self, run_id: str) -> AsyncIterator[RunRecord]:
        """Yield the run's record now and after each change, ending with the final one."""
        return self._reader.watch(run_id)

    def stream(self, run_id: str) -> AsyncIterator[RunRecord | Token | Reset]:
        """Yield what `watch` does, and between the records the text of the models' replies as it arrives.

        Append a `Token` to its `message`, and clear that on a `Reset`. Those of child workflows are included.
        """
        return stream(self._reader, run_id)

    async def cancel(self, run_id: str) -> None:
        """Request that an unfinished run stop and kill its call in flight. `result` waits until it has."""
        await cancel(self._reader, run_id)

    async def runs(
        self,
        *,
        limit: int = 20,
        labels: Mapping[str, str] | None = None,
        chain: str | None = None,
        status: str | None = None,
        since: datetime | timedelta | str | None = None,
        children: bool = False,
    ) -> list[RunListing]:
        """Return the runs that meet all the conditions given: unfinished ones, then the most recently ended.

        `since` is the earliest start, as a time or an age. Child workflows are left out unless `children` is set.
        """
        return list(await self._reader.recent(limit, run_filter(labels, chain, status, since, children=children)))

    async def show(self, run_id: str, *, first: int | None = None, limit: int = limits.STEPS_SHOWN) -> RunView:
        """Return the run's input and vars, and `limit` of its steps: from the one numbered `first`, or else the last.

        Long values are abridged. This needs no worker.
        """
        return await show_run(self._reader, run_id, first, limit)

    async def step(self, run_id: str, number: int) -> StepView:
        """Return one step in full, with each request as it was sent. Steps count from 1."""
        return await show_step(self._reader, run_id, number)

    async def approvals(self) -> list[Ask]:
        """Return the open asks of all runs, oldest first. This needs no worker."""
        return await asks.open_asks(self._reader)

    async def ask(self, ask_id: str) -> Ask:
        """Return one ask, open or closed."""
        return await asks.find_ask(self._reader, ask_id)

    async def answer(
        self, ask_id: str, action: AnswerAction, *, by: str = "", reason: str = "", value: Any = None, digest: str = ""
    ) -> Receipt:
        """Answer an ask, and return a receipt that says whether the answer took effect.

        `value` is the edit for `approve`, the answer for `answer`, or the result for `done`. With `digest`, the answer
        counts only if the ask still has exactly the content that was shown with that digest.
        """
        fields = {"action": action, "by": by, "reason": reason, "value": value, "digest": digest}
        return await asks.answer(self._reader, ask_id, fields)

    async def send_event(
        self,
        name: str,
        value: Any = None,
        *,
        key: str | int = "",
        run_id: str | None = None,
        id: str = "",  # noqa: A002
    ) -> EventReceipt:
        """Send an event to a `wait` with this name and key, and return a receipt that says what became of it.

        It goes to `run_id` or one of its child workflows, or else to any run, and is kept for 7 days if none waits yet.
        With an `id`, sending it again changes nothing. This needs no worker.
        """
        event = checked_event({"name": name, "key": key, "value": value, "id": id})
        return await send_event(self._reader, event, run_id)

    async def evidence(self, run_id: str) -> Evidence:
        """Return a simulation task's rounds or trials so far. For a chain or a sweep, `tasks` has every simulation."""
        return await load_evidence(self._reader, run_id)

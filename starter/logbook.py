"""Looking back over a project's runs, and running flagged inputs again."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ..compiler.kerf_lowering import TOOL_CHAIN
from ..runtime.project import Project
from ..runtime.settings import load_settings
from ..schemas.errors import RefusedError
from ..schemas.plan import Plan
from ..schemas.record import Status
from ..schemas.stored import Caller
from . import launching
from .launcher import Launcher, Prepared
from .link import Link
from .lookout import Lookout
from .past_runs import PREVIEW_CHARS, PastRun, PastRuns, kerf_logs, rerun_id
from .records import RecordReader
from .tally import Tally

_RERUNS_AT_ONCE = 8
_WAIT_SECONDS = 3

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class Flagged:
    run: PastRun
    rerun_id: str
    """It follows from the run's id, so a rerun that was interrupted is found again and not paid for twice."""


class Logbook:
    def __init__(self, project: Project, *, whole: bool = False) -> None:
        """`whole` is as for `PastRuns`."""
        self._project = project
        self._settings = settings = load_settings(project)
        self._lookout = Lookout(project, settings, Link(project, settings, _log.info))
        self._launcher = Launcher(project, settings, self._lookout)
        self._past = PastRuns(self._lookout, whole=whole)
        self._logs = project.root / "logs"

    async def latest(self, count: int, workflow: str | None) -> list[PastRun]:
        ours: list[PastRun] = []
        async with aclosing(self._past.ended(workflow)) as runs:
            while len(ours) < count and (run := await anext(runs, None)):
                ours.append(run)
        found = [*ours, *islice(kerf_logs(self._logs, workflow), count)]
        return sorted(found, key=lambda run: run.ended, reverse=True)[:count]

    async def stats(self, workflow: str | None) -> dict[str, Any]:
        tally = Tally()
        for run in kerf_logs(self._logs, workflow):
            tally.add(run)
        async for run in self._past.ended(workflow):
            tally.add(run)
        return tally.as_json()

    async def flagged(self, workflow: str | None) -> list[Flagged]:
        """The flagged results that no rerun has replaced, oldest first."""
        runs = [run for run in kerf_logs(self._logs, workflow) if run.flagged]
        reruns: dict[str, Status] = {}
        async for listing, summary in self._past.listed():
            if listing.id.startswith("rerun-"):
                reruns[listing.id] = listing.status
            wanted = listing.status is Status.COMPLETED and workflow in (None, listing.chain)
            if wanted and (run := await self._past.read(listing, summary)) and run.flagged:
                runs.append(run)
        found = []
        for run in sorted(runs, key=lambda run: run.ended):
            rerun = rerun_id(run.id)
            while reruns.get(rerun) in (Status.FAILED, Status.CANCELLED, Status.BLOCKED):
                rerun = rerun_id(rerun)
            if reruns.get(rerun) is not Status.COMPLETED:
                found.append(Flagged(run, rerun))
        return found

    async def rerun(self, flagged: list[Flagged], tell: Callable[[dict[str, Any]], None]) -> None:
        """Run each input through its workflow as that is now, and tell of each as it ends."""
        waiting = iter(flagged)
        prepared: dict[str, Prepared] = {}

        async def work() -> None:
            for each in waiting:
                try:
                    if (name := each.run.workflow) not in prepared:
                        prepared[name] = await self._prepare(name)
                    tell({"id": each.run.id, **await self._rerun(each, prepared[name])})
                except RefusedError as error:
                    tell({"id": each.run.id, "rerun": None, "result": {"error": str(error)}})

        await asyncio.gather(*(work() for _ in range(_RERUNS_AT_ONCE)))

    async def _prepare(self, name: str) -> Prepared:
        # The name is a log file's, so it may not lead out of `workflows/`.
        if (file := self._project.definition(name)) is None:
            raise self._project.no_definition(name)
        return await self._launcher.prepare(file)

    async def _rerun(self, flagged: Flagged, prepared: Prepared) -> dict[str, Any]:
        run, plan = flagged.run, prepared.definition
        if run.input is not None:
            given = (await self._lookout.values.load(run.input)).as_json()
        elif isinstance(preview := run.log.get("input_preview"), str) and len(preview) < PREVIEW_CHARS:
            given = preview
        elif "preprocessed" in run.log and isinstance(plan, Plan) and plan.origin == "kerf" and len(plan.tasks) > 1:
            # kerf logs only the start of an input, but all that the model was given.
            tasks = tuple(task for task in plan.tasks if task.id != TOOL_CHAIN)
            given, prepared = (
                run.log["preprocessed"],
                replace(prepared, definition=plan.model_copy(update={"tasks": tasks})),
            )
        else:
            raise RefusedError("its log has only the start of the input; give the whole to `chainwright run`")
        caller = Caller(principal=launching.own_name(), scope=run.scope or self._settings.network_scope)
        await self._launcher.start(prepared, given, id=flagged.rerun_id, caller=caller)
        async for _, record in self._lookout.follow(flagged.rerun_id, RecordReader(), _WAIT_SECONDS):
            if record.status.finished:
                failure = {"error": record.error or "the run was cancelled"}
                return {"rerun": record.id, "result": record.output if record.status is Status.COMPLETED else failure}
            if record.notice:
                _log.warning("run %s: %s", record.id, record.notice)
        raise AssertionError("unreachable")

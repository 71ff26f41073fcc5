"""Looking back over a project's runs, and running flagged inputs again."""

import asyncio
import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ...compiler.kerf import TOOL_CHAIN
from ...runtime.project import Project
from ...runtime.settings import load_settings
from ...schemas.budget import Usage
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan
from ...schemas.record import Status
from ...schemas.stored import Caller
from . import checks
from .history import PREVIEW_CHARS, PastRun, PastRunReader, kerf_logs, rerun_id
from .start import CompiledDefinition, open_runs

_RERUNS_AT_ONCE = 8
_WAIT_SECONDS = 3

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class Flagged:
    run: PastRun
    rerun_id: str
    """It follows from the run's id, so a rerun that was interrupted is found again and not paid for twice."""


class RunLog:
    def __init__(self, project: Project, *, whole: bool = False) -> None:
        """`whole` is as for `PastRuns`."""
        self._project = project
        self._settings = settings = load_settings(project)
        self._reader, self._starter = open_runs(project, settings)
        self._past = PastRunReader(self._reader, whole=whole)
        self._logs = project.root / "logs"

    async def latest(self, count: int, workflow: str | None) -> list[PastRun]:
        ours: list[PastRun] = []
        async with aclosing(self._past.ended(workflow)) as runs:
            while len(ours) < count and (run := await anext(runs, None)):
                ours.append(run)
        found = [*ours, *islice(kerf_logs(self._logs, workflow), count)]
        return sorted(found, key=lambda run: run.ended, reverse=True)[:count]

    async def stats(self, workflow: str | None) -> dict[str, Any]:
        tally = RunStats()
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
        compiled: dict[str, CompiledDefinition] = {}

        async def work() -> None:
            for each in waiting:
                try:
                    if (name := each.run.workflow) not in compiled:
                        compiled[name] = await self._prepare(name)
                    tell({"id": each.run.id, **await self._rerun(each, compiled[name])})
                except RefusedError as error:
                    tell({"id": each.run.id, "rerun": None, "result": {"error": str(error)}})

        await asyncio.gather(*(work() for _ in range(_RERUNS_AT_ONCE)))

    async def _prepare(self, name: str) -> CompiledDefinition:
        # The name is a log file's, so it may not lead out of `workflows/`.
        if (file := self._project.definition(name)) is None:
            raise self._project.definition_not_found(name)
        return await self._starter.compile(file)

    async def _rerun(self, flagged: Flagged, compiled: CompiledDefinition) -> dict[str, Any]:
        run, plan = flagged.run, compiled.definition
        if run.input is not None:
            given = (await self._reader.values.load(run.input)).as_json()
        elif isinstance(preview := run.log.get("input_preview"), str) and len(preview) < PREVIEW_CHARS:
            given = preview
        elif "preprocessed" in run.log and isinstance(plan, Plan) and plan.origin == "kerf" and len(plan.tasks) > 1:
            # kerf logs only the start of an input, but all that the model was given.
            tasks = tuple(task for task in plan.tasks if task.id != TOOL_CHAIN)
            given, compiled = (
                run.log["preprocessed"],
                replace(compiled, definition=plan.model_copy(update={"tasks": tasks})),
            )
        else:
            raise RefusedError("its log has only the start of the input; give the whole to `chainwright run`")
        caller = Caller(principal=checks.os_user_name(), scope=run.scope or self._settings.network_scope)
        await self._starter.start(compiled, given, id=flagged.rerun_id, caller=caller)
        record = await self._reader.result(flagged.rerun_id)
        failure = {"error": record.error or "the run was cancelled"}
        return {"rerun": record.id, "result": record.output if record.status is Status.COMPLETED else failure}


_COSTLIEST = 5


class RunStats:
    def __init__(self) -> None:
        self._runs: Counter[str] = Counter()
        self._with_model = self._fallbacks = self._errors = 0
        self._paying: Counter[str] = Counter()
        self._usage: defaultdict[str, Usage] = defaultdict(Usage)
        self._steps: defaultdict[str, defaultdict[str, Usage]] = defaultdict(lambda: defaultdict(Usage))
        self._costliest: list[dict[str, Any]] = []

    def add(self, run: PastRun) -> None:
        self._runs[run.workflow] += 1
        self._with_model += bool(run.log.get("task_type") or run.usage.model_calls)
        self._fallbacks += bool(run.log.get("fallback_triggered"))
        self._errors += run.failed
        if not run.usage.model_calls:
            return
        self._paying[run.workflow] += 1
        self._usage[run.workflow] += run.usage
        for step, usage in run.steps.items():
            self._steps[run.workflow][step] += usage
        self._costliest.append({"id": run.id, **_spent(run.usage)})
        self._costliest = heapq.nlargest(_COSTLIEST, self._costliest, key=lambda each: (each["cost"], each["tokens"]))

    def as_json(self) -> dict[str, Any]:
        """kerf's keys, and `usage` if one of our runs called a model: kerf's logs do not say what a run spent."""
        total = self._runs.total()
        if not total:
            return {"total_runs": 0}
        counts = {
            "total_runs": total,
            "workflows": dict(self._runs.most_common()),
            "llm_runs": self._with_model,
            "tool_only_runs": total - self._with_model,
            "fallback_triggered": self._fallbacks,
            "fallback_rate": round(self._fallbacks / total, 3),
            "error_count": self._errors,
            "success_rate": round((total - self._errors) / total, 3),
        }
        if not self._paying:
            return counts
        workflows = {
            name: {
                "runs": runs,
                **_spent(self._usage[name]),
                "steps": {step: _spent(usage) for step, usage in self._steps[name].items()},
            }
            for name, runs in self._paying.most_common()
        }
        whole = {"runs": self._paying.total(), **_spent(sum(self._usage.values(), Usage()))}
        return {**counts, "usage": {**whole, "workflows": workflows, "costliest_runs": self._costliest}}


def _spent(usage: Usage) -> dict[str, Any]:
    counts = usage.model_dump(include={"model_calls", "input_tokens", "output_tokens", "cost", "unpriced_calls"})
    return {**counts, "tokens": usage.tokens}

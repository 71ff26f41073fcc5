"""`logs`, `stats` and `flagged`: listing and counting ended runs, and rerunning flagged inputs."""

import asyncio
import heapq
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

_MAX_CONCURRENT_RERUNS = 8
_COSTLIEST_SHOWN = 5


@dataclass(frozen=True)
class FlaggedRun:
    """A result that a kerf workflow flagged for review, and the id that its next rerun will have."""

    run: PastRun
    rerun_id: str


class RunLog:
    """A project's ended runs, together with kerf's log files. `full_results` is as for `PastRunReader`."""

    def __init__(self, project: Project, *, full_results: bool = False) -> None:
        self._project = project
        self._settings = settings = load_settings(project)
        self._reader, self._starter = open_runs(project, settings)
        self._past = PastRunReader(self._reader, full_results=full_results)
        self._logs = project.root / "logs"

    async def latest(self, count: int, workflow: str | None) -> list[PastRun]:
        """Return the last `count` runs to end, newest first."""
        ours: list[PastRun] = []
        async with aclosing(self._past.ended(workflow)) as runs:
            while len(ours) < count and (run := await anext(runs, None)):
                ours.append(run)
        found = [*ours, *islice(kerf_logs(self._logs, workflow), count)]
        return sorted(found, key=lambda run: run.ended, reverse=True)[:count]

    async def stats(self, workflow: str | None) -> dict[str, Any]:
        stats = RunStats()
        for run in kerf_logs(self._logs, workflow):
            stats.add(run)
        async for run in self._past.ended(workflow):
            stats.add(run)
        return stats.as_json()

    async def flagged(self, workflow: str | None) -> list[FlaggedRun]:
        """Return the flagged results that no rerun has replaced, oldest first."""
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
                found.append(FlaggedRun(run, rerun))
        return found

    async def rerun(self, flagged: list[FlaggedRun], report: Callable[[dict[str, Any]], None]) -> None:
        """Run each input through the current version of its workflow, and report each result as it arrives."""
        waiting = iter(flagged)
        compiled: dict[str, CompiledDefinition] = {}

        async def work() -> None:
            for each in waiting:
                try:
                    if (name := each.run.workflow) not in compiled:
                        compiled[name] = await self._compile(name)
                    report({"id": each.run.id, **await self._rerun(each, compiled[name])})
                except RefusedError as error:
                    report({"id": each.run.id, "rerun": None, "result": {"error": str(error)}})

        await asyncio.gather(*(work() for _ in range(_MAX_CONCURRENT_RERUNS)))

    async def _compile(self, name: str) -> CompiledDefinition:
        # The name may come from a log file, so it is never used as a path.
        if (file := self._project.definition(name)) is None:
            raise self._project.definition_not_found(name)
        return await self._starter.compile(file)

    async def _rerun(self, flagged: FlaggedRun, compiled: CompiledDefinition) -> dict[str, Any]:
        run, plan = flagged.run, compiled.definition
        if run.input is not None:
            value = (await self._reader.values.load(run.input)).as_json()
        elif isinstance(preview := run.log.get("input_preview"), str) and len(preview) < PREVIEW_CHARS:
            value = preview
        elif "preprocessed" in run.log and isinstance(plan, Plan) and plan.origin == "kerf" and len(plan.tasks) > 1:
            # kerf logs only the start of an input, but all of the preprocessed text, so skip the preprocessing.
            tasks = tuple(task for task in plan.tasks if task.id != TOOL_CHAIN)
            value, compiled = run.log["preprocessed"], replace(compiled, definition=plan.replace(tasks=tasks))
        else:
            raise RefusedError("its log has only the start of the input; give the whole to `chainwright run`")
        caller = Caller(principal=checks.os_user_name(), scope=run.scope or self._settings.network_scope)
        await self._starter.start(compiled, value, id=flagged.rerun_id, caller=caller, labels=run.labels)
        record = await self._reader.result(flagged.rerun_id)
        failure = {"error": record.error or "the run was cancelled"}
        return {"rerun": record.id, "result": record.output if record.status is Status.COMPLETED else failure}


class RunStats:
    """Accumulates kerf's counts, and the tokens and cost of model calls."""

    def __init__(self) -> None:
        self._runs: Counter[str] = Counter()
        self._with_model = self._fallbacks = self._errors = 0
        self._runs_with_usage: Counter[str] = Counter()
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
        self._runs_with_usage[run.workflow] += 1
        self._usage[run.workflow] += run.usage
        for step, usage in run.steps.items():
            self._steps[run.workflow][step] += usage
        self._costliest.append({"id": run.id, **_usage_json(run.usage)})
        self._costliest = heapq.nlargest(
            _COSTLIEST_SHOWN, self._costliest, key=lambda each: (each["cost"], each["tokens"])
        )

    def as_json(self) -> dict[str, Any]:
        """Return kerf's keys, plus `usage` if one of our runs called a model. kerf's own logs have no usage."""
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
        if not self._runs_with_usage:
            return counts
        workflows = {
            name: {
                "runs": runs,
                **_usage_json(self._usage[name]),
                "steps": {step: _usage_json(usage) for step, usage in self._steps[name].items()},
            }
            for name, runs in self._runs_with_usage.most_common()
        }
        overall = {"runs": self._runs_with_usage.total(), **_usage_json(sum(self._usage.values(), Usage()))}
        return {**counts, "usage": {**overall, "workflows": workflows, "costliest_runs": self._costliest}}


def _usage_json(usage: Usage) -> dict[str, Any]:
    counts = usage.model_dump(include={"model_calls", "input_tokens", "output_tokens", "cost", "unpriced_calls"})
    return {**counts, "tokens": usage.tokens}

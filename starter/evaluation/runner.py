"""Runs each case on every variant and through the judge, as the lines of one batch with one budget.

A case is finished on all variants before the next takes its place, so a spent budget leaves few cases half done.
"""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from ...compiler.suites import format_value
from ...runtime.project import Project
from ...runtime.settings import load_settings
from ...schemas.budget import Budget, Usage
from ...schemas.errors import RefusedError
from ...schemas.record import RunRecord, Status
from ..batch.results import LineResult
from ..batch.rows import InputLine
from ..batch.runner import BatchBudget, BatchRunner, BatchTotals
from ..batch.runs import LineIds
from ..runs.checks import require_model
from ..runs.history import gave_up
from .cases import Case, has_matcher
from .results import CaseResult, case_json, variant_json
from .runs import CaseRuns
from .variants import Variant


class _Batch(NamedTuple):
    """The runs of one variant, or of the judge."""

    project: Project
    variant: Variant
    runner: BatchRunner

    def assign_id(self, line: int, given: Any) -> tuple[InputLine, str | None]:
        return self.runner.assign_id(InputLine(line, given), *self.variant.attached_files(self.project, given))

    @property
    def usage(self) -> Usage:
        return self.runner.totals.usage


class Evaluation(ExitStack):
    """Scores cases on variants. With `resume`, it reuses the runs that an earlier invocation with this id made."""

    def __init__(
        self,
        project: Project,
        batch_id: str,
        variants: Sequence[Variant],
        judge: Variant | None,
        *,
        budget: Budget,
        concurrency: int,
        resume: bool,
        on_poll: Callable[[str, RunRecord], None],
    ) -> None:
        super().__init__()
        self.budget, self.progress = BatchBudget(budget, concurrency), BatchTotals()
        self._variants, self._concurrency = variants, concurrency
        settings = load_settings(project)

        def open_batch(variant: Variant, role: str) -> _Batch:
            runs, plan = CaseRuns(project, variant.config), variant.plan
            # Otherwise the judge or a later variant would be refused only after the first had been paid for.
            priced = budget if runs.reader.connection.embedded else Budget()
            for each in (plan, *plan.callees.values()):
                require_model(
                    each, variant.config.vars, settings.model_copy(update={"model": variant.config.model}), priced
                )
            ids = self.enter_context(closing(LineIds(batch_id, [role, variant.fingerprint(project, settings)])))
            runner = BatchRunner(
                runs,
                ids,
                budget=self.budget,
                concurrency=concurrency,
                resume=resume,
                keep_inputs=False,
                on_poll=on_poll,
            )
            return _Batch(project, variant, runner)

        self._batches = [open_batch(variant, "variant") for variant in variants]
        self._judge = judge and open_batch(judge, "judge")

    @property
    def has_started(self) -> bool:
        return self._batches[0].runner.totals.any_started

    async def run(self, cases: Sequence[Case], file: str) -> dict[str, Any]:
        """Return the results as JSON data. An input that a variant does not take is refused before any run."""
        lines = [[batch.assign_id(case.line, case.input) for batch in self._batches] for case in cases]
        if unfit := next((row for each in lines for row, _ in each if row.error), None):
            raise RefusedError(f"{file}:{unfit.line}: {unfit.error}")
        for batch in filter(None, (*self._batches, self._judge)):
            await batch.runner.count_earlier_usage()
        results: list[list[CaseResult]] = [[] for _ in cases]
        waiting = zip(cases, lines, results, strict=True)

        async def work() -> None:
            for case, rows, scored in waiting:
                verdicts: dict[str, LineResult] = {}
                for batch, row in zip(self._batches, rows, strict=True):
                    scored.append(await self._score(case, batch.variant, await batch.runner.result(*row), verdicts))
                self.progress.completed += 1

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._concurrency):
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        judge, by_variant = self._judge, zip(self._batches, zip(*results, strict=True), strict=True)
        return {
            "variants": [variant_json(batch.variant, scored, batch.usage) for batch, scored in by_variant],
            "judge": judge and {"workflow": judge.variant.workflow, "usage": judge.usage.model_dump()},
            "cases": [case_json(case, self._variants, scored) for case, scored in zip(cases, results, strict=True)],
        }

    async def _score(
        self, case: Case, variant: Variant, ran: LineResult, verdicts: dict[str, LineResult]
    ) -> CaseResult:
        """Score one run. `verdicts` has the case's judged outputs, so that equal outputs get the same verdict."""
        if ran.status != Status.COMPLETED:
            outcome = "over_budget" if ran.over_budget else "blocked" if ran.status == Status.BLOCKED else "error"
            return CaseResult(outcome, ran.error, ran)
        if variant.plan.origin == "kerf" and gave_up(ran.output):
            return CaseResult("error", f"it ended in its fallback: {format_value(ran.output)}", ran)
        if (self._judge is None or has_matcher(case.expect)) and (mismatch := case.mismatch(ran.output)):
            return CaseResult("failed", mismatch, ran)
        if self._judge is None:
            return CaseResult("passed", None, ran)
        if (key := json.dumps(ran.output)) not in verdicts:
            given = {**case.others, "input": case.input, "expect": case.expect, "output": ran.output}
            verdicts[key] = await self._judge.runner.result(*self._judge.assign_id(case.line, given))
        return _judged(ran, verdicts[key])


def _judged(ran: LineResult, judged: LineResult) -> CaseResult:
    if judged.status != Status.COMPLETED:
        outcome = "over_budget" if judged.over_budget else "unjudged"
        return CaseResult(outcome, f"the judge did not complete: {judged.error}", ran, judged.run)
    verdict: dict[str, Any] = judged.output if isinstance(judged.output, dict) else {"pass": judged.output}
    if not isinstance(verdict.get("pass"), bool):
        problem = f'the judge gave {format_value(judged.output)}, and not true, false or {{"pass": true or false}}'
        return CaseResult("unjudged", problem, ran, judged.run)
    reason = f"the judge says: {verdict.get('reason') or json.dumps(verdict['pass'])}"
    return CaseResult("passed" if verdict["pass"] else "failed", reason, ran, judged.run)

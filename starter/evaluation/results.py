"""The result of one case, and the sums that `eval --json` prints."""

import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from ...schemas.budget import Usage
from ..batch.results import LineResult, with_others
from .cases import Case
from .variants import Variant

Outcome = Literal["passed", "failed", "error", "blocked", "over_budget", "unjudged"]
"""Only the first two say something about the output. The others count against the pass rate, and are shown apart."""


class CaseResult(NamedTuple):
    """How one variant did on one case."""

    outcome: Outcome
    reason: str | None
    ran: LineResult
    judge_run: str | None = None


def variant_json(variant: Variant, results: Sequence[CaseResult], usage: Usage) -> dict[str, Any]:
    """Return a variant's counts, its pass rate with a 95% Wilson interval, and its usage and time."""
    # SciPy is slow to import, and a refused command does not need it.
    from scipy.stats import binomtest

    counts = {outcome: sum(each.outcome == outcome for each in results) for outcome in get_args(Outcome)}
    low, high = binomtest(counts["passed"], len(results)).proportion_ci(method="wilson")
    seconds = [each.ran.seconds for each in results if each.ran.error is None and each.ran.seconds is not None]
    return {
        "name": variant.name,
        "workflow": variant.workflow,
        "models": sorted({each.ran.model for each in results if each.ran.model}),
        "cases": len(results),
        **counts,
        "pass_rate": counts["passed"] / len(results),
        "interval": [float(low), float(high)],
        "usage": usage.model_dump(),
        "median_seconds": round(statistics.median(seconds), 3) if seconds else None,
    }


def case_json(case: Case, variants: Sequence[Variant], results: Sequence[CaseResult]) -> dict[str, Any]:
    """Return a case with its results. It differs if it passed on one variant and failed on another."""
    fields = {
        "line": case.line,
        "input": case.input,
        "expect": case.expect,
        "differs": {"passed", "failed"} <= {each.outcome for each in results},
        "results": [
            {
                "variant": variant.name,
                "outcome": each.outcome,
                "reason": each.reason,
                "output": each.ran.output,
                "run": each.ran.run,
                "judge_run": each.judge_run,
                "warnings": each.ran.warnings,
            }
            for variant, each in zip(variants, results, strict=True)
        ],
    }
    return with_others(fields, case.others)

"""What `stats` adds up: kerf's counts, and what was spent on models."""

import heapq
from collections import Counter, defaultdict
from typing import Any

from ..schemas.budget import Usage
from .past_runs import PastRun

_COSTLIEST = 5


class Tally:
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

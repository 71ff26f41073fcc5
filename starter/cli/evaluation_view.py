"""Prints an evaluation for people, from the data that `eval --json` prints."""

from collections.abc import Sequence
from typing import Any

from ...compiler.suites import format_value
from ...schemas.budget import Usage, format_amount
from .terminal import one_line, say, show, show_table

_CASES_SHOWN = 10
_NOT_SCORED = {"error": "in error", "blocked": "blocked", "over_budget": "over budget", "unjudged": "not judged"}


def show_evaluation(report: dict[str, Any]) -> None:
    """Print the cases that did not pass everywhere, and then a row for each variant."""
    warnings = (text for case in report["cases"] for each in case["results"] for text in each["warnings"])
    for text in list(dict.fromkeys(warnings))[:_CASES_SHOWN]:
        say(f"warning: {one_line(text, 300)}")
    sections: dict[str, list[dict[str, Any]]] = {"Failed": [], "Not scored": [], "Cases that differ": []}
    for case in report["cases"]:
        outcomes = {each["outcome"] for each in case["results"]}
        if outcomes != {"passed"}:
            title = "Cases that differ" if case["differs"] else "Failed" if outcomes == {"failed"} else "Not scored"
            sections[title].append(case)
    for title, cases in sections.items():
        if cases:
            _show_cases(title, cases)
    heading = ("WORKFLOW", "PASSED", "RATE", "95% INTERVAL", "COST", "TOKENS", "MEDIAN TIME", "NOT SCORED")
    rows = [heading, *map(_variant_row, report["variants"])]
    if judge := report["judge"]:
        rows.append((f"{judge['workflow']} (judge)", "", "", "", *_cost_and_tokens(judge["usage"]), "", ""))
    show_table(rows)


def _show_cases(title: str, cases: Sequence[dict[str, Any]]) -> None:
    show(f"{title} ({len(cases):,})")
    for case in cases[:_CASES_SHOWN]:
        name = "".join(f" ({value})" for key, value in case.items() if key.casefold() == "id" and value != "")
        show("  " + one_line(f"line {case['line']}{name}: {format_value(case['input'])}"))
        for each in case["results"]:
            reason = f": {each['reason']}" if each["reason"] else ""
            show(
                "    "
                + one_line(f"{each['variant']}: {_NOT_SCORED.get(each['outcome'], each['outcome'])}{reason}", 400)
            )
    if len(cases) > _CASES_SHOWN:
        show(f"  … and {len(cases) - _CASES_SHOWN:,} more, which --json lists")
    show("")


def _variant_row(variant: dict[str, Any]) -> tuple[str, ...]:
    (low, high), seconds = variant["interval"], variant["median_seconds"]
    return (
        variant["name"],
        f"{variant['passed']:,} of {variant['cases']:,}",
        f"{variant['pass_rate']:.1%}",
        f"{low:.0%} to {high:.0%}",
        *_cost_and_tokens(variant["usage"]),
        "" if seconds is None else f"{seconds:.1f} s",
        ", ".join(f"{variant[key]:,} {words}" for key, words in _NOT_SCORED.items() if variant[key]),
    )


def _cost_and_tokens(data: dict[str, Any]) -> tuple[str, str]:
    usage = Usage(**data)
    return "unknown" if usage.unpriced_calls else format_amount("cost", usage.cost), f"{usage.tokens:,}"

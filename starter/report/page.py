"""Renders evidence as one self-contained HTML page."""

import json
from datetime import UTC, datetime
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from ...schemas.evidence import Evidence
from ...schemas.record import Status
from ...schemas.simulation import Result
from ...schemas.text import escape_controls
from . import answers, tables
from .numbers import format_value
from .plots import DRAWN_BY, Plot, error_plot, series_plots
from .study_plots import study_plots, sweep_plots


def render(evidence: Evidence) -> str:
    """Return the page. The same evidence always gives the same page, which `report --check` relies on."""
    runs = [run for task in evidence.tasks for run in (task, *reversed(task.chains))]
    approvals = list({ask.id: ask for run in runs for ask in run.approvals}.values())
    return _template().render(
        evidence=evidence,
        approvals=sorted(approvals, key=lambda ask: ask.opened_at.timestamp()) if evidence.adapter else approvals,
        missing=list(dict.fromkeys(run for task in evidence.tasks for each in task.chains for run in each.missing)),
        drawn_by=DRAWN_BY,
        # With no "<" in it, nothing can end the element that holds it.
        data=Markup(json.dumps(evidence.model_dump(mode="json"), separators=(",", ":")).replace("<", "\\u003c")),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0], "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape_controls(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(value=format_value, brief=_format_number, moment=_format_time)
    environment.tests.update(final=lambda status: Status(status).finished)
    functions: dict[str, Any] = {"answers": answers, "tables": tables, "changed_inputs": _changed_inputs}
    functions |= {"round_plots": _round_plots, "study_plots": study_plots, "sweep_plots": sweep_plots}
    environment.globals.update(functions)
    return environment.get_template("page.html")


def _round_plots(evidence: Evidence) -> list[Plot]:
    # The first release also plotted the error of a single round.
    compares = len(evidence.results) > 1 or evidence.adapter is None
    errors = error_plot(evidence.results, evidence.tolerance) if compares else None
    return [*(series_plots(evidence.shown, evidence.results) if evidence.shown else ()), *([errors] if errors else ())]


def _changed_inputs(evidence: Evidence) -> list[tuple[Result, list[tuple[str, Any, Any]]]]:
    """Return each round, with the name, the old value and the new value of each input that it changed."""
    earlier = [evidence.envelope.get("inputs", {}), *(result.inputs for result in evidence.results)]
    return [
        (result, [(name, before.get(name), now) for name, now in result.inputs.items() if before.get(name) != now])
        for before, result in zip(earlier, evidence.results, strict=False)
    ]


def _format_number(number: float | None) -> str:
    return "—" if number is None else f"{number:.3g}"


def _format_time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%d %H:%M:%S}"

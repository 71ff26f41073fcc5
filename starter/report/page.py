"""The evidence as one HTML page that needs nothing else. The same evidence always gives the same page."""

import json
from datetime import UTC, datetime
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from ...schemas.evidence import Evidence
from ...schemas.simulation import Result
from ...schemas.text import clip, escape_controls
from .plots import DRAWN_BY, errors_by_round, trajectories

_VALUE_CHARS = 300


def render(evidence: Evidence) -> str:
    results = evidence.results
    reported = next((result for result in results if result.id == evidence.reported), None)
    shown = reported or (results[-1] if results else None)
    plots = trajectories(shown, results) if shown else []
    errors = errors_by_round(results, evidence.tolerance)
    earlier = [evidence.envelope.get("inputs", {}), *(result.inputs for result in results)]
    approvals = [ask for each in (evidence, *reversed(evidence.chains)) for ask in each.approvals]
    return _template().render(
        evidence=evidence,
        task=evidence.envelope,
        shown=shown,
        approvals=approvals,
        refused=[ask for ask in approvals if ask.outcome in ("rejected", "expired")],
        rounds=[(result, _changes(before, result)) for before, result in zip(earlier, results, strict=False)],
        plots=[*plots, *([errors] if errors else [])],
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
    environment.filters.update(value=_value, brief=_brief, moment=_moment)
    return environment.get_template("page.html")


def _changes(before: dict[str, Any], result: Result) -> list[tuple[str, Any, Any]]:
    return [(name, before.get(name), value) for name, value in result.inputs.items() if before.get(name) != value]


def _value(value: Any) -> str:
    match value:
        case None:
            return "none"
        case float():
            return f"{value:.10g}"
        case str():
            return clip(value, _VALUE_CHARS)
        case list() if len(value) > 8:
            return f"[{', '.join(map(_value, value[:3]))}, …] ({len(value):,} entries)"
        case list():
            return clip(f"[{', '.join(map(_value, value))}]", _VALUE_CHARS)
        case _:
            return clip(json.dumps(value, ensure_ascii=False), _VALUE_CHARS)


def _brief(number: float | None) -> str:
    return "—" if number is None else f"{number:.3g}"


def _moment(moment: datetime) -> str:
    return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%d %H:%M:%S}"

"""Renders evidence as one self-contained HTML page.

Each plot is a separate SVG image, in which a browser runs no script and loads nothing.
"""

import base64
import io
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from ...compiler.findings import printable, shortened
from ...schemas.evidence import Evidence
from ...schemas.simulation import Result, Series
from ...schemas.text import clip, escape_controls

_VALUE_CHARS = 300
_DRAWN_BY = f"matplotlib {matplotlib.__version__}"
_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.edgecolor": "#6b7480",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "chainwright",
    "text.parse_math": False,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_GREY = "#b4bcc6"
_LEGEND_ENTRIES = 10
# Near the ends of the floating-point range, matplotlib overflows as it lays out an axis.
_LARGEST = 1e100


@dataclass(frozen=True)
class _Plot:
    """An image with its caption."""

    caption: str
    source: str
    """A `data:` URL."""


def render(evidence: Evidence) -> str:
    """Return the page. The same evidence always gives the same page, which `report --check` relies on."""
    results = evidence.results
    reported = next((result for result in results if result.id == evidence.reported), None)
    shown = reported or (results[-1] if results else None)
    plots = _series_plots(shown, results) if shown else []
    errors = _error_plot(results, evidence.tolerance)
    earlier = [evidence.envelope.get("inputs", {}), *(result.inputs for result in results)]
    approvals = [ask for each in (evidence, *reversed(evidence.chains)) for ask in each.approvals]
    return _template().render(
        evidence=evidence,
        task=evidence.envelope,
        shown=shown,
        approvals=approvals,
        refused=[ask for ask in approvals if ask.outcome in ("rejected", "expired")],
        rounds=[(result, _changed_inputs(before, result)) for before, result in zip(earlier, results, strict=False)],
        plots=[*plots, *([errors] if errors else [])],
        drawn_by=_DRAWN_BY,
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
    environment.filters.update(value=_format_value, brief=_format_number, moment=_format_time)
    return environment.get_template("page.html")


def _changed_inputs(before: dict[str, Any], result: Result) -> list[tuple[str, Any, Any]]:
    return [(name, before.get(name), value) for name, value in result.inputs.items() if before.get(name) != value]


def _format_value(value: Any) -> str:
    match value:
        case None:
            return "none"
        case float():
            return f"{value:.10g}"
        case str():
            return clip(value, _VALUE_CHARS)
        case list() if len(value) > 8:
            return f"[{', '.join(map(_format_value, value[:3]))}, …] ({len(value):,} entries)"
        case list():
            return clip(f"[{', '.join(map(_format_value, value))}]", _VALUE_CHARS)
        case _:
            return clip(json.dumps(value, ensure_ascii=False), _VALUE_CHARS)


def _format_number(number: float | None) -> str:
    return "—" if number is None else f"{number:.3g}"


def _format_time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%d %H:%M:%S}"


def _series_plots(shown: Result, results: Sequence[Result]) -> list[_Plot]:
    """Plot the series of one round, over those of the other verified rounds in grey."""
    own = _series(shown)
    others = [each for result in results if result.level for each in result.experiment.series if each not in own]
    plots = []
    for labels in dict.fromkeys((each.x_label, each.y_label) for each in own):
        with _new_axes(*labels) as axes:
            background = [each for each in others if (each.x_label, each.y_label) == labels]
            for number, each in enumerate(background):
                axes.plot(*_points(each), color=_GREY, linewidth=1, label="" if number else " other rounds")
            for number, each in enumerate(each for each in own if (each.x_label, each.y_label) == labels):
                line = "none" if each.points else "solid" if each in shown.experiment.series else "dashed"
                marker = "o" if each.points or len(each.x) <= 30 else None
                # Without the space, matplotlib would leave a name that begins with an underscore out of the legend.
                label, colour = f" {_label(each.name, 28)}", _COLOURS[number % len(_COLOURS)]
                axes.plot(*_points(each), color=colour, linestyle=line, marker=marker, markersize=3, label=label)
            plots.append(_Plot(f"{labels[1]} against {labels[0]}, round {shown.round}", _data_url(axes)))
    return plots


def _error_plot(results: Sequence[Result], tolerance: float | None) -> _Plot | None:
    """Plot each round's error against the tolerance, unless there is nothing to compare."""
    errors = {result.round: result.error for result in results if result.error is not None}
    if not errors or (len(results) == 1 and tolerance is None):
        return None
    drawn = {number: error for number, error in errors.items() if _fits_log_scale(error)}
    with _new_axes("round", "error") as axes:
        line = tolerance if tolerance is not None and _fits_log_scale(tolerance) else None
        levels = [*drawn.values(), *([line] if line else [])] or [1]
        axes.set_yscale("log")
        axes.set_ylim(min(levels) / 12, max(levels) * 12)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set_xticks([result.round for result in results])
        axes.set_xlim(0.5, len(results) + 0.5)
        axes.plot(list(drawn), list(drawn.values()), color=_COLOURS[0], marker="o", label="error")
        if line:
            axes.axhline(line, color=_COLOURS[1], linestyle="dashed", label=f"tolerance, {line:g}")
        for result in results:
            if result.round not in drawn:
                unstable = result.verification is not None and result.verification.unstable
                text = f"{result.error:.3g}" if result.error is not None else "unstable" if unstable else "unknown"
                height = 0.03 if result.error is not None and result.error < 1 else 0.93
                axes.text(result.round, height, text, ha="center", fontsize=9, transform=axes.get_xaxis_transform())
        return _Plot("Error by round, on a logarithmic scale", _data_url(axes))


def _fits_log_scale(value: float) -> bool:
    return 1 / _LARGEST < value < _LARGEST


def _series(result: Result) -> tuple[Series, ...]:
    return (*result.experiment.series, *(result.verification.series if result.verification else ()))


def _points(series: Series) -> tuple[list[float], list[float]]:
    kept = [(x, y) for x, y in zip(series.x, series.y, strict=False) if abs(x) < _LARGEST and abs(y) < _LARGEST]
    return [x for x, _ in kept], [y for _, y in kept]


def _label(text: str, chars: int) -> str:
    return shortened(printable(text), chars)


@contextmanager
def _new_axes(x_label: str, y_label: str) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser sets the text, so a glyph that matplotlib's own font lacks does no harm.
        warnings.simplefilter("ignore", UserWarning)
        axes = Figure(figsize=(4.8, 3.5), layout="constrained").add_subplot()
        axes.set_xlabel(_label(x_label, 50))
        axes.set_ylabel(_label(y_label, 36))
        yield axes


def _data_url(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure is not None
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles[:_LEGEND_ENTRIES], labels[:_LEGEND_ENTRIES], loc="outside upper center", ncols=2)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"

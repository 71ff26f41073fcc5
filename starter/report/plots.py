"""Draws a report's plots, and has those of a simulation's rounds.

Each plot is a separate SVG image, in which a browser runs no script and loads nothing.
"""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from ...compiler.findings import printable, shortened
from ...schemas.simulation import Result, Series

DRAWN_BY = f"matplotlib {matplotlib.__version__}"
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
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_GREY = "#b4bcc6"
_LEGEND_ENTRIES = 10
# Near the ends of the floating-point range, matplotlib overflows as it lays out an axis.
LARGEST = 1e100


@dataclass(frozen=True)
class Plot:
    """An image with its caption."""

    caption: str
    source: str
    """A `data:` URL."""


def series_plots(shown: Result, results: Sequence[Result]) -> list[Plot]:
    """Plot the series of one round, over those of the other verified rounds in grey."""
    own = series_of(shown)
    others = [each for result in results if result.level for each in result.experiment.series if each not in own]
    plots = []
    for labels in dict.fromkeys((each.x_label, each.y_label) for each in own):
        with new_axes(*labels) as axes:
            background = [each for each in others if (each.x_label, each.y_label) == labels]
            for number, each in enumerate(background):
                axes.plot(*_points(each), color=_GREY, linewidth=1, label="" if number else " other rounds")
            for number, each in enumerate(each for each in own if (each.x_label, each.y_label) == labels):
                line = "none" if each.points else "solid" if each in shown.experiment.series else "dashed"
                marker = "o" if each.points or len(each.x) <= 30 else None
                # Without the space, matplotlib would leave a name that begins with an underscore out of the legend.
                label, colour = f" {short_label(each.name, 28)}", COLOURS[number % len(COLOURS)]
                axes.plot(*_points(each), color=colour, linestyle=line, marker=marker, markersize=3, label=label)
            plots.append(Plot(f"{labels[1]} against {labels[0]}, round {shown.round}", data_url(axes)))
    return plots


def error_plot(results: Sequence[Result], tolerance: float | None) -> Plot | None:
    """Plot each round's error against the tolerance, unless there is nothing to compare."""
    errors = {result.round: result.error for result in results if result.error is not None}
    if not errors or (len(results) == 1 and tolerance is None):
        return None
    drawn = {number: error for number, error in errors.items() if _fits_log_scale(error)}
    with new_axes("round", "error") as axes:
        line = tolerance if tolerance is not None and _fits_log_scale(tolerance) else None
        levels = [*drawn.values(), *([line] if line else [])] or [1]
        axes.set_yscale("log")
        axes.set_ylim(min(levels) / 12, max(levels) * 12)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set_xticks([result.round for result in results])
        axes.set_xlim(0.5, len(results) + 0.5)
        axes.plot(list(drawn), list(drawn.values()), color=COLOURS[0], marker="o", label="error")
        if line:
            axes.axhline(line, color=COLOURS[1], linestyle="dashed", label=f"tolerance, {line:g}")
        for result in results:
            if result.round not in drawn:
                unstable = result.verification is not None and result.verification.unstable
                text = f"{result.error:.3g}" if result.error is not None else "unstable" if unstable else "unknown"
                height = 0.03 if result.error is not None and result.error < 1 else 0.93
                axes.text(result.round, height, text, ha="center", fontsize=9, transform=axes.get_xaxis_transform())
        return Plot("Error by round, on a logarithmic scale", data_url(axes))


def _fits_log_scale(value: float) -> bool:
    return 1 / LARGEST < value < LARGEST


def series_of(result: Result) -> tuple[Series, ...]:
    return (*result.experiment.series, *(result.verification.series if result.verification else ()))


def _points(series: Series) -> tuple[list[float], list[float]]:
    kept = [(x, y) for x, y in zip(series.x, series.y, strict=False) if abs(x) < LARGEST and abs(y) < LARGEST]
    return [x for x, _ in kept], [y for _, y in kept]


def short_label(text: str, chars: int) -> str:
    return shortened(printable(text), chars)


@contextmanager
def new_axes(x_label: str, y_label: str) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser sets the text, so a glyph that matplotlib's own font lacks does no harm.
        warnings.simplefilter("ignore", UserWarning)
        axes = Figure(figsize=(4.8, 3.5), layout="constrained").add_subplot()
        axes.set_xlabel(short_label(x_label, 50))
        axes.set_ylabel(short_label(y_label, 36))
        yield axes


def data_url(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure is not None
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        figure.legend(handles[:_LEGEND_ENTRIES], labels[:_LEGEND_ENTRIES], loc="outside upper center", ncols=2)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"

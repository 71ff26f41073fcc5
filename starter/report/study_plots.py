"""The plots of a study and of a sweep."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from ...schemas.evidence import Evidence, StudyEvidence
from ...schemas.study import Calibration, Choices, Optimization, Range, Requirement, Trial, Uncertainty, as_number
from .answers import observed_unit, series_named, spread_outputs
from .numbers import heading, short
from .plots import COLOURS, LARGEST, Plot, data_url, new_axes, series_plots, short_label
from .tables import Sweep, best_fit, values_of

_MOST_PLOTS = 16
_CELLS = 70
_BLUE, _RED = COLOURS[:2]
_GREY = "#8792a0"

_Points = Sequence[tuple[float, float]]


def study_plots(evidence: Evidence, study: StudyEvidence) -> list[Plot]:
    match study.question:
        case Optimization():
            plots = _optimization(evidence, study, study.question)
        case Calibration():
            plots = _calibration(evidence, study, study.question)
        case Uncertainty():
            plots = _uncertainty(evidence, study)
    return list(islice(plots, _MOST_PLOTS))


def _optimization(evidence: Evidence, study: StudyEvidence, question: Optimization) -> Iterator[Plot]:
    goal = question.output
    outputs = {trial.number: trial.outputs for trial in study.trials if trial.outputs and _fits(trial.outputs[goal])}
    trials = [trial for trial in study.trials if trial.number in outputs]
    if not trials:
        return
    feasible = [trial for trial in trials if not question.miss(outputs[trial.number])]
    missing = [trial for trial in trials if question.miss(outputs[trial.number])]
    nearest = study.conclusion.output.get("nearest", {}).get("inputs")
    best = [trial for trial in trials if trial.number == study.conclusion.trial or trial.inputs == nearest]
    costs = [outputs[trial.number][goal] for trial in trials]

    def scatter(axes: Axes, x: dict[int, float]) -> None:
        def points(chosen: list[Trial]) -> _Points:
            return [(x[trial.number], outputs[trial.number][goal]) for trial in chosen]

        if min(costs) > 0 and max(costs) > 100 * min(costs):
            axes.set_yscale("log")
            _plain_ticks(axes.yaxis)
        _dots(axes, points(missing), color=_GREY, marker="x", label="misses a requirement")
        _dots(axes, points(feasible), color=_BLUE, alpha=0.6, label="feasible" if question.require else "trial")
        _dots(axes, points(best), color=_RED, marker="*", markersize=12, label="nearest miss" if nearest else "best")

    with new_axes("trial", heading(evidence, goal)) as axes:
        scatter(axes, {trial.number: trial.number for trial in trials})
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if feasible:
            so_far = list(
                accumulate((outputs[each.number][goal] for each in feasible), max if question.maximize else min)
            )
            numbers = [*(trial.number for trial in feasible), len(study.trials)]
            axes.step(numbers, [*so_far, so_far[-1]], where="post", color=_RED, linewidth=1.2, label="best so far")
        yield Plot(f"{goal} by trial", data_url(axes))
    for name, limits in question.require.items():
        if name != goal:
            with new_axes(heading(evidence, name), heading(evidence, goal)) as axes:
                scatter(axes, {number: each[name] for number, each in outputs.items()})
                _draw_limits(axes, limits)
                yield Plot(f"{goal} against {name}", data_url(axes))
    for name, axis in question.vary.items():
        with new_axes(heading(evidence, name), heading(evidence, goal)) as axes:
            x = {trial.number: trial.inputs[name] for trial in trials}
            _set_x_axis(axes, axis, list(x.values()))
            scatter(axes, {at: axis.choices.index(each) for at, each in x.items()} if isinstance(axis, Choices) else x)
            yield Plot(f"{goal} against {name}", data_url(axes))
    for plot in series_plots(evidence.shown, ()) if evidence.shown else ():
        yield Plot(f"{plot.caption.rpartition(', round')[0]}, for the best trial", plot.source)


def _set_x_axis(axes: Axes, axis: Range | Choices, values: Sequence[Any]) -> None:
    if isinstance(axis, Choices):
        labels = [short_label(short(choice), 14) for choice in axis.choices]
        axes.set_xticks(range(len(labels)), labels, rotation=45 if len(labels) > 4 else 0)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif axis.log and max(values) > 100 * min(values):  # A narrower one might have only one label, or none.
        axes.set_xscale("log")
        _plain_ticks(axes.xaxis)
    elif axis.integer:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _calibration(evidence: Evidence, study: StudyEvidence, question: Calibration) -> Iterator[Plot]:
    if (best := best_fit(study, question)) is None:
        return
    for name, measured in question.observed.items():
        if not isinstance(measured, tuple):
            continue
        x_label, y_label, x = _measured_axes(evidence, question, name, len(measured))
        model = values_of((best.outputs or {})[name])
        rows = sorted(row for row in zip(x, measured, model, strict=True) if all(map(_fits, row)))
        with new_axes(x_label, y_label) as axes:
            _dots(axes, [row[:2] for row in rows], color=_BLUE, label="measured")
            axes.plot([row[0] for row in rows], [row[2] for row in rows], color=_RED, linewidth=1.3, label="model")
            yield Plot(f"The fit to {name}" if study.conclusion.trial else f"The nearest fit to {name}", data_url(axes))
        unit = observed_unit(evidence, name)
        with new_axes(x_label, f"measured - model ({unit})" if unit else "measured - model") as axes:
            axes.axhline(0, color=_RED, linewidth=1)
            _dots(axes, [(at, value - fitted) for at, value, fitted in rows], color=_BLUE)
            yield Plot(f"The residuals of {name}", data_url(axes))


def _measured_axes(
    evidence: Evidence, question: Calibration, name: str, count: int
) -> tuple[str, str, Sequence[float]]:
    """Return the two labels and the x values for an observed list: its times, an input of its length, or a count."""
    result = evidence.shown
    if name == question.match:
        curve = series_named(evidence, name)
        return curve.x_label if curve else "time", curve.y_label if curve else heading(evidence, name), question.times
    inputs = (result.inputs if result else evidence.envelope["inputs"]).items()
    lists = [(key, x) for key, x in inputs if isinstance(x, list) and len(x) == count and all(map(_fits, x))]
    key, x = lists[0] if len(lists) == 1 else ("measurement", range(1, count + 1))
    return heading(evidence, key), heading(evidence, name), x


def _uncertainty(evidence: Evidence, study: StudyEvidence) -> Iterator[Plot]:
    require = study.question.require
    for name in spread_outputs(evidence, study)[: len(require) or 4]:
        values = [trial.outputs[name] for trial in study.trials if trial.outputs and _fits(trial.outputs[name])]
        quantiles = study.conclusion.output["outputs"][name]["quantiles"]
        with new_axes(heading(evidence, name), "samples") as axes:
            axes.axvspan(quantiles["0.05"], quantiles["0.95"], color=_BLUE, alpha=0.1, linewidth=0, label="5% to 95%")
            axes.hist(values, bins=min(max(math.isqrt(len(values)), 5), 40), color=_BLUE, edgecolor="white")
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            _draw_limits(axes, require.get(name, Requirement()))
            yield Plot(f"The distribution of {name}", data_url(axes))
        shares = sorted(study.conclusion.importance.get(name, {}).items(), key=lambda share: share[1])[-10:]
        if len(shares) > 1:
            with new_axes("share of the variance", "") as axes:
                bars = axes.barh(range(len(shares)), [share for _, share in shares], height=0.5, color=_BLUE)
                axes.set_yticks(range(len(shares)), [short_label(each, 24) for each, _ in shares])
                axes.bar_label(bars, fmt="{:.0%}", padding=3)
                axes.set_xlim(0, 1.1)
                axes.xaxis.set_major_formatter(PercentFormatter(1))
                axes.grid(axis="y", visible=False)
                yield Plot(f"Which input matters most for {name}", data_url(axes))


def sweep_plots(sweep: Sweep) -> list[Plot]:
    return list(islice(_sweep(sweep), _MOST_PLOTS))


def _sweep(sweep: Sweep) -> Iterator[Plot]:
    """Plot each output against the input that has the most values, with a line for each case of the others.

    If there are too many cases, plot it against each input as points.
    """
    last = sweep.tasks[-1]
    rows = [
        (task.envelope["inputs"], task.shown.outputs)
        for task in sweep.tasks
        if task.shown and task.envelope["status"] == "COMPLETED"
    ]
    numeric = [name for name in sweep.inputs if all(_fits(inputs.get(name)) for inputs, _ in rows)]
    if not (rows and numeric):
        return
    main = max(numeric, key=lambda name: len({inputs[name] for inputs, _ in rows}))
    others = [name for name in sweep.inputs if name != main]
    cases = [", ".join(f"{name} = {short(inputs.get(name))}" for name in others) for inputs, _ in rows]
    has_lines = len(set(cases)) <= min(len(COLOURS), len(rows) / 2)
    for output, name in product(sweep.outputs, [main] if has_lines else numeric):
        points = [
            (case, (inputs[name], found[output]))
            for case, (inputs, found) in zip(cases, rows, strict=True)
            if _fits(found.get(output))
        ]
        if len({y for _, (_, y) in points}) < 2:
            continue
        with new_axes(heading(last, name), heading(last, output)) as axes:
            if has_lines:
                for case, colour in zip(dict.fromkeys(cases), COLOURS, strict=False):
                    line = sorted(point for each, point in points if each == case)
                    style: dict[str, Any] = {
                        "marker": "o" if len(line) <= 50 else "",
                        "label": case and f" {short_label(case, 30)}",
                    }
                    axes.plot([x for x, _ in line], [y for _, y in line], color=colour, markersize=4, **style)
            else:
                _dots(axes, [point for _, point in points], color=_BLUE)
            yield Plot(f"{output} against {name}", data_url(axes))


def _dots(axes: Axes, points: _Points, **style: Any) -> None:
    """Draw points. Of those that would cover each other, draw one, so that thousands of trials give a small image."""
    if not (points := [point for point in points if all(map(_fits, point))]):
        return
    cells = []
    for values, axis in zip(zip(*points, strict=True), (axes.xaxis, axes.yaxis), strict=True):
        scaled = [math.log(value) for value in values] if axis.get_scale() == "log" else values
        low, size = min(scaled), (max(scaled) - min(scaled)) / _CELLS or 1
        cells.append([round((value - low) / size) for value in scaled])
    kept = dict(zip(zip(*cells, strict=True), points, strict=True)).values() if len(points) > 1_000 else points
    axes.plot(*zip(*kept, strict=True), **{"linestyle": "none", "marker": "o", "markersize": 4, **style})


def _draw_limits(axes: Axes, limits: Requirement) -> None:
    for side, limit in (("at least", limits.min), ("at most", limits.max)):
        if limit is not None and _fits(limit):
            axes.axvline(limit, color="#1c232b", linestyle="dashed", linewidth=1, label=f"{side} {short(limit)}")


def _plain_ticks(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(NullFormatter())


def _fits(value: Any) -> bool:
    return (number := as_number(value)) is not None and abs(number) < LARGEST

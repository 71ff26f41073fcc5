"""The tables of a study or a sweep, and the choice of which simulations share one."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...schemas.evidence import Evidence, StudyEvidence
from ...schemas.study import Calibration, Optimization, Trial, as_number
from ...schemas.text import clip
from .answers import fixed, output_text, spread_outputs, varied
from .numbers import heading, plus_minus, rounded, short

_OWN_SECTIONS = 3
_OUTPUT_COLUMNS = 8
_ERROR_CHARS = 160


class Row(NamedTuple):
    cells: Sequence[str]
    remark: str = ""
    style: str = ""


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Row]
    remark: str = ""
    """The heading of the last column, which has text."""


class Sweep(NamedTuple):
    """Single runs of one adapter, which are shown together."""

    tasks: Sequence[Evidence]
    inputs: Sequence[str]
    """The inputs in which their requests differ."""
    outputs: Sequence[str]


def arrange(evidence: Evidence) -> tuple[list[Evidence], list[Sweep]]:
    """Return the simulations that have a section each, and the sweeps that the others form."""
    groups: dict[str, list[Evidence]] = {}
    for task in evidence.tasks:
        if task.study is None:
            groups.setdefault(task.envelope["domain"], []).append(task)
    swept = {domain: tasks for domain, tasks in groups.items() if evidence.sweep or len(tasks) > _OWN_SECTIONS}
    alone = [task for task in evidence.tasks if task.study or task.envelope["domain"] not in swept]
    return alone, [_sweep(tasks) for tasks in swept.values()]


def _sweep(tasks: list[Evidence]) -> Sweep:
    values: dict[str, set[str]] = {}
    for task in tasks:
        for name, value in task.envelope["inputs"].items():
            if not (task.results and name in task.results[0].chosen):
                values.setdefault(name, set()).add(json.dumps(value))
    inputs = [name for name, seen in values.items() if len(seen) > 1]
    declared = tasks[-1].adapter.outputs if tasks[-1].adapter else ()
    found = dict.fromkeys(name for task in tasks if task.shown for name in task.shown.outputs)
    outputs = [name for name in declared or found if name not in inputs][:_OUTPUT_COLUMNS]

    def order(task: Evidence) -> list[tuple[float, str]]:
        given = [task.envelope["inputs"].get(name) for name in inputs]
        return [(as_number(value) or 0, json.dumps(value)) for value in given]

    return Sweep(sorted(tasks, key=order), inputs, outputs)


def shared_inputs(sweep: Sweep) -> dict[str, str]:
    """Return the inputs that every row was computed with."""
    first, *others = map(fixed, sweep.tasks)
    return {name: text for name, text in first.items() if all(each.get(name) == text for each in others)}


def sweep_table(sweep: Sweep) -> Table:
    rows = []
    for number, task in enumerate(sweep.tasks, 1):
        completed = task.envelope["status"] == "COMPLETED"
        outputs = task.shown.outputs if completed and task.shown else {}
        cells = [str(number), *(short(task.envelope["inputs"].get(name), 8) for name in sweep.inputs)]
        cells += [
            output_text(task, name, outputs[name], unit=False) if name in outputs else "—" for name in sweep.outputs
        ]
        remark = "verified" if completed else task.envelope["status"]
        if completed and task.shown and task.shown.verification and task.shown.verification.weak:
            remark += " (weaker)"
        rows.append(Row(cells, remark, "" if completed else "bad"))
    return Table(["Row", *(heading(sweep.tasks[-1], name) for name in (*sweep.inputs, *sweep.outputs))], rows, "Status")


def trial_table(evidence: Evidence, study: StudyEvidence) -> Table:
    question, inputs = study.question, list(varied(evidence))
    misfits = rms_residuals(question, study.trials) if isinstance(question, Calibration) else None
    if isinstance(question, Optimization):
        outputs = list(dict.fromkeys((question.output, *question.require)))
    else:
        outputs = list(dict.fromkeys((*question.require, *spread_outputs(evidence, study)[:4])))
    rows = []
    for trial in study.trials:
        values = [*map(trial.inputs.get, inputs), *map((trial.outputs or {}).get, outputs)]
        values += [] if misfits is None else [misfits.get(trial.number)]
        cells = [str(trial.number), trial.method, *("—" if value is None else short(value, 6) for value in values)]
        if trial.outputs is None:
            rows.append(Row(cells, f"failed: {clip(trial.error, _ERROR_CHARS)}", "bad"))
        elif trial.number == study.conclusion.trial and question.kind != "UNCERTAINTY":
            rows.append(Row(cells, "best", "chosen"))
        else:
            rows.append(
                Row(cells, "misses a limit", "soft") if question.miss(trial.outputs) else Row(cells, "verified")
            )
    columns = [heading(evidence, name) for name in (*inputs, *outputs)]
    return Table(["Trial", "Method", *columns, *([] if misfits is None else ["RMS residual"])], rows, "Outcome")


def failures(study: StudyEvidence) -> list[tuple[str, int]]:
    """Return the most common errors of trials, each with its count."""
    return Counter(trial.error for trial in study.trials if trial.outputs is None).most_common(3)


def answer_tables(evidence: Evidence, study: StudyEvidence) -> list[Table]:
    """Return the tables that belong to the answer: a calibration's candidates and single values, or the spreads."""
    output, question = study.conclusion.output, study.question
    found = [_spreads(evidence, study), _candidates(output.get("candidates", ()))]
    if isinstance(question, Calibration) and (best := best_fit(study, question)) and best.outputs:
        single = {name: value for name, value in question.observed.items() if not isinstance(value, tuple)}
        fitted = {name: values_of(best.outputs[name])[0] for name in single}
        rows = [
            Row([heading(evidence, name), short(value), short(fitted[name]), short(value - fitted[name], 2)])
            for name, value in single.items()
        ]
        found.append(Table(["Output", "Measured", "Model", "Residual"], rows))
    return [table for table in found if table.rows]


def _spreads(evidence: Evidence, study: StudyEvidence) -> Table:
    rows = []
    for name in spread_outputs(evidence, study):
        spread, shares = study.conclusion.output["outputs"][name], study.conclusion.importance.get(name, {})
        quantiles = (rounded(spread["quantiles"][level], spread["std"]) for level in ("0.05", "0.5", "0.95"))
        most = max(shares.items(), key=lambda share: share[1], default=None)
        cells = [heading(evidence, name), plus_minus(spread["mean"], spread["std"]), *quantiles]
        rows.append(Row(cells, f"{most[0]} ({most[1]:.0%})" if most else "—"))
    return Table(["Output", "Mean ± std", "5%", "Median", "95%"], rows, "Matters most (share of variance)")


def _candidates(candidates: Sequence[dict[str, Any]]) -> Table:
    rows = []
    for each in candidates:
        aic, least = each["aic"], candidates[0]["aic"]
        cells = [", ".join(f"{name} = {short(value)}" for name, value in each["inputs"].items())]
        cells += [str(len(each["estimates"])), short(each["rms_residual"], 3)]
        cells.append("—" if aic is None or least is None else f"{aic - least:.1f}")
        rows.append(Row(cells, each["problem"], "" if rows else "chosen"))
    remark = "Problem" if any(row.remark for row in rows) else ""
    return Table(["Model", "Estimates", "RMS residual", "AICc above the best"], rows, remark)


def values_of(output: Any) -> list[Any]:
    return list(output) if isinstance(output, list | tuple) else [output]


def rms_residuals(question: Calibration, trials: Sequence[Trial]) -> dict[int, float]:
    """Return the RMS residual of each trial that can be compared with the data, by its number."""
    from ...activities.study.methods.residuals import Residuals  # It loads SciPy, which other reports do not need.

    residuals = Residuals(question)
    return {
        trial.number: float(((residuals.of(trial) * residuals.scale) ** 2).mean() ** 0.5)
        for trial in trials
        if not residuals.mismatch(trial)
    }


def best_fit(study: StudyEvidence, question: Calibration) -> Trial | None:
    """Return the trial that the estimates come from, or else the one that is nearest to the data."""
    if number := study.conclusion.trial:
        return study.trials[number - 1]
    output = study.conclusion.output
    inputs = {name: each["value"] for name, each in output.get("estimates", {}).items()} | output.get("chosen", {})
    misfits = rms_residuals(question, [each for each in study.trials if inputs.items() <= each.inputs.items()])
    return study.trials[min(misfits, key=misfits.__getitem__) - 1] if misfits else None

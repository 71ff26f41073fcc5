"""The figures that a report leads with, and the inputs that they hold for."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...activities.simulation.names import steps_of, value_at
from ...schemas.evidence import Evidence, StudyEvidence
from ...schemas.simulation import Series
from ...schemas.study import Calibration, Choices, Distribution, Optimization, Range, Requirement, Uncertainty
from .numbers import plus_minus, rounded, short, unit_of, with_unit
from .plots import series_of

_STANDARD_ERROR = "_standard_error"
_GIVEN_DIGITS = 8


class Figure(NamedTuple):
    name: str
    text: str
    note: str = ""
    leads: bool = False


def figures(evidence: Evidence) -> list[Figure]:
    """Return the answer, or what has been found if there is none."""
    if (study := evidence.study) is None:
        outputs = evidence.shown.outputs if evidence.shown else {}
        errors = _standard_errors(outputs)
        own = {*(evidence.adapter.outputs if evidence.adapter else ()), *evidence.require, *errors}
        names = [name for name in outputs if name in own or not own]
        return [
            _output(evidence, name, outputs, evidence.require) for name in dict.fromkeys((*names, *evidence.require))
        ]
    match study.question:
        case Optimization():
            return list(_best(evidence, study.question, _found(study)))
        case Calibration():
            return list(_estimates(evidence, study.question, study.conclusion.output))
        case Uncertainty():
            return list(_probability(evidence, study, study.question))


def other_outputs(evidence: Evidence) -> dict[str, str]:
    """Return the outputs of the answer's experiment that `figures` leaves out."""
    study, outputs = evidence.study, evidence.shown.outputs if evidence.shown else {}
    if study and not isinstance(study.question, Optimization):
        return {}
    outputs = _found(study).get("outputs", {}) if study else outputs
    shown = {*(figure.name for figure in figures(evidence)), *_standard_errors(outputs).values()}
    return {
        name: output_text(evidence, name, value) for name, value in outputs.items() if name not in shown and value != []
    }


def assurance(evidence: Evidence) -> str:
    """Return what a completed simulation's status vouches for. For any other status, return the reason."""
    study, result = evidence.study, evidence.shown
    if evidence.envelope["status"] != "COMPLETED" or result is None:
        return evidence.envelope["reason"]
    checked = "verified and reproduced" if result.reproduction else "verified"
    if study is None:
        summary = result.verification.summary if result.verification else ""
        return f"{summary[:1].upper()}{summary[1:]}{'. ' if summary else ''}The result is {checked}."
    count = f"{len(study.trials):,}"
    match study.question:
        case Optimization():
            within = "meets the requirements, and " if study.question.require else ""
            return (
                f"The best of {count} trials {within}is {checked}. It is the best found, which need not be an optimum."
            )
        case Calibration():
            values = sum(len(each) if isinstance(each, tuple) else 1 for each in study.question.observed.values())
            return f"A least-squares fit to {values:,} measured values, in {count} trials. The best fit is {checked}."
        case Uncertainty():
            verified = sum(trial.outputs is not None for trial in study.trials)
            share = "all" if verified == len(study.trials) else f"{verified:,}"
            return f"From {count} samples, of which {share} are verified."


def varied(evidence: Evidence) -> dict[str, str]:
    """Return the range, the choices or the distribution of each input that a study varies."""
    domains: dict[str, Range | Choices | Distribution] = {}
    match evidence.study and evidence.study.question:
        case Optimization(vary=vary):
            domains |= vary
        case Calibration(fit=fit, compare=compare):
            domains |= fit | {name: Choices(choices=values) for name, values in compare.items()}
        case Uncertainty(distributions=distributions):
            domains |= distributions
    return {name: _describe_domain(evidence, name, domain) for name, domain in domains.items()}


def fixed(evidence: Evidence) -> dict[str, str]:
    """Return the other inputs, with their defaults if there is a result that has them."""
    inputs = evidence.shown.inputs if evidence.shown else evidence.envelope["inputs"]
    chosen = evidence.shown.chosen if evidence.shown else ()
    changing = {steps_of(name)[0] for name in varied(evidence)} - evidence.envelope["inputs"].keys()
    return {
        name: with_unit(evidence, name, short(value, _GIVEN_DIGITS)) + (" (chosen)" if name in chosen else "")
        for name, value in inputs.items()
        if name not in changing and value not in (None, [], "")
    }


def paragraphs(docstring: str) -> list[str]:
    """Return a docstring's paragraphs. Lines are joined where they were only wrapped, so equations keep theirs."""
    found = []
    for paragraph in filter(None, docstring.split("\n\n")):
        text, *lines = paragraph.split("\n")
        for before, line in zip([text, *lines], lines, strict=False):
            text += (" " if len(before) > 70 and not line.startswith((" ", "- ", "* ")) else "\n") + line
        found.append(text)
    return found


def output_text(evidence: Evidence, name: str, value: Any, *, unit: bool = True) -> str:
    """Return an output of the shown result, rounded to the solver's error if that error is about this output."""
    result, loop = evidence.shown, evidence.adapter and evidence.adapter.loop
    text = short(value)
    if isinstance(value, float) and result and result.verification and result.error:
        own = unit_of(evidence, name)
        if result.verification.weak or (loop and own and own == unit_of(evidence, loop.tolerance)):
            text = rounded(value, result.error, least=3)
    return with_unit(evidence, name, text) if unit else text


def limits_text(evidence: Evidence, name: str, limits: Requirement) -> str:
    ends = {"at least": limits.min, "at most": limits.max}
    text = " and ".join(f"{side} {short(end, _GIVEN_DIGITS)}" for side, end in ends.items() if end is not None)
    return with_unit(evidence, name, text)


def _standard_errors(outputs: Mapping[str, Any]) -> dict[str, str]:
    """Return the name of each output that has a standard error, with the name of that error."""
    pairs = {name.replace(_STANDARD_ERROR, ""): name for name in outputs if _STANDARD_ERROR in name}
    return {name: error for name, error in pairs.items() if type(outputs.get(name)) is type(outputs[error]) is float}


def _output(evidence: Evidence, name: str, outputs: Mapping[str, Any], require: Mapping[str, Requirement]) -> Figure:
    value = value_at(outputs, name)
    text, notes = output_text(evidence, name, value), []
    if error := _standard_errors(outputs).get(name):
        text, notes = with_unit(evidence, name, plus_minus(value, outputs[error])), ["± one standard error"]
    if limits := require.get(name):
        notes.append(f"{'NOT MET' if limits.miss(value) else 'required'}: {limits_text(evidence, name, limits)}")
    return Figure(name, text, "; ".join(notes))


def _found(study: StudyEvidence) -> dict[str, Any]:
    return study.conclusion.output.get("best") or study.conclusion.output.get("nearest") or {}


def _best(evidence: Evidence, question: Optimization, found: Mapping[str, Any]) -> Iterator[Figure]:
    if not found:
        return
    for name in dict.fromkeys((question.output, *question.require)):
        figure = _output(evidence, name, found["outputs"], question.require)
        if name == question.output:
            goal = "to maximize" if question.maximize else "to minimize"
            figure = figure._replace(note="; ".join(filter(None, (goal, figure.note))), leads=True)
        yield figure
    for name, value in found["inputs"].items():
        axis = question.vary[name]
        is_at_end = isinstance(axis, Range) and any(short(float(value)) == short(end) for end in (axis.low, axis.high))
        note = "chosen, at the end of its range" if is_at_end else "chosen"
        yield Figure(name, with_unit(evidence, name, short(value)), note)


def _estimates(evidence: Evidence, question: Calibration, output: Mapping[str, Any]) -> Iterator[Figure]:
    for name, estimate in output.get("estimates", {}).items():
        error = estimate["standard_error"]
        note = "not determined" if error is None else "± one standard error"
        if adjusted := estimate.get("adjusted_standard_error"):
            note = f"± one adjusted standard error ({short(error, 2)} unadjusted)"
        yield Figure(name, with_unit(evidence, name, plus_minus(estimate["value"], adjusted or error)), note, True)
    for name, value in output.get("chosen", {}).items():
        yield Figure(name, with_unit(evidence, name, short(value)), f"the best of {len(output['candidates'])} models")
    if "rms_residual" in output:
        units = {observed_unit(evidence, name) for name in question.observed}
        unit = units.pop() if len(units) == 1 else ""
        limit = "" if question.max_residual is None else f"limit: {short(question.max_residual)} {unit}"
        yield Figure("RMS residual", f"{short(output['rms_residual'], 2)} {unit}", limit)


def series_named(evidence: Evidence, name: str) -> Series | None:
    return next((each for each in series_of(evidence.shown) if each.name == name), None) if evidence.shown else None


def observed_unit(evidence: Evidence, name: str) -> str:
    """Return the unit of an observed output. A series has its own at the end of its label, as in `depth (m)`."""
    label = curve.y_label if (curve := series_named(evidence, name)) else ""
    return unit_of(evidence, name) or (label.partition("(")[2][:-1] if label.endswith(")") else "")


def _probability(evidence: Evidence, study: StudyEvidence, question: Uncertainty) -> Iterator[Figure]:
    if probability := study.conclusion.output.get("probability"):
        error = 50 * (probability["high"] - probability["low"])
        value, low, high = (rounded(100 * probability[key], error) for key in ("value", "low", "high"))
        limits = " and ".join(
            f"{name} is {limits_text(evidence, name, each)}" for name, each in question.require.items()
        )
        yield Figure(f"Probability that {limits}", f"{value}%", f"95% interval: {low}% to {high}%", True)
    for name in spread_outputs(evidence, study)[: len(question.require) or 4]:
        spread, shares = study.conclusion.output["outputs"][name], study.conclusion.importance.get(name)
        text = with_unit(evidence, name, plus_minus(spread["mean"], spread["std"]))
        most = f"; {max(shares, key=shares.__getitem__)} matters most" if shares else ""
        yield Figure(name, text, f"mean ± standard deviation{most}", not probability)


def spread_outputs(evidence: Evidence, study: StudyEvidence) -> list[str]:
    """Return the outputs that an uncertainty study's inputs change. Those with a requirement come first."""
    spreads = study.conclusion.output.get("outputs", {})
    names = [name for name, each in spreads.items() if each["std"] > 1e-12 * abs(each["mean"])]
    return sorted(names, key=lambda name: name not in study.question.require)


def _describe_domain(evidence: Evidence, name: str, domain: Range | Choices | Distribution) -> str:
    if isinstance(domain, Choices):
        return short(", ".join(map(short, domain.choices)))
    ends = (domain.low, domain.high) if isinstance(domain, Range) else domain.parameters
    first, second = (short(each, _GIVEN_DIGITS) for each in ends)
    if isinstance(domain, Range):
        return with_unit(evidence, name, f"{first} to {second}")
    if domain.kind == "lognormal":
        return f"lognormal, its logarithm {first} ± {second}"
    return with_unit(evidence, name, f"{domain.kind}, {first} {'±' if domain.kind == 'normal' else 'to'} {second}")

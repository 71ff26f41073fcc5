"""What a study's report shows, and which edits its check catches."""

import asyncio
import re
from functools import cache

import pytest

from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.schemas.evidence import Evidence
from chainwright.starter.report.check import check_export
from chainwright.starter.report.exports import Export, ParsedPage, read_export
from chainwright.starter.report.numbers import plus_minus, rounded, short
from support.evidence import edited, render
from support.rounds import InProcessRegistry
from support.study_evidence import Tank, study_evidence

evidence = cache(study_evidence)


def outcomes(export, adapter=Tank, **options):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop:
        return loop.run(check_export(export, InProcessRegistry(AdapterRunner(adapter)), **options))


def problems(found, adapter=Tank):
    export = found if isinstance(found, Export) else Export(found)
    return " ".join(problem for outcome in outcomes(export, adapter) for problem in outcome.problems)


def shown(found):
    """Return the page's text from its objective on, and its captions."""
    html = render(found)
    return " ".join(ParsedPage(html).words).rpartition("the objective ")[2], re.findall("<figcaption>(.*?)<", html)


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.0180741, 0.0000823, "0.018074 ± 0.000082"),
        (68312.7, 996, "68,300 ± 1,000"),
        (1.23456e-7, 5.6e-9, "(1.235 ± 0.056)e-07"),
        (-0.0004, 2.5, "0.0 ± 2.5"),
        (9.996, 0.12, "10.00 ± 0.12"),
        (2.5, 3e-16, "2.5 ± 3e-16"),
        (1e300, 2e298, "(1.000 ± 0.020)e+300"),
        (1.234567, None, "1.2346"),
    ],
)
def test_a_value_is_rounded_to_two_digits_of_its_error(value, error, expected):
    assert plus_minus(value, error) == expected


def test_other_numbers_keep_the_digits_that_mean_something():
    assert (rounded(20.066949, 0.006), rounded(0.0012345, 0.5, least=3)) == ("20.0669", "0.00123")
    assert (short(140315.2), short(0.07), short([1.0, 2 / 3])) == ("140,315", "0.07", "[1, 0.66667]")


def test_an_optimization_leads_with_its_best_trial_and_lists_every_trial():
    found = evidence("OPTIMIZATION")
    best, (text, captions) = found.study.conclusion.output["best"], shown(found)

    assert re.match(
        rf"COMPLETED .*? optimum. cost {best['outputs']['cost']:.5g} € to minimize end \S+ cm required", text
    )
    assert text.index("to minimize") < text.index("dh/dt = -k h") < text.index("Every trial") < text.index(found.digest)
    assert all(f" {each.number} {each.method} {each.inputs['rate']:.6g} " in text for each in found.study.trials)
    assert "failed: failed verification: laminar flow" in text
    assert captions == ["cost by trial", "cost against end", "cost against rate", "cost against shape"]


def test_a_calibration_leads_with_the_adjusted_standard_error():
    found = evidence("CALIBRATION")
    rate, (text, captions) = found.study.conclusion.output["estimates"]["rate"], shown(found)

    assert re.search(r"± (\S+) 1/h", text)[1] == f"{rate['adjusted_standard_error']:#.2g}"
    assert "shape exponential the best of 2 models" in text
    assert "shape = hyperbola" in text
    assert captions == ["The fit to level", "The residuals of level"]


def test_an_uncertainty_study_leads_with_its_probability_and_the_input_that_matters_most():
    found = evidence("UNCERTAINTY")
    value, (text, captions) = found.study.conclusion.output["probability"]["value"], shown(found)

    assert re.search(rf"Probability that end is at most 20 cm {value:.0%} 95% interval: .*? rate matters most", text)
    assert captions == ["The distribution of end", "Which input matters most for end"]


@pytest.mark.parametrize(
    ("kind", "status", "changes", "start", "finding"),
    [
        ("OPTIMIZATION", None, {"require": {"end": {"max": -1}}}, "FAILED No trial of 12", "NOT MET: at most -1 cm"),
        ("CALIBRATION", None, {"max_residual": 0.01}, "FAILED Of 2 candidates", "limit: 0.01 cm"),
        ("CALIBRATION", None, {"observed": {"end": 18}}, "FAILED Of 2 candidates", "not determined"),
        ("UNCERTAINTY", "CANCELLED", {}, "CANCELLED stopped by ana", "95% interval"),
        ("OPTIMIZATION", "BLOCKED", {"max_evaluations": 4}, "BLOCKED stopped by ana", "to minimize"),
    ],
)
def test_a_study_that_did_not_complete_says_so_before_what_it_found(kind, status, changes, start, finding):
    found = study_evidence(kind, status, **changes)
    text, _ = shown(found)

    assert text.startswith(start)
    assert text.index("are not its answer") < text.index(finding)
    assert problems(found) == ""


@pytest.mark.parametrize("kind", ["OPTIMIZATION", "CALIBRATION", "UNCERTAINTY"])
def test_a_study_holds_where_numbers_are_rounded_differently(kind, tmp_path):
    class Elsewhere(Tank):
        def run(self, inputs):
            return super().run(inputs.model_copy(update={"start": inputs.start * (1 + 1e-13)}))

    Elsewhere.__name__ = "Tank"
    (path := tmp_path / "evidence.json").write_text(evidence(kind).model_dump_json())
    assert problems(read_export(path), Elsewhere) == ""


def loser(data):
    study = data["study"]
    return next(each for each in study["trials"] if each["outputs"] and each["outputs"]["end"] > 10)


def change_the_data(data):
    for holder in (data["study"]["question"], data["envelope"]["constraints"]):
        holder["observed"]["level"][3] += 0.1


def output(data):
    return data["study"]["conclusion"]["output"]


@pytest.mark.parametrize(
    ("kind", "edit", "expected"),
    [
        ("OPTIMIZATION", lambda data: output(data)["best"]["outputs"].update(cost=1.0), "best.outputs.cost"),
        ("OPTIMIZATION", lambda data: output(data)["best"]["inputs"].update(rate=0.1), "best.inputs.rate"),
        ("OPTIMIZATION", lambda data: loser(data)["outputs"].update(end=99.0), "outputs.end is recorded as 99"),
        ("OPTIMIZATION", lambda data: loser(data)["inputs"].update(rate=0.06), "outputs.end is recorded"),
        ("OPTIMIZATION", lambda data: loser(data)["inputs"].update(rate=2.5), "is recorded as verified, and fails"),
        ("OPTIMIZATION", lambda data: data["study"]["trials"].pop(0), "not numbered"),
        ("OPTIMIZATION", lambda data: data["envelope"]["inputs"].update(start=60), "comes out as"),
        ("OPTIMIZATION", lambda data: data["envelope"].update(reason="It costs nothing"), "reason"),
        ("OPTIMIZATION", lambda data: data["results"][0].update(reproduction=None), "no answer that is verified"),
        ("OPTIMIZATION", lambda data: data["results"][0]["experiment"]["outputs"].update(end=1.0), "outputs.end"),
        ("OPTIMIZATION", lambda data: data["adapter"]["units"].update(cost="cent"), "unit"),
        ("OPTIMIZATION", lambda data: data.update(study=None), "not those of the envelope"),
        ("CALIBRATION", lambda data: output(data)["estimates"]["rate"].update(standard_error=1e-9), "standard_error"),
        ("CALIBRATION", change_the_data, "conclusion.output"),
        ("CALIBRATION", lambda data: data["envelope"]["constraints"]["observed"]["level"].reverse(), "data, ranges"),
        ("CALIBRATION", lambda data: data["study"]["trials"][0].update(inputs={}), "inputs and outputs of this study"),
        ("UNCERTAINTY", lambda data: output(data)["probability"].update(low=0.99), "probability.low"),
        ("UNCERTAINTY", lambda data: data["study"]["trials"].pop(), "samples are missing"),
    ],
)
def test_an_edit_is_caught_although_the_digests_were_recomputed(kind, edit, expected):
    assert expected in problems(edited(evidence(kind), edit))


def test_the_digest_covers_what_cannot_be_recomputed():
    data = evidence("OPTIMIZATION").model_dump(mode="json")
    data["data_file"] = {"name": "other.csv", "digest": "0" * 64}
    assert "its digest is not" in problems(Evidence.model_validate(data))


def test_a_check_that_runs_out_of_time_says_how_many_trials_it_computed(monkeypatch):
    from chainwright.starter.report import check_study

    clock = iter(range(0, 10_000, 25))
    monkeypatch.setattr(check_study, "monotonic", lambda: next(clock))
    trials = next(each for each in outcomes(Export(evidence("UNCERTAINTY"))) if each.subject == "trials")
    assert trials.remark.startswith("ONLY 3 of 32")


def test_an_earlier_simulation_of_a_chain_is_checked_too():
    doctored = edited(evidence("UNCERTAINTY"), lambda data: output(data)["probability"].update(value=1.0))
    assert "probability.value" in problems(evidence("OPTIMIZATION").replace(others=(doctored,)))

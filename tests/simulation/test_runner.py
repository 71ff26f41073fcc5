import json
import math
import re
import runpy
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from chainwright.activities.simulation.adapter import AdapterError, InputError
from chainwright.activities.simulation.adapters import built_in_adapters
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.schemas import Check, Experiment, Loop, Proposal, Series, Verification
from chainwright.starter import Adapter
from support.rounds import failed, one_round, record, run_loop

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guides/adapters.md").read_text(encoding="utf-8")
LOOP = Loop(task_type="DECAY_LOOP", tolerance="tolerance", default_tolerance=0.1)
PASSED = (Check(name="given", passed=True),)


class Part(BaseModel):
    mass_kg: float = 1


class Decay(Adapter):
    domain = "DECAY"
    outputs = ("left",)
    step_input = "step"

    class Inputs(BaseModel):
        model_config = ConfigDict(extra="allow")
        step: float = 0.001
        parts: list[Part] = []

    def run(self, inputs):
        return {"left": (1 - inputs.step) ** round(1 / inputs.step), "steps": round(1 / inputs.step)}


def decay(**attributes):
    return AdapterRunner(type("Mine", (Decay,), attributes))


def giving(experiment, verify=lambda *_: Verification(checks=PASSED), **attributes):
    return decay(run=lambda *_: experiment, verify=verify, step_input=None, **attributes)


def test_the_worked_example_is_the_file_and_gives_the_period_it_states():
    file = ROOT / "examples" / "adapters" / "pendulum.py"
    request = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    pendulum = AdapterRunner(runpy.run_path(str(file))["Pendulum"])

    rounds = run_loop(pendulum, request["inputs"], request["constraints"][pendulum.spec.loop.tolerance], most=4)

    assert file.read_text() in PAGE
    assert (request["domain"], request["task_type"]) == (pendulum.spec.domain, pendulum.spec.loop.task_type)
    assert len(rounds) > 1
    assert rounds[-1].error <= 1e-7
    assert f"The period is {rounds[-1].outputs['period_s']:.6f} s." in PAGE


@pytest.mark.parametrize("domain", built_in_adapters())
def test_a_built_in_adapter_holds_reproduces_and_is_documented(domain):
    runner = built_in_adapters()[domain]
    result = one_round(runner, {})

    assert result.verification.holds
    assert runner.reproduce(result).measured == 0
    assert [name for name in (*result.inputs, *result.outputs) if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        ({"domain": "decay"}, "needs a `domain`"),
        ({"Inputs": dict}, "needs `Inputs`"),
        ({"version": 2}, "`version` as text"),
        ({"outputs": "left"}, "`outputs` as a tuple"),
        ({"modes": ("REAL",)}, "`modes` out of"),
        ({"max_runtime_ms": 0}, "`max_runtime_ms`"),
        ({"run": Adapter.run}, "no `run`"),
        ({"step_input": None}, "has no check"),
        ({"step_input": "stp"}, "must name a float field"),
        ({"verify": lambda *_: None}, "keep one"),
        ({"loop": LOOP}, "no `feedback`"),
        ({"loop": LOOP.replace(task_type="SIMULATION"), "feedback": print}, "`task_type` of its own"),
        ({"modes": ("PHYSICAL",)}, "step halving cannot check it"),
        ({"modes": ("EXTERNAL",), "step_input": None, "verify": print, "loop": LOOP}, "cannot have a `loop`"),
    ],
)
def test_a_mistake_in_the_class_is_named(attributes, problem):
    with pytest.raises(AdapterError, match=f"^Mine .*{problem}"):
        decay(**attributes)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"stpe": 1}, 'inputs.stpe: unknown key; did you mean "step"?'),
        ({"parts": [{"mass": 1}]}, 'inputs.parts[0].mass: unknown key; did you mean "mass_kg"?'),
        ({"step": math.inf}, "inputs.step: must be a finite number"),
        ({"parts": [{"mass_kg": "NaN"}]}, "inputs.parts[0].mass_kg: must be a finite number"),
    ],
)
def test_even_a_lenient_model_refuses_unknown_keys_and_numbers_that_are_not_finite(inputs, message):
    with pytest.raises(InputError, match=f"^{re.escape(message)}$"):
        decay().normalise(inputs)


def test_an_error_in_a_union_is_named_by_its_field_alone():
    class Inputs(BaseModel):
        step: float
        load: Annotated[int, Field(le=5)] | list[Part] = 1

    with pytest.raises(InputError) as refusal:
        decay(Inputs=Inputs).normalise({"load": 9})

    assert re.findall(r"(inputs\S*):", str(refusal.value)) == ["inputs.step", "inputs.load", "inputs.load"]


def test_a_validator_that_would_convert_twice_is_refused():
    class Inputs(BaseModel):
        step: float
        in_seconds = field_validator("step")(lambda step: step / 1000)

    with pytest.raises(AdapterError, match="changes step each time"):
        decay(Inputs=Inputs).normalise({"step": 5})


def test_numpy_values_become_plain_and_a_long_series_is_thinned_to_its_ends():
    x = np.arange(10_000)
    outputs = {"left": np.float32(0.5), "grid": np.eye(2, dtype=int), "fine": np.True_, "never": None}
    series = Series(name="n", x_label="x", y_label="y", x=x, y=x * 2)

    result = one_round(giving(Experiment(outputs=outputs, series=[series])), {})

    assert result.verification.holds
    assert json.dumps(result.outputs) == '{"left": 0.5, "grid": [[1, 0], [0, 1]], "fine": true, "never": null}'
    (thinned,) = result.experiment.series
    assert (len(thinned.x), thinned.y[0], thinned.y[-1]) == (400, 0, 19_998)


@pytest.mark.parametrize("value", [math.nan, np.float32("inf"), np.array([1, -np.inf]), Part(mass_kg=math.nan)])
def test_an_output_that_is_not_finite_is_not_stored_and_fails_as_unstable(value):
    result = one_round(giving({"left": value}), {})

    assert "null" in json.dumps(result.outputs, allow_nan=False)
    assert "left" in failed(result)["finite outputs"]
    assert result.verification.unstable


def test_a_verification_whose_error_is_nan_does_not_hold():
    result = one_round(giving({"left": 1}, lambda *_: Verification(checks=PASSED, error=math.nan)), {})

    assert (list(failed(result)), result.error) == (["finite outputs"], None)


@pytest.mark.parametrize(
    "runner",
    [
        giving({}),
        giving({}, lambda self, inputs, experiment: experiment.outputs["left"]),
        decay(run=lambda *_: {"other": 1}),
    ],
)
def test_a_declared_output_that_is_missing_fails_verification(runner):
    assert failed(one_round(runner, {})) == {"declared outputs": "the adapter did not give left"}


@pytest.mark.parametrize(
    ("runner", "problem"),
    [
        (giving(None), "must return an Experiment or a dict"),
        (giving({"left": 1j}), "cannot be stored"),
        (giving({"left": "x" * 5_000_000}), "over 4 MiB"),
        (giving({"left": 1}, lambda *_: True), "must return a Verification"),
        (giving({"left": 1}, lambda *_: Verification(checks=PASSED, error=-1)), "an error is a size"),
    ],
)
def test_an_unusable_answer_is_the_adapters_error(runner, problem):
    with pytest.raises(AdapterError, match=problem):
        one_round(runner, {})


@pytest.mark.parametrize(
    "numbers",
    [
        {"measured": 12.5, "limit": 0.01},
        {"measured": 1, "limit": math.nan},
        {"measured": 1.5, "limit": 2, "at_least": True},
    ],
)
def test_a_check_that_passes_against_its_own_numbers_fails_as_the_adapters_mistake(numbers):
    verification = Verification(checks=[Check(name="balance", passed=True, **numbers)], unstable=True)
    result = one_round(giving({"left": 1}, lambda *_: verification), {})

    assert "the adapter says that it passed" in failed(result)["balance"]
    assert not result.verification.unstable


def test_a_check_may_have_a_lower_limit():
    check = Check(name="safety factor", passed=True, measured=2.5, limit=2, at_least=True)

    assert one_round(giving({"left": 1}, lambda *_: Verification(checks=[check])), {}).verification.holds


@pytest.mark.parametrize(
    "verify",
    [
        lambda *_: Verification(checks=PASSED, outputs={"left": [2]}),
        lambda self, inputs, experiment: experiment.outputs["left"].append(2) or Verification(checks=PASSED),
    ],
    ids=["returned", "in place"],
)
def test_a_verify_that_changes_an_output_fails_and_the_output_stays(verify):
    result = one_round(giving({"left": [1]}, verify), {})

    assert "`verify` changed left" in failed(result)["outputs unchanged"]
    assert result.outputs == {"left": [1]}


def curve(y):
    series = Series(name="n", x_label="x", y_label="y", x=range(len(y)), y=y)
    return giving(Experiment(outputs={"left": 1}, series=[series]))


@pytest.mark.parametrize("length", [401, 402, 797, 20_001])
def test_thinning_keeps_every_peak_and_trough(length):
    y = np.sin(np.arange(length) / 50)
    y[[1, 133, 134, length - 2]] = 80, -5, 40, -70
    y[200] = math.nan

    (thinned,) = one_round(curve(y), {}).experiment.series

    assert {80, -5, 40, -70} <= set(thinned.y)
    assert (len(thinned.x), list(thinned.x)) == (400, sorted(set(thinned.x)))
    assert list(thinned.y) == [y[int(x)] for x in thinned.x]


def test_a_thinned_series_is_reproduced_although_rounding_moves_its_extremes():
    first, second = (1 + np.random.default_rng(seed).normal(0, 1e-14, 5000) for seed in (1, 2))
    result = one_round(curve(first), {})

    assert curve(second).reproduce(result).passed
    second[1234] = 2
    assert not curve(second).reproduce(result).passed


def test_step_halving_passes_as_weak_evidence_and_bounds_the_error():
    result = one_round(decay(), {})

    assert (result.verification.holds, result.verification.weak) == (True, True)
    assert 1 < result.error / abs(result.outputs["left"] - math.exp(-1)) < 4


def test_step_halving_fails_a_coarse_step_in_a_way_that_a_loop_can_correct():
    result = one_round(decay(), {"step": 0.25})

    assert "outputs.left" in failed(result)["step halving"]
    assert result.verification.unstable


def test_feedback_is_held_to_the_input_model():
    runner = decay(loop=LOOP, feedback=lambda *_: Proposal(changes={"stpe": 1}, why=""))

    with pytest.raises(AdapterError, match=r"its own model refuses: inputs\.stpe"):
        runner.feedback([one_round(runner, {})], 0.1)


def test_feedback_that_changes_nothing_is_none():
    runner = decay(loop=LOOP, feedback=lambda *_: Proposal(changes={"step": np.float64(0.001)}, why=""))

    assert runner.feedback([one_round(runner, {})], 0.1) is None


@pytest.mark.parametrize(
    ("again", "passed"),
    [
        ({"left": 1e-20 * (1 + 1e-12), "curve": [1, 1e-15]}, True),
        ({"left": 1e-20 * (1 + 1e-8), "curve": [1, 0]}, False),
        ({"left": 1e-20, "curve": [1, 1e-8]}, False),
        ({"left": 1e-20, "curve": [1]}, False),
        ({"left": None, "curve": [1, 0]}, False),
    ],
)
def test_reproduction_allows_for_rounding_and_nothing_more(again, passed):
    result = one_round(giving({"left": 1e-20, "curve": [1, 0]}), {})

    assert giving(again).reproduce(result).passed is passed


def test_reproduction_compares_series_and_reports_the_largest_difference():
    def plotting(y):
        series = Series(name="n", x_label="x", y_label="y", x=(0, 1), y=y)
        return giving(Experiment(outputs={"left": 1}, series=(series,)))

    check = plotting((4, 3)).reproduce(one_round(plotting((4, 2)), {}))

    assert (check.passed, check.measured) == (False, 0.25)
    assert "series[0].y[1]" in check.note


def test_a_changed_record_or_another_version_is_not_reproduced():
    result = one_round(decay(), {})

    assert "digest" in decay().reproduce(result.replace(inputs={"step": 0.5})).note
    assert "made by Mine 1, and this is Mine 2" in decay(version="2").reproduce(result).note


def test_an_adapter_with_side_effects_is_not_run_to_reproduce():
    runner = giving(None, modes=("PHYSICAL",))

    assert "not run again" in runner.reproduce(record(runner.spec, {}, Experiment(outputs={}))).note

"""A study's request: its shape, its published schema, and its names and ranges against the adapter."""

import json
import math
from datetime import UTC, datetime

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, model_validator

from chainwright.activities.simulation.adapters import built_in_adapters
from chainwright.activities.simulation.request import accept_request
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.activities.simulation.sampling import sample
from chainwright.compiler.simulation import compile_simulation
from chainwright.compiler.source.document import document_of, parse_document
from chainwright.schemas import Loop, Series
from chainwright.schemas.errors import RefusedError
from chainwright.schemas.formats.simulation_task import json_schema
from chainwright.schemas.simulation_contracts import AcceptedRequest
from chainwright.schemas.stored import Caller
from chainwright.schemas.study import Choices, Range
from support.command import Command
from support.rounds import InProcessRegistry
from support.studies import bowl_source, optimization, study

exec(bowl_source(), SOURCE := {"__name__": __name__})
Bowl = SOURCE["Bowl"]
SCHEMA = Draft202012Validator(json_schema())
FIT = {"fit": {"x": [0.1, 3]}}


async def accept(data, adapter=Bowl):
    request = compile_simulation(document_of(data, "study.json")).require()
    runner = built_in_adapters().get(request.domain) or AdapterRunner(adapter)
    caller = Caller(principal="tester", scope="local")
    draft = AcceptedRequest(request=request, caller=caller, task_id="", trace_id="", created_at=datetime.now(UTC))
    accepted = await accept_request(InProcessRegistry(runner), draft)
    # The worker accepts it again, as it reads back from the store.
    stored = AcceptedRequest.model_validate_json(accepted.encode())
    assert (await accept_request(InProcessRegistry(runner), stored)).encode() == accepted.encode()
    assert list(SCHEMA.iter_errors(data)) == [] or not accepted.study
    return accepted


def uncertain(**distributions):
    return study("UNCERTAINTY", distributions=distributions)


async def test_an_optimization_takes_each_way_to_write_an_axis():
    vary = {
        "x": {"low": 0.1, "high": 2, "log": True},
        "bolts": [2, 40],
        "plate": {"choices": ["copper"]},
        "sides[1]": [0, 1],
    }

    accepted = await accept(optimization({"y": 0}, vary=vary))

    assert accepted.study.vary == {
        "x": Range(low=0.1, high=2, log=True),
        "bolts": Range(low=2, high=40, integer=True),
        "plate": Choices(choices=("copper",)),
        "sides[1]": Range(low=0, high=1),
    }
    assert accepted.request.inputs == {"y": 0, "sides": [1, 2]}
    assert (accepted.constraints["max_evaluations"], accepted.warnings) == (40, [])


async def test_the_other_kinds_have_their_defaults():
    calibration = await accept(study("CALIBRATION", **FIT, observed={"cost": 1, "pair": [1, 2]}))
    uncertainty = await accept(uncertain(x={"normal": [1, 0.1]}, bolts={"uniform": [1, 4]}))

    assert (calibration.study.observed, calibration.study.max_evaluations) == ({"cost": 1, "pair": (1, 2)}, 500)
    assert (uncertainty.study.max_evaluations, uncertainty.study.distributions["bolts"].integer) == (256, True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (optimization(vary={}), "constraints.vary must have at least one entry"),
        (
            optimization(vary={"x": [1, 2, 3]}),
            'vary.x must be [low, high]; a list of values to pick from is written {"',
        ),
        (optimization(vary={"x": ["a", "b"]}), "constraints.vary.x.low must be a number"),
        (optimization(vary={"x": {"low": 1, "hihg": 2}}), 'constraints.vary.x has no key "hihg"; did you mean "high"?'),
        (optimization(vary={"x": 3}), "constraints.vary.x must be an object"),
        (optimization(max_evaluations=10_001), "max_evaluations must be at most 10,000"),
        (optimization(seed=-1), "seed must be at least 0"),
        (optimization(parallel=True), "parallel must be a whole number"),
        (optimization(minimise="cost"), 'constraints has no key "minimise"; did you mean "minimize"?'),
        (optimization(require={"reach": {"maximum": 1}}), 'has no key "maximum"; it takes min, max'),
        (study("CALIBRATION", **FIT, observed={"cost": ["1"]}), "observed.cost[0] must be a number"),
        (uncertain(x={"gaussian": [1, 2]}), "it takes normal, lognormal, uniform"),
        (study("SIMULATION", require={"cost": 3}), "constraints.require.cost must be an object"),
    ],
)
async def test_a_mistake_of_shape_is_refused_and_the_published_schema_refuses_it_too(data, message):
    with pytest.raises(RefusedError) as refusal:
        await accept(data)

    assert message in str(refusal.value)
    assert not SCHEMA.is_valid(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (optimization(vary={"x": [2, 1]}), "vary.x needs its low end below its high end"),
        (optimization(vary={"x": {"low": 0, "high": 1, "log": True}}), "needs its low end above 0"),
        (optimization(vary={"x": {"low": 1e-300, "high": 1e300, "log": True}}), "more than 308 powers of ten"),
        (optimization(vary={"x": {"choices": [1, 1.0]}}), "vary.x.choices has a value twice"),
        (optimization(maximize="reach"), 'needs exactly one of "minimize" and "maximize"'),
        (optimization(vary={"x": [0, 1], "bolt": [0, 1]}), 'vary.bolt names no input of BOWL; did you mean "bolts"?'),
        (optimization(vary={"x": [0, 1], "sides[2]": [0, 1]}), "names no input of BOWL"),
        (optimization(vary={"x": [0, 11]}), "vary.x reaches 11.0, and the input should be less than or equal to 10"),
        (optimization(vary={"x": [0, 1], "bolts": [0.5, 3]}), "is a whole number, so the ends of its range must be"),
        (optimization(vary={"x": [0, 1], "plate": [0, 1]}), "vary.plate is not a number that has a range"),
        (optimization(vary={"x": [0, 1], "plate": {"choices": ["steel", "wood"]}}), "vary.plate reaches 'wood'"),
        (optimization(vary={"y": [0, 1]}), "inputs.x: field required"),
        (optimization({"x": 1}), "vary.x is also in inputs"),
        (optimization({"bolt": 1}), "inputs.bolt: unknown key"),
        (optimization(minimize="costs"), 'constraints.minimize names no output of BOWL; did you mean "cost"?'),
        (optimization(require={"reech": {"max": 1}}), 'require.reech names no output of BOWL; did you mean "reach"?'),
        (optimization(require={"reach": {"min": 2, "max": 1}}), "has its min above its max"),
        (optimization(max_evals=5), 'would enforce constraints.max_evals; did you mean "max_evaluations"?'),
        (optimization() | {"seed": 1}, '"seed" would have no effect here; it belongs in constraints'),
        (optimization({"x": 1}) | {"task_type": "OPTIMISATION"}, 'for a study, set task_type to "OPTIMIZATION"'),
        (optimization() | {"task_type": "OPTIMISATION"}, 'for a study, set task_type to "OPTIMIZATION"'),
        (study("OPTIMIZATION", minimize="cost"), 'constraints needs "vary" for OPTIMIZATION'),
        (study("CALIBRATION", **FIT), 'needs data: "observed", or "match"'),
        (study("CALIBRATION", **FIT, match="decay"), "give --measurements"),
        (study("CALIBRATION", {"x": 1}, fit={"bolts": [0, 9]}, observed={"cost": 1}), 'list them under "compare"'),
        (study("CALIBRATION", **FIT, observed={"cost": 1}, compare={"x": [1]}), "is also set by constraints.fit.x"),
        (study("CALIBRATION", **FIT, observed={"pair": [0] * 501}, max_evaluations=10_000), "at most 5,000,000"),
        (uncertain(x={"normal": [1, 0]}), "needs a standard deviation above 0"),
        (uncertain(x={"normal": [9, 1]}), "distributions.x reaches 11.326"),
        (uncertain(x={"lognormal": [300, 100]}), "describe the logarithm"),
        (study("SIMULATION", {"x": 1}, require={"costs": {"max": 1}}), "names no output of BOWL"),
    ],
)
async def test_a_study_that_does_not_fit_its_adapter_is_refused(data, message):
    with pytest.raises(RefusedError) as refusal:
        await accept(data)

    assert message in str(refusal.value)


async def test_a_rule_between_inputs_refuses_no_range_unless_nothing_passes_it():
    class Ordered(Bowl):
        class Inputs(BaseModel):
            x: float
            y: float

            @model_validator(mode="after")
            def check(self):
                if self.x >= self.y:
                    raise ValueError("x must be below y")
                return self

    assert (await accept(optimization(), Ordered)).study
    with pytest.raises(RefusedError, match="x must be below y"):
        await accept(optimization(vary={"x": [2, 3], "y": [0, 1]}), Ordered)


async def test_an_adapter_s_own_loop_may_have_the_name_of_a_study():
    class Looping(Bowl):
        loop = Loop(task_type="CALIBRATION", tolerance="miss", default_tolerance=1)

        def feedback(self, rounds, tolerance):
            return None

    assert (await accept(study("CALIBRATION", {"x": 1}), Looping)).loops
    assert not (await accept(study("CALIBRATION", **FIT, observed={"cost": 1}, miss=0.5), Looping)).loops


def test_a_finding_points_at_the_key_that_is_wrong():
    text = json.dumps(optimization(vary={"x": {"low": 1, "hihg": 2}}), indent=1)

    (finding,) = compile_simulation(parse_document(text, "study.json")).findings

    assert text.split("\n")[finding.line - 1][finding.column - 1 :].startswith('"hihg"')


async def test_validate_points_at_a_name_that_the_adapter_or_the_project_lacks(tmp_path):
    wing = study("OPTIMIZATION", domain="AERONAUTICS", vary={"wing_area": [8, 30]}, minimize="drag_n")
    (tmp_path / "wing.json").write_text(json.dumps(wing, indent=1))
    (tmp_path / "led.json").write_text(json.dumps(optimization(proposer="nobody"), indent=1))

    out = (await Command(tmp_path)("validate", "wing.json", "led.json", code=2)).out

    assert 'wing.json:8:4: error: constraints.vary.wing_area names no input of AERONAUTICS; did you mean "wing' in out
    assert "led.json:18:3: error: constraints.proposer names nothing in workflows/" in out


def decay(points):
    times = [10 * step / (points - 1) for step in range(points)]
    return Series(name="decay", x_label="t", y_label="T", x=times, y=[math.exp(-time) for time in times])


def test_a_series_is_read_between_its_points_only_if_they_are_close_enough():
    assert sample(decay(101), [0.25, 3.33]) == pytest.approx([math.exp(-0.25), math.exp(-3.33)], rel=1e-5)
    assert sample(decay(3), [5, 0]) == [math.exp(-5), 1]
    with pytest.raises(ValueError, match="too few points"):
        sample(decay(7), [0.5, 1])
    with pytest.raises(ValueError, match="runs from 0 to 10, and the measurements from 1 to 11"):
        sample(decay(101), [1, 11])

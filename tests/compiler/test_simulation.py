import json
import os
import random
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator, ValidationError, validators

from chainwright.compiler.simulation import compile_simulation, is_simulation
from chainwright.compiler.source.document import document_of, parse_document
from chainwright.schemas.errors import InvalidChainError
from chainwright.schemas.formats.simulation_task import SimulationRequest, json_schema

LEAST = {"objective": "Cool it", "domain": "SCIENTIFIC_DISCOVERY"}
LOOP = {"task_type": "ADAPTIVE_DISCOVERY_LOOP"}

ANYTHING = [None, True, False, 0, 1, 2.0, 2.5, -1, "", "2", "AB", [], [None], {}, {"a": 1}, 10**30]
NAMES = (["AB", "ROBOTICS", "A_", "A" * 61], ["A", "A" * 62, "AB\n", "\nAB", "ab", "_A", "A1", "ÄB"])
LABELS = (["", "safety", "😀" * 100], ["x" * 101])
# For each field, values at the edges of what is right and of what is wrong.
FIELDS = {
    "protocol_version": (["uim-task/1.0"], ["uim-task/1.1"]),
    "objective": (["x", " ", "😀" * 2000], ["", "x" * 2001]),
    "domain": NAMES,
    "task_type": LABELS,
    "inputs": ([{}, {"a": [1, None, {"b": 2.5}]}], []),
    "constraints": ([{}, {"max_iterations": 99}], []),
    "network_scope": (["", "local"], []),
    "authorized_principal": (["", "me"], []),
    "required_capabilities": ([[], ["AB"] * 12, NAMES[0]], [["AB"] * 13, *([name] for name in NAMES[1])]),
    "approval_requirements": ([[], ["a"] * 10, LABELS[0]], [["a"] * 11, LABELS[1], [1]]),
    "evidence_requirements": {"minimum_level": (["", "PEER_REVIEWED"], []), "other": (ANYTHING, [])},
    "execution_policy": {"mode": (["SIMULATION", "PHYSICAL", "EXTERNAL"], ["simulation"]), "other": (ANYTHING, [])},
    "resource_budget": {
        "max_external_usd": ([0, -0.0, 0.01, 100_000, 100_000.0], [-1e-9, 100_000.01]),
        "max_runtime_ms": ([50, 50.0, 30_000, 3e4], [49, 30_001, 50.5, 1e300]),
        "max_attempts": ([1, 2, 3.0], [0, 4, 1.5]),
        "other": ([], [1]),
    },
    "other": (ANYTHING, []),
}


def generated(fields, dice):
    data = {}
    for key, values in fields.items():
        if dice.random() > (0.97 if key in LEAST else 0.5):
            continue
        if dice.random() < 0.04:
            data[key] = dice.choice(ANYTHING)
        elif isinstance(values, dict):
            data[key] = generated(values, dice)
        elif choices := values[dice.random() < 0.08]:
            data[key] = dice.choice(choices)
    return data


def ecma_pattern(validator, pattern, instance, schema):
    """JSON Schema's `$` is the very end. Python's, which the library uses, also matches before a last newline."""
    if isinstance(instance, str) and not re.search(pattern.replace("$", r"\Z"), instance):
        yield ValidationError("no match")


def published():
    beside = Path(__file__).parents[3].glob("*/spec/uim-task.schema.json")
    path = os.environ.get("UIM_SCHEMA") or next(beside, None)
    if path is None or not Path(path).exists():
        pytest.skip("set UIM_SCHEMA to the published uim-task.schema.json")
    return json.loads(Path(path).read_text("utf-8"))


def compiled(**fields):
    return compile_simulation(document_of({**LEAST, **fields}, "task.json"))


@pytest.mark.parametrize("schema", [json_schema, published])
def test_the_model_and_the_schema_agree_on_generated_requests(schema):
    validator = validators.extend(Draft202012Validator, {"pattern": ecma_pattern})(schema())
    dice, accepted = random.Random(4), 0
    for _ in range(4000):
        data = generated(FIELDS, dice)
        try:
            request = SimulationRequest.model_validate(data)
        except ValueError:
            assert not validator.is_valid(data), data
            assert any(one.severity == "error" for one in compile_simulation(document_of(data, "t")).findings), data
        else:
            accepted += 1
            assert validator.is_valid(data), data
            assert SimulationRequest.model_validate_json(json.dumps(data)) == request
            assert SimulationRequest.model_validate_json(request.encode()) == request
    assert 1000 < accepted < 3000


def test_the_envelope_has_the_published_fields_and_statuses():
    ours, theirs = (schema()["$defs"]["envelope"] for schema in (json_schema, published))
    assert set(ours["required"]) == set(theirs["required"])
    assert set(ours["properties"]["status"]["enum"]) == set(theirs["properties"]["status"]["enum"])


def test_the_schema_file_is_current():
    Draft202012Validator.check_schema(json_schema())
    assert json.loads((Path(__file__).parents[2] / "schemas/uim-task.schema.json").read_text("utf-8")) == json_schema()


def test_defaults_are_filled_in():
    request = compiled().require()
    assert (request.task_type, request.execution_policy.mode) == ("SIMULATION", "SIMULATION")
    assert request.evidence_requirements.minimum_level == "NUMERICAL_SIMULATION"
    assert request.resource_budget.model_dump() == {"max_external_usd": 0, "max_runtime_ms": None, "max_attempts": 2}
    assert (request.network_scope, request.authorized_principal) == (None, None)


@pytest.mark.parametrize(
    ("data", "expected"),
    [({"domain": 1}, True), (LEAST, True), ({**LEAST, "tasks": []}, False), ({"id": "a"}, False), (["domain"], False)],
)
def test_a_simulation_is_told_from_a_chain(data, expected):
    assert is_simulation(data) is expected


def test_all_mistakes_come_at_once_with_line_and_field():
    text = "domain: robotics\nresource_budget:\n  max_attempts: 4\n  max_runtime: 60\ninputs:\n  mass_kg: [1, .nan]\n"
    with pytest.raises(InvalidChainError) as raised:
        compile_simulation(parse_document(text, "task.yaml")).require()
    found = [(one.file, one.line, one.message.split()[0]) for one in raised.value.findings]
    assert found == [
        ("task.yaml", 1, "objective"),
        ("task.yaml", 1, "domain"),
        ("task.yaml", 3, "resource_budget.max_attempts"),
        ("task.yaml", 4, "resource_budget"),
        ("task.yaml", 6, "inputs.mass_kg[1]"),
    ]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 10**400])
def test_a_spend_beyond_numbers_is_an_error(value):
    assert "max_external_usd must" in compiled(resource_budget={"max_external_usd": value}).findings[0].message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"resource_budget": {"max_runtime_ms": 60_000}},
            "resource_budget.max_runtime_ms must be at most 30,000, and it is 60000",
        ),
        (
            {"resource_budget": {"max_runtime_ms": "1s"}},
            'resource_budget.max_runtime_ms must be a whole number, and it is "1s"',
        ),
        ({"network_scope": 3}, "network_scope must be text, and it is 3"),
        ({"authorized_principal": []}, "authorized_principal must be text, and it is a list of 0"),
    ],
)
def test_a_bad_value_gets_one_plain_message(fields, message):
    assert [one.message for one in compiled(**fields).findings] == [message]


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("input", "inputs"),
        ("constrains", "constraints"),
        ("tasktype", "task_type"),
        ("evidence_requirement", "evidence_requirements"),
    ],
)
def test_a_misspelt_field_is_refused_with_the_nearest_name(key, meant):
    result = compiled(**{key: {}, "$schema": "uim-task.schema.json"})
    assert result.request is None
    assert [one.message for one in result.findings] == [
        f'unknown key "{key}" would have no effect; did you mean "{meant}"?'
    ]


def test_a_key_that_resembles_no_field_is_only_a_warning():
    result = compiled(colour="red")
    assert result.request is not None
    assert [one.message for one in result.findings] == ['unknown key "colour" is ignored; remove it']


def test_a_field_that_is_given_twice_is_refused():
    text = "objective: Cool\ndomain: AB\nconstraints: {miss: 1}\nconstraints: {max_iterations: 2}\n"
    assert [(one.severity, one.kind) for one in compile_simulation(parse_document(text, "task.yaml")).findings] == [
        ("error", "duplicate_key")
    ]


def test_strict_makes_a_warning_an_error():
    assert compile_simulation(document_of({**LEAST, "colour": "red"}, "task.json"), strict=True).request is None


@pytest.mark.parametrize(
    "fields",
    [
        {"approval_requirement": ["safety"]},
        {"approvalRequirements": ["safety"]},
        {"approvals": ["safety"]},
        {"execution_policy": {"approval_requirements": ["safety"]}},
        {"resource_budgets": {}},
        {"budget": {}},
        {"max_external_usd": 5},
        {"max_iterations": 2},
        {"max_drag_n": 500},
        {"airspeed_m_s": 80},
        {"limits": {"drag_n": [0, 500]}},
        {"endpoint_error_tolerance_c": 0.001},
    ],
)
def test_a_misspelt_or_misplaced_safeguard_is_an_error(fields):
    assert [(one.severity, one.kind) for one in compiled(**fields).findings] == [("error", "unknown_key")]


@pytest.mark.parametrize(
    "fields",
    [
        {"domain": "ROBOTICS"},
        {"execution_policy": {"mode": "PHYSICAL"}},
        {"resource_budget": {"max_external_usd": 0.01}},
        *({"constraints": {"max_iterations": rounds}} for rounds in (0, 7, 2.5, True, "3", None, [])),
    ],
)
def test_a_discovery_loop_out_of_its_bounds_is_refused(fields):
    assert [(one.severity, one.kind) for one in compiled(**LOOP, **fields).findings] == [("error", "bad_loop")]


@pytest.mark.parametrize("rounds", [1, 6, 3.0])
def test_a_discovery_loop_within_its_bounds_is_accepted(rounds):
    assert compiled(**LOOP, constraints={"max_iterations": rounds}).require().constraints == {"max_iterations": rounds}

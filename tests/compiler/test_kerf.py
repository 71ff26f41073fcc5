"""Recognizing, checking and compiling kerf workflows."""

import json
import random

import jsonschema
import pytest

from chainwright.runtime.project import Project
from chainwright.schemas.formats.kerf import json_schema
from support.compiling import compile_source
from support.random_data import random_data

SUMMARY = {"task_type": "summarization"}


@pytest.fixture
def compiled(tmp_path):
    def compile_with(workflow, files=(), strict=False):
        text = workflow if isinstance(workflow, str) else json.dumps(workflow, indent=1)
        for name, content in {"workflows/main.json": text, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return compile_source(tmp_path / "workflows/main.json", strict=strict, project=Project(tmp_path))

    return compile_with


def step(tool, condition="always_true", **params):
    return {"tool_chain": [{"tool": tool, "condition": condition, "params": params}]}


@pytest.mark.parametrize(
    ("workflow", "severity", "line", "message"),
    [
        ({"task_type": "summarisation"}, "error", 2, 'did you mean "summarization"'),
        ({"fallback": None}, "error", 2, '"deterministic" or "flag"'),
        ({"task_type": "classification"}, "error", 2, 'needs the template param "categories"'),
        ({"task_type": "structured_extraction", "template_params": {"field": "a"}}, "error", 3, 'rename "field"'),
        ({**SUMMARY, "schema_path": "schemas/gone.json"}, "error", 3, "schemas/gone.json"),
        ({"tool_chain": ["lowercase"]}, "error", 3, '{"tool": "lowercase"}'),
        (step("truncate", max_length=-3), "error", 7, "0 or more"),
        (step("regex_replace", pattern="(a"), "error", 7, "missing )"),
        (step("regex_replace", "has_html", pattern="(a"), "warning", 7, "missing )"),
        (step("regex_replace", pattern="a", flags="gi"), "warning", 8, 'the flag "g" is ignored'),
        (step("truncate", maxlength=3), "warning", 7, 'did you mean "max_length"'),
        (step("route_by_length", routes={"short": "a"}), "warning", 8, 'did you mean "short_text"'),
        (step("normalise_text"), "warning", 4, 'did you mean "normalize_text"'),
        (step("lowercase", "has_htm"), "warning", 5, 'did you mean "has_html"'),
        ({"tool_chian": [{"tool": "lowercase"}]}, "warning", 2, 'did you mean "tool_chain"'),
        ({}, "warning", 1, "returns its input"),
        ({"schema_path": "schemas/gone.json"}, "warning", 2, "give a task_type"),
        ('{"fallback": "flag",\n"fallback": "retry"}', "error", 2, "already given on line 1"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_its_fix(compiled, workflow, severity, line, message):
    result = compiled(workflow)

    (finding,) = result.findings
    assert (finding.severity, finding.line, result.plan is None) == (severity, line, severity == "error")
    assert message in finding.message
    assert compiled(workflow, strict=True).plan is None


def test_an_infinite_param_is_refused_and_not_stored_as_null(tmp_path):
    (file := tmp_path / "a.yaml").write_text("tool_chain:\n  - tool: own\n    params: {limit: .inf}")

    result = compile_source(file)

    assert (result.plan, result.findings[0].kind, result.findings[0].line) == (None, "malformed", 3)


def test_a_tool_that_the_project_may_register_is_not_second_guessed(compiled):
    tools = {"tools/own.py": 'def register(m):\n    m.register_tool("truncate", f), m.register_tool("tag", f)'}

    assert compiled(step("truncate", max_length=-3, marker="…"), tools).findings == ()
    assert compiled(step("tag"), tools).findings == ()


def test_only_in_a_kerf_project_is_a_file_of_unknown_keys_a_kerf_workflow(compiled):
    assert compiled({"id": "notes"}).plan is None
    assert compiled({"id": "notes"}, {".kerf": ""}).plan.origin == "kerf"
    assert compiled({"id": "typo", "taks": [{"id": "a", "handler": "noop"}]}).plan is None


@pytest.mark.parametrize(
    "attempt",
    [
        {"id": "a", "Task": []},
        {"id": "a", "taks": [{"id": "b", "tool": "lookup"}]},
        {"id": "a", "steps": {"b": {"handler": "noop"}}},
        {"chain": {"id": "a", "tasks": []}},
    ],
)
def test_a_chain_with_its_tasks_misplaced_is_refused_in_a_kerf_project_too(compiled, attempt):
    assert compiled(attempt, {".kerf": ""}).plan is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_kerf_toml_gives_the_default_fallback_however_it_was_saved(compiled, tmp_path, encoding):
    config = '[server]\r\nport = "9000"\r\n[defaults]\r\nfallback = "flag" # é\r\n'.encode(encoding)

    assert compiled(SUMMARY, {"kerf.toml": config}).plan.fallback == "flag"
    assert (Project(tmp_path).kerf_config().host, Project(tmp_path).kerf_config().port) == (None, 9000)


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ('[defaults]\nfallback = "ignore"', 'kerf.toml:2: error: defaults.fallback is "ignore"; it must be "retry"'),
        ("[server]\n# port = 1\nport = 70000", "kerf.toml:3: error: server.port is 70000"),
        ("[defaults", "kerf.toml: error: this cannot be read as TOML"),
        ("[default]", 'kerf.toml:1: warning: the key "default" is ignored; did you mean "defaults"?'),
        ('fallback = "flag"', 'kerf.toml:1: warning: the key "fallback" is ignored; put it under [defaults]'),
    ],
)
def test_a_mistake_in_kerf_toml_is_named(compiled, config, shown):
    result = compiled(SUMMARY, {"kerf.toml": config})

    assert str(*result.findings).startswith(shown)
    assert (result.plan is None) == ("error" in shown)


@pytest.mark.parametrize(
    ("categories", "allowed"),
    [
        ("bug, feature request,question", ["bug", "feature request", "question"]),
        ("a, b, or c.", ["a", "b", "c"]),
        (["Rock, Pop", "area:ui"], ["Rock, Pop", "area:ui"]),
        ({"bug": "a defect", "wish": "the rest"}, ["bug", "wish"]),
        ("positive or negative", None),
        ("spam/ham", None),
        ("bug (a crash, say), question", None),
        ("bug: a defect, wish: the rest", None),
        ([1, 2], None),
    ],
)
def test_a_reply_is_restricted_to_the_categories_only_if_they_are_a_plain_list(compiled, categories, allowed):
    ask, _ = compiled({"task_type": "classification", "template_params": {"categories": categories}}).plan.tasks

    assert ask.extraction.json_schema["properties"]["category"].get("enum") == allowed


WORDS = [*json_schema()["properties"], "tool", "condition", "params", "truncate", "regex_replace", "route_by_length"]
WORDS += ["pattern", "flags", "routes", "max_length", "classification", "categories", "flag", "", "("]


def test_any_data_gives_errors_or_is_what_the_published_schema_allows():
    rng, validator, valid = random.Random(1), jsonschema.Draft202012Validator(json_schema()), 0

    def word():
        return rng.choice(WORDS)

    def fields():
        return {word(): random_data(rng, word, word) for _ in range(rng.randint(0, 3))}

    for _ in range(300):
        steps = rng.sample([{"tool": word(), "params": fields()}, random_data(rng, word, word)], rng.randint(0, 2))
        workflow = {"tool_chain": steps, **fields()}

        result = compile_source(workflow)

        assert (result.plan is None) == any(finding.severity == "error" for finding in result.findings), workflow
        if result.plan is not None:
            valid += 1
            validator.validate(workflow)
            assert result.plan.model_validate_json(result.plan.encode()) == result.plan, workflow
    assert 30 < valid < 270

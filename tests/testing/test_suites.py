"""Files of chain tests, and their matchers."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from chainwright.compiler.source.document import parse_document, read_document
from chainwright.compiler.suites import differences, in_closest_order, read_suite
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.schemas import InvalidChainError, RefusedError
from chainwright.schemas.formats.chain_test import json_schema
from chainwright.starter.testing.runner import load_suites
from support.builders import chain, task

ROOT = Path(__file__).parents[2]
SUITE = "chain: echo\ntests:\n  - name: größe\n    input: é\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("expect: {ouput: x}", 'unknown key "ouput"; did you mean "output"?'),
        ("expect: {status: complete}", 'did you mean "completed"?'),
        ("expect: {output: {matches: '('}}", "takes a regular expression"),
        ("expect: {output: {contains: 3}}", "takes text or a list of texts"),
        ("replies: [{task: a}]", 'give "content" or "tool_calls"'),
        ("replies: [{content: a, times: 0}]", '"times" must be at least 1'),
        ("replies: [{content: a, item: -1}]", '"item" is an index from 0'),
        ("replies: [{error: {status: 200}}]", "from 400 to 599"),
        ("replies: {content: a}", "must be a list"),
        ("tools: {crn.find: []}", 'no tool provider "crn"; did you mean "crm"?'),
        ("tools: {crm: []}", 'write "crm" as provider.tool'),
        ("tools: {crm.find: [{result: 1, error: no}]}", 'give one of "result", "error" and "timeout"'),
        ("read_only: [crm.find]", 'is not under "tools"'),
        ("verdicts: [{action: aprove}]", 'did you mean "approve"?'),
        ("verdicts: [{action: answer}]", 'give the answer in "value"'),
        ("budget: {tokens: -1}", "a budget cannot be below 0"),
        ("name: again", "was already given on line 3"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_its_fix(line, message):
    with pytest.raises(InvalidChainError) as refusal:
        read_suite(parse_document(f"{SUITE}    {line}\n", "t.yaml"), ["crm"])

    (finding,) = refusal.value.findings
    assert (finding.file, finding.line) == ("t.yaml", 5)
    assert message in finding.message


@pytest.fixture
def project(tmp_path):
    for folder in ("workflows", "tests"):
        (tmp_path / folder).mkdir()
    (tmp_path / "workflows" / "echo.json").write_text(json.dumps(chain(task("echo"))))
    return Project(tmp_path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_is_read_however_it_was_saved(project, encoding, newline):
    (project.root / "tests" / "echo.yaml").write_text(SUITE, encoding, newline=newline)

    (loaded,) = load_suites(project, Settings(), [])

    assert [(case.name, case.input) for case in loaded.suite.tests] == [("größe", "é")]


def test_other_data_beside_the_tests_is_left_alone_unless_it_is_named(project):
    (project.root / "tests" / "echo.yaml").write_text(SUITE)
    (data := project.root / "tests" / "data.json").write_text('{"orders": []}')

    assert len(load_suites(project, Settings(), [])) == 1
    with pytest.raises(InvalidChainError, match='unknown key "orders"'):
        load_suites(project, Settings(), [data])


def test_an_unknown_chain_is_reported_in_the_tests_file(project):
    (project.root / "tests" / "echo.yaml").write_text(SUITE.replace("echo", "ecko"))

    with pytest.raises(InvalidChainError, match=r'echo.yaml:1:8: .*did you mean "echo"'):
        load_suites(project, Settings(), [])


def test_a_project_without_tests_does_not_pass(project):
    with pytest.raises(RefusedError, match="there are no chain tests"):
        load_suites(project, Settings(), [])


def test_the_json_schema_takes_the_examples_and_the_manual_and_no_misspelling():
    validator = jsonschema.Draft202012Validator(json_schema())
    shown = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/testing.md").read_text("utf-8"), re.DOTALL)[0]
    documents = [parse_document(shown, "t.yaml"), *map(read_document, ROOT.glob("examples/*/tests/*.yaml"))]

    assert len(documents) >= 5
    assert [each.name for each in documents if not validator.is_valid(each.data)] == []
    assert not validator.is_valid({"chain": "a", "tests": [{"name": "b", "expect": {"ouput": 1}}]})


@pytest.mark.parametrize(
    ("expected", "fits", "does_not_fit"),
    [
        (1, 1.0, True),
        (None, None, ""),
        ({"a": 1}, {"a": 1}, {"a": 1, "b": 2}),
        ([1], [1], [1, 1]),
        ({"has": {"a": {"contains": "x"}}}, {"a": "xy", "b": 2}, {"a": "y"}),
        ({"contains": ["a", "b"]}, "ba", "a"),
        ({"excludes": "a"}, "b", None),
        ({"matches": "^[0-9]+$"}, "12", "12a"),
        ({"equals": {"has": 1}}, {"has": 1}, {"has": True}),
    ],
)
def test_an_expectation_takes_what_fits_and_nothing_else(expected, fits, does_not_fit):
    assert list(differences(expected, fits)) == []
    assert len(list(differences(expected, does_not_fit))) == 1


def test_calls_in_any_order_are_paired_so_that_a_loose_expectation_takes_what_is_left():
    assert in_closest_order([{"contains": "a"}, "a"], ["a", "ab"]) == ["ab", "a"]

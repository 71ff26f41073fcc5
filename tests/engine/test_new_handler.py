"""The handler in docs/extending.md, added with one file and one line, works in every command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from support.extending import example_blocks, extended_package

CHAIN = example_blocks("Add a handler")["workflows/inbox.yaml"]
TESTS = """
chain: inbox
tests:
  - {name: clean, input: Hello., expect: {path: [look], output: Hello.}}
  - {name: flagged, input: Buy a GIFT CARD., expect: {path: [look, refuse], status: failed}}
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return os.environ | extended_package(tmp_path_factory.mktemp("site"), "Add a handler")


@pytest.fixture
def chainwright(environment, tmp_path):
    for name, text in {"chainwright.toml": "", "workflows/inbox.yaml": CHAIN, "tests/inbox.yaml": TESTS}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*arguments):
        command = [Path(sys.executable).with_name("chainwright"), *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_validation_checks_its_settings_and_its_branches(chainwright, tmp_path):
    (tmp_path / "workflows/empty.yaml").write_text(CHAIN.replace("[wire transfer, gift card]", "[]"))
    (tmp_path / "workflows/dead.yaml").write_text(CHAIN.replace("when: flagged", "when: found"))

    findings = json.loads(chainwright("validate", "--strict", "--json").stdout)

    assert {(Path(each["file"]).stem, each["kind"]) for each in findings if each["task"] == "look"} == {
        ("empty", "no_phrases"),
        ("dead", "dead_branch"),
    }


def test_the_json_schema_describes_it(chainwright):
    schema = Draft202012Validator(json.loads(chainwright("schema").stdout))

    assert schema.is_valid(YAML().load(CHAIN))
    assert not schema.is_valid(YAML().load(CHAIN.replace("[wire transfer, gift card]", "3")))


def test_graph_draws_it(chainwright):
    assert "look<br>screen" in chainwright("graph", "inbox").stdout


def test_chain_tests_run_it_in_both_forms(chainwright, tmp_path):
    (tmp_path / "workflows/short.yaml").write_text(example_blocks("Add a handler")["workflows/short.yaml"])
    (tmp_path / "tests/short.yaml").write_text(TESTS.replace("inbox", "short"))

    result = chainwright("test")

    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 of 4 tests passed" in result.stderr


def test_importing_the_handlers_loads_neither_temporal_nor_an_http_client():
    program = "import sys, chainwright.activities.handlers; print(*{name.split('.')[0] for name in sys.modules})"

    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()

    assert "pydantic" in loaded
    assert not {"temporalio", "httpx", "botocore", "numpy"}.intersection(loaded)

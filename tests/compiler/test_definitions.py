import copy
import json
import os
import random
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.chain.mermaid import mermaid
from chainwright.compiler.compile import chain_schema
from chainwright.schemas.plan import Plan
from support.cases import chain_cases
from support.compiling import branch, compile_source, task

ROOT = Path(__file__).parents[2]
MANUAL = "".join((ROOT / f"docs/reference/{page}.md").read_text("utf-8") for page in ("chain-format", "short-tasks"))
EXAMPLES = re.findall(r"^```(json|yaml)\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)
CASES = chain_cases()
SCHEMA = Draft202012Validator(chain_schema(HANDLERS))
SECTIONS = [SCHEMA.schema, *SCHEMA.schema["$defs"].values()]
KEYS = sorted({key for section in SECTIONS for key in section.get("properties", ())})
ODD_VALUES = [
    *(None, True, 0, -1, 2.5, 2**63, 10**400, float("nan"), float("inf"), [], {}, [None], [[]], {"": None}),
    *("", " ", "end", "a", "a->a", "\ud800", "\x00", "9" * 5000, "{{", "{{.}}", "{{var:}}", "{{edge_count:->}}"),
    *("tools", "route", "raise_error", "default", "gt", "edge_traversed_at_least", "previous_output", "1e400h"),
    *("approval", "ask", "pause", "never", "1d"),
]
ODD_TEXT = [*"{}[]:,\"'\\#&*!|>-?%@`\t\r\n\x00\x85\u2028\ufeff", "/*", "//", "<<: ", "&a ", "*a", "---\n", "\\ud800"]


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "schemas/task-chain.schema.json").read_text("utf-8")) == SCHEMA.schema, "run `make docs`"


def test_the_schema_is_a_json_schema():
    Draft202012Validator.check_schema(chain_schema(HANDLERS))


def test_the_schema_accepts_every_valid_recorded_chain():
    valid = {name: case["chain"] for name, case in CASES.items() if case["expect"]["status"] != "invalid"}
    assert [name for name, chain in valid.items() if not SCHEMA.is_valid(chain)] == []


def test_the_schema_accepts_our_additions():
    assert SCHEMA.is_valid({"id": "c", "tasks": [task("a", "noop", branch("ge", "1"), with_={"n": 1}, eval="1")]})


def test_the_schema_accepts_questions_and_pauses():
    tasks = [task("a", "approval", approval={"quorum": 2}, on_error=None), task("b", "ask", ask={"schema": {}})]
    assert SCHEMA.is_valid({"id": "c", "on_error": "pause", "tasks": tasks})


@pytest.mark.parametrize("fields", [{"approval": {"aprovers": []}}, {"on_error": "wait"}, {"ask": {"schema": "x"}}])
def test_the_schema_shows_an_editor_a_faulty_question(fields):
    assert not SCHEMA.is_valid({"id": "c", "tasks": [task("a", **fields)]})


@pytest.mark.parametrize("tasks", [[], [task("a", "chat")], [task("a", "noop", branch("is", "x"))], [{"id": "a"}]])
def test_the_schema_shows_an_editor_what_is_wrong(tasks):
    assert not SCHEMA.is_valid({"id": "c", "tasks": tasks})


@pytest.mark.skipif("UPSTREAM_CHAINS" not in os.environ, reason="set UPSTREAM_CHAINS to a folder of contenox's chains")
def test_every_upstream_chain_is_valid():
    paths = sorted(Path(os.environ["UPSTREAM_CHAINS"]).glob("*.json"))
    assert paths
    for path in paths:
        compile_source(path).require()
        SCHEMA.validate(json.loads(path.read_text("utf-8")))


def test_the_manuals_examples_compile_without_a_finding(tmp_path):
    assert EXAMPLES
    for syntax, text in EXAMPLES:
        (tmp_path / f"example.{syntax}").write_text(text, "utf-8")
        assert compile_source(tmp_path / f"example.{syntax}").findings == ()


def test_the_manual_names_every_field():
    assert [key for key in KEYS if not re.search(f"`{key}[`:]", MANUAL)] == []


def assert_sound(result):
    assert (result.plan is None) == any(finding.severity == "error" for finding in result.findings)
    assert all(str(finding).encode() for finding in result.findings)
    if result.plan:
        assert Plan.model_validate_json(result.plan.encode()) == result.plan
        assert mermaid(result.plan, HANDLERS).encode()


def containers(data):
    if isinstance(data, dict | list):
        yield data
        for item in data.values() if isinstance(data, dict) else data:
            yield from containers(item)


@pytest.mark.parametrize("seed", range(4))
def test_no_change_to_a_chains_data_crashes_the_compiler(seed):
    chance = random.Random(seed)
    chains = [case["chain"] for case in CASES.values()]
    for _ in range(400):
        chain = copy.deepcopy(chance.choice(chains))
        for _ in range(chance.randint(1, 3)):
            nodes = list(containers(chain))
            node = chance.choice(nodes)
            value = copy.deepcopy(chance.choice(ODD_VALUES if chance.random() < 0.9 else nodes))
            if isinstance(node, list):
                node.insert(chance.randint(0, len(node)), value)
            else:
                node[chance.choice(list(node) if node and chance.random() < 0.5 else KEYS)] = value
        assert_sound(compile_source(chain))


@pytest.mark.parametrize("seed", range(4))
def test_no_change_to_a_chains_text_crashes_the_compiler(tmp_path, seed):
    chance = random.Random(seed)
    for _ in range(100):
        syntax, text = chance.choice(EXAMPLES)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(ODD_TEXT) + text[at + chance.choice([0, 0, 1, 20]) :]
        (tmp_path / f"chain.{syntax}").write_bytes(text.encode())
        assert_sound(compile_source(tmp_path / f"chain.{syntax}"))

"""What short tasks expand to, and that each mistake is reported in the author's words and on the author's line."""

import copy
import json
import random
import textwrap

import pytest
from jsonschema import Draft202012Validator

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.chain.mermaid import mermaid
from chainwright.compiler.compile import chain_schema
from chainwright.compiler.typed_tools import result_schema
from chainwright.runtime.project import Project
from chainwright.schemas.plan import Plan
from support.compiling import compile_source, compiled, task

CLOSED = {
    "type": "object",
    "properties": {
        "total": {"type": "number"},
        "paid": {"type": "boolean"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
    },
    "additionalProperties": False,
    "$defs": {"line": {"properties": {"price": {}}, "additionalProperties": False}},
}
ERP = """
from dataclasses import dataclass
from typing import NotRequired, TypedDict
from pydantic import BaseModel, Field

raise SystemExit("checking a chain must not run this")

class Entry(TypedDict):
    entry: str
    parent: NotRequired["Entry"]

@dataclass
class Page:
    entries: list[Entry]

class Plain(BaseModel):
    name: str

class Renamed(BaseModel):
    name: str = Field(alias="title")

def book() -> Entry: ...
def page() -> Page | None: ...
def renamed() -> Renamed: ...
def loose() -> dict: ...
@retry
def wrapped() -> Entry: ...

def register(manager):
    manager.tool(book), manager.tool(page, name="list"), manager.tool(renamed), manager.tool(loose)
    manager.tool(wrapped)

    @manager.tool(idempotent=True)
    async def plain() -> Plain: ...
"""


@pytest.fixture
def findings(tmp_path):
    """Compile a chain whose second task, `a`, has the given keys from line 5 on."""
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "erp.py").write_text(ERP)
    (tmp_path / "invoice.json").write_text(json.dumps(CLOSED))

    def compile_keys(keys, first="llm: Read., schema: invoice.json"):
        text = f"id: c\ntasks:\n  - {{id: read, {first}}}\n  - id: a\n{textwrap.indent(keys, '    ')}"
        (tmp_path / "c.yaml").write_text(text)
        return compile_source(tmp_path / "c.yaml", project=Project(tmp_path)).findings

    return compile_keys


@pytest.mark.parametrize(
    ("keys", "line", "message"),
    [
        ("llm: Hi.\ntool: erp.book", 6, "a task has one verb, and this has llm and tool"),
        ("with: 1\ntol: erp.book", 6, 'unknown verb "tol"; did you mean "tool"?'),
        ("tools: erp.book", 5, 'did you mean "tool"?'),
        ("with: 1", 4, "it has no verb and no handler; add one of llm, agent"),
        ("set: 1\niff: true", 6, 'unknown key "iff"; did you mean "if"?'),
        ("tool: erp.book\nsystem: Hi.", 6, "it goes beside llm or agent"),
        ("llm: Hi.\nwith: 1", 6, 'unknown key "with"; it goes beside tool'),
        ("set: 1\ninput_var: read", 6, "it belongs to a full task"),
        ("approval:\n  aprovers: [ana]", 6, 'did you mean "approvers"?'),
        ("approval:\n  approvers: [ana]\n  quorum: 2", 7, "quorum is 2"),
        ("set: 1\nif: .read.total > 5", 6, "if must give true or false"),
        ("set: 1\nif: '{{.read.total}} > 5'", 6, "if must give true or false"),
        ("set: 1\nif: '{{.read.total}}'", 6, "if must give true or false"),
        ("set: 1\nif: '{{or .read.paid (len .read.lines)}}'", 6, "if must give true or false"),
        ("set: 1\nif: 0", 6, "if must give true or false"),
        ("set: 1\nif: ''", 6, "if must give true or false"),
        ("set: 1\nif:", 6, "if is empty"),
        ("set: 1\nif: [true]", 6, "must be true or false or text, not a list"),
        ("set: 1\nif: '{{gt .raed.total 5}}'", 6, 'if: there is no variable "raed"; did you mean "read"?'),
        ("set:\n  n: '{{.read.totl}}'", 6, 'set: .read has no field "totl"; did you mean "total"?'),
        ("llm: '{{range .read.lines}}{{.prize}}{{end}}'", 5, 'llm: . has no field "prize"; did you mean "price"?'),
        ("llm: Hi.\nsystem: '{{with .read}}{{$.read.x}}{{end}}'", 6, "its fields are total, paid, lines"),
        ("llm: '{{.a.text}}'", 5, '.a has no field "text"'),
        ("set: {n: 1}\nprint: '{{.a.m}}'", 6, 'print: .a has no field "m"'),
        ("tool: erp.book\nprint: '{{.a.entyr}}'", 6, 'did you mean "entry"?'),
        ("handler: noop\nwith: '{{.read.totl}}'", 6, 'did you mean "total"?'),
        ("fail: '{{.read'", 5, "fail: "),
        ("fail: ''", 5, "fail has no message"),
        ("fail: No.\nnext: read", 6, "fail always fails"),
        ("ask: '{{.nothing}}'", 5, 'ask: there is no variable "nothing"'),
        ("set: 1\nnext: raed", 6, 'next names "raed", which is not a task; did you mean "read"?'),
        ("set: 1\ncases:\n  1: end\n  2: raed", 8, 'cases names "raed"'),
        ("set: 1\nswitch: x", 6, "switch has nothing to choose from"),
        ("set: 1\non_failure: raed", 6, 'on_failure names "raed"'),
        ("ask: Well?\non_expired: raed", 6, 'on_expired names "raed"'),
        ("set: 1\nmax_visits: 0", 6, "max_visits must be 1 or more"),
        ("set: 1\nnext: a", 6, 'give "a" a max_visits'),
        ("set: 1\nmax_visits: 2\non_failure: a", 7, "no counter ends the loop a -> a"),
        ("tool: book", 5, "tool must be a fixed provider.name"),
        ("llm: Hi.\nmodel: gpt", 6, "write the model as provider/model"),
        ("llm: Hi.\nmodel: '{{.input}}'", 6, "model is settled when the run starts"),
        ("llm: Hi.\nthink: hard", 6, "is not a think level"),
        ("llm: Hi.\ntemperature: hot", 6, 'temperature of task "a" must be a number'),
        ("llm: Hi.\nschema:\n  required: []\n  type: bool", 8, "the schema is not a valid JSON Schema"),
        ("llm: Hi.\nschema: gone.json", 6, "gone.json: cannot read this file"),
        ("agent: Hi.", 4, "the agent has no tools"),
        ("agent: Hi.\ntools: [erp]\nmax_turns: 0", 7, "max_turns must be from 1"),
        ("map: each\nwith: text", 6, "map takes json, but its with gives string"),
        ("parallel:\n  x: {handler: noop}", 6, "a branch takes short tasks only"),
        ("call: gone", 5, 'workflows/ has no workflow "gone"'),
        ("simulate: cooling.json", 5, "to run a task file, use call"),
    ],
)
def test_a_mistake_is_reported_once_where_it_was_written(findings, keys, line, message):
    (finding,) = findings(keys)

    assert message in finding.message
    assert finding.line == line


@pytest.mark.parametrize(
    "keys",
    [
        "set: 1\nif: true",
        "set: 1\nif: '{{var:go}}'",
        "set: 1\nif: '{{and .read.paid (gt .read.total {{var:least}})}}'",
        "set: 1\nif: '{{if .read.lines}}true{{else}}false{{end}}'",
        "set: '{{range .read.lines}}{{.price.anything}}{{end}} {{.input.anything}}'",
        "set: 1\nmax_visits: 2\nnext: read",
        "tool: erp.loose\nprint: '{{.a.anything}}'",
        "llm: Hi.\nmodel: '{{var:m}}'\nmax_tokens: '{{var:n|9}}'\nsystem: '{{.read}}'",
    ],
)
def test_what_can_be_right_is_no_finding(findings, keys):
    assert findings(keys) == ()


def test_a_skipped_visit_does_not_bound_a_loop():
    first = {"id": "a", "if": "{{.input}}", "set": 1, "max_visits": 2}

    assert [each.kind for each in compiled(first, {"id": "b", "set": 1, "next": "a"}).findings] == ["unbounded_cycle"]


def test_the_inputs_schema_is_checked_and_closes_its_fields():
    (unknown,) = compiled({"id": "a", "set": "{{.input.totl}}"}, input=CLOSED).findings
    (invalid,) = compiled({"id": "a", "set": 1}, input={"type": "text"}).findings

    assert (unknown.kind, invalid.kind) == ("unknown_field", "bad_schema")


def test_a_task_called_input_does_not_change_the_inputs_schema():
    first = {"id": "input", "llm": "{{.input.total}}"}

    assert compiled(first, {"id": "b", "set": "{{.input_eval}}"}, input=CLOSED).require().input_schema == CLOSED


def test_a_tools_result_is_known_only_where_its_source_leaves_no_doubt(findings, tmp_path):
    def fields(tool):
        return (result_schema(tmp_path, "erp", tool) or {}).get("properties")

    assert [*fields("book")] == [*fields("list")["entries"]["items"]["properties"]] == ["entry", "parent"]
    assert [*fields("plain")] == ["name"]
    assert [fields(tool) for tool in ("page", "renamed", "loose", "wrapped")] == [None] * 4


def test_a_plan_has_the_authors_tasks_and_no_others():
    plan = compiled(
        {"id": "check", "if": "{{.input}}", "approval": "Go?", "on_denied": "stop", "on_expired": "end"},
        {"id": "sort", "set": 1, "cases": {"1": "end"}, "next": "full"},
        task("full"),
        {"id": "stop", "fail": "No."},
        strict=True,
    ).require()

    assert [line.strip() for line in mermaid(plan, HANDLERS).splitlines()][2:] == [
        't0["check<br>approval<br>if #46;input"]',
        't1["sort<br>set"]',
        't2["full<br>noop"]',
        't3["stop<br>fail"]',
        'finish(["end"])',
        "start --> t0",
        "t0 --> t1",
        't0 -.->|"on denied"| t3',
        't0 -.->|"on expired"| finish',
        't0 -.->|"skipped"| t1',
        't1 -->|"1"| finish',
        't1 -->|"otherwise"| t2',
        "t2 --> finish",
    ]


def test_a_plan_of_full_tasks_keeps_its_bytes():
    assert compiled(task("a", "tools", "b", on_failure="b"), task("b")).plan.encode() == (
        b'{"version":1,"id":"chain","tasks":[{"id":"a","handler":"tools","tool":{"provider":"crm","name":"find"},'
        b'"branches":[{"operator":"default","goto":"b"}],"on_failure":"b"},{"id":"b","handler":"noop"}]}'
    )


def test_every_field_of_the_editors_schema_has_a_description():
    schema = chain_schema(HANDLERS)
    fields = [
        (key, field)
        for part in (schema, *schema["$defs"].values())
        for key, field in part.get("properties", {}).items()
    ]

    assert {"llm", "if", "input", "transition"} <= {key for key, _ in fields}
    assert [key for key, field in fields if not field.get("description")] == []


@pytest.mark.parametrize(
    ("keys", "is_valid"),
    [
        ({"llm": "Hi.", "schema": "a.json", "if": True}, True),
        ({"call": "other", "with": [1]}, True),
        ({"approval": {"quorum": 2}, "on_denied": "end"}, True),
        ({"llm": "Hi.", "tool": "a.b"}, False),
        ({"lmm": "Hi."}, False),
        ({"set": 1, "system": "Hi."}, False),
    ],
)
def test_the_editors_schema_knows_short_tasks(keys, is_valid):
    assert (
        Draft202012Validator(chain_schema(HANDLERS)).is_valid({"id": "c", "tasks": [{"id": "a", **keys}]}) == is_valid
    )


def test_no_value_in_a_short_task_crashes_the_compiler():
    chance = random.Random(0)
    parts = chain_schema(HANDLERS)["$defs"]
    verbs = {
        each["required"][0]: [*parts[each["$ref"].split("/")[-1]]["properties"]] for each in parts["ShortTask"]["anyOf"]
    }
    values = [None, True, 0, 2, 1.5, "", "a", "end", "a.b", "{{", "{{.a.b}}", "{{var:}}", [], ["a"], [None], {}]
    values += [{"": None}, {"a": "end"}, {"type": ["object"], "items": []}, {"anyOf": [True]}, CLOSED]
    for _ in range(1500):
        verb = chance.choice(sorted(verbs))
        keys = {key: copy.deepcopy(chance.choice(values)) for key in (verb, *chance.sample(verbs[verb], 2))}
        result = compiled({"id": "a", **keys}, {"id": "b", "set": "{{range .a}}{{.x}}{{end}}{{.a.x.y}}"})
        assert (result.plan is None) == any(finding.severity == "error" for finding in result.findings)
        assert result.plan is None or Plan.model_validate_json(result.plan.encode()) == result.plan

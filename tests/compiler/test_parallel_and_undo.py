"""What the compiler makes of `parallel` and `undo`, and where it reports their mistakes."""

import textwrap

import pytest

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.chain.loops import unbounded_plans
from chainwright.compiler.chain.mermaid import mermaid
from chainwright.runtime.project import Project
from support.compiling import compile_source

HEAD = "id: trip\ntasks:\n  - {id: first, tool: crm.find}\n"


@pytest.fixture
def compiled(tmp_path):
    def compiled(tasks):
        (tmp_path / "workflows").mkdir(exist_ok=True)
        (file := tmp_path / "workflows" / "trip.yaml").write_text(HEAD + textwrap.indent(tasks, "  "))
        return compile_source(file, project=Project(tmp_path), strict=True)

    return compiled


def in_branch(task):
    return f"- id: all\n  parallel:\n    fine: {{set: 1}}\n    other:\n      - {{id: one, set: 1}}\n      - {task}\n"


@pytest.mark.parametrize(
    ("tasks", "line", "kind", "says"),
    [
        ("- id: all\n  parallel: {}", 5, "bad_branches", "1 to 200 branches"),
        ("- id: all\n  parallel:\n    a: text", 6, "malformed", "must be a short task"),
        (in_branch("{id: two, set: '{{.frist}}'}"), 9, "unknown_template_var", 'did you mean "first"'),
        (in_branch("{id: two, set: '{{.fine}}'}"), 9, "unknown_template_var", 'no variable "fine"'),
        (in_branch("{id: two, set: 1, next: first}"), 9, "unknown_goto", "not a task"),
        (in_branch("{id: two, call: nowhere}"), 9, "unknown_workflow", "nowhere"),
        (in_branch("{id: two, set: 1, undo: {call: nowhere}}"), 9, "unknown_workflow", "nowhere"),
        (in_branch("{id: two, call: trip}"), 5, "unbounded_cycle", "can lead back"),
        (in_branch("{id: two, set: 1}") + "- {id: z, set: '{{.all.fien}}'}", 10, "unknown_field", '"fine"'),
        ("- id: a\n  set: 1\n  undo: {with: 1}", 6, "bad_undo", "either tool"),
        ("- id: a\n  set: 1\n  undo: {tool: a.b, call: c}", 6, "bad_undo", "either tool"),
        ("- id: a\n  set: 1\n  undo: crm.refund", 6, "malformed", "undo"),
        ("- id: a\n  fail: no\n  undo: {tool: a.b}", 6, "bad_undo", "never succeeds"),
        ("- id: a\n  set: 1\n  undo:\n    tool: refund", 7, "missing_tools", "provider.name"),
        ("- id: a\n  set: 1\n  undo:\n    tool: a.b\n    wiht: 1", 8, "unknown_key", '"with"'),
        ("- id: a\n  set: 1\n  undo:\n    tool: a.b\n    with: '{{.b}}'", 8, "unknown_template_var", "undo.with"),
        ("- {id: a, set: 1, undo: {tool: a.b}}\n- {id: undo a, set: 1}", 5, "reserved_id", "rename"),
    ],
)
def test_a_mistake_is_reported_at_its_own_line(compiled, tasks, line, kind, says):
    (finding,) = compiled(tasks).findings

    assert (finding.line, finding.kind, says in finding.message) == (line, kind, True), finding.message


def test_a_mistake_in_a_branch_hides_none_in_another_branch_or_around_it(compiled):
    branches = "".join(f"    {each}\n" for each in ("a: {slep: 1s}", "b: {set: '{{.x}}'}", "c: {set: '{{.y}}'}"))
    alone = "- id: other\n  parallel: {a: {slep: 1s}}\n  next: all\n"

    result = compiled(f"- id: all\n  parallel:\n{branches}- {{id: z, set: '{{{{.all.d}}}} {{{{.all.a.e}}}}'}}\n{alone}")

    assert result.plan is None
    assert [(each.line, each.kind) for each in result.findings if each.kind != "unbounded_cycle"] == [
        (6, "unknown_verb"),
        (7, "unknown_template_var"),
        (8, "unknown_template_var"),
        (9, "unknown_field"),
        (11, "unknown_verb"),
    ]


def test_a_loop_over_a_branch_that_calls_a_model_gets_the_default_budget():
    def unbounded(branch):
        tasks = [{"id": "all", "parallel": {"a": branch}, "next": "all"}]
        return [each.id for each in unbounded_plans(compile_source({"id": "c", "tasks": tasks}).require(), HANDLERS)]

    assert (unbounded({"llm": "Hi"}), unbounded({"set": 1})) == (["c"], [])


def test_the_graph_has_each_branch_with_its_tasks_and_each_undo(compiled):
    plan = compiled(in_branch("{id: two, tool: crm.add, undo: {tool: crm.drop}}")).require()

    assert [line.strip() for line in mermaid(plan, HANDLERS).splitlines()[3:]] == [
        't1[["all<br>parallel"]]',
        't3["undo all#47;other#47;two<br>crm.drop"]',
        'finish(["end"])',
        "start --> t0",
        "t0 --> t1",
        "t1 --> finish",
        *['subgraph t1b0["fine"]', 't1b0t0["fine<br>set"]', "end", "t1 --- t1b0"],
        *['subgraph t1b1["other"]', 't1b1t0["one<br>set"]', 't1b1t1["two<br>crm.add"]', "t1b1t0 --> t1b1t1", "end"],
        "t1 --- t1b1",
        "t1 -.- t3",
    ]

import re

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.chain.mermaid import mermaid
from chainwright.schemas.plan import ChildSpec, Extraction, Plan, Task, ToolStep
from support.compiling import branch, compiled, counter, task


def test_a_chain_is_drawn_with_its_conditions_and_failure_moves():
    plan = compiled(
        task("triage", "route", counter("look_up->triage"), branch("equals", "billing", "look_up"), "stop"),
        task("look_up", "tools", "triage", on_failure="stop"),
        task("stop", "raise_error"),
    ).require()
    assert mermaid(plan, HANDLERS).splitlines() == [
        "flowchart TD",
        '    start(["start"])',
        '    t0{{"triage<br>route"}}',
        '    t1["look_up<br>crm.find"]',
        '    t2["stop<br>raise_error"]',
        '    finish(["end"])',
        "    start --> t0",
        '    t0 -->|"look_up → triage ≥ 3"| finish',
        '    t0 -->|"billing"| t1',
        '    t0 -->|"otherwise"| t2',
        "    t1 --> t0",
        '    t1 -.->|"on failure"| t2',
    ]


def test_ids_and_labels_stay_text():
    text = '"]|<b>`*x*` %%{init} #1; $$ fa:fa-x direction LR'
    drawing = mermaid(compiled(task(text, "route", branch("equals", text, text))).require(), HANDLERS)
    labels = [label.removesuffix("<br>route") for label in re.findall(r'"([^"]*)"', drawing)[1:]]
    assert [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for label in labels] == [text, text]
    assert "direction LR" not in drawing
    assert all(re.fullmatch(r"(#\d+;|[\w -])+", label) for label in labels)


def test_a_child_workflow_is_named_and_so_are_the_fields_of_an_extraction():
    tasks = (
        Task(id="a", handler="extract", extraction=Extraction(json_schema={"properties": {"kind": {}, "n": {}}})),
        Task(id="b", handler="call", callee=ChildSpec(workflow="check")),
        Task(id="c", handler="map", callee=ChildSpec(workflow="notes", concurrency=4)),
        Task(id="d", handler="tool_chain", steps=(ToolStep(tool="lower"), ToolStep(tool="trim"))),
    )
    assert mermaid(Plan(version=1, id="x", tasks=tasks), HANDLERS).splitlines()[2:6] == [
        '    t0["a<br>extract kind · n"]',
        '    t1[["b<br>call check"]]',
        '    t2[["c<br>map notes ×4"]]',
        '    t3["d<br>lower → trim"]',
    ]

"""A run that could call models forever gets a default budget."""

import pytest

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.chain.loops import unbounded_plans
from chainwright.runtime.project import Project
from chainwright.schemas import Budget, limits
from support.builders import after, agent, call, calls, chain, chat, costing, each, probe, task
from support.compiling import compile_source
from support.project import until

LOOP = chain(chat(goto="chat", prompt_template="more"), id="loop")


@pytest.fixture
def default(monkeypatch):
    """A default budget lower than the real one, which one test checks, so that the others make few calls."""
    monkeypatch.setattr(limits, "UNBOUNDED_MODEL_CALLS", 6)
    return 6


def always_reply(project, reply=None):
    project.model.respond = lambda _: reply or {"content": "ok"}


async def test_an_agent_loop_that_no_counter_bounds_stops_at_100_model_calls_and_a_retry_can_raise_that(project):
    always_reply(project, calls({}, tool="probe.read"))
    record = await project.run(agent())
    assert (record.error_kind, len(project.model.requests), "--max-model-calls" in record.error) == (
        "budget",
        100,
        True,
    )

    await project.client.retry(record.id, budget=Budget(model_calls=102))
    assert (await project.result(record.id)).usage.model_calls == len(project.model.requests) == 102


async def test_a_budget_of_its_own_replaces_the_default(project, default):
    always_reply(project, costing(20))

    assert (await project.run(LOOP, budget=Budget(tokens=200))).usage.model_calls == 10


@pytest.mark.parametrize(
    "again", [call("rec", retry_on_failure=2), each("rec", errors="collect", **{"with": ["a", "b", "c"]})]
)
async def test_recursion_stops_at_the_default_for_the_whole_tree(project, default, again):
    always_reply(project)
    project.write("workflows/rec.json", chain(chat(goto=again["id"], prompt_template="go"), again))
    record = await project.run("rec")

    assert (record.error_kind, record.usage.model_calls, len(project.model.requests)) == ("budget", default, default)


async def test_recursion_that_asks_no_model_stops_at_a_limit_on_tool_calls(project, monkeypatch):
    monkeypatch.setattr(limits, "RECURSIVE_TOOL_CALLS", 6)
    project.write("workflows/rec.json", chain(probe(goto="each"), each("rec", errors="collect", **{"with": [1, 2, 3]})))
    record = await project.run("rec")

    assert (record.error_kind, "--max-tool-calls" in record.error, len(project.calls)) == ("budget", True, 6)


async def test_a_child_that_reaches_its_own_default_stops_its_parent_until_a_retry_raises_it(project, default):
    always_reply(project)
    project.write("workflows/loop.json", LOOP)
    record = await project.run(chain(each("loop", errors="collect")), ["a", "b"])
    assert (record.error_kind, record.usage.model_calls, len(project.model.requests)) == ("budget", 12, 12)

    await project.client.retry(record.id, budget=Budget(model_calls=15))
    assert (await project.result(record.id)).usage.model_calls == len(project.model.requests) == 15


async def test_status_counts_what_running_children_have_used(project):
    always_reply(project)
    project.write("workflows/leaf.json", chain(chat(goto="probe"), probe(args={"until": "go"})))
    project.write("workflows/middle.json", chain(chat(goto="each"), each("leaf", **{"with": ["a", "b"]})))
    run = await project.start(chain(call("middle")))
    await project.call(2)

    async def counted():
        return (await project.client.status(run)).usage.model_calls == 3

    await until(counted, "the children's model calls")
    project.write("go", "")
    assert (await project.result(run)).usage.model_calls == 3


async def test_a_childs_warnings_and_a_replaced_tool_result_are_on_the_record(project):
    project.model.script(calls({"bytes": 20_000}), {"content": "ok"})
    project.write("workflows/leaf.json", agent(token_limit=2_000))
    record = await project.run(chain(call("leaf")))
    child = await project.client.status(record.steps[0].child)

    (warning,) = child.steps[1].warnings
    assert "tool_result_too_large in place of a result of probe.work: it has 20,000 bytes" in warning
    assert (child.warnings, record.warnings) == ((warning,), (f'in "leaf": {warning}',))


def test_only_a_loop_that_can_ask_a_model_needs_the_default(tmp_path):
    (tmp_path / "workflows").mkdir()
    (tmp_path / "workflows/leaf.yaml").write_text("{id: leaf, tasks: [{id: a, handler: chat_completion}]}")

    def unbounded(*tasks):
        plan = compile_source(chain(*tasks), project=Project(tmp_path)).require()
        return [each.id for each in unbounded_plans(plan, HANDLERS)]

    assert unbounded(call("leaf", goto="sub")) == ["test"]
    assert unbounded(chat(branches=[after("chat->chat", 500, "end")], goto="chat")) == []
    assert unbounded(each("leaf", goto="poll"), task("poll", goto="poll")) == []


def test_recursion_gets_the_warning_of_an_unbounded_cycle(tmp_path):
    (tmp_path / "workflows").mkdir()
    for name, other in ("ab", "ba"):
        text = f"{{id: {name}, tasks: [{{id: again, handler: call, call: {{workflow: {other}}}}}]}}"
        (tmp_path / f"workflows/{name}.yaml").write_text(text)

    def compiled(strict):
        return compile_source(tmp_path / "workflows/a.yaml", project=Project(tmp_path), strict=strict)

    assert [(each.kind, each.severity) for each in compiled(False).findings] == [("unbounded_cycle", "warning")] * 2
    assert compiled(True).plan is None

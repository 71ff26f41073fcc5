"""Forking: starting a new run from a task of one that has ended."""

import pytest

from chainwright.schemas import Budget, RefusedError
from support.builders import after, agent, call, calls, chain, chat, down, each, gated, probe, reply_of, said, task


def report(first="Read {{ .input }}", last="Sum up {{ .pay }} for {{var:who}}"):
    return chain(
        chat("read", prompt_template=first, goto="pay"),
        probe("pay", goto="sum", **{"with": {"give": "paid"}}),
        chat("sum", prompt_template=last, goto="send"),
        probe("send", **{"with": {"give": "sent"}}),
    )


@pytest.fixture
async def old(project):
    project.model.respond = lambda _: {"content": "ok"}
    project.write("workflows/sub/monthly.json", report())
    return (await project.run("sub/monthly", "the books", vars={"who": "Ana"})).id


async def test_only_the_calls_from_the_chosen_task_on_are_made_with_the_chain_as_it_is_now(project, old, caplog):
    project.write("workflows/sub/monthly.json", report(last="Briefly, {{ .pay }} {{ .input }} {{var:who}} {{var:day}}"))

    record = await project.result(await project.client.fork(old, "sum", vars={"day": "Monday"}))

    assert list(map(said, project.model.requests[2:])) == ["Briefly, paid the books Ana Monday"]
    assert [each["input"]["give"] for each in project.calls] == ["paid", "sent", "sent"]
    assert ([step.task for step in record.steps], record.usage.model_calls) == (["sum", "send"], 1)
    assert 'the fork can make again: probe.work in "send"\n' in caplog.text
    assert "edited" not in caplog.text
    assert len((await project.client.status(old)).steps) == 4


async def test_it_warns_of_edits_to_earlier_tasks_and_asks_for_approvals_again(project, old, caplog):
    project.write("workflows/sub/monthly.json", report(first="Study {{ .input }}"))
    project.write("policy.json", gated())

    run = await project.client.fork(old, "send")

    assert 'edited since: "read"\n' in caplog.text
    await project.client.answer((await project.ask(run)).id, "approve")
    await project.result(run)
    second = await project.client.fork(run, "send")
    await project.client.answer((await project.ask(second)).id, "reject")
    await project.result(second)
    assert (len(project.calls), len(project.model.requests)) == (3, 2)


async def test_a_fork_of_a_fork_reaches_back_into_the_first_run(project, old):
    first = await project.result(await project.client.fork(old, "send"))

    await project.result(await project.client.fork(first.id, "read", vars={"who": "Bo"}))

    assert list(map(said, project.model.requests[2:])) == ["Read the books", "Sum up paid for Bo"]


async def test_a_visit_brings_its_counters(project):
    project.write("workflows/test.json", chain(probe(branches=[after("probe->probe", 3, "end")], goto="probe")))
    old = await project.run("test")

    forks = [
        await project.result(await project.client.fork(old.id, start)) for start in ("probe", "probe:2", "probe:1")
    ]

    assert [len(record.steps) for record in (old, *forks)] == [4, 1, 3, 4]


async def test_an_agents_fork_has_the_conversation_and_names_the_models_side_effects(project, caplog):
    project.model.script(calls({}, tool="probe.read"), calls({"n": 2}), {"content": "old"}, {"content": "new"})
    old = await project.run(agent())

    record = await project.result(await project.client.fork(old.id, "think:2", chain=agent()))

    assert (reply_of(record), len(project.calls)) == ("new", 2)
    assert project.model.requests[3].body["messages"] == project.model.requests[1].body["messages"]
    assert 'make again: probe.work in "act"\n' in caplog.text


async def test_what_cannot_be_forked_is_refused_with_the_choices(project, old):
    cases = {"nope": 'it came to "read", "pay", "sum", "send"', "sum:2": "numbered 1 to 1, not 2", "sum:0": "not 0"}
    for start, why in cases.items():
        with pytest.raises(RefusedError, match=why):
            await project.client.fork(old, start)
    with pytest.raises(RefusedError, match='now has no task "sum"'):
        await project.client.fork(old, "sum", chain=chain(task("other")))
    (project.root / "workflows/sub/monthly.json").unlink()
    with pytest.raises(RefusedError, match=r"monthly\.json is gone; name the chain"):
        await project.client.fork(old, "sum")
    with pytest.raises(RefusedError, match="has not ended"):
        await project.client.fork(await project.start(chain(probe(args={"until": "go"}))), "probe")


async def test_it_names_the_side_effects_of_a_map_that_was_cut_short(project, caplog):
    project.write("workflows/leaf.json", chain(probe(tool="read", goto="pay"), probe("pay")))
    project.write("workflows/test.json", chain(each("leaf", concurrency=1)))
    old = await project.run("test", ["a", "b"], budget=Budget(tool_calls=2))

    await project.result(await project.client.fork(old.id, "each"))

    assert (old.error_kind, len(project.calls)) == ("budget", 6)
    assert 'make again: probe.work through "leaf" in "each"\n' in caplog.text


async def test_it_names_a_side_effect_that_was_in_flight_at_a_cancel(project, caplog):
    old = await project.start(chain(probe(args={"until": "go"})))
    await project.call(1)
    await project.client.cancel(old)
    await project.result(old)

    await project.result(await project.client.fork(old, "probe", chain=chain(probe())))

    assert 'make again: probe.work in "probe"\n' in caplog.text


async def test_it_names_the_side_effects_that_a_retry_superseded(project, caplog):
    project.write("workflows/leaf.json", chain(chat(goto="probe"), probe()))
    project.write("workflows/test.json", chain(each("leaf", errors="collect", concurrency=1)))
    project.model.script({"content": "ok"}, down(), down(), {"content": "ok"}, {"content": "ok"})
    old = (await project.run("test", ["a", "b"])).id
    await project.client.retry(old)
    await project.result(old)

    await project.result(await project.client.fork(old, "each"))

    assert 'make again: probe.work through "leaf" in "each"\n' in caplog.text


async def test_it_warns_of_an_edit_at_any_depth_and_not_of_children_that_only_read(project, caplog):
    project.write("workflows/leaf.json", chain(probe(tool="read")))
    project.write("workflows/middle.json", chain(call("leaf")))
    project.write("workflows/test.json", chain(call("middle", goto="last"), call("leaf", "last")))
    old = await project.run("test")
    project.write("workflows/leaf.json", chain(probe(tool="read", args={"give": "new"})))

    await project.result(await project.client.fork(old.id, "last"))

    assert ('edited since: "sub"\n' in caplog.text, "side effects" in caplog.text) == (True, False)

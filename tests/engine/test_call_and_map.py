"""The `call` and `map` handlers, which run child workflows."""

import asyncio
import json
import re
import threading

import pytest

from chainwright.schemas import InvalidChainError, RefusedError, limits
from support.builders import call, chain, chat, each, gated, outputs, path_of, probe, said, task
from support.project import is_running, kill, until
from support.stored import call_results


@pytest.fixture
def project(project):
    project.write("workflows/leaf.json", chain(probe()))
    return project


async def test_a_child_gets_the_input_and_vars_and_gives_its_output_and_usage(project):
    project.write("workflows/greet.yaml", chain(chat(prompt_template="{{var:word}} {{var:name}}: {{.input}}")))
    project.model.script({"content": "hello back"})
    parent = chain(call("greet", own={"name": "{{ .input | upper }}"}, goto="after"), task("after"))

    record = await project.run(parent, "ana", vars={"word": "Hi", "name": "nobody"})

    assert said(project.model.requests[0]) == "Hi ANA: ana"
    assert (record.output_type, record.output["messages"][-1]["content"]) == ("chat_history", "hello back")
    assert (path_of(record)[0], record.steps[0].usage.model_calls) == (("sub", 0, "completed"), 1)
    assert (await project.client.status(record.steps[0].child)).status == "COMPLETED"

    async def listed():
        return [run.id for run in await project.client.runs(limit=500) if run.id.startswith(record.id)]

    assert await until(listed) == [record.id]


async def test_a_child_can_be_a_kerf_workflow_or_a_simulation_task(project):
    project.write("workflows/tidy.json", {"tool_chain": [{"tool": "normalize_text"}]})
    project.write("workflows/cool.json", {"objective": "Cool", "domain": "SCIENTIFIC_DISCOVERY"})

    assert (await project.run(chain(call("tidy")), " a   b ")).output == {"output": "a b"}
    record = await project.run(chain(each("cool", errors="collect")), [{"method": "rk4"}, {"method": "guess"}])
    assert record.output[0]["output"]["status"] == "COMPLETED"
    assert "inputs.method" in record.output[1]["error"]


async def test_children_are_checked_with_their_parent(project):
    project.write("workflows/middle.json", chain(call("broken")))
    project.write("workflows/broken.json", chain(task("a", goto="nowhere")))
    project.write("workflows/needy.json", chain(task("a", prompt_template="{{var:team}}")))

    with pytest.raises(InvalidChainError, match=r"broken\.json:1:\d+.*nowhere"):
        await project.client.start(chain(call("middle")))
    with pytest.raises(InvalidChainError, match='no workflow "leef"; did you mean "leaf"'):
        await project.client.start(chain(each("leef")))
    with pytest.raises(InvalidChainError, match="no workflow"):
        await project.client.start(chain(call("../chainwright.toml")))
    record = await project.run(chain(probe(goto="sub"), call("needy")))
    assert (record.error_kind, 'the workflow "needy" cannot run' in record.error, project.calls) == ("setup", True, [])


async def test_children_and_the_policy_are_pinned_with_their_parent(project):
    run = await project.start(chain(probe(args={"until": "go"}, goto="sub"), call("leaf")))
    await project.call(1)
    project.write("workflows/leaf.json", chain(task("other", "raise_error")))
    project.write("policy.json", {"default_action": "deny"})
    project.write("go", "")

    assert ((await project.result(run)).output, len(project.calls)) == ("done", 2)


async def test_recursion_ends_at_the_depth_limit(project):
    project.write("workflows/again.json", chain(probe(goto="sub"), call("again")))

    record = await project.run("again", id="r" * limits.RUN_ID_BYTES)

    assert (record.status, len(project.calls)) == ("FAILED", limits.CALL_DEPTH + 1)
    assert "calls may nest 10 deep" in record.error


async def test_a_childs_failure_is_a_failed_attempt_and_its_tools_see_the_same_key_again(project):
    record = await project.run(
        chain(call("leaf", retry_on_failure=1, on_failure="recover"), task("recover")), {"fail": "no"}
    )

    assert path_of(record) == [("sub", 0, None), ("sub", 1, None), ("recover", 0, "noop")]
    assert "no" in record.steps[0].error
    assert (len(project.calls), len({each["key"] for each in project.calls})) == (2, 1)


async def test_a_map_keeps_to_its_concurrency_and_collects_errors_in_input_order(project):
    items = [{"until": "go", "give": "first"}, {"fail": "boom"}, {"until": "go", "give": 3}, {"give": [4]}]
    run = await project.start(chain(each("leaf", concurrency=2, errors="collect")), items)
    await project.call(3)

    async def progress():
        return (await project.client.status(run)).progress == "1 of 4 items, 1 failed"

    await until(progress)
    assert len(project.calls) == 3
    project.write("go", "")

    record = await project.result(run)
    assert [(each["index"], each["input"], each["ok"]) for each in record.output] == [
        (index, item, index != 1) for index, item in enumerate(items)
    ]
    assert (outputs(record), record.steps[0].eval) == (["first", None, 3, [4]], "partial")
    assert "boom" in record.output[1]["error"]
    (warning,) = record.warnings
    failed = re.fullmatch(r'item 1 of "each" failed; see `chainwright status (\S+)`', warning)[1]
    assert "boom" in (await project.client.status(failed)).error
    assert len({each["key"] for each in project.calls}) == 4


async def test_a_map_takes_a_list_even_an_empty_one(project):
    empty = await project.run(chain(each("leaf")), [])

    assert (empty.output, empty.steps[0].eval) == ([], "ok")
    assert "map takes a list, not an object" in (await project.run(chain(each("leaf")), {"a": 1})).error
    assert "up to 100,000 items" in (await project.run(chain(each("leaf")), [0] * (limits.MAP_ITEMS + 1))).error


async def test_a_map_that_fails_fast_cancels_the_others_and_starts_no_more(project):
    items = [{"until": "go"}, {"until": "now", "fail": "boom"}, {}]
    run = await project.start(chain(each("leaf", concurrency=2)), items)
    await project.call(2)
    project.write("now", "")

    record = await project.result(run)

    assert ("item 1: in the run " in record.error, "boom" in record.error, len(project.calls)) == (True, True, 2)
    waiting = next(each for each in project.calls if each["input"] == items[0])
    await until(lambda: not is_running(waiting["pid"]), "the tool to be killed")


async def test_a_cancel_reaches_the_whole_tree_and_a_retry_keeps_what_had_finished(project):
    project.write("workflows/read.json", chain(probe(tool="read")))
    project.write("workflows/middle.json", chain(probe(goto="sub", **{"with": {}}), call("read", input_var="input")))
    run = await project.start(chain(each("middle", concurrency=1)), [{}, {"give": "late", "until": "go"}])
    waiting = await project.call(4)
    await project.client.cancel(run)

    record = await project.result(run)
    assert (record.status, record.usage.tool_calls) == ("CANCELLED", 3)
    await until(lambda: not is_running(waiting["pid"]), "the tool to be killed")
    project.write("go", "")
    await project.client.retry(run)
    assert (outputs(await project.result(run)), len(project.calls)) == (["done", "late"], 5)


async def test_the_asks_of_children_are_in_the_inbox_and_in_their_parents_record(project):
    project.write("policy.json", gated())
    project.write("workflows/middle.json", chain(call("leaf")))
    run = await project.start(chain(each("middle")), [{"give": 1}, {"give": 2}])

    async def both():
        record = await project.client.status(run)
        inbox = {ask.id for ask in await project.client.approvals() if ask.run_id.startswith(run)}
        return len(inbox) == 2 and {ask.id for ask in record.approvals} == inbox and record

    record = await until(both)
    assert record.status == "WAITING_APPROVAL"
    for ask in record.approvals:
        await project.client.answer(ask.id, "approve")
    assert outputs(await project.result(run)) == [1, 2]
    with pytest.raises(RefusedError, match="is a child workflow; retry its parent"):
        await project.client.retry(record.approvals[0].run_id)


async def test_a_long_map_continues_as_new_between_items(project):
    project.configure(history_events=20)

    record = await project.run(chain(each("leaf", concurrency=3)), [{"give": n} for n in range(20)])

    assert (outputs(record), len(project.calls)) == (list(range(20)), 20)
    assert len(await project.histories(record.id)) > 1


async def start_map_with_a_waiting_item(project):
    """Return a map's id and its first item's ask, once the other items have run in later executions."""
    project.configure(history_events=20)
    project.write("workflows/item.json", chain({"id": "ask", "if": "{{eq .input 0}}", "approval": "Go?"}, probe()))
    run = await project.start(chain(each("item", concurrency=2)), list(range(9)))

    async def others_done():
        return (await project.client.status(run)).progress == "8 of 9 items"

    await until(others_done)
    assert len(await project.histories(run)) > 1
    return run, await project.ask(run)


async def test_an_item_that_waits_for_a_person_holds_up_no_other_and_a_cancel_still_reaches_it(project):
    run, ask = await start_map_with_a_waiting_item(project)
    await project.client.cancel(run)
    assert [(await project.result(each)).status for each in (run, ask.run_id)] == ["CANCELLED"] * 2

    await project.client.retry(run)
    await project.client.answer((await project.ask(run)).id, "approve")
    assert (outputs(await project.result(run)), len(project.calls)) == (["done"] * 9, 9)


@pytest.mark.long
async def test_an_adopted_item_finishes_its_map_but_does_nothing_for_one_that_was_terminated(project):
    run, ask = await start_map_with_a_waiting_item(project)
    await project.client.answer(ask.id, "approve")
    assert outputs(await project.result(run)) == ["done"] * 9

    run, ask = await start_map_with_a_waiting_item(project)
    await (await project.temporal()).get_workflow_handle(run).terminate()
    # A worker believes for a second that a run which it has seen is still open.
    await asyncio.sleep(1.1)
    await project.client.answer(ask.id, "approve")
    assert ("which this one works for, has ended" in (await project.result(ask.run_id)).error, len(project.calls)) == (
        True,
        17,
    )


@pytest.mark.long
async def test_200_items_at_once_with_large_vars_and_long_errors(project):
    project.write("workflows/stop.json", chain(task("stop", "raise_error", prompt_template="{{var:why}}")))

    record = await project.run(
        chain(each("stop", concurrency=200, errors="collect")), [0] * 200, vars={"why": "é" * 50_000}
    )

    assert ["é" * 500 in item["error"] for item in record.output] == [True] * 200
    histories = await project.histories(record.id)
    assert max(sum(event.ByteSize() for event in history.events) for history in histories) < 10 * limits.MIB
    starts = (event.start_child_workflow_execution_initiated_event_attributes for event in histories[0].events)
    assert {start.workflow_task_timeout.seconds for start in starts if start.workflow_id} == {30}


@pytest.mark.long
async def test_items_that_end_in_reverse_order_around_a_kill_give_the_same_output(project):
    project.write("workflows/ask.json", chain(chat(goto="last"), task("last", prompt_template="{{ .input }}!")))
    holds = {name: threading.Event() for name in "abc"}
    project.model.respond = lambda request: {"content": "ok", "hold": holds[said(request)]}
    worker = await project.spawn()
    run = await project.start(chain(each("ask")), list("abc"))
    await project.requests(3)
    holds["c"].set()

    async def one_ended():
        return (await project.client.status(run)).progress == "1 of 3 items"

    await until(one_ended)
    kill(worker)
    await project.spawn()
    await project.requests(5)
    holds["b"].set()
    await until(lambda: sum(request.answered.is_set() for request in project.model.requests[3:]) == 1)
    holds["a"].set()

    assert outputs(await project.result(run)) == ["a!", "b!", "c!"]
    assert sorted(map(said, project.model.requests)) == list("aabbc")


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.timeout(900)
async def test_2000_items_stay_within_temporals_limits_and_a_kill_repeats_no_finished_one(project):
    project.write("workflows/read.json", chain(probe(tool="read")))
    worker = await project.spawn()
    run = await project.start(chain(each("read", concurrency=16)), [{"give": n} for n in range(2_000)])
    for count in range(100, 1_001, 100):
        await project.call(count)
    kill(worker)
    finished = {
        json.loads(result.splitlines()[-1])["value"].get("inline") for result in call_results(project.store).values()
    }
    before = len(project.calls)
    await project.spawn()

    record = await project.client.result(run)

    assert outputs(record) == list(range(2_000))
    assert len(finished) > 950
    assert finished.isdisjoint(each["input"]["give"] for each in project.calls[before:])
    assert len(project.calls) - 2_000 <= record.usage.repeated_calls <= 16
    histories = await project.histories(run)
    # Temporal warns at 10,240 events or 10 MB.
    assert max(len(history.events) for history in histories) < 5_000
    assert max(sum(event.ByteSize() for event in history.events) for history in histories) < 4 * limits.MIB

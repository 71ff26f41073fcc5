"""Going on with a run that has ended."""

import secrets

import pytest

from chainwright.runtime.store import Store
from chainwright.runtime.summaries import summary_of
from chainwright.runtime.values import Values
from chainwright.schemas import RefusedError
from chainwright.starter.redoing import would_go_on
from support.lab import agent, calls, chain, chat, gated, path_of, probe, reply_of, task, when
from support.trees import call, down, each, said


async def again(lab, run):
    await lab.client.retry(run)
    return await lab.result(run)


def failing(lab, *bad):
    """The model fails on these prompts until the returned set is cleared."""
    bad = set(bad)
    lab.model.respond = lambda request: down() if said(request) in bad else {"content": "ok"}
    lab.write("workflows/leaf.json", chain(chat(goto="tidy"), task("tidy", prompt_template="{{ .input }}!")))
    return bad


async def test_only_the_failed_task_and_what_follows_run(lab):
    lab.model.script(down(), down(), {"content": "at last"})
    record = await lab.run(chain(probe(goto="chat"), chat()))
    assert (await again(lab, record.id)).status == "FAILED"

    record = await again(lab, record.id)

    assert (reply_of(record), record.error, len(lab.calls), record.usage.model_calls) == ("at last", None, 1, 3)
    assert [step[:2] for step in path_of(record)] == [("probe", 0), ("chat", 0), ("chat", 1), ("chat", 2)]
    with pytest.raises(RefusedError, match="nothing to retry"):
        await lab.client.retry(record.id)


async def test_calls_that_the_failed_attempt_had_finished_stand(lab):
    lab.model.script(calls({"n": 1}, {"until": "go"}), {"content": "done"})
    run = await lab.start(agent(act={"timeout": "3s"}))
    await lab.client.answer((await lab.ask(run)).id, "fail")
    record = await lab.result(run)
    lab.write("go", "")

    assert (record.status, reply_of(await again(lab, record.id))) == ("FAILED", "done")
    assert [each["input"] for each in lab.calls] == [{"n": 1}, {"until": "go"}, {"until": "go"}]
    assert lab.calls[1]["key"] == lab.calls[2]["key"]


async def test_a_gated_call_is_asked_about_again(lab):
    lab.write("policy.json", gated())
    run = await lab.start(chain(probe()), {"fail": "no"})
    first = await lab.ask(run)
    with pytest.raises(RefusedError, match="has not ended"):
        await lab.client.retry(run)
    await lab.client.answer(first.id, "approve")
    await lab.result(run)

    await lab.client.retry(run)
    second = await lab.ask(run, after=first)
    assert len(lab.calls) == 1
    await lab.client.answer(second.id, "approve", value={"give": "mended"})
    assert (await lab.result(run)).output == "mended"


@pytest.mark.parametrize("count", [12, pytest.param(500, marks=[pytest.mark.long, pytest.mark.timeout(600)])])
async def test_of_a_map_with_3_failures_it_runs_3_and_then_what_follows(lab, count):
    bad = failing(lab, "1", "5", "11")
    look = probe(tool="read", **{"with": {"seen": "{{ .each_eval }}"}})
    definition = chain(each("leaf", errors="collect", goto="probe"), look)
    run = await lab.start(definition, [str(n) for n in range(count)])
    assert ((await lab.client.result(run)).status, len(lab.model.requests)) == ("COMPLETED", count)
    bad.clear()

    record = await again(lab, run)

    assert sorted(map(said, lab.model.requests[count:])) == ["1", "11", "5"]
    assert [each["input"]["seen"] for each in lab.calls] == ["partial", "ok"]
    assert lab.calls[0]["key"] != lab.calls[1]["key"]
    assert record.usage.model_calls == count + 3


async def test_a_map_that_failed_fast_goes_on_with_the_rest(lab):
    bad = failing(lab, "b")
    record = await lab.run(chain(each("leaf", concurrency=1)), list("abcd"))
    bad.clear()

    record = await again(lab, record.id)

    assert [item["output"] for item in record.output] == ["a!", "b!", "c!", "d!"]
    assert list(map(said, lab.model.requests)) == list("abbcd")


async def test_a_callee_goes_on_from_its_own_failure(lab):
    lab.write("workflows/leaf.json", chain(probe(goto="chat"), chat()))
    lab.model.script(down(), {"content": "fine"})

    record = await again(lab, (await lab.run(chain(call("leaf")))).id)

    assert (reply_of(record), len(lab.calls), record.usage.tool_calls, record.usage.model_calls) == ("fine", 1, 1, 2)


async def test_it_goes_back_to_the_failure_that_led_to_a_raise_error(lab):
    lab.model.script(down(), {"content": "fine"})
    tasks = (probe(goto="chat"), chat(on_failure="note"), task("note", goto="stop"), task("stop", "raise_error"))

    record = await again(lab, (await lab.run(chain(*tasks))).id)

    assert (reply_of(record), len(lab.calls)) == ("fine", 1)


async def test_it_does_not_go_back_over_a_side_effect_that_would_follow_a_success_too(lab):
    lab.model.script(down(), {"content": "fine"})
    tasks = (chat(on_failure="make_do", goto="pay"), task("make_do", goto="pay"), probe("pay", goto="stop"))
    record = await lab.run(chain(*tasks, task("stop", "raise_error")))

    with pytest.raises(RefusedError, match=r'it has since called probe\.work in "pay"'):
        await lab.client.retry(record.id)
    assert len(lab.calls) == 1


@pytest.mark.parametrize("undo", ["work", "read"], ids=["a side effect", "an idempotent tool"])
async def test_it_does_not_pay_for_a_booking_that_was_undone_and_names_the_fork_that_would_do(lab, undo):
    pay = probe("pay", args={"fail": "declined"}, on_failure="unbook")
    tasks = (task("first", goto="book"), probe("book", goto="pay"), pay, probe("unbook", undo, goto="stop"))
    run = (await lab.run(chain(*tasks, task("stop", "raise_error")))).id

    with pytest.raises(RefusedError, match=f'in "unbook".*`chainwright fork {run} --from book`'):
        await lab.client.retry(run)
    summary = summary_of(await (await lab.temporal()).get_workflow_handle(run).describe())
    assert (len(lab.calls), await would_go_on(Values(Store(lab.store)), summary)) == (3, False)


async def test_it_does_not_repeat_a_side_effect_that_followed_a_map_with_errors(lab):
    failing(lab, "b")
    record = await lab.run(chain(each("leaf", errors="collect", goto="send"), probe("send")), ["a", "b"])

    with pytest.raises(RefusedError, match=r'it has since called probe\.work in "send"'):
        await lab.client.retry(record.id)
    assert len(lab.calls) == 1


async def test_a_run_that_met_a_damaged_value_goes_on_once_it_is_restored(lab):
    run = await lab.start(
        chain(probe(args={"until": "go"}, goto="b", **{"with": {}}), chat("b", input_var="input")),
        secrets.token_hex(20_000),
    )
    await lab.call(1)
    file = max((each for each in lab.store.rglob("*") if each.is_file()), key=lambda each: each.stat().st_size)
    kept = file.read_bytes()
    file.write_bytes(b"damaged")
    lab.write("go", "")
    assert (await lab.result(run)).error_kind == "store"
    file.write_bytes(kept)
    lab.model.script({"content": "fine"})

    assert (reply_of(await again(lab, run)), len(lab.calls)) == ("fine", 1)


async def test_a_reply_that_matched_no_branch_is_asked_for_again(lab):
    lab.model.script({"content": "maybe"}, {"content": "yes"})
    record = await lab.run(chain(task("pick", "route", branches=[when("equals", "yes", "end")])))

    assert (record.status, (await again(lab, record.id)).status) == ("FAILED", "COMPLETED")


async def test_a_run_at_its_step_limit_gets_as_many_again(lab):
    lab.configure(max_steps=2)
    record = await lab.run(chain(task("a", goto="b"), task("b", goto="c"), task("c")))

    assert (record.error_kind, len((await again(lab, record.id)).steps)) == ("step_limit", 3)


async def test_what_would_end_the_same_way_is_refused(lab):
    cases = {
        "would fail in the same way": chain(task("stop", "raise_error")),
        "--from TASK": chain(task("a", goto="b"), task("b", prompt_template="{{ index .a 99 }}")),
        "never began": chain(task("a", prompt_template="{{var:missing}}")),
    }
    for why, definition in cases.items():
        with pytest.raises(RefusedError, match=why):
            await lab.client.retry((await lab.run(definition)).id)


async def test_a_retry_is_advised_exactly_where_it_would_be_taken(lab):
    lab.write("workflows/stop.json", chain(task("stop", "raise_error")))
    lab.model.script({"content": "maybe"})
    unmatched = chain(task("pick", "route", branches=[when("equals", "yes", "end")]))
    values, advised = Values(Store(lab.store)), []
    for definition in (unmatched, "stop", chain(call("stop"))):
        run = (await lab.run(definition)).id
        summary = summary_of(await (await lab.temporal()).get_workflow_handle(run).describe())
        advised.append(await would_go_on(values, summary))

    assert advised == [True, False, False]

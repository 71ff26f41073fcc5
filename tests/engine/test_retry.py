"""Retrying a run that has ended."""

import secrets

import pytest

from chainwright.runtime.store import Store
from chainwright.runtime.store.values import Values
from chainwright.runtime.temporal.client import summary_of
from chainwright.schemas import RefusedError
from chainwright.starter.runs.retry import can_retry
from support.builders import (
    agent,
    call,
    calls,
    chain,
    chat,
    down,
    each,
    gated,
    path_of,
    probe,
    reply_of,
    said,
    task,
    when,
)
from support.stored import stored_files, write_stored


async def retry_and_wait(project, run):
    await project.client.retry(run)
    return await project.result(run)


def failing(project, *bad):
    """Make the model fail on these prompts until the returned set is cleared."""
    bad = set(bad)
    project.model.respond = lambda request: down() if said(request) in bad else {"content": "ok"}
    project.write("workflows/leaf.json", chain(chat(goto="tidy"), task("tidy", prompt_template="{{ .input }}!")))
    return bad


async def test_only_the_failed_task_and_what_follows_run(project):
    project.model.script(down(), down(), {"content": "at last"})
    record = await project.run(chain(probe(goto="chat"), chat()))
    assert (await retry_and_wait(project, record.id)).status == "FAILED"

    record = await retry_and_wait(project, record.id)

    assert (reply_of(record), record.error, len(project.calls), record.usage.model_calls) == ("at last", None, 1, 3)
    assert [step[:2] for step in path_of(record)] == [("probe", 0), ("chat", 0), ("chat", 1), ("chat", 2)]
    with pytest.raises(RefusedError, match="nothing to retry"):
        await project.client.retry(record.id)


async def test_calls_that_the_failed_attempt_had_finished_are_reused(project):
    project.model.script(calls({"n": 1}, {"until": "go"}), {"content": "done"})
    run = await project.start(agent(act={"timeout": "3s"}))
    await project.client.answer((await project.ask(run)).id, "fail")
    record = await project.result(run)
    project.write("go", "")

    assert (record.status, reply_of(await retry_and_wait(project, record.id))) == ("FAILED", "done")
    assert [each["input"] for each in project.calls] == [{"n": 1}, {"until": "go"}, {"until": "go"}]
    assert project.calls[1]["key"] == project.calls[2]["key"]


async def test_a_gated_call_is_asked_about_again(project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe()), {"fail": "no"})
    first = await project.ask(run)
    with pytest.raises(RefusedError, match="has not ended"):
        await project.client.retry(run)
    await project.client.answer(first.id, "approve")
    await project.result(run)

    await project.client.retry(run)
    second = await project.ask(run, after=first)
    assert len(project.calls) == 1
    await project.client.answer(second.id, "approve", value={"give": "fixed"})
    assert (await project.result(run)).output == "fixed"


@pytest.mark.parametrize(
    "count", [12, pytest.param(500, marks=[pytest.mark.long, pytest.mark.alone, pytest.mark.timeout(600)])]
)
async def test_a_retry_of_a_map_with_3_failures_runs_those_3_and_then_what_follows(project, count):
    bad = failing(project, "1", "5", "11")
    look = probe(tool="read", **{"with": {"seen": "{{ .each_eval }}"}})
    definition = chain(each("leaf", errors="collect", goto="probe"), look)
    run = await project.start(definition, [str(n) for n in range(count)])
    assert ((await project.client.result(run)).status, len(project.model.requests)) == ("COMPLETED", count)
    bad.clear()

    record = await retry_and_wait(project, run)

    assert sorted(map(said, project.model.requests[count:])) == ["1", "11", "5"]
    assert [each["input"]["seen"] for each in project.calls] == ["partial", "ok"]
    assert project.calls[0]["key"] != project.calls[1]["key"]
    assert record.usage.model_calls == count + 3


async def test_a_map_that_failed_fast_resumes_with_the_rest(project):
    bad = failing(project, "b")
    record = await project.run(chain(each("leaf", concurrency=1)), list("abcd"))
    bad.clear()

    record = await retry_and_wait(project, record.id)

    assert [item["output"] for item in record.output] == ["a!", "b!", "c!", "d!"]
    assert list(map(said, project.model.requests)) == list("abbcd")


async def test_a_child_resumes_from_its_own_failure(project):
    project.write("workflows/leaf.json", chain(probe(goto="chat"), chat()))
    project.model.script(down(), {"content": "fine"})

    record = await retry_and_wait(project, (await project.run(chain(call("leaf")))).id)

    assert (reply_of(record), len(project.calls), record.usage.tool_calls, record.usage.model_calls) == (
        "fine",
        1,
        1,
        2,
    )


async def test_a_retry_goes_back_to_the_failure_that_led_to_a_raise_error(project):
    project.model.script(down(), {"content": "fine"})
    tasks = (probe(goto="chat"), chat(on_failure="note"), task("note", goto="stop"), task("stop", "raise_error"))

    record = await retry_and_wait(project, (await project.run(chain(*tasks))).id)

    assert (reply_of(record), len(project.calls)) == ("fine", 1)


async def test_a_retry_does_not_go_back_over_a_side_effect_that_would_follow_a_success_too(project):
    project.model.script(down(), {"content": "fine"})
    tasks = (chat(on_failure="make_do", goto="pay"), task("make_do", goto="pay"), probe("pay", goto="stop"))
    record = await project.run(chain(*tasks, task("stop", "raise_error")))

    with pytest.raises(RefusedError, match=r'it has since called probe\.work in "pay"'):
        await project.client.retry(record.id)
    assert len(project.calls) == 1


@pytest.mark.parametrize("undo", ["work", "read"], ids=["a side effect", "an idempotent tool"])
async def test_a_retry_does_not_pay_for_a_booking_that_was_undone_and_names_the_fork_that_would_do(project, undo):
    pay = probe("pay", args={"fail": "declined"}, on_failure="unbook")
    tasks = (task("first", goto="book"), probe("book", goto="pay"), pay, probe("unbook", undo, goto="stop"))
    run = (await project.run(chain(*tasks, task("stop", "raise_error")))).id

    with pytest.raises(RefusedError, match=f'in "unbook".*`chainwright fork {run} --from book`'):
        await project.client.retry(run)
    summary = summary_of(await (await project.temporal()).get_workflow_handle(run).describe())
    assert (len(project.calls), await can_retry(Values(Store(project.store)), summary)) == (3, False)


async def test_a_retry_does_not_repeat_a_side_effect_that_followed_a_map_with_errors(project):
    failing(project, "b")
    record = await project.run(chain(each("leaf", errors="collect", goto="send"), probe("send")), ["a", "b"])

    with pytest.raises(RefusedError, match=r'it has since called probe\.work in "send"'):
        await project.client.retry(record.id)
    assert len(project.calls) == 1


async def test_a_run_that_read_a_damaged_value_resumes_once_it_is_restored(project):
    run = await project.start(
        chain(probe(args={"until": "go"}, goto="b", **{"with": {}}), chat("b", input_var="input")),
        secrets.token_hex(20_000),
    )
    await project.call(1)
    name, kept = max(stored_files(project.store).items(), key=lambda each: len(each[1]))
    write_stored(project.store, name, b"damaged")
    project.write("go", "")
    assert (await project.result(run)).error_kind == "store"
    write_stored(project.store, name, kept)
    project.model.script({"content": "fine"})

    assert (reply_of(await retry_and_wait(project, run)), len(project.calls)) == ("fine", 1)


async def test_a_reply_that_matched_no_branch_is_asked_for_again(project):
    project.model.script({"content": "maybe"}, {"content": "yes"})
    record = await project.run(chain(task("pick", "route", branches=[when("equals", "yes", "end")])))

    assert (record.status, (await retry_and_wait(project, record.id)).status) == ("FAILED", "COMPLETED")


async def test_a_run_at_its_step_limit_gets_as_many_steps_again(project):
    project.configure(max_steps=2)
    record = await project.run(chain(task("a", goto="b"), task("b", goto="c"), task("c")))

    assert (record.error_kind, len((await retry_and_wait(project, record.id)).steps)) == ("step_limit", 3)


async def test_a_retry_that_would_end_the_same_way_is_refused(project):
    cases = {
        "would fail in the same way": chain(task("stop", "raise_error")),
        "--from TASK": chain(task("a", goto="b"), task("b", prompt_template="{{ index .a 99 }}")),
        "never started": chain(task("a", prompt_template="{{var:missing}}")),
    }
    for why, definition in cases.items():
        with pytest.raises(RefusedError, match=why):
            await project.client.retry((await project.run(definition)).id)


async def test_a_retry_is_advised_exactly_where_it_would_be_accepted(project):
    project.write("workflows/stop.json", chain(task("stop", "raise_error")))
    project.model.script({"content": "maybe"})
    unmatched = chain(task("pick", "route", branches=[when("equals", "yes", "end")]))
    values, advised = Values(Store(project.store)), []
    for definition in (unmatched, "stop", chain(call("stop"))):
        run = (await project.run(definition)).id
        summary = summary_of(await (await project.temporal()).get_workflow_handle(run).describe())
        advised.append(await can_retry(values, summary))

    assert advised == [True, False, False]

"""Budgets, for one run and for a run with child workflows."""

import pytest

from chainwright.schemas import Budget, RefusedError
from support.builders import agent, call, calls, chain, chat, costing, down, each, gated, probe, reply_of
from support.project import until

THREE = chain(chat("a", goto="b"), chat("b", goto="c", prompt_template="b"), chat("c", prompt_template="c"))


def price(project):
    file = project.root / "chainwright.toml"
    file.write_text(file.read_text() + '\n[prices."scripted/main"]\ninput = 1000\noutput = 1000\n')


@pytest.mark.parametrize(
    ("budget", "words", "raised"),
    [
        (Budget(model_calls=2), "budget of 2 model calls (--max-model-calls)", Budget(model_calls=3)),
        (Budget(tokens=150), "budget of 150 tokens (--max-tokens)", Budget(tokens=201)),
        (Budget(cost=0.2), "budget of $0.2 (--max-cost)", Budget(cost=1)),
    ],
)
async def test_a_run_stops_at_a_limit_says_which_and_resumes_once_it_is_raised(project, budget, words, raised):
    price(project)
    project.model.respond = lambda _: costing(100)

    record = await project.run(THREE, budget=budget)

    assert (record.status, record.error_kind, record.task, len(project.model.requests)) == ("FAILED", "budget", "c", 2)
    assert words in record.error
    assert [(step.usage.tokens, step.usage.cost) for step in record.steps] == [(100, 0.1)] * 2
    with pytest.raises(RefusedError, match="would stop again at once; give a higher --max-"):
        await project.client.retry(record.id)

    await project.client.retry(record.id, budget=raised)
    record = await project.result(record.id)
    assert (reply_of(record), len(project.model.requests), record.usage.cost) == ("ok", 3, 0.3)


async def test_a_limit_on_tool_calls_holds_inside_one_reply_and_comes_from_the_settings(project):
    file = project.root / "chainwright.toml"
    file.write_text(file.read_text() + "\n[budget]\ntool_calls = 2\n")
    project.model.script(calls({"n": 1}, {"n": 2}, {"n": 3}), {"content": "done"})

    record = await project.run(agent())
    assert (record.error_kind, len(project.calls), record.usage.tool_calls) == ("budget", 2, 2)

    await project.client.retry(record.id, budget=Budget(tool_calls=3))
    assert reply_of(await project.result(record.id)) == "done"
    assert [each["input"]["n"] for each in project.calls] == [1, 2, 3]


async def test_the_retries_of_one_call_count(project):
    project.model.respond = lambda _: down(503)
    patient = chat(config={"retry_policy": {"max_attempts": 9, "initial_backoff": "1ms"}}, on_failure="chat")

    record = await project.run(chain(patient), budget=Budget(model_calls=2))

    assert (record.error_kind, len(project.model.requests), record.usage.model_calls) == ("budget", 2, 2)


async def test_a_server_that_reports_no_usage_cannot_slip_past_a_limit(project):
    project.model.respond = lambda _: {"content": "x" * 400, "usage": {"prompt_tokens": 0, "completion_tokens": 0}}

    record = await project.run(THREE, budget=Budget(tokens=50))

    assert (record.error_kind, len(project.model.requests)) == ("budget", 1)


async def test_a_cost_limit_on_a_model_with_no_price_is_refused_before_any_call(project):
    project.write("workflows/leaf.json", chain(chat()))
    for definition in (chain(probe(goto="chat"), chat()), chain(probe(goto="sub"), call("leaf"))):
        record = await project.run(definition, budget=Budget(cost=5))
        assert record.error_kind == "setup"
        assert 'no price is known for "scripted/main"' in record.error
    assert (project.calls, project.model.requests) == ([], [])


async def test_a_retry_that_is_refused_its_cost_limit_loses_nothing(project):
    project.model.respond = lambda _: costing(100)
    run = (await project.run(THREE, budget=Budget(model_calls=1))).id

    await project.client.retry(run, budget=Budget(model_calls=9, cost=5))
    refused = await project.result(run)
    assert ("no price is known" in refused.error, len(refused.steps)) == (True, 1)

    await project.client.retry(run, budget=Budget(model_calls=9))
    assert (reply_of(await project.result(run)), len(project.model.requests)) == ("ok", 3)


async def test_three_children_of_100_tokens_do_not_all_run_under_150(project):
    project.write("workflows/leaf.json", chain(chat()))
    project.model.respond = lambda _: costing(100)

    record = await project.run(chain(each("leaf", errors="collect")), ["a", "b", "c"], budget=Budget(tokens=150))

    assert (record.error_kind, record.usage.tokens, len(project.model.requests)) == ("budget", 200, 2)
    assert "budget of 150 tokens" in record.error
    await project.client.retry(record.id, budget=Budget(tokens=300))
    record = await project.result(record.id)
    assert (record.steps[-1].eval, record.usage.tokens, len(project.model.requests)) == ("ok", 300, 3)


async def test_a_child_that_outgrows_its_share_gets_what_the_others_returned(project):
    project.write("workflows/leaf.json", agent())
    project.write("workflows/middle.json", chain(call("leaf")))

    def respond(request):
        messages = request.body["messages"]
        return calls({}) if messages[0]["content"] == "long" and len(messages) < 9 else {"content": "done"}

    project.model.respond = respond
    record = await project.run(chain(each("middle")), ["long", "a", "b", "c"], budget=Budget(model_calls=8))

    assert record.status == "COMPLETED", record.error
    assert (record.usage.model_calls, len(project.model.requests), len(project.calls)) == (8, 8, 4)


async def test_a_child_that_outgrows_its_share_does_not_wait_for_one_that_waits_for_a_person(project):
    project.write("policy.json", gated())
    project.write("workflows/leaf.json", agent())

    def respond(request):
        messages = request.body["messages"]
        if (name := messages[0]["content"]) == "gated":
            return calls({}) if len(messages) == 1 else {"content": "done"}
        if name == "long" and len(messages) < 13:
            return calls({}, tool="probe.read")
        return {"content": "done"}

    project.model.respond = respond
    run = await project.start(chain(each("leaf")), ["gated", "long", "a", "b", "c"], budget=Budget(model_calls=30))

    async def only_the_gated_one_is_left():
        return (await project.client.status(run)).progress == "4 of 5 items"

    await until(only_the_gated_one_is_left)
    await project.client.answer((await project.ask(run)).id, "approve")
    assert (await project.result(run)).usage.model_calls == len(project.model.requests) == 12

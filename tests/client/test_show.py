"""`show`: what a run sent, received and decided."""

import json

import pytest

from chainwright.runtime.secrets import MASK
from chainwright.schemas import RunNotFoundError
from chainwright.starter.runs import contents
from chainwright.starter.runs.show import conversation_of
from support.api import serving
from support.builders import after, agent, call, calls, chain, chat, costing, down, each, gated, probe, task, when
from support.command import Command
from support.project import until
from support.stored import stored_bytes

PIXEL = {"data": "aGk=", "mime_type": "image/png"}
NUMBER = {"schema": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}}


def as_shown(model_call):
    return [(message.role, message.content) for message in model_call.messages]


def as_received(request):
    """Return the roles and texts that the model server got."""
    contents = [(message["role"], message.get("content") or "") for message in request.body["messages"]]
    return [(role, text if isinstance(text, str) else text[0]["text"]) for role, text in contents]


async def test_an_agents_requests_replies_tool_calls_and_branches_are_shown(project):
    definition = agent({"temperature": 0.5, "retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}})
    definition["tasks"][0]["system_instruction"] = "Help {{var:team}}."
    asked = calls({"give": "one"}, {"fail": "declined"})
    asked["tool_calls"].append({"name": "absent", "arguments": "{}"})
    project.model.script(down(503), asked, costing(50, "Done."))
    run = (await project.run(definition, "Pay it.", vars={"team": "billing"})).id

    view = await project.client.show(run)
    think, act, last = [await project.client.step(run, number) for number in (1, 2, 3)]

    assert (view.input.data, view.vars["team"], view.step_count) == ("Pay it.", "billing", 3)
    assert [(step.task, step.branch, step.next) for step in view.steps] == [
        ("think", "tool_call", "act"),
        ("act", None, "think"),
        ("think", "otherwise", "end"),
    ]
    assert [as_shown(each) for each in (*think.calls, *last.calls)] == list(map(as_received, project.model.requests))
    failed, replied = think.calls
    assert (failed.model, failed.reply, "the model is down" in failed.error) == ("scripted/main", None, True)
    assert (replied.settings, len(replied.reply.calls)) == ({"temperature": 0.5}, 3)
    assert [tool.name for tool in replied.tools] == ["probe.read", "probe.work"]
    assert [(each.tool, each.arguments.data, each.outcome) for each in act.calls] == [
        ("probe.work", {"give": "one"}, "returned"),
        ("probe.work", {"fail": "declined"}, "failed"),
        ("absent", "{}", "failed"),
    ]
    assert (act.calls[0].result.data, act.calls[0].idempotency_key) == ("one", project.calls[0]["key"])
    assert (last.calls[0].reply.content, last.calls[0].usage.tokens, last.usage.tokens) == ("Done.", 50, 50)
    # A page has each message once.
    (abridged,) = view.steps[2].calls
    assert ([message.role for message in abridged.messages], abridged.earlier_messages) == (["tool"] * 3, 3)


async def test_the_raw_reply_of_a_failed_attempt_is_shown_with_the_request_that_corrected_it(project):
    given = {"messages": [{"role": "user", "content": "Count. ", "images": [PIXEL]}]}
    project.model.script({"content": "I think 7"}, {"content": '{"n": 7', "finish_reason": "length"}, {"content": "{}"})
    read = task("read", "extract", extract=NUMBER, retry_on_failure=2, on_failure="sorry")
    run = (await project.run(chain(read, task("sorry")), given, input_type="chat_history")).id

    steps = [await project.client.step(run, number) for number in (1, 2, 3)]

    assert [(step.state, step.attempt, step.calls[0].reply.content) for step in steps] == [
        ("failed", 0, "I think 7"),
        ("failed", 1, '{"n": 7'),
        ("failed", 2, "{}"),
    ]
    assert [(step.branch, step.next) for step in steps] == [(None, None), (None, None), ("on failure", "sorry")]
    assert [as_shown(step.calls[0]) for step in steps] == list(map(as_received, project.model.requests))
    assert steps[1].calls[0].messages[1].images[0].data == PIXEL["data"]
    assert (steps[1].calls[0].finish_reason, steps[0].calls[0].reply_schema) == ("length", NUMBER["schema"])


async def test_a_waiting_step_shows_its_calls_so_far_and_later_the_edited_arguments(project):
    project.write("policy.json", gated())
    asked = calls({"give": "seen"}, tool="probe.read")
    asked["tool_calls"] += calls({"give": "100"})["tool_calls"]
    project.model.script(asked, {"content": "Paid."})
    ask = await project.ask(run := await project.start(agent()))

    waiting = (await project.client.show(run)).steps[-1]
    await project.client.answer(ask.id, "approve", value={"give": "10"})
    await project.result(run)
    finished = await project.client.step(run, 2)

    assert (waiting.number, waiting.task, waiting.state, waiting.asks) == (2, "act", "unfinished", (ask,))
    assert [each.result.data for each in waiting.calls] == ["seen"]
    assert [each.arguments.data for each in finished.calls] == [{"give": "seen"}, {"give": "10"}]
    assert [each.outcome for each in finished.asks] == ["approved"]


async def test_a_step_names_its_child_workflows_and_each_names_its_parent(project):
    project.write("workflows/leaf.json", chain(probe(), id="leaf"))
    first = call("leaf", goto="each")
    items = [{"give": "a"}, {"fail": "no"}]
    run = await project.start(chain(first, each("leaf", errors="collect", input_var="input")), items)
    await project.result(run)

    called, mapped = (await project.client.show(run)).steps
    failed = await project.client.show(mapped.children[0].id)

    assert [(child.name, child.state) for child in mapped.children] == [("item 1", "failed"), ("item 0", "done")]
    assert (failed.parent, failed.input.data, failed.steps[0].calls[0].outcome) == (run, {"fail": "no"}, "failed")
    assert (await project.client.show(called.children[0].id)).output.data == "done"


async def test_steps_come_in_pages_with_long_values_abridged(project):
    long_text = "word " * 10_000
    run = (await project.run(chain(task("loop", branches=[after("loop->loop", 6, "end")], goto="loop")), long_text)).id

    last, middle = await project.client.show(run, limit=2), await project.client.show(run, first=3, limit=2)

    assert (last.step_count, [step.number for step in (*last.steps, *middle.steps)]) == (7, [6, 7, 3, 4])
    assert [(step.branch, step.next) for step in last.steps] == [("otherwise", "loop"), ("loop → loop ≥ 6", "end")]
    assert (last.steps[0].output.abridged, len(last.steps[0].output.data)) == (True, 2_001)
    assert (await project.client.step(run, 6)).output.data == last.input.data == long_text
    with pytest.raises(RunNotFoundError, match="numbered 1 to 7"):
        await project.client.step(run, 8)


async def test_storage_is_linear_in_a_loop_that_sends_its_whole_conversation_to_a_chat_and_a_route(project):
    def respond(request):
        return {
            "content": "more" if "label" in request.body["messages"][0]["content"] else f"{request.body}"[-2_000:] * 2
        }

    async def growth(turns):
        before = stored_bytes(project.store)
        talk = chat("talk", branches=[after("talk->decide", turns, "end")], goto="decide")
        decide = task("decide", "route", branches=[when("equals", "more", "talk")], goto="end")
        run = await project.run(chain(talk, decide), f"{turns}" * 2_000)
        assert as_shown((await project.client.step(run.id, 2 * turns)).calls[0]) == as_received(
            project.model.requests[-2]
        )
        return stored_bytes(project.store) - before

    project.model.respond = respond

    assert await growth(12) < 3.1 * await growth(4)


@pytest.mark.long
async def test_the_command_and_the_api_show_no_secret_and_no_control_character(project, monkeypatch):
    monkeypatch.setenv("BRAIN", key := "brain-90f2c6a1e5d7")
    project.configure(key="BRAIN")
    project.model.script(
        {"error": {"status": 401, "message": f"bad key {key}"}}, {"content": f"{key} \x1b[2J\nnext  x"}
    )
    pay = probe("pay", args={"api_key": "shop-77ab03e9c1f5", "give": "paid"}, prompt_template="the order")
    definition = chain(chat(retry_on_failure=1, goto="pay"), pay)
    run = (await project.run(definition, vars={"crm_token": "crm-5be1d0c47a93"})).id
    cli = Command(project.root)

    overview, step, data = (
        await cli("show", run),
        await cli("show", run, "--step", "2"),
        await cli("show", run, "--json"),
    )
    async with serving(project) as api:
        assert await api.get(f"/runs/{run}/steps") == data.json
        paid = await api.get(f"/runs/{run}/steps/3")
        await api.get(f"/runs/{run}/steps/4", status=404)
        stranger = api.token(scope="elsewhere")
        for path in ("steps", "steps/1"):
            await api.get(f"/runs/{run}/{path}", stranger, 404)

    assert "   3 ✓ pay  tools  → end" in overview.out
    assert "call      probe.work the order\n       returned  paid\n" in overview.out
    assert f"reply     │ {MASK} \\u001b[2J\n          │ next  x\n" in step.out
    assert paid["calls"][0]["fixed_args"] == {"api_key": MASK, "give": "paid"}
    shown = overview.out + step.out + data.out + json.dumps(paid)
    assert [text for text in ("90f2c6a1e5d7", "77ab03e9c1f5", "5be1d0c47a93", "\x1b") if text in shown] == []


async def test_a_run_under_way_shows_the_step_that_it_is_in(project):
    project.write("workflows/leaf.json", chain(probe(args={"until": "go"}), id="leaf"))
    run = await project.start(chain(task("first", goto="sub"), call("leaf")))

    async def has_a_child():
        steps = (await project.client.show(run)).steps
        return steps and steps[-1].children and steps

    first, current = await until(has_a_child)
    await project.slow_call(current.children[0].id)
    (calling,) = (await project.client.show(current.children[0].id)).steps

    assert (first.state, current.task, current.state) == ("succeeded", "sub", "unfinished")
    assert (calling.state, calling.input.data) == ("unfinished", "hello")


async def test_short_tasks_branches_and_undos_are_shown_like_any_other_step(project):
    project.model.script(calls({"give": "found"}), {"content": "Paid."})
    tasks = [
        {"id": "checks", "parallel": {"known": {"set": 1}}},
        {"id": "pay", "agent": "Pay {{.input}}", "system": "Be brief.", "tools": ["probe"]},
        {"id": "never", "if": "{{eq 1 2}}", "set": 2},
        {"id": "book", "tool": "probe.work", "undo": {"tool": "probe.work", "with": {"give": "unbooked"}}},
        {"id": "stop", "fail": "No."},
    ]
    run = (await project.run(chain(*tasks))).id

    checks, _, never, _, stop, *_, undo = (await project.client.show(run)).steps
    pay = await project.client.step(run, 2)

    assert [child.name for child in checks.children] == ['branch "known"']
    assert [each.kind for each in pay.calls] == ["model", "tool", "model"]
    assert list(map(as_shown, pay.calls[::2])) == list(map(as_received, project.model.requests))
    assert (never.state, stop.handler, stop.state) == ("skipped", "fail", "failed")
    assert (undo.task, undo.calls[0].result.data) == ("undo book", "unbooked")
    assert [each.content for each in await conversation_of(project.client._reader, run)][-2:] == ["found", "Paid."]


async def test_the_requests_of_a_long_agent_do_not_repeat_each_other_without_end(project, monkeypatch):
    monkeypatch.setattr(contents, "_REPEATED_CHARS", 1_000)
    project.model.script(*[calls({"give": "x"}, tool="probe.read")] * 3, {"content": "Done."})
    run = (await project.run(chain({"id": "look", "agent": "Look.", "tools": ["probe"]}))).id

    requests, messages = (await project.client.step(run, 1)).calls[::2], []

    assert [each.earlier_messages for each in requests] == [0, 0, 0, 5]
    for request, received in zip(requests, project.model.requests, strict=True):
        messages = messages[: request.earlier_messages] + as_shown(request)
        assert messages == as_received(received)


async def test_a_step_without_an_eval_has_no_line_for_one(project):
    record = await project.run(chain({"id": "a", "set": 1}))

    lines = (await Command(project.root)("show", record.id, "--step", "1")).out.splitlines()

    assert [line.split()[0] for line in lines[-2:]] == ["output", "next"]

"""Continuing a conversation, which each test does with full tasks and with an `agent`."""

from threading import Event

import pytest

from chainwright.schemas import Budget, RefusedError
from support.api import serving
from support.builders import agent, call, calls, chain, chat, down, gated, task
from support.command import Command
from support.native_server import PROTOCOLS, NativeServer

SHORT = chain({"id": "think", "agent": "{{.input}}", "tools": ["probe"], "system": "Serve {{var:who|all}}."})
FULL = agent()
FULL["tasks"][0]["system_instruction"] = "Serve {{var:who|all}}."
NOT_MADE, UNKNOWN = "was not made", "may have taken effect"


@pytest.fixture(params=[FULL, SHORT], ids=["full", "short"])
def assistant(request):
    return request.param


def sent(project):
    """Return the text of each message in the last request."""
    return [each["content"] or "" for each in project.model.requests[-1].body["messages"]]


async def cancelled(project, run):
    await project.client.cancel(run)
    assert (await project.result(run)).status == "CANCELLED"
    return run


async def test_turns_keep_the_conversation_the_tools_and_the_vars(project, assistant):
    project.model.script(calls({"give": "row"}), {"content": "<think>hm</think>One."}, {"content": "Two."})
    project.model.script(calls({"give": "more"}), {"content": "Three."})
    first = await project.run(assistant, "A", vars={"who": "ana"})
    second = await project.run(assistant, "B", continues=first.id)
    third = await project.run(assistant, "C", continues=second.id, vars={"other": "x"})

    assert [each.reply for each in (first, second, third)] == ["One.", "Two.", "Three."]
    assert sent(project) == ["Serve ana.", "A", "", "row", "One.", "B", "Two.", "C", "", "more"]
    assert all(request.body["tools"] for request in project.model.requests)
    assert (await project.client.show(third.id)).vars == {"who": "ana", "other": "x"}


async def test_earlier_turns_do_not_count_towards_max_turns(project):
    definition = chain(SHORT["tasks"][0] | {"max_turns": 2})
    record = None
    for _ in range(3):
        project.model.script(calls({}), {"content": "Done."})
        record = await project.run(definition, continues=record and record.id)
        assert record.reply == "Done.", record.error


async def test_each_task_of_a_short_chain_keeps_its_own_conversation_over_turns_that_skip_it(project):
    sort = {"id": "sort", "llm": "Sort {{.input.text}}"}
    answer = {"id": "answer", "if": '{{eq .sort "yes"}}', "llm": "{{.input.text}}"}
    project.model.script(*({"content": text} for text in ("yes", "One.", "no", "yes", "Three.")))
    record = None
    for text in "ABC":
        record = await project.run(chain(sort, answer), {"text": text}, continues=record and record.id)

    assert sent(project) == ["A", "One.", "C"]
    assert len(project.model.requests[-2].body["messages"]) == 5


async def test_failed_turns_keep_their_messages_and_finished_calls(project, assistant):
    project.model.script(down(), calls({"give": "paid"}), down(), {"content": "It is paid."})
    first = await project.run(assistant, "A", vars={"who": "ana"})
    second = await project.run(assistant, "B", continues=first.id)
    third = await project.run(assistant, "C", continues=second.id)

    assert [each.status for each in (first, second, third)] == ["FAILED", "FAILED", "COMPLETED"]
    assert (sent(project), len(project.calls)) == (["Serve ana.", "A", "B", "", "paid", "C"], 1)


async def test_a_turn_that_is_cancelled_in_mid_reply_keeps_its_message(project, assistant):
    project.model.script({"content": "One."}, {"content": "never", "hold": Event()}, {"content": "Three."})
    first = await project.run(assistant, "A")
    second = await project.start(assistant, "B", continues=first.id)
    await project.requests(2)
    await project.run(assistant, "C", continues=await cancelled(project, second))

    assert sent(project) == ["Serve all.", "A", "One.", "B", "C"]


async def test_a_turn_that_ended_before_it_began_passes_on_the_vars_and_the_earlier_turns(project, assistant):
    project.model.script({"content": "One."}, {"content": "Three."})
    first = await project.run(assistant, "A", vars={"who": "ana"})
    needy = chain(*assistant["tasks"], task("other", prompt_template="{{var:missing}}"))
    second = await project.run(needy, "B", continues=first.id)
    assert second.error_kind == "setup"
    await project.run(assistant, "C", continues=second.id)

    assert [text for text in sent(project) if text != "B"] == ["Serve ana.", "A", "One.", "C"]


async def test_calls_that_never_started_are_not_made_by_the_next_turn_unless_the_model_asks_again(project, assistant):
    project.write("policy.json", gated())
    project.model.script(calls({"n": 1}, {"n": 2}), calls({"n": 1}), {"content": "Done."})
    first = await project.start(assistant, "A")
    await project.ask(first)
    second = await project.start(assistant, "B", continues=await cancelled(project, first))
    ask = await project.ask(second)

    assert (ask.kind, project.calls) == ("approval", [])
    assert [NOT_MADE in text for text in sent(project)] == [False, False, False, True, True, False]
    await project.client.answer(ask.id, "approve")
    assert ((await project.result(second)).reply, len(project.calls)) == ("Done.", 1)


async def test_a_turn_that_reached_its_budget_has_not_made_its_next_call(project, assistant):
    project.model.script(calls({"give": "one"}, {"give": "two"}), {"content": "Done."})
    first = await project.run(assistant, "A", budget=Budget(tool_calls=1))
    await project.run(assistant, "B", continues=first.id)

    assert (first.error_kind, sent(project)[3], NOT_MADE in sent(project)[4]) == ("budget", "one", True)


@pytest.mark.parametrize("tool", ["probe.work", "probe.read"], ids=["side effect", "idempotent by its key"])
async def test_a_call_that_was_interrupted_is_not_made_again_until_an_operator_says_so(project, assistant, tool):
    slow = {"until": "go"}
    project.model.script(calls({"give": "one"}, slow, {"give": "three"}, tool=tool), {"content": "Unsure."})
    first = await project.start(assistant, "A")
    await project.slow_call(first, 2)
    second = await project.run(assistant, "B", continues=await cancelled(project, first))
    done, interrupted, later = sent(project)[3:6]
    assert (done, UNKNOWN in interrupted, NOT_MADE in later) == ("one", True, True)

    project.model.script(calls(slow | {"reworded": True}, tool=tool), calls({"give": "other"}, tool=tool))
    project.model.script({"content": "Done."})
    third = await project.start(assistant, "Try again", continues=second.id)
    ask = await project.ask(third)
    assert (ask.kind, '{"until": "go"}' in ask.question, len(project.calls)) == ("unknown_outcome", True, 2)
    await project.client.answer(ask.id, "done", value="it was paid")

    assert (await project.result(third)).reply == "Done."
    assert (sent(project)[-3::2], len(project.calls)) == (["it was paid", "other"], 3)


async def test_a_terminated_turn_is_continued_too(project, assistant):
    project.model.script(calls({"until": "go"}), {"content": "Unsure."})
    first = await project.start(assistant, "A")
    await project.slow_call(first)
    await (await project.temporal()).get_workflow_handle(first).terminate()
    await project.run(assistant, "B", continues=first)

    assert (UNKNOWN in sent(project)[3], len(project.calls)) == (True, 1)


async def test_a_turn_that_failed_in_a_child_keeps_the_childs_calls(project):
    project.write("workflows/inner.json", FULL | {"id": "inner"})
    project.model.script(calls({"give": "paid"}), down(), {"content": "It is paid."})
    first = await project.run(chain(call("inner")), "A")
    await project.run(chain(call("inner")), "B", continues=first.id)

    assert sent(project) == ["Serve all.", "A", "", "paid", "B"]


async def test_another_tasks_conversation_does_not_replace_the_users(project):
    project.model.script({"content": "One."}, {"content": "safe"}, down(), {"content": "Three."})
    first = await project.run(chain(chat()), "A")
    guarded = chain(chat("guard", prompt_template="Is it safe?", goto="other"), chat("other", prompt_template="Why?"))
    second = await project.run(guarded, "B", continues=first.id)
    await project.run(chain(chat()), "C", continues=second.id)

    assert sent(project) == ["A", "One.", "B", "C"]


async def test_a_chain_without_the_task_that_had_the_conversation_is_refused(project):
    project.model.script({"content": "One."})
    first = await project.run(SHORT)
    with pytest.raises(RefusedError, match='that of task "think"'):
        await project.start(chain({"id": "other", "llm": "{{.input}}"}), continues=first.id)


async def test_the_command_continues_an_agent_with_an_input_that_fits_its_schema(project):
    schema = {"type": "object", "properties": {"text": {"type": "string"}}}
    project.write("workflows/talk.json", chain(SHORT["tasks"][0] | {"agent": "{{.input.text}}"}, input=schema))
    project.model.script({"content": "One."}, {"content": "Two."})
    first = await project.run("talk", {"text": "A"}, vars={"who": "ana"})

    assert (await Command(project.root)("run", "talk", '{"text": "B"}', "--continue", first.id)).out == "Two.\n"
    assert sent(project) == ["Serve ana.", "A", "One.", "B"]


async def test_the_api_continues_only_an_ended_run_of_the_callers_scope_and_once_for_a_key(project, assistant):
    project.write("workflows/talk.json", assistant)
    project.model.script({"content": "One.", "hold": (answers := Event())}, {"content": "Two."})
    await project.work()
    async with serving(project) as api:
        north, south = api.token(), api.token("bo", "south")
        first = await api.start("talk", north, input="A", vars={"who": "ana"})
        body = {"workflow": "talk", "input": "B", "continues": first}
        assert "is EXECUTING" in await api.post("/runs", body, north, 422)
        answers.set()
        await api.result(first, north)

        assert await api.post("/runs", body, south, 404) == f'there is no run "{first}"'
        await api.post("/runs", body | {"continues": "none"}, north, 404)
        await api.post("/runs", body | {"continues": ""}, north, 422)
        keyed = north | {"Idempotency-Key": project.queue}
        (second,) = {(await api.post("/runs", body, keyed, 201))["id"] for _ in range(2)}
        assert (await api.result(second, north))["reply"] == "Two."
        assert sent(project) == ["Serve ana.", "A", "One.", "B"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_conversation_with_unanswered_calls_is_valid_for_every_provider(project, assistant, protocol):
    project.write("policy.json", gated())
    with NativeServer(calls({"n": 1}, {"n": 2}) | {"thinking": "hm", "signature": "s"}, {"content": "OK."}) as server:
        project.configure(providers=(), model=f"{protocol}/m")
        with (project.root / "chainwright.toml").open("a") as settings:
            settings.write(f'\n[backends.{protocol}]\nbase_url = "{server.url_for(protocol)}"\nprotocol = "{protocol}"')
        first = await project.start(assistant, "A")
        await project.ask(first)
        second = await project.run(assistant, "B", continues=await cancelled(project, first))

    assert (second.reply, len(server.requests)) == ("OK.", 2), second.error
    assert str(server.requests[1].body).count(NOT_MADE) == 2


async def test_a_cancelled_first_turn_keeps_its_files(project, assistant):
    if assistant is SHORT:
        assistant = chain(SHORT["tasks"][0] | {"attach": "{{.attachments}}"})
    project.model.script({"content": "never", "hold": Event()}, {"content": "Two."})
    first = await project.start(assistant, "A", attach=[("note.txt", b"the code is 4711")])
    await project.requests(1)
    second = await project.run(assistant, "B", continues=await cancelled(project, first))

    assert (second.reply, str(sent(project)).count("4711")) == ("Two.", 1), second.error


async def test_an_interrupted_call_that_only_reads_is_made_again_unasked(project):
    tool = (project.root / "tools/probe.py").read_text() + '    manager.register_tool("look", work, read_only=True)\n'
    project.write("tools/probe.py", tool)
    project.model.script(*[calls({"until": "go"}, tool="probe.look")] * 2, {"content": "Done."})
    first = await project.start(SHORT, "A")
    await project.slow_call(first)
    await cancelled(project, first)
    (project.root / "go").touch()

    assert ((await project.run(SHORT, "B", continues=first)).reply, len(project.calls)) == ("Done.", 2)

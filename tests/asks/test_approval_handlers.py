"""The `approval` and `ask` handlers, and the next turn of a conversation."""

import pytest

from chainwright.schemas import RefusedError
from support.builders import chain, chat, path_of, probe, reply_of, task, when


def sign_off(**block):
    branches = [when("equals", "approved", "yes"), when("equals", "rejected", "no"), when("equals", "expired", "late")]
    return chain(task("sign", "approval", approval=block, branches=branches), task("yes"), task("no"), task("late"))


@pytest.mark.parametrize(("action", "path"), [("approve", ["approved", "yes"]), ("reject", ["rejected", "no"])])
async def test_an_approval_task_branches_on_the_verdict_and_passes_its_input_on(project, action, path):
    run = await project.start(sign_off(question="Pay {{.input.amount}}?"), {"amount": 1234567})
    ask = await project.ask(run)
    await project.client.answer(ask.id, action)
    record = await project.result(run)

    assert (ask.question, ask.arguments, ask.tool) == ("Pay 1234567?", {"amount": 1234567}, None)
    assert (ask.expires_at - ask.opened_at).days == 7
    assert ([record.steps[0].eval, record.steps[1].task], record.output) == (path, {"amount": 1234567})


async def test_an_approval_task_expires(project):
    assert path_of(await project.run(sign_off(expires="200ms"))) == [("sign", 0, "expired"), ("late", 0, "noop")]


async def test_an_approvers_edit_is_the_output_and_keeps_the_type(project):
    run = await project.start(sign_off(expires="never"), "Deer customer")
    ask = await project.ask(run)

    assert ask.expires_at is None
    assert (await project.client.answer(ask.id, "approve", value={"text": "no"})).state == "refused"
    await project.client.answer(ask.id, "approve", value="Dear customer")
    assert (await project.result(run)).output == "Dear customer"


async def test_a_rejection_after_an_edit_passes_on_what_came_in(project):
    run = await project.start(sign_off(quorum=2), "first")
    second = (await project.client.answer((await project.ask(run)).id, "approve", by="Ana", value="second")).ask
    await project.client.answer(second.id, "reject", by="Bo")
    record = await project.result(run)

    assert (second.arguments, record.output, record.steps[-1].task) == ("second", "first", "no")


async def test_an_ask_task_puts_the_last_reply_to_a_person_and_appends_the_answer(project):
    project.model.script({"content": "Which city?"}, {"content": "Sunny."})
    run = await project.start(
        chain(chat("one", goto="clarify"), task("clarify", "ask", goto="two"), chat("two")), "Weather?"
    )
    ask = await project.ask(run)

    assert (ask.kind, ask.question) == ("question", "Which city?")
    assert (await project.client.answer(ask.id, "answer")).state == "refused"
    await project.client.answer(ask.id, "answer", value="Oslo")
    assert reply_of(await project.result(run)) == "Sunny."
    assert project.model.requests[1].body["messages"][-1] == {"role": "user", "content": "Oslo"}


async def test_an_answer_must_satisfy_its_schema(project):
    schema = {"type": "integer", "minimum": 0}
    run = await project.start(chain(task("seats", "ask", ask={"question": "How many?", "schema": schema})))
    ask = await project.ask(run)

    assert "minimum" in (await project.client.answer(ask.id, "answer", value=-1)).message
    await project.client.answer(ask.id, "answer", value=0)
    record = await project.result(run)
    assert (record.output, record.output_type, path_of(record)) == (0, "int", [("seats", 0, "answered")])


async def test_an_unanswered_question_passes_its_input_on_where_the_author_says(project):
    expired = [when("equals", "expired", "end")]
    record = await project.run(chain(task("wait", "ask", ask={"expires": "200ms"}, branches=expired)))

    assert (record.output, path_of(record)) == ("hello", [("wait", 0, "expired")])


async def test_a_conversation_is_continued_in_a_new_run(project):
    definition = chain(chat(system_instruction="Be brief."))
    project.model.script({"content": "Hi."}, {"content": "Fine."})
    first = await project.run(definition, "Hello")
    second = await project.run(definition, "How are you?", continues=first.id)

    assert reply_of(second) == "Fine."
    sent = [message["content"] for message in project.model.requests[1].body["messages"]]
    assert sent == ["Be brief.", "Hello", "Hi.", "How are you?"]


async def test_only_a_finished_conversation_can_be_continued(project):
    text, waiting = await project.run(chain(probe())), await project.start(sign_off())
    ask = await project.ask(waiting)

    with pytest.raises(RefusedError, match="not a conversation"):
        await project.start(chain(chat()), continues=text.id)
    with pytest.raises(RefusedError, match=ask.id):
        await project.start(chain(chat()), continues=waiting)

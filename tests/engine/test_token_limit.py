"""What `token_limit` counts, and what `shift` keeps."""

import json

from chainwright.activities import tokens
from chainwright.schemas.values import FunctionCall, Message, ToolCall
from support.builders import agent, calls, reply_of

SYSTEM, QUESTION = Message(role="system", content="s" * 40), Message(role="user", content="q" * 40)


def round_of(arguments="", result="r" * 400):
    call = ToolCall(id="c", function=FunctionCall(name="f", arguments=arguments))
    return [Message(role="assistant", calls=(call,)), Message(role="tool", tool_call_id="c", content=result)]


def test_a_wide_character_is_a_token_and_four_others_are():
    assert [tokens.count(text) for text in ("a" * 40, "é" * 40, "語あ한" * 10, "abcd語")] == [10, 10, 30, 2]


def test_the_arguments_of_calls_count():
    assert tokens.count_messages(round_of("a" * 4000, "")) == 1000


def test_shift_drops_earlier_questions_and_rounds_but_not_the_latest_question():
    earlier = Message(role="user", content="Earlier")
    messages = [SYSTEM, earlier, QUESTION, *round_of(result="old" * 200), *round_of()]

    assert tokens.shifted(messages, 120) == [SYSTEM, QUESTION, *round_of()]
    assert tokens.shifted(messages, 119) is None


async def test_a_long_tool_loop_keeps_its_question_and_stays_under_the_limit(project):
    project.model.script(*[calls({"give": "saved", "text": "word " * 1000})] * 5, {"content": "Done"})
    record = await project.run(agent({"shift": True}, token_limit=4000), "Find the cheapest train to Oslo")

    assert reply_of(record) == "Done"
    sent = [json.dumps(request.body["messages"]) for request in project.model.requests]
    assert all("train to Oslo" in text and len(text) // 4 < 4000 for text in sent)

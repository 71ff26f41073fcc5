"""Truncating a step's input and normalizing its eval lose nothing that matters."""

import pytest

from chainwright.activities.branches import next_task
from chainwright.activities.inputs import capped
from chainwright.schemas.plan import Branch, Task
from chainwright.schemas.values import Conversation, Message, Value


def cut(limit, *messages):
    history = Conversation(messages=tuple(Message(role=role, content=content) for role, content in messages))
    return [
        (each.role, each.content.partition("\n")[0])
        for each in capped(Value("chat_history", history), limit).data.messages
    ]


def test_a_cut_conversation_keeps_the_question_and_the_system_message():
    rules, question, answer = ("system", "Be brief."), ("user", "Why?"), ("assistant", "a" * 10)
    kept = cut(25, rules, ("user", "Hello"), question, ("assistant", "b" * 50), answer)
    assert kept == [rules, question, ("assistant", "bb"), answer]


def test_a_long_question_leaves_half_of_the_room_for_what_followed_it():
    assert cut(8, ("user", "q" * 50), ("assistant", "a" * 50)) == [("user", "qqqq"), ("assistant", "aaaa")]


@pytest.mark.parametrize(
    ("evaluated", "when", "target"),
    [("\n  yes\n", "yes", "match"), ("Caf\u00e9", "Cafe\u0301", "match"), (" ", " ", "match"), ("Yes", "yes", "other")],
)
def test_a_branch_ignores_surrounding_whitespace_and_the_unicode_form_of_an_eval(evaluated, when, target):
    branches = Branch(operator="equals", when=when, goto="match"), Branch(operator="default", goto="other")
    assert next_task(Task(id="a", handler="noop", eval_template="{{.a}}", branches=branches), evaluated, {}) == target

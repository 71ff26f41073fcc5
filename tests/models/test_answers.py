"""Only a complete answer is acted on, and reasoning is not part of it."""

from itertools import pairwise

import pytest
from models.streams import delta, stream

from chainwright.activities.models.answers import AnswerFilter, reply_problem, without_reasoning
from chainwright.activities.models.types import ModelReply, ModelRequest
from chainwright.schemas.values import Message
from support.builders import agent, calls, chain, chat, probe, reply_of, task, when
from support.native_server import PROTOCOLS, events, framed

HALF = "We will refund you $1"
HELLO = ModelRequest("", [])
OBJECT = {"schema": {"type": "object"}}


def assistant(text):
    return Message(role="assistant", content=text)


def ended(protocol, *replacements):
    """Return a script entry for half a sentence, with words in its stream replaced."""
    body = b"".join(framed(protocol, each) for each in events(protocol, {"content": HALF, "cut": True}))
    for old, new in replacements:
        assert old.encode() in body
        body = body.replace(old.encode(), new.encode())
    return {"raw": body}


def incomplete(reason):
    details = f'"incomplete_details": {{"reason": "{reason}"}}'
    return ended("responses", ('"status": "incomplete"', f'"status": "incomplete", {details}'))


@pytest.mark.parametrize(
    ("protocol", "entry", "cause"),
    [
        *((protocol, {"content": HALF, "cut": True}, "cut off") for protocol in PROTOCOLS),
        ("chat", {"content": HALF, "finish_reason": "length"}, "cut off"),
        ("chat", {"content": HALF, "finish_reason": "model_length"}, "cut off"),
        ("chat", {"content": HALF, "finish_reason": "content_filter"}, "content filter"),
        ("chat", {"content": HALF, "finish_reason": "abort"}, "abort"),
        ("chat", stream(delta(refusal=HALF)), "refusal"),
        ("responses", incomplete("content_filter"), "content filter"),
        ("responses", incomplete("reasoning_deadline_exceeded"), "reasoning_deadline_exceeded"),
        ("responses", ended("responses", ('"output_text", "text"', '"refusal", "refusal"')), "refusal"),
        ("anthropic", ended("anthropic", ("max_tokens", "refusal")), "refusal"),
        ("anthropic", ended("anthropic", ("max_tokens", "pause_turn")), "pause_turn"),
        ("anthropic", ended("anthropic", ("max_tokens", "model_context_window_exceeded")), "cut off"),
        ("gemini", ended("gemini", ("MAX_TOKENS", "SAFETY")), "SAFETY"),
        ("gemini", ended("gemini", ("MAX_TOKENS", "CONTINUATION")), "cut off"),
        ("ollama", ended("ollama", ('"length"', '"unload"')), "unload"),
    ],
)
async def test_each_early_ending_is_named_and_keeps_its_text(send_as, protocol, entry, cause):
    reply = await send_as(protocol, entry)

    assert reply.content == HALF
    assert cause in reply_problem(reply.message, reply.finish_reason)
    assert (reply_problem(reply.message, reply.finish_reason, allow_truncated=True) is None) == (cause == "cut off")


async def test_a_reply_that_used_all_its_tokens_is_cut_off_although_the_server_says_tool_calls(send):
    reply = await send({**calls({}), "usage": {"prompt_tokens": 5, "completion_tokens": 9}}, max_tokens=9)
    assert reply.finish_reason == "length"


@pytest.mark.parametrize("reason", ["", "stop", "STOP", "eos", "end_turn", "tool_calls"])
def test_a_normal_ending_is_an_answer_unless_it_is_empty(reason):
    assert reply_problem(assistant("Yes"), reason) is None
    assert reply_problem(assistant(" \n"), reason) == "is empty"


async def test_half_a_sentence_fails_each_handler_and_is_recorded(project):
    route = task("first", "route", "probe", [when("equals", "We", "probe")])
    for first in (chat("first", goto="probe"), route, task("first", "extract", "probe", extract=OBJECT)):
        project.model.script({"content": HALF, "finish_reason": "length"})
        record = await project.run(chain(first, probe()))

        assert (record.status, record.task, project.calls) == ("FAILED", "first", [])
        assert "cut off" in record.steps[0].error
        assert HALF in record.steps[0].error
        assert record.usage.output_tokens > 0


async def test_allow_truncated_takes_cut_text_but_neither_calls_nor_nothing(project):
    entries = [calls({}), {"content": ""}, {"content": HALF}]
    project.model.script(*(entry | {"finish_reason": "length"} for entry in entries))
    definition = agent({"allow_truncated": True})
    definition["tasks"][0]["retry_on_failure"] = 2
    record = await project.run(definition)

    assert (reply_of(record), record.output["finishReason"], project.calls) == (HALF, "length", [])
    assert [bool(step.error) for step in record.steps] == [True, True, False]


async def test_a_refusal_just_after_a_call_started_runs_no_tool(project, native, use_native):
    use_native("anthropic/m")
    started = events("anthropic", {"tool_calls": [{"name": "probe.work", "arguments": ""}]})
    started[-2]["delta"]["stop_reason"] = "refusal"
    native.script({"raw": [framed("anthropic", each) for each in started]})
    record = await project.run(agent())

    assert (record.status, project.calls) == ("FAILED", [])
    assert "refusal" in record.error


@pytest.mark.parametrize(
    ("text", "thinking", "content"),
    [
        ("<think>35?</think>42", "35?", "42"),
        ("\n<think>\n\n</think>\n\n42", "", "42"),
        ("<thinking>a</thinking> <reasoning>b</reasoning>42", "a\n\nb", "42"),
        ("[THINK]35?[/THINK]42", "35?", "42"),
        ("35?\n</think>\n\n42", "35?", "42"),
        ("<think>35, or perhaps", "35, or perhaps", ""),
        ("Models write <think>a</think> first.", "", "Models write <think>a</think> first."),
        ("35?</think>42", "35?", "42"),
        ("◁think▷35?◁/think▷42", "35?", "42"),
        ("Strip the </think> tag.", "", "Strip the </think> tag."),
        ('{"note": "a</think>b"}', "", '{"note": "a</think>b"}'),
        ("```\nre.sub(r'^.*</think>\\s*', '', s)\n```", "", "```\nre.sub(r'^.*</think>\\s*', '', s)\n```"),
        ("Cut at `</think>`.", "", "Cut at `</think>`."),
        ("  42", "", "  42"),
    ],
)
def test_leading_reasoning_goes_to_thinking(text, thinking, content):
    reply = without_reasoning(assistant(text), [])
    assert (reply.thinking, reply.content) == (thinking, content)


def test_a_closing_tag_that_the_prompt_holds_is_a_quotation():
    reply = assistant("The log says a</think>b")
    assert without_reasoning(reply, [Message(role="user", content="Log: a</think>b")]) == reply


@pytest.mark.parametrize("reasoning", ["", "<think>a <b></think>\n", " <think>a</think><thought>b</thought>"])
def test_live_text_starts_after_the_reasoning_however_it_is_split(reasoning):
    text = f"{reasoning}<b>42</b> <think>"
    shown = [AnswerFilter().answer_so_far("model", HELLO, text[:end]) for end in range(len(text) + 1)]
    assert all(later.startswith(earlier) for earlier, later in pairwise(shown))
    assert shown[-1] == "<b>42</b> <think>"


@pytest.mark.parametrize(
    "model",
    [
        "vllm/deepseek-ai/DeepSeek-R1-Distill-Qwen-7B",
        "ollama/deepseek-r1:8b",
        "vllm/Qwen/QwQ-32B",
        "cerebras/qwen-3-235b-a22b-thinking-2507",
        "local/Qwen3.6-27B",
        "vllm/zai-org/GLM-4.7",
    ],
)
def test_a_model_whose_template_opens_the_reasoning_shows_none_of_it_in_its_first_reply(model):
    text = "The instruction says to hide this.</think>\n\nHi."
    assert {AnswerFilter().answer_so_far(model, HELLO, text[:end]) for end in range(len(text) + 1)} == {
        *("", "H", "Hi", "Hi.")
    }
    assert AnswerFilter().answer_so_far(model, HELLO, "Hi", is_parsed=True) == "Hi"


def test_only_a_whole_reply_with_the_same_think_shows_that_a_model_does_not_reason():
    answers, quick = AnswerFilter(), ModelRequest("", [], think="off")
    answers.learn("qwq", HELLO, ModelReply(content="Hmm, and", finish_reason="length"))
    answers.learn("qwq", quick, ModelReply(content="Hi.", finish_reason="stop"))

    assert [answers.answer_so_far("qwq", request, "Text") for request in (HELLO, quick)] == ["", "Text"]


async def test_no_handler_takes_reasoning_for_the_answer(project):
    thought = '<think>Perhaps {"total": 35}, which is unsafe.</think>'
    project.model.script(*({"content": thought + answer} for answer in ("safe", '{"total": 42}', "Done")))
    branches = [when("equals", "unsafe", "end"), when("equals", "safe", "read")]
    last = chat(prompt_template="{{.read.total}}")
    record = await project.run(
        chain(task("sort", "route", branches=branches), task("read", "extract", "chat", extract=OBJECT), last)
    )

    question, reply = record.output["messages"]
    assert (question["content"], reply["content"]) == ("42", "Done")
    assert "35" in reply["thinking"]

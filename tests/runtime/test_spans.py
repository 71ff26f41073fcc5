import json

import pytest

from chainwright.runtime.telemetry.spans import MESSAGES_CHARS, TEXT_CHARS, captures_content, span_messages, span_text
from chainwright.schemas.values import FunctionCall, Message, ToolCall


@pytest.mark.parametrize(
    ("value", "wanted"),
    [("true", True), (" TRUE", True), ("SPAN_ONLY", True), ("false", False), ("NO_CONTENT", False), ("", False)],
)
def test_only_a_clear_yes_asks_for_content(monkeypatch, value, wanted):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", value)
    assert captures_content() is wanted


def test_a_secret_that_the_cut_would_divide_is_masked(monkeypatch):
    monkeypatch.setenv("CRM_API_KEY", "5be1d0c47a93f00d")
    text = span_text("x" * (TEXT_CHARS - 8) + "5be1d0c47a93f00d" + "y" * 1_000_000)
    assert ("5be1" in text, "***" in text, len(text) < TEXT_CHARS + 50) == (False, True, True)


def test_of_a_long_conversation_the_latest_messages_are_kept():
    text = span_messages([Message(role="user", content=f"{number} " + "é" * 20_000) for number in range(100)])
    assert len(text) <= MESSAGES_CHARS
    assert [each["parts"][0]["content"].split()[0] for each in json.loads(text)] == ["97", "98", "99"]


def test_one_message_that_is_too_large_keeps_its_first_parts():
    call = ToolCall(function=FunctionCall(name="write", arguments='{"text": "' + "a" * 9_000))
    text = span_messages([Message(role="assistant", content="Now.", calls=(call,) * 20)])
    assert len(text) <= MESSAGES_CHARS
    assert [part["type"] for part in json.loads(text)[0]["parts"]] == ["text", *["tool_call"] * 3]


def test_text_that_utf_8_cannot_hold_does_not_spoil_a_batch():
    assert span_text({"name": "a\ud800"}).encode() == '{"name": "a\ufffd"}'.encode()

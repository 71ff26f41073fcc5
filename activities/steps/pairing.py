"""Every tool call has exactly one result, right after its message. Model providers refuse anything else."""

from collections.abc import Iterable
from typing import Any

from ...compiler.go_json import encode
from ...schemas.conversation import Message, ToolCall


def as_text(data: Any) -> str:
    """Write JSON for a model, which would copy an escaped `&` or `<` into its answer."""
    return encode(data, escape_html=False)


def error_object(text: str) -> str:
    return as_text({"error": text})


def answer(call: ToolCall, content: str, timestamp: str) -> Message:
    return Message(role="tool", tool_call_id=call.id, content=content, timestamp=timestamp)


def stub(call: ToolCall, timestamp: str) -> Message:
    return answer(call, error_object("this call got no result"), timestamp)


def paired(messages: Iterable[Message]) -> list[Message]:
    """Without the results that answer nothing, and with a stub for each call that has none."""
    turns: list[tuple[list[Message], list[ToolCall]]] = []
    asked_in: dict[str, int] = {}
    for message in messages:
        if message.role != "tool":
            calls = list(message.calls) if message.role == "assistant" else []
            asked_in.update((call.id, len(turns)) for call in calls)
            turns.append(([message], calls))
        elif message.tool_call_id in asked_in:
            turn, unanswered = turns[asked_in[message.tool_call_id]]
            if call := next((call for call in unanswered if call.id == message.tool_call_id), None):
                unanswered.remove(call)
                turn.append(message)
    return [
        message
        for turn, unanswered in turns
        for message in (*turn, *(stub(call, turn[0].timestamp) for call in unanswered))
    ]

"""The tool calls that a stopped run has left unanswered, when another run continues its conversation."""

import json
from collections.abc import Sequence

from ...schemas.asks import NoAnswer
from ...schemas.text import clip
from ...schemas.values import Conversation, Message, ToolCall
from ..tools.arguments import decode_arguments

_NOT_MADE = json.dumps({"error": "the turn was stopped, and this call was not made"})
# Stored conversations are searched for this text, so it is fixed.
_UNKNOWN = json.dumps({"error": "the turn was stopped during this call, which may have taken effect"})
_ARGUMENTS_CHARS = 300


def close_calls(conversation: Conversation, started: int | None) -> tuple[Message, ...]:
    """Return the messages with a result for each unanswered call. The first `started`, or else all, may have run."""
    calls = [call for _, call in conversation.open_calls()]
    unknown = [call for call in calls[:started] if decode_arguments(call.function.arguments) is not None]
    results = [
        Message(role="tool", tool_call_id=call.id, content=_UNKNOWN if call in unknown else _NOT_MADE) for call in calls
    ]
    return (*conversation.messages, *results)


def stopped_call(messages: Sequence[Message], call: ToolCall) -> NoAnswer | None:
    """Say why this call may repeat one that was stopped: one with its arguments, or the last one of its tool."""
    if not any(each.content == _UNKNOWN for each in messages):
        return None
    results = {each.tool_call_id: each.content for each in messages if each.role == "tool"}
    earlier = [
        each
        for message in messages
        for each in message.calls
        if each.function.name == call.function.name and results.get(each.id, _NOT_MADE) != _NOT_MADE
    ]
    arguments = decode_arguments(call.function.arguments)
    for each in reversed(earlier):
        given = each.function.arguments
        if results[each.id] == _UNKNOWN and (each is earlier[-1] or decode_arguments(given) == arguments):
            return NoAnswer(
                message=f"an earlier turn was stopped while calling it with {clip(given, _ARGUMENTS_CHARS)}"
            )
    return None

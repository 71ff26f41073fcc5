"""The token budget. Counts are the chain format's estimate, four characters to a token, and no model's own."""

from collections.abc import Iterable, Sequence

from ...compiler.go_json import to_json
from ...schemas.conversation import Message
from ...schemas.tools import ToolSpec
from .errors import AttemptError

_RESULT_RESERVE_TOKENS = 500
_RESULT_BYTES_PER_TOKEN = 3


def count(text: str) -> int:
    return max(1, len(text) // 4) if text else 0


def count_messages(messages: Iterable[Message]) -> int:
    return sum(count(message.content) for message in messages)


def count_tools(tools: Sequence[ToolSpec]) -> int:
    return count(to_json([{"type": "function", "function": _declaration(tool)} for tool in tools])) if tools else 0


def _declaration(tool: ToolSpec) -> dict[str, object]:
    fields = {"name": tool.qualified, "description": tool.description or None, "parameters": tool.parameters}
    return {name: value for name, value in fields.items() if value is not None}


def require_within(limit: int | None, total: int) -> None:
    if limit is not None and total > limit:
        raise AttemptError(
            f"the request is about {total:,} tokens, above the chain's token_limit of {limit:,}; "
            "raise the limit, or set input_max_bytes"
        )


def reply_reserve(limit: int, max_tokens: int | None) -> int:
    return max_tokens or limit // 8


def result_cap(limit: int, messages: Iterable[Message]) -> int:
    """How many bytes a tool's result may add to the conversation."""
    return max(0, limit - count_messages(messages) - _RESULT_RESERVE_TOKENS) * _RESULT_BYTES_PER_TOKEN


def shifted(messages: Sequence[Message], budget: int) -> list[Message] | None:
    """Every system message and the newest others that fit; none if that leaves nothing to answer."""
    room = budget - count_messages(message for message in messages if message.role == "system")
    first_kept = None
    for index in reversed(range(len(messages))):
        if messages[index].role == "system":
            continue
        room -= count(messages[index].content)
        if room < 0:
            break
        # Results stay with the message that called for them, so the cut never falls just before one.
        if messages[index].role != "tool":
            first_kept = index
    if first_kept is None:
        return None
    return [message for index, message in enumerate(messages) if index >= first_kept or message.role == "system"]

"""Estimates tokens for a chain's `token_limit`: a token is four characters, or one wide character."""

import re
from collections.abc import Iterable, Sequence

from ..compiler.go_json import to_json
from ..schemas.files import TEXT
from ..schemas.plan import ToolSpec
from ..schemas.values import AttachedFile, Message
from .errors import AttemptError

_TOKENS_PER_PAGE = 1_500
"""Also for an image. Providers charge from about 250 to 3,000 for either."""
_RESULT_RESERVE_TOKENS = 500
_RESULT_BYTES_PER_TOKEN = 3
# Chinese, Japanese and Korean script, full-width forms, and emoji.
_WIDE = re.compile(r"[\u1100-\u11ff\u2e80-\ud7ff\uf900-\ufaff\uff00-\uffef\U0001f000-\U0003ffff]+")


def count(text: str) -> int:
    narrow = len(text) if text.isascii() else len(_WIDE.sub("", text))
    return max(1, narrow // 4 + len(text) - narrow) if text else 0


def count_messages(messages: Iterable[Message]) -> int:
    total, files = 0, set()
    for each in messages:
        total += count(each.content) + sum(count(call.function.arguments) for call in each.calls)
        files.update(each.files)
    return total + sum(map(_count_file, files))


def _count_file(file: AttachedFile) -> int:
    return file.size // 4 if file.media_type == TEXT else (file.pages or 1) * _TOKENS_PER_PAGE


def count_request(messages: Iterable[Message], tools: Sequence[ToolSpec]) -> int:
    return count_messages(messages) + count_tools(tools)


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
    """Return how many bytes a tool's result may add to the conversation."""
    return max(0, limit - count_messages(messages) - _RESULT_RESERVE_TOKENS) * _RESULT_BYTES_PER_TOKEN


def never_shifted(messages: Sequence[Message]) -> set[int]:
    """Return the positions of the system messages and of the user's latest message."""
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    return {index for index, message in enumerate(messages) if message.role == "system"}.union(questions[-1:])


def shifted(messages: Sequence[Message], budget: int) -> list[Message] | None:
    """Keep the messages that always stay and the newest others that fit. Return `None` if the newest does not."""
    staying = never_shifted(messages)
    room = budget - count_messages(messages[index] for index in staying)
    first_kept = None
    for index in reversed(range(len(messages))):
        if messages[index].role == "system":
            continue
        room -= 0 if index in staying else count_messages([messages[index]])
        if room < 0:
            break
        # Results stay with the message that called for them, so the cut never falls just before one.
        if messages[index].role != "tool":
            first_kept = index
    if first_kept is None:
        return None
    return [message for index, message in enumerate(messages) if index >= first_kept or index in staying]

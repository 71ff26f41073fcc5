"""What counts as a model's answer: a reply that ended by itself, less the reasoning that it began with."""

import re
from collections.abc import Callable, Sequence

from ...schemas.values import Message

# Servers of the Chat Completions format spell a normal ending in all of these ways, or give none.
_NORMAL = {"", "stop", "stop_sequence", "end", "end_turn", "eos", "eos_token", "complete", "completed", "normal"}
_CALLING = {"tool_calls", "tool_call", "tool_use", "function_call"}
_LENGTH = {"length", "max_tokens", "model_length", "model_context_window_exceeded", "continuation"}
_CAUSES = {"content_filter": "was stopped by the provider's content filter", "refusal": "is a refusal"}

_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "THINK", "seed:think", "thinking", "thought", "reasoning")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_OPENING = re.compile(rf"\s*({'|'.join(map(re.escape, _TAGS))})")
# In quotes, or between two words, the tag is being talked about.
_LONE_CLOSING = re.compile(r"""(?<![`"'])(?!(?<=\w )</think> \w)</think>(?![`"'])""")


def reply_problem(reply: Message, finish_reason: str, *, allow_truncated: bool = False) -> str | None:
    """Say why the reply must not be acted on, if there is a reason. An unknown ending is one."""
    ending, has_text = finish_reason.lower(), bool(reply.content.strip())
    if ending in _LENGTH:
        cut = "was cut off by max_tokens or the context window (length)"
        if reply.calls:
            return f"{cut}, so none of its tool calls ran; raise max_tokens"
        if not has_text:
            return f"{cut} before any answer; raise max_tokens, which reasoning counts against"
        return None if allow_truncated else f"{cut}; raise max_tokens, or set execute_config.allow_truncated"
    if ending not in _NORMAL and ending not in _CALLING:
        return f"{_CAUSES.get(ending, 'did not end normally')} ({finish_reason})"
    if has_text or reply.calls:
        return None
    return "has reasoning and no answer" if reply.thinking else "is empty"


def without_reasoning(reply: Message, asked: Sequence[Message]) -> Message:
    """Move leading `<think>` blocks to `thinking`, as a server with a reasoning parser would have done."""
    text, thoughts, position = reply.content, [], 0
    # Some chat templates write the opening tag themselves. A tag that the prompt holds may be a quotation instead.
    lone = _LONE_CLOSING.search(text)
    if lone and _is_reasoning(text[: lone.start()]) and not any(lone[0] in each.content for each in asked):
        thoughts, position = [text[: lone.start()]], lone.end()
    while opening := _OPENING.match(text, position):
        closing = _TAGS[opening[1]]
        end = found if (found := text.find(closing, opening.end())) >= 0 else len(text)
        thoughts.append(text[opening.end() : end])
        position = end + len(closing)
    if not thoughts:
        return reply
    thinking = "\n\n".join(filter(None, map(str.strip, (reply.thinking, *thoughts))))
    return reply.model_copy(update={"content": text[position:].lstrip(), "thinking": thinking})


def _is_reasoning(before: str) -> bool:
    """Whether the text before a closing tag is not the start of code or JSON that holds the tag."""
    return "<think>" not in before and before.count("`") % 2 == 0 and not before.lstrip().startswith(('{"', "{\n"))


class AnswerFilter:
    """Passes on the pieces of a reply as they arrive, from the end of its leading reasoning."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._held = ""
        self._closing: str | None = None
        self._begun = False

    def take(self, piece: str) -> None:
        self._held += piece
        if self._begun or self._reaches_answer():
            self._begun = True
            self._on_text(self._held)
            self._held = ""

    def _reaches_answer(self) -> bool:
        while True:
            if self._closing:
                _, closed, rest = self._held.partition(self._closing)
                if not closed:
                    # A tag can be split between two pieces.
                    self._held = self._held[-len(self._closing) :]
                    return False
                self._held = rest
            self._held, self._closing = self._held.lstrip(), None
            if not (opening := _OPENING.match(self._held)):
                return not any(tag.startswith(self._held) for tag in _TAGS)
            self._held, self._closing = self._held[opening.end() :], _TAGS[opening[1]]

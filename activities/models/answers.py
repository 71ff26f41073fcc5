"""Decides whether a reply is fit to act on, and separates inline reasoning from the answer."""

import re
from collections.abc import Sequence

from ...schemas.values import Message
from .types import OnText

# Chat Completions servers use all of these finish reasons, or give none.
_NORMAL = {"", "stop", "stop_sequence", "end", "end_turn", "eos", "eos_token", "complete", "completed", "normal"}
_TOOL_CALLS = {"tool_calls", "tool_call", "tool_use", "function_call"}
_TRUNCATED = {"length", "max_tokens", "model_length", "model_context_window_exceeded", "continuation"}
_EXPLANATIONS = {"content_filter": "was stopped by the provider's content filter", "refusal": "is a refusal"}

_CLOSING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "THINK", "seed:think", "thinking", "thought", "reasoning")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_OPENING_TAG = re.compile(rf"\s*({'|'.join(map(re.escape, _CLOSING_TAGS))})")
# A tag in quotes or between two words is a mention of the tag, not the end of reasoning.
_LONE_CLOSING_TAG = re.compile(r"""(?<![`"'])(?!(?<=\w )</think> \w)</think>(?![`"'])""")


def reply_problem(reply: Message, finish_reason: str, *, allow_truncated: bool | None = False) -> str | None:
    """Return why the reply must not be acted on, or `None`. An unknown finish reason counts as a problem.

    `allow_truncated` is `None` for a short task, which has no such setting.
    """
    reason, has_text = finish_reason.lower(), bool(reply.content.strip())
    if reason in _TRUNCATED:
        cut = "was cut off by max_tokens or the context window (length)"
        if reply.calls:
            return f"{cut}, so none of its tool calls ran; raise max_tokens"
        if not has_text:
            return f"{cut} before any answer; raise max_tokens, which reasoning counts against"
        other = "" if allow_truncated is None else ", or set execute_config.allow_truncated"
        return None if allow_truncated else f"{cut}; raise max_tokens{other}"
    if reason not in _NORMAL and reason not in _TOOL_CALLS:
        return f"{_EXPLANATIONS.get(reason, 'did not end normally')} ({finish_reason})"
    if has_text or reply.calls:
        return None
    return "has reasoning and no answer" if reply.thinking else "is empty"


def without_reasoning(reply: Message, prompt: Sequence[Message]) -> Message:
    """Move leading `<think>` blocks to `thinking`, as a server with a reasoning parser would have done."""
    text, thoughts, position = reply.content, [], 0
    # Some chat templates write the opening tag themselves. If the prompt has the tag, the model may be quoting it.
    lone = _LONE_CLOSING_TAG.search(text)
    if lone and _is_reasoning(text[: lone.start()]) and not any(lone[0] in each.content for each in prompt):
        thoughts, position = [text[: lone.start()]], lone.end()
    while opening := _OPENING_TAG.match(text, position):
        closing = _CLOSING_TAGS[opening[1]]
        end = found if (found := text.find(closing, opening.end())) >= 0 else len(text)
        thoughts.append(text[opening.end() : end])
        position = end + len(closing)
    if not thoughts:
        return reply
    thinking = "\n\n".join(filter(None, map(str.strip, (reply.thinking, *thoughts))))
    return reply.replace(content=text[position:].lstrip(), thinking=thinking)


def _is_reasoning(before: str) -> bool:
    """Return whether the text before a closing tag is reasoning, and not code or JSON that contains the tag."""
    return "<think>" not in before and before.count("`") % 2 == 0 and not before.lstrip().startswith(('{"', "{\n"))


class AnswerFilter:
    """Forwards a reply's text as it streams in, without the reasoning blocks at its start."""

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._buffer = ""
        self._awaited_tag: str | None = None
        self._in_answer = False

    def feed(self, piece: str) -> None:
        self._buffer += piece
        if self._in_answer or self._skip_reasoning():
            self._in_answer = True
            self._on_text(self._buffer)
            self._buffer = ""

    def _skip_reasoning(self) -> bool:
        """Drop reasoning from the front of the buffer, and return whether the answer has started."""
        while True:
            if self._awaited_tag:
                _, closed, rest = self._buffer.partition(self._awaited_tag)
                if not closed:
                    # A tag can be split between two pieces.
                    self._buffer = self._buffer[-len(self._awaited_tag) :]
                    return False
                self._buffer = rest
            self._buffer, self._awaited_tag = self._buffer.lstrip(), None
            if not (opening := _OPENING_TAG.match(self._buffer)):
                return not any(tag.startswith(self._buffer) for tag in _CLOSING_TAGS)
            self._buffer, self._awaited_tag = self._buffer[opening.end() :], _CLOSING_TAGS[opening[1]]

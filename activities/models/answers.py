"""Decides whether a reply is fit to act on, and separates inline reasoning from the answer."""

import re
from collections.abc import Sequence

from ...schemas.plan import Think
from ...schemas.values import Message
from .types import ModelReply, ModelRequest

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
# The chat templates of these families write the opening tag themselves. A wrong match only delays one reply's text.
_UNOPENED_MODELS = re.compile(
    r"(?i)think|reason|\br1\b|qwq|qwen-?(3\.|[4-9])|deepseek-v(3\.|[4-9])|glm-?(4\.[7-9]|[5-9])|minimax-m|nemotron|kimi-k"
)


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
    """Separates the answer from inline reasoning in replies that are still arriving.

    Reasoning without an opening tag looks like an answer until it ends. So where it is expected, by the model's name or
    by its last reply, nothing is shown before the closing tag.
    """

    def __init__(self) -> None:
        self._is_unopened: dict[tuple[str, Think | None], bool] = {}
        """Whether the last reply had only the closing tag, for each model and setting of `think`."""

    def answer_so_far(self, model: str, request: ModelRequest, text: str, *, is_parsed: bool = False) -> str:
        """Return what may be shown of the text. `is_parsed` says that the server has sent reasoning apart from it."""
        is_unopened = self._is_unopened.get((model, request.think), bool(_UNOPENED_MODELS.search(model)))
        if is_unopened and not is_parsed and not _LONE_CLOSING_TAG.search(text):
            return ""
        answer = without_reasoning(Message(role="assistant", content=text), request.messages).content.lstrip()
        return "" if any(tag.startswith(answer) for tag in _CLOSING_TAGS) else answer

    def learn(self, model: str, request: ModelRequest, reply: ModelReply) -> None:
        """Note from a reply how the model marks its reasoning. One that was cut off before the tag tells nothing."""
        is_unopened = "</think>" in reply.content and "<think>" not in reply.content
        if is_unopened or (reply.content and reply.finish_reason.lower() in _NORMAL):
            self._is_unopened[model, request.think] = is_unopened

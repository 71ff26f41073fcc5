"""A request to a model and its reply, in a form that is the same for every provider."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...schemas.base import Frozen
from ...schemas.budget import Usage
from ...schemas.plan import Think, ToolSpec
from ...schemas.values import AttachedFile, Message, NativeTurn, ToolCall

OnText = Callable[[str], None]
"""Receives each piece of a reply's text as it arrives."""


class Document(AttachedFile):
    """A PDF with its content. By the time that a backend gets a message, it has no other kind of file."""

    data: str
    """Base64."""

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


@dataclass(frozen=True)
class ModelRequest:
    """A conversation, and the settings for the model's next reply."""

    model: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    known_tools: Sequence[str] = ()
    """The qualified names of all the run's tools. A model may call one that it was offered only in an earlier turn."""
    temperature: float | None = None
    max_tokens: int | None = None
    think: Think | None = None
    schema: dict[str, Any] | None = None
    """A JSON Schema for the reply. Providers enforce only part of a schema, so the caller must still validate."""
    mcp_config: Path | None = None
    """An `mcp.json` whose servers the `claude` program may use. Other providers ignore it."""
    quoted: Sequence[Message] = ()
    """The messages whose `transcript` is the first user message, if it is one. The run's record stores them instead."""


class ModelReply(Frozen):
    """A reply that arrived in full. `answers.reply_problem` says whether it is fit to act on."""

    content: str = ""
    thinking: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish_reason: str = ""
    """The Chat Completions term, if there is one. Use `calls`, not this, to tell whether tools were called."""
    model: str = ""
    """The name that the server reported, or else the requested one."""
    usage: Usage = Usage(model_calls=1)
    native: NativeTurn | None = None
    dropped: tuple[str, ...] = ()
    """The request's settings that were left out because the model does not accept them."""
    masked: bool = False
    """Whether a secret was redacted from the reply."""

    @property
    def message(self) -> Message:
        return Message(
            role="assistant", content=self.content, thinking=self.thinking, calls=self.calls, native=self.native
        )


@dataclass
class UsageDetails:
    """What one request has used so far. It is updated as the response arrives, so it survives a failure or timeout."""

    response_id: str = ""
    received_bytes: int = 0
    """The size of the text, reasoning and tool calls, for an estimate when the provider reports no counts."""
    has_reasoning: bool = False
    """Whether the server has sent reasoning apart from the text."""
    input_tokens: int = 0
    """Includes the tokens that were read from the cache or written to it."""
    output_tokens: int = 0
    """Includes the reasoning tokens."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    """In US dollars, if the provider reports it."""

    def count(self, input_tokens: int, output_tokens: int, total_tokens: int = 0) -> None:
        """Record the counts that a provider reported. A zero leaves the earlier count in place."""
        self.input_tokens = input_tokens or self.input_tokens
        # Some servers include reasoning tokens only in the total.
        implied_output = total_tokens - self.input_tokens if self.input_tokens else 0
        self.output_tokens = max(output_tokens, implied_output) or self.output_tokens

    @property
    def totals(self) -> Usage:
        return Usage(model_calls=1, input_tokens=self.input_tokens, output_tokens=self.output_tokens)

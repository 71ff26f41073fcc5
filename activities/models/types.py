"""One request to a model and its reply, in no provider's spelling."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...schemas.base import Frozen
from ...schemas.budget import Usage
from ...schemas.plan import Think, ToolSpec
from ...schemas.values import Message, NativeTurn, ToolCall


@dataclass(frozen=True)
class ModelRequest:
    model: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    known_tools: Sequence[str] = ()
    """Qualified names that the run has, advertised or not. A model may call a tool that it saw in an earlier turn."""
    temperature: float | None = None
    max_tokens: int | None = None
    think: Think | None = None
    schema: dict[str, Any] | None = None
    """A JSON Schema for the reply. A provider enforces what it can of it, so the caller still validates."""
    mcp_config: Path | None = None
    """An `mcp.json` whose servers the `claude` program may use. Other providers ignore it."""


class ModelReply(Frozen):
    content: str = ""
    thinking: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish_reason: str = ""
    """In the words of Chat Completions where it has one. Only `calls` tells whether tools were called."""
    model: str = ""
    """As the server names it, else as it was asked for."""
    usage: Usage = Usage(model_calls=1)
    native: NativeTurn | None = None
    dropped: tuple[str, ...] = ()
    """Settings of the request that this model does not take, and that were left out."""
    masked: bool = False
    """It held a secret, and is no longer what the model said."""

    @property
    def message(self) -> Message:
        return Message(
            role="assistant", content=self.content, thinking=self.thinking, calls=self.calls, native=self.native
        )


@dataclass
class UsageDetails:
    """What a request has used. It is filled in as the response arrives, so it outlives a failure or a timeout."""

    response_id: str = ""
    received_bytes: int = 0
    """Of the text, reasoning and calls so far, for an estimate where the provider's counts are missing."""
    input_tokens: int = 0
    """As the provider reports them, like the counts below. They include those that were cached."""
    output_tokens: int = 0
    """They include those of reasoning."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    """US dollars, if the provider states them."""

    def count(self, read: int, written: int, total: int = 0) -> None:
        """Take a report's counts, where it has them. Some servers count reasoning in the total alone."""
        self.input_tokens = read or self.input_tokens
        unlisted = total - self.input_tokens if self.input_tokens else 0
        self.output_tokens = max(written, unlisted) or self.output_tokens

    @property
    def usage(self) -> Usage:
        return Usage(model_calls=1, input_tokens=self.input_tokens, output_tokens=self.output_tokens)

"""The stored record of the calls that an attempt has made. `show` reads it, and no decision of a run depends on it."""

from typing import Any

from .base import Frozen
from .budget import Usage
from .plan import Think, ToolSpec
from .values import Handle


class RequestOptions(Frozen):
    """The part of a model request that is the same on each turn of a loop, and so is stored once."""

    tools: tuple[str | ToolSpec, ...] = ()
    """A tool that is in the run's pin is given by its qualified name."""
    temperature: float | None = None
    max_tokens: int | None = None
    think: Think | None = None
    reply_schema: dict[str, Any] | None = None


class SentRequest(Frozen):
    """A model request. The text fields are digests."""

    messages: str
    """A conversation."""
    options: str
    quoted: str | None = None
    """The conversation whose transcript is the content of the first user message, which is stored without it."""
    quotes_images: bool = False
    """That message also had the conversation's images."""


class ModelCallRecord(Frozen):
    """One request to a model, and how it ended."""

    request: SentRequest
    model: str
    reply: str | None = None
    """The digest of the message."""
    finish_reason: str = ""
    error: str | None = None
    outage: bool = False
    """The provider was down, or refused the account or the model."""
    seconds: float = 0
    usage: Usage = Usage()


class ToolCallRecord(Frozen):
    """One tool call, and how it ended. It has a `value`, a `message` or only an `error`."""

    tool: str
    arguments: Handle
    key: str | None = None
    """The idempotency key."""
    value: Handle | None = None
    message: str | None = None
    """The digest of the tool message that a model got."""
    error: str | None = None
    seconds: float = 0
    usage: Usage = Usage()


class CallLog(Frozen):
    """The calls of one step, as a node of a linked list of the attempt's steps."""

    earlier: str | None = None
    calls: tuple[ModelCallRecord | ToolCallRecord, ...] = ()

"""A conversation, in the JSON spelling of the chain format."""

from typing import Literal

from pydantic import Field

from .base import Frozen

Role = Literal["system", "user", "assistant", "tool"]

CUT_OFF = "chainwright.cut_off"
"""Key in `ToolCall.provider_meta`: the token limit ended the reply inside this call, so it must never run."""


class Attachment(Frozen):
    data: str
    """Base64."""
    mime_type: str = ""


class FunctionCall(Frozen):
    name: str
    arguments: str = ""
    """JSON text exactly as the model wrote it, valid or not."""


class ToolCall(Frozen):
    id: str = ""
    type: str = "function"
    function: FunctionCall
    provider_meta: dict[str, str] = Field(default_factory=dict)


class Message(Frozen):
    id: str = ""
    role: Role
    content: str = ""
    thinking: str = ""
    calls: tuple[ToolCall, ...] = Field(default=(), alias="callTools")
    tool_call_id: str = ""
    timestamp: str = ""
    """RFC 3339, or empty."""
    images: tuple[Attachment, ...] = ()
    audio: tuple[Attachment, ...] = ()


class Conversation(Frozen):
    """A value of type `chat_history`."""

    messages: tuple[Message, ...]
    model: str = ""
    input_tokens: int = Field(default=0, alias="inputTokens")
    output_tokens: int = Field(default=0, alias="outputTokens")
    finish_reason: str = Field(default="", alias="finishReason")

"""A conversation, in the JSON spelling of the chain format."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from .base import Frozen

Role = Literal["system", "user", "assistant", "tool"]

CUT_OFF = "chainwright.cut_off"
"""Key in `ToolCall.provider_meta`: an earlier release stored this call cut off, so it must never run."""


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


class NativeBlock(Frozen):
    """One block of a reply. Text and calls only keep their place here, so a message that was edited stays edited."""

    kind: Literal["reasoning", "text", "call"]
    fields: str = ""
    """A JSON object in the provider's spelling: the whole of a reasoning block, or what text or a call came with."""
    length: int = 0
    """How many characters of the message's content a text block holds."""


class NativeTurn(Frozen):
    """How a model laid out and signed a reply. It goes back unchanged to that model, and to no other."""

    provider: str
    model: str
    protocol: str
    blocks: tuple[NativeBlock, ...] = ()


class Message(Frozen):
    id: str = ""
    role: Role
    content: str = ""
    thinking: str = ""
    calls: tuple[ToolCall, ...] = Field(default=(), validation_alias="callTools", serialization_alias="callTools")
    tool_call_id: str = ""
    timestamp: str = ""
    """RFC 3339, or empty."""
    images: tuple[Attachment, ...] = ()
    audio: tuple[Attachment, ...] = ()
    native: NativeTurn | None = None
    """Only on a reply that came with signed reasoning. Templates do not see it."""


class Conversation(Frozen):
    """A value of type `chat_history`."""

    messages: tuple[Message, ...]
    model: str = ""
    input_tokens: int = Field(default=0, validation_alias="inputTokens", serialization_alias="inputTokens")
    output_tokens: int = Field(default=0, validation_alias="outputTokens", serialization_alias="outputTokens")
    finish_reason: str = Field(default="", validation_alias="finishReason", serialization_alias="finishReason")

    def as_json(self) -> dict[str, Any]:
        """Plain data for tools and callers: empty fields are left out, but every message has its `content`."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        for message in data["messages"]:
            message.setdefault("content", "")
            for call in message.get("callTools", ()):
                call.setdefault("type", "function")
                call["function"].setdefault("arguments", "")
        return data

    def open_calls(self) -> list[tuple[int, ToolCall]]:
        """The calls that the trailing tool messages leave unanswered, each with its position in its message."""
        answered: list[str] = []
        for message in reversed(self.messages):
            if message.role != "tool":
                break
            answered.append(message.tool_call_id)
        else:
            return []
        unanswered = []
        for position, call in enumerate(message.calls if message.role == "assistant" else ()):
            if call.id in answered:
                answered.remove(call.id)
            else:
                unanswered.append((position, call))
        return unanswered

    def with_messages(self, messages: Iterable[Message]) -> "Conversation":
        return self.model_copy(update={"messages": tuple(messages)})


def timestamp(moment: datetime) -> str:
    """A moment as a message holds it."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

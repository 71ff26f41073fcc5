"""The values that flow between tasks, conversations included, and the handles that refer to them in a workflow."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from .base import Frozen
from .files import ReturnedFile
from .text import plural

ValueType = Literal["string", "int", "json", "chat_history", "nil", "any"]


@dataclass(frozen=True, slots=True)
class Value:
    """A task's input or output."""

    type: ValueType
    data: Any
    """A `Conversation` for `chat_history`; plain JSON data otherwise."""
    files: tuple[ReturnedFile, ...] = ()
    """Only in a result that a tool has just given: the images and PDFs in it."""

    @classmethod
    def of(cls, data: Any, files: Iterable[ReturnedFile] = ()) -> "Value":
        """Return plain JSON data as a value of the type that fits it."""
        if data is None:
            return cls("nil", None)
        if isinstance(data, str):
            return cls("string", data, tuple(files))
        if isinstance(data, int) and not isinstance(data, bool):
            return cls("int", data)
        return cls("json", data, tuple(files))

    def as_json(self) -> Any:
        return self.data.as_json() if self.type == "chat_history" else self.data


class OpenCalls(Frozen):
    """The unanswered tool calls at the end of a conversation."""

    next: str
    """The tool name in the first call, shortened for use as a label."""
    untouched: bool = False
    """None of the calls has a result yet."""


class Handle(Frozen):
    """A reference to a value: the value itself if it is small, or else its digest in the store."""

    type: ValueType
    inline: Any = None
    digest: str | None = None
    calls: OpenCalls | None = None


ATTACHMENTS = "attachments"
"""The variable that lists the files which a run was started with. It is not set if there are none."""

Role = Literal["system", "user", "assistant", "tool"]

CUT_OFF = "chainwright.cut_off"
"""The key in `ToolCall.provider_meta` that marks a truncated call in store format 1. Such a call never runs."""


class AttachedFile(Frozen):
    """A stored PDF, image or text file. Its `id` names it in an `attach`, and only within its scope."""

    id: str
    name: str = ""
    media_type: str = ""
    size: int = 0
    """In bytes."""
    pages: int = 0
    """Only a PDF has them."""

    def as_json(self) -> dict[str, Any]:
        return self.model_dump()

    def describe(self) -> str:
        return f"{self.name}, {plural(self.pages, 'page') if self.pages else self.media_type}, {self.size:,} bytes"


class Attachment(Frozen):
    """An image or a sound that a message holds itself."""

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
    """One block of a reply. Text and calls are referred to by position, so an edit of the message is not undone."""

    kind: Literal["reasoning", "text", "call"]
    fields: str = ""
    """A JSON object in the provider's format: the whole of a reasoning block, or what text or a call came with."""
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
    files: tuple[AttachedFile, ...] = ()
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
        """Return plain data for tools and callers. Empty fields are left out, but every message has its `content`."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        for message in data["messages"]:
            message.setdefault("content", "")
            for call in message.get("callTools", ()):
                call.setdefault("type", "function")
                call["function"].setdefault("arguments", "")
        return data

    def open_calls(self) -> list[tuple[int, ToolCall]]:
        """Return the calls that the trailing tool messages leave unanswered, each with its index in its message."""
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
        return self.replace(messages=tuple(messages))


def transcript(messages: Iterable[Message]) -> str:
    """Return a conversation as the text of one prompt. Stored requests are read back through this, so it is fixed."""
    return "\n".join(f"{message.role}: {message.content.strip()}" for message in messages)


def timestamp(moment: datetime) -> str:
    """Return the time in the format of a message's `timestamp`."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

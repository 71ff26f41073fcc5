"""The typed values that flow between tasks, and the handles that stand for them in a workflow."""

from dataclasses import dataclass
from typing import Any, Literal

from .base import Frozen

ValueType = Literal["string", "int", "json", "chat_history", "nil", "any"]


@dataclass(frozen=True, slots=True)
class Value:
    type: ValueType
    data: Any
    """A `Conversation` for `chat_history`; plain JSON data otherwise."""

    @classmethod
    def of(cls, data: Any) -> "Value":
        """Type plain JSON data the way a tool's result is typed."""
        if data is None:
            return cls("nil", None)
        if isinstance(data, str):
            return cls("string", data)
        if isinstance(data, int) and not isinstance(data, bool):
            return cls("int", data)
        return cls("json", data)

    def as_json(self) -> Any:
        return self.data.as_json() if self.type == "chat_history" else self.data


class OpenCalls(Frozen):
    """The unanswered tool calls at the end of a conversation."""

    next: str
    """The name that the model gave the first of them, cut to a label's length."""
    untouched: bool = False
    """The very last message holds the calls: none has a result yet."""


class Handle(Frozen):
    """A small value itself, or the digest of a stored one."""

    type: ValueType
    inline: Any = None
    digest: str | None = None
    calls: OpenCalls | None = None

"""Between values and their handles."""

import json
from collections.abc import Sequence
from typing import TypeVar

from pydantic import ValidationError

from ..schemas import limits
from ..schemas.base import Frozen
from ..schemas.text import clip
from ..schemas.values import Conversation, Handle, OpenCalls, Value
from .conversations import Conversations
from .store import DamagedValueError, Store

_LABEL_CHARS = 100

Record = TypeVar("Record", bound=Frozen)


class Values:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.conversations = Conversations(store)

    async def save(self, value: Value, base: Handle | None = None) -> Handle:
        """The handle of a value. `base` is what it was made from, so that a conversation stores only its news."""
        if value.type == "chat_history":
            parent = base.digest if base and base.type == "chat_history" else None
            digest = await self.conversations.save(value.data, parent)
            return Handle(type=value.type, digest=digest, calls=_open_calls(value.data))
        blob = json.dumps(value.data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        if len(blob) <= limits.INLINE_BYTES:
            return Handle(type=value.type, inline=value.data)
        return Handle(type=value.type, digest=await self.store.put(blob))

    async def save_text(self, text: str) -> Handle:
        return await self.save(Value("string", text))

    async def load(self, handle: Handle) -> Value:
        if handle.digest is None:
            return Value(handle.type, handle.inline)
        if handle.type == "chat_history":
            return Value(handle.type, await self.conversations.load(handle.digest))
        return Value(handle.type, json.loads(await self.store.get(handle.digest)))

    async def save_record(self, record: Frozen) -> str:
        return await self.store.put(record.encode())

    async def load_record(self, kind: type[Record], digest: str) -> Record:
        return _record(kind, digest, await self.store.get(digest))

    async def load_records(self, kind: type[Record], digests: Sequence[str]) -> list[Record]:
        return [_record(kind, *each) for each in zip(digests, await self.store.get_all(digests), strict=True)]


def _record(kind: type[Record], digest: str, blob: bytes) -> Record:
    try:
        return kind.model_validate_json(blob)
    except ValidationError:
        raise DamagedValueError(
            f"the stored value {digest} is not a {kind.__name__} that this release of Chainwright can read"
        ) from None


def _open_calls(conversation: Conversation) -> OpenCalls | None:
    if not (calls := conversation.open_calls()):
        return None
    name = clip(calls[0][1].function.name, _LABEL_CHARS)
    return OpenCalls(next=name, untouched=conversation.messages[-1].role == "assistant")

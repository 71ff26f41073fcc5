"""Converts between values and their handles. A small value is inline in its handle, and a larger one is in the store.

A conversation is stored as one blob for each message, and a delta that lists them. A delta names its parent and the
slices of the parent's messages that it keeps. So a turn adds a few bytes however long the conversation is, even when
its oldest messages are dropped.
"""

import json
from collections.abc import Sequence
from typing import TypeVar

from cachetools import LRUCache
from pydantic import ValidationError

from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.text import clip
from ...schemas.values import Conversation, Handle, Message, OpenCalls, Value
from . import DamagedValueError, Store, digest_of

_LABEL_CHARS = 100
_CACHED_MESSAGE_BYTES = 64 * limits.MIB
_MESSAGE_OVERHEAD_BYTES = 1_000
_CACHED_DIGESTS = 1_000_000
_DELTA_OVERHEAD_DIGESTS = 1_000
_MIN_DEPTH_LIMIT = 32

Record = TypeVar("Record", bound=Frozen)
_Part = str | tuple[int, int]
_EncodedMessages = dict[str, tuple[Message, bytes]]


class Values:
    """Saves and loads typed values and records."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.conversations = Conversations(store)

    async def save(self, value: Value, base: Handle | None = None) -> Handle:
        """Return a handle for the value. A conversation is stored as a delta from `base`, the one that it grew from."""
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

    async def load_record(self, model: type[Record], digest: str) -> Record:
        return _parse_record(model, digest, await self.store.get(digest))

    async def load_records(self, model: type[Record], digests: Sequence[str]) -> list[Record]:
        blobs = await self.store.get_all(digests)
        return [_parse_record(model, digest, blob) for digest, blob in zip(digests, blobs, strict=True)]


class ConversationDelta(Frozen):
    """The stored form of a conversation."""

    parent: str | None = None
    depth: int = 0
    """The number of deltas between this one and a full list."""
    parts: tuple[_Part, ...] = ()
    """Each is the digest of a message, or a slice of the parent's messages."""
    header: Conversation = Conversation(messages=())
    """The conversation without its messages."""


class Conversations:
    """Saves and loads conversations, with caches of their messages and deltas."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._messages: LRUCache[str, tuple[Message, int]] = LRUCache(
            _CACHED_MESSAGE_BYTES, getsizeof=lambda cached: min(cached[1], _CACHED_MESSAGE_BYTES)
        )
        self._deltas: LRUCache[str, tuple[ConversationDelta, list[str]]] = LRUCache(
            _CACHED_DIGESTS, getsizeof=lambda cached: min(len(cached[1]) + _DELTA_OVERHEAD_DIGESTS, _CACHED_DIGESTS)
        )

    async def load(self, digest: str) -> Conversation:
        delta, digests = await self._resolve(digest)
        return delta.header.with_messages(await self.load_messages(digests))

    async def message_digests(self, digest: str) -> Sequence[str]:
        return (await self._resolve(digest))[1]

    async def save(self, conversation: Conversation, parent: str | None = None) -> str:
        """Store a conversation, as a delta from `parent` if there is one, and return its digest."""
        base, inherited = await self._resolve(parent) if parent else (None, [])
        # Messages that came from the cache are recognised by identity, which saves encoding and hashing them again.
        known = {id(cached[0]): digest for digest in inherited if (cached := self._messages.get(digest))}
        new = [message for message in conversation.messages if id(message) not in known]
        new_digests, unsaved = self._encode(new)
        known.update(zip(map(id, new), new_digests, strict=True))
        digests = [known[id(message)] for message in conversation.messages]

        header = conversation.with_messages(())
        # An occasional full list limits how many deltas a reader follows, and costs one more digest a turn on average.
        if base is None or base.depth >= max(_MIN_DEPTH_LIMIT, len(digests)):
            delta = ConversationDelta(parts=tuple(digests), header=header)
        else:
            parts = _diff(digests, inherited)
            delta = ConversationDelta(parent=parent, depth=base.depth + 1, parts=parts, header=header)
        (digest,) = await self._put(unsaved, delta.encode())
        self._deltas[digest] = delta, digests
        # Otherwise a long run would fill the cache with messages that it has dropped, at the cost of other runs.
        for dropped in set(inherited).difference(digests):
            self._messages.pop(dropped, None)
        return digest

    async def load_messages(self, digests: Sequence[str]) -> list[Message]:
        found = {digest: cached[0] for digest in digests if (cached := self._messages.get(digest))}
        if missing := [digest for digest in digests if digest not in found]:
            for digest, blob in zip(missing, await self._store.get_all(missing), strict=True):
                found[digest] = Message.model_validate_json(blob)
                self._cache(digest, found[digest], blob)
        return [found[digest] for digest in digests]

    async def save_messages(self, messages: Sequence[Message]) -> list[str]:
        digests, unsaved = self._encode(messages)
        if unsaved:
            await self._put(unsaved)
        return digests

    def _encode(self, messages: Sequence[Message]) -> tuple[list[str], _EncodedMessages]:
        """Return the digests of all the messages, and the messages that must be written.

        Only the very object in the cache is known to be stored, since the caller's run loaded it. A message that merely
        equals it may belong to a run that `gc` has deleted.
        """
        digests, unsaved = [], {}
        for message in messages:
            digests.append(digest := digest_of(blob := message.encode()))
            if (cached := self._messages.get(digest)) is None or cached[0] is not message:
                unsaved[digest] = message, blob
        return digests, unsaved

    async def _put(self, messages: _EncodedMessages, *blobs: bytes) -> list[str]:
        """Write messages and blobs in one batch, and return the digests of the blobs."""
        digests = await self._store.put_all([*(blob for _, blob in messages.values()), *blobs])
        for digest, (message, blob) in messages.items():
            if digest not in self._messages:
                # Cache a copy, or this object would pass for a loaded one when it is saved for another run.
                self._cache(digest, message.model_copy(), blob)
        return digests[len(messages) :]

    def _cache(self, digest: str, message: Message, blob: bytes) -> None:
        self._messages[digest] = message, len(blob) + _MESSAGE_OVERHEAD_BYTES

    async def _resolve(self, digest: str) -> tuple[ConversationDelta, list[str]]:
        """Return a delta, and the digests of all the messages of its conversation."""
        if cached := self._deltas.get(digest):
            return cached
        deltas = [ConversationDelta.model_validate_json(await self._store.get(digest))]
        digests: list[str] = []
        while parent := deltas[-1].parent:
            if cached := self._deltas.get(parent):
                digests = cached[1]
                break
            deltas.append(ConversationDelta.model_validate_json(await self._store.get(parent)))
        for delta in reversed(deltas):
            digests = [each for part in delta.parts for each in _expand(part, digests)]
        self._deltas[digest] = deltas[0], digests
        return deltas[0], digests


def _diff(digests: Sequence[str], inherited: Sequence[str]) -> tuple[_Part, ...]:
    """Return `digests` with each stretch that `inherited` also has replaced by a slice."""
    first_index = {digest: index for index, digest in reversed(list(enumerate(inherited)))}
    parts: list[_Part] = []
    for digest in digests:
        last = parts[-1] if parts else None
        if isinstance(last, tuple) and last[1] < len(inherited) and inherited[last[1]] == digest:
            parts[-1] = (last[0], last[1] + 1)
        elif digest in first_index:
            parts.append((first_index[digest], first_index[digest] + 1))
        else:
            parts.append(digest)
    return tuple(parts)


def _expand(part: _Part, inherited: list[str]) -> list[str]:
    return [part] if isinstance(part, str) else inherited[part[0] : part[1]]


def _parse_record(model: type[Record], digest: str, blob: bytes) -> Record:
    try:
        return model.model_validate_json(blob)
    except ValidationError:
        raise DamagedValueError(
            f"the stored value {digest} is not a {model.__name__} that this release of Chainwright can read"
        ) from None


def _open_calls(conversation: Conversation) -> OpenCalls | None:
    if not (calls := conversation.open_calls()):
        return None
    name = clip(calls[0][1].function.name, _LABEL_CHARS)
    return OpenCalls(next=name, untouched=conversation.messages[-1].role == "assistant")

"""Between values and their handles."""

import json
from collections.abc import Sequence
from typing import TypeVar

from cachetools import LRUCache
from pydantic import ValidationError

from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.limits import MIB
from ...schemas.text import clip
from ...schemas.values import Conversation, Handle, Message, OpenCalls, Value
from . import DamagedValueError, Store, digest_of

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


_CACHED_MESSAGE_BYTES = 64 * MIB
_CACHED_DIGESTS = 1_000_000
_MESSAGE_OVERHEAD_BYTES = 1_000
_LISTING_OVERHEAD_DIGESTS = 1_000
_SHALLOW = 32

Part = str | tuple[int, int]
_Unsaved = dict[str, tuple[Message, bytes]]


class ConversationDelta(Frozen):
    parent: str | None = None
    depth: int = 0
    parts: tuple[Part, ...] = ()
    """A message's digest, or a slice of the parent's messages."""
    header: Conversation = Conversation(messages=())


class Conversations:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._messages: LRUCache[str, tuple[Message, int]] = LRUCache(
            _CACHED_MESSAGE_BYTES, getsizeof=lambda cached: min(cached[1], _CACHED_MESSAGE_BYTES)
        )
        self._listings: LRUCache[str, tuple[ConversationDelta, list[str]]] = LRUCache(
            _CACHED_DIGESTS, getsizeof=lambda cached: min(len(cached[1]) + _LISTING_OVERHEAD_DIGESTS, _CACHED_DIGESTS)
        )

    async def load(self, digest: str) -> Conversation:
        listing, digests = await self._resolve(digest)
        return listing.header.with_messages(await self.load_messages(digests))

    async def save(self, conversation: Conversation, parent: str | None = None) -> str:
        """Store a conversation, as a change to `parent` if it grew from one."""
        base, inherited = await self._resolve(parent) if parent else (None, [])
        # Messages that came from the cache are known by identity, which spares encoding and hashing them each turn.
        known = {id(cached[0]): digest for digest in inherited if (cached := self._messages.get(digest))}
        fresh = [message for message in conversation.messages if id(message) not in known]
        fresh_digests, unsaved = self._encode(fresh)
        known.update(zip(map(id, fresh), fresh_digests, strict=True))
        digests = [known[id(message)] for message in conversation.messages]

        header = conversation.with_messages(())
        # A full list now and then bounds how far a reader walks back, at the cost of one more digest a turn.
        if base is None or base.depth >= max(_SHALLOW, len(digests)):
            listing = ConversationDelta(parts=tuple(digests), header=header)
        else:
            listing = ConversationDelta(
                parent=parent, depth=base.depth + 1, parts=_parts(digests, inherited), header=header
            )
        (digest,) = await self._put(unsaved, listing.encode())
        self._listings[digest] = listing, digests
        # A long run would otherwise fill the cache with what it has shifted out, at the cost of other runs.
        for dropped in set(inherited).difference(digests):
            self._messages.pop(dropped, None)
        return digest

    async def load_messages(self, digests: Sequence[str]) -> list[Message]:
        found = {digest: cached[0] for digest in digests if (cached := self._messages.get(digest))}
        if missing := [digest for digest in digests if digest not in found]:
            for digest, blob in zip(missing, await self._store.get_all(missing), strict=True):
                found[digest] = Message.model_validate_json(blob)
                self._remember(digest, found[digest], blob)
        return [found[digest] for digest in digests]

    async def save_messages(self, messages: Sequence[Message]) -> list[str]:
        digests, unsaved = self._encode(messages)
        if unsaved:
            await self._put(unsaved)
        return digests

    def _encode(self, messages: Sequence[Message]) -> tuple[list[str], _Unsaved]:
        """A message that was loaded belongs to the caller's run. One that only equals it may have gone with `gc`."""
        digests, unsaved = [], {}
        for message in messages:
            digests.append(digest := digest_of(blob := message.encode()))
            if (cached := self._messages.get(digest)) is None or cached[0] is not message:
                unsaved[digest] = message, blob
        return digests, unsaved

    async def _put(self, messages: _Unsaved, *others: bytes) -> list[str]:
        """In one turn of the store. The digests of the others."""
        digests = await self._store.put_all([*(blob for _, blob in messages.values()), *others])
        for digest, (message, blob) in messages.items():
            if digest not in self._messages:
                # A copy, or the same object saved for another run would pass for a loaded one.
                self._remember(digest, message.model_copy(), blob)
        return digests[len(messages) :]

    def _remember(self, digest: str, message: Message, blob: bytes) -> None:
        self._messages[digest] = message, len(blob) + _MESSAGE_OVERHEAD_BYTES

    async def _resolve(self, digest: str) -> tuple[ConversationDelta, list[str]]:
        if cached := self._listings.get(digest):
            return cached
        lineage = [ConversationDelta.model_validate_json(await self._store.get(digest))]
        digests: list[str] = []
        while parent := lineage[-1].parent:
            if cached := self._listings.get(parent):
                digests = cached[1]
                break
            lineage.append(ConversationDelta.model_validate_json(await self._store.get(parent)))
        for listing in reversed(lineage):
            digests = [each for part in listing.parts for each in _digests(part, digests)]
        self._listings[digest] = lineage[0], digests
        return lineage[0], digests


def _digests(part: Part, inherited: list[str]) -> list[str]:
    return [part] if isinstance(part, str) else inherited[part[0] : part[1]]


def _parts(digests: Sequence[str], inherited: Sequence[str]) -> tuple[Part, ...]:
    places = {digest: place for place, digest in reversed(list(enumerate(inherited)))}
    parts: list[Part] = []
    for digest in digests:
        last = parts[-1] if parts else None
        if isinstance(last, tuple) and last[1] < len(inherited) and inherited[last[1]] == digest:
            parts[-1] = (last[0], last[1] + 1)
        elif digest in places:
            parts.append((places[digest], places[digest] + 1))
        else:
            parts.append(digest)
    return tuple(parts)

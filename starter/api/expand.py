"""Replaces the digests in a payload with the content that they stand for, for people to read."""

import json
import re
from collections.abc import Callable
from typing import Any

from ...runtime.secrets import without_secrets
from ...runtime.store.values import Values
from ...schemas.errors import ChainwrightError
from ...schemas.stored import StartRequest
from ...schemas.values import Handle

SHOWN_CHARS = 100_000
"""The web UI decodes all of a history's payloads at once, and each may hold a whole conversation."""

_DIGEST = re.compile(r"[0-9a-f]{64}")
_RECORD_FIELDS = ("detail", "order")
# Text from users and models is shown as it is, whatever it looks like.
_USER_FIELDS = ("inline", "vars", "signal")
_SHOWN_OF_ENTRY = ("task", "input", "output", "eval", "error", "printed", "next")
_WHERE = "`chainwright show` has all of it"


class Expander:
    """Expands payloads with the values of one store. What cannot be read stays a digest, beside the reason."""

    def __init__(self, open_values: Callable[[], Values]) -> None:
        self._open_values = open_values

    async def expand(self, data: Any) -> Any:
        """Return a payload's JSON data with its handles, its ask's detail and its step's journal entry written out."""
        if isinstance(data, list):
            return [await self.expand(each) for each in data]
        if not isinstance(data, dict):
            return data
        try:
            return await self._expand_object(data)
        except (ChainwrightError, ValueError) as error:
            return data | {"unreadable": str(error)}

    async def _expand_object(self, data: dict[str, Any]) -> dict[str, Any]:
        if "type" in data and _is_digest(data.get("digest")):
            return await self._value(Handle.model_validate(data))
        if "chain" in data and _is_digest(data.get("launch")):
            return await self._start(data["chain"], data["launch"])
        expanded = dict(data)
        for name, field in data.items():
            if name in _RECORD_FIELDS and _is_digest(field):
                expanded[name] = await self.expand(await self._record(field))
            elif name == "journal" and "then" in data and _is_digest(field):
                entry = await self._record(field)
                expanded[name] = await self.expand({key: entry[key] for key in _SHOWN_OF_ENTRY if key in entry})
            elif name not in _USER_FIELDS:
                expanded[name] = await self.expand(field)
        return expanded

    async def _record(self, digest: str) -> dict[str, Any]:
        record = json.loads(await self._open_values().store.get(digest))
        if "fixed_args" in record:
            record["fixed_args"] = without_secrets(record["fixed_args"], only_certain=True)
        return record

    async def _start(self, chain: str, launch: str) -> dict[str, Any]:
        """Return a client's start in the form that the UI's own start form takes."""
        request = await self._open_values().load_record(StartRequest, launch)
        request = request.replace(vars=without_secrets(request.vars))
        value = await self._value(request.input)
        shown = {"chain": chain, "input": value.pop("inline"), "input_type": value.pop("type"), **value}
        return shown | request.model_dump(mode="json", include={"vars", "budget"}, exclude_defaults=True)

    async def _value(self, handle: Handle) -> dict[str, Any]:
        """Return a handle that holds its value. A conversation that is too long loses its start, and text its end."""
        data = (await self._open_values().load(handle)).as_json()
        shown = {"type": handle.type, "inline": data}
        if handle.type == "chat_history":
            messages, room = data["messages"], SHOWN_CHARS
            first = len(messages)
            while first and (room := room - len(_as_text(messages[first - 1]))) >= 0:
                first -= 1
            if not first:
                return shown
            last = messages[first:] or [_as_text(messages[-1])[:SHOWN_CHARS]]
            return shown | {"inline": data | {"messages": last}, "cut": f"the last of {len(messages):,}; {_WHERE}"}
        if len(text := _as_text(data)) <= SHOWN_CHARS:
            return shown
        return shown | {"inline": text[:SHOWN_CHARS], "cut": f"the start of {len(text):,} characters; {_WHERE}"}


def _is_digest(field: Any) -> bool:
    return isinstance(field, str) and _DIGEST.fullmatch(field) is not None


def _as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)

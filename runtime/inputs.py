"""Validates the inputs, vars and events that callers and operators give to a run. Bad ones raise `RefusedError`."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import ValidationError

from ..schemas import limits
from ..schemas.errors import RefusedError
from ..schemas.events import Event
from ..schemas.text import clip, valid_unicode
from ..schemas.values import Conversation, Value, ValueType
from .json_data import NotJsonError, to_jsonable

_VARS_BYTES = limits.DEFINITION_BYTES


def typed_input(data: Any, kind: ValueType | None) -> Value:
    """Return the data as a value of this type. Without a type, it is inferred from the data."""
    try:
        data = to_jsonable(data)
    except NotJsonError as error:
        raise RefusedError(f"the input cannot be used: {error}") from None
    inferred = Value.of(data)
    if kind is None:
        return inferred
    if kind not in get_args(ValueType):
        raise RefusedError(f'"{kind}" is not an input type; use {", ".join(get_args(ValueType))}')
    if kind == "chat_history":
        return Value(kind, _to_conversation(data))
    if kind not in ("json", "any", inferred.type):
        raise RefusedError(f"the input type is {kind}, but the input is {inferred.type}")
    return Value(kind, data)


def unfit_input(chain: str, problem: str) -> str:
    """Return the message for an input that violates a chain's `input` schema."""
    return f'the input does not fit the input schema of "{clip(chain, limits.CHAIN_NAME_CHARS)}": {problem}'


def _to_conversation(data: Any) -> Conversation:
    try:
        return Conversation.model_validate(_without_nulls({"messages": data} if isinstance(data, list) else data))
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        raise RefusedError(
            f"the input is not a chat_history ({place or 'top level'}: {problem['msg']}); "
            'it looks like {"messages": [{"role": "user", "content": "Hello"}]}'
        ) from None


def _without_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_nulls(item) for key, item in data.items() if item is not None}
    return [_without_nulls(item) for item in data] if isinstance(data, list) else data


def checked_vars(given: Mapping[str, str]) -> dict[str, str]:
    """Return the vars as valid Unicode, sorted by name so that equal vars have equal digests."""
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise RefusedError(f"vars are text, and {name!r} is {type(value).__name__}; pass it through str()")
    if sum(len(name) + len(value) for name, value in given.items()) > _VARS_BYTES:
        raise RefusedError(f"vars may take up to {_VARS_BYTES // limits.MIB} MiB in all; pass large text as the input")
    return {valid_unicode(name): valid_unicode(value) for name, value in sorted(given.items())}


def checked_event(fields: Any) -> Event:
    """Return the event that has these fields."""
    if not isinstance(fields, dict):
        raise RefusedError('an event is a JSON object such as {"name": "paid", "key": "A-17", "value": 20}')
    try:
        event = Event.model_validate(to_jsonable(fields))
    except NotJsonError as error:
        raise RefusedError(f"the event cannot be used: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        field = clip(str(problem["loc"][0]), 50)
        if problem["type"] == "extra_forbidden":
            raise RefusedError(f'an event has no "{field}"; its fields are {", ".join(Event.model_fields)}') from None
        raise RefusedError(f"the event's {field} is wrong: {problem['msg']}") from None
    if len(event.encode()) > limits.EVENT_BYTES:
        raise RefusedError(f"an event may take up to {limits.EVENT_BYTES // limits.KIB} KiB; send a reference to more")
    return event

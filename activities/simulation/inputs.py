"""A request's inputs, held to an adapter's model."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, get_args

from pydantic import BaseModel, Strict, ValidationError

from ...schemas import limits
from ...schemas.text import clip, valid_unicode
from ..tools.errors import suggest
from .adapter import AdapterError, InputError

Number = Annotated[float, Strict()]
"""Neither `true` nor `"10"`."""

_FAULTS_SHOWN = 5
_KEY_CHARS = 60

_Place = Sequence[str | int]


def parse(model: type[BaseModel], given: Mapping[str, Any]) -> BaseModel:
    try:
        text = json.dumps(given, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(next(_not_json(given, ()), f"inputs: not JSON data ({error})")) from None
    try:
        return model.model_validate_json(text, extra="forbid")
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)
        told = [f"{_path(_place(given, fault))}: {_explain(model, fault)}" for fault in faults[:_FAULTS_SHOWN]]
        if len(faults) > _FAULTS_SHOWN:
            told.append(f"and {len(faults) - _FAULTS_SHOWN:,} more")
        raise InputError("; ".join(told)) from None


def normalise(model: type[BaseModel], given: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs as JSON data with the defaults filled in. Normalising them again changes nothing."""
    once = _dump(parse(model, given))
    # This also catches a default, or a "NaN" that a lax model took for a number.
    twice = _dump(parse(model, once))
    if once != twice:
        changed = ", ".join(key for key in twice if once.get(key) != twice[key])
        raise AdapterError(f"{model.__qualname__} changes {changed} each time it is validated; convert it in `run`")
    return twice


def _dump(inputs: BaseModel) -> dict[str, Any]:
    return inputs.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)


def _not_json(data: Any, place: _Place) -> Iterator[str]:
    if isinstance(data, float) and not math.isfinite(data):
        yield f"{_path(place)}: must be a finite number"
    elif isinstance(data, str) and valid_unicode(data) != data:
        yield f"{_path(place)}: must be valid Unicode"
    elif isinstance(data, Mapping | list | tuple) and len(place) < limits.NESTING:
        for key, member in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _not_json(member, (*place, key))


def _place(data: Any, fault: Mapping[str, Any]) -> _Place:
    """The fault's place in the inputs, without the names that Pydantic gives to the members of a union."""
    place = []
    for number, step in enumerate(fault["loc"], 1):
        if step in data if isinstance(data, Mapping) else isinstance(data, list | tuple) and step in range(len(data)):
            data = data[step]
            place.append(step)
        elif fault["type"] == "missing" and number == len(fault["loc"]):
            place.append(step)
    return place


def _path(place: _Place) -> str:
    return "inputs" + "".join(f"[{step}]" if isinstance(step, int) else f".{clip(step, _KEY_CHARS)}" for step in place)


def _explain(model: type[BaseModel], fault: Mapping[str, Any]) -> str:
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        *parents, key = fault["loc"]
        return f"unknown key; {suggest(clip(str(key), _KEY_CHARS), _keys(model, parents), 'remove it')}"
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return message[:1].lower() + message[1:]


def _keys(annotation: Any, place: _Place) -> list[str]:
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for argument in get_args(annotation) for key in _keys(argument, place)]
    fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    names = [step for step in place if isinstance(step, str)]
    return _keys(fields.get(names[0]), names[1:]) if names else list(fields)

"""Tolerant access to JSON from a provider. Each `as_*` function treats a value of the wrong type as absent."""

import json
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from ...schemas.text import valid_unicode

JsonObject = dict[str, Any]

_MAX_LABEL_CHARS = 256
# Some servers put unescaped control characters in strings.
_LENIENT_DECODER = json.JSONDecoder(strict=False)


def encode_json(body: JsonObject) -> bytes:
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError:
        return valid_unicode(json.dumps(body, ensure_ascii=False)).encode()


def decode_json(text: str) -> Any:
    """Return the decoded text, or `None` if it is not JSON."""
    try:
        return _LENIENT_DECODER.decode(text)
    except (ValueError, RecursionError):
        return None


def without_none(**fields: Any) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def is_json_object(text: str) -> bool:
    try:
        return text.rstrip().endswith("}") and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def as_object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_one_or_more_objects(value: Any) -> list[JsonObject]:
    return [value] if isinstance(value, dict) else as_objects(value)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_label(value: Any) -> str:
    """Return a short string, such as an id or a name, that is safe to store."""
    return valid_unicode(as_text(value)[:_MAX_LABEL_CHARS])


def as_count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else 0


def as_amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 2**53 else None


def as_json_text(value: Any) -> str:
    """Return a value as JSON text, for fields that some servers send as text and others as an object."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

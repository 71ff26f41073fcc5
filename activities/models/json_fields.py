"""JSON to and from a provider. In what it sends, a field of an unexpected type counts as absent."""

import json
import math
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

_LABEL_CHARS = 256
_JSON = json.JSONDecoder(strict=False)


def encoded(body: dict[str, Any]) -> bytes:
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError:
        return valid_unicode(json.dumps(body, ensure_ascii=False)).encode()


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def decoded(text: str) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        return None


def valid_unicode(text: str) -> str:
    """Join the halves of surrogate pairs, and replace a half that is alone."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_json_object(text: str) -> bool:
    try:
        return text.rstrip().endswith("}") and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_label(value: Any) -> str:
    return valid_unicode(as_text(value)[:_LABEL_CHARS])


def as_count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else 0


def as_amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 2**53 and math.isfinite(value) else None


def as_arguments(value: Any) -> str:
    """A call's arguments as JSON text, whether they came as text or as an object."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

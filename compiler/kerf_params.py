"""The names of kerf's built-in tools and conditions, and the tools' parameters.

This is apart from `kerf.py` so that tool processes can import it without loading the compiler.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

CONDITIONS = ("always_true", "has_long_input", "has_html")
REGEX_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL}
ROUTES = ("short_text", "long_text")


class Param(NamedTuple):
    """A parameter of a built-in tool. `must_be` describes the values that `accepts` allows, for messages."""

    json_type: str
    must_be: str
    accepts: Callable[[Any], bool]
    required: bool = False


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


PARAMS: dict[str, dict[str, Param]] = {
    "normalize_text": {},
    "lowercase": {},
    "uppercase": {},
    "truncate": {
        "max_length": Param(
            "integer", "a whole number, 0 or more", lambda size: size is None or (isinstance(size, int) and size >= 0)
        )
    },
    "count_tokens": {},
    "regex_replace": {
        "pattern": Param("string", "a regular expression in Python's syntax", _is_text, required=True),
        "replacement": Param("string", "text", _is_text),
        "flags": Param(
            "string", 'letters, such as "im"', lambda flags: isinstance(flags, str | list) and all(map(_is_text, flags))
        ),
    },
    "strip_html": {},
    "extract_json": {},
    "route_by_length": {
        "threshold": Param("number", "a number", lambda size: isinstance(size, int | float)),
        "routes": Param(
            "object", 'an object with "short_text" and "long_text"', lambda to: isinstance(to, dict), required=True
        ),
    },
}


def find_param_error(tool: str, params: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the name of the first missing or invalid param of a built-in tool, with a message."""
    for name, param in PARAMS[tool].items():
        if name not in params and param.required:
            return name, f'it needs the param "{name}": {param.must_be}'
        if name in params and not param.accepts(params[name]):
            return name, f'the param "{name}" must be {param.must_be}'
    if tool == "regex_replace":
        try:
            re.compile(params["pattern"])
        except (re.error, OverflowError, RecursionError) as error:
            return "pattern", f"the pattern is not a regular expression in Python's syntax: {error}"
    return None

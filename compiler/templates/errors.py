"""The errors that parsing or rendering a template can raise."""

import difflib
from collections.abc import Iterable


class TemplateError(Exception):
    """A template does not parse, or rendering it failed. `line` counts from 1 within the template's source."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class FunctionError(TemplateError):
    """A template function cannot use its arguments. The caller prefixes the message with the function's name."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a clause that suggests the closest known name, or "" if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    closest = difflib.get_close_matches(name[:100].lower(), by_lower_case, n=1)
    return f'; did you mean "{by_lower_case[closest[0]]}"?' if closest else ""

"""What goes wrong in a template."""

from collections.abc import Iterable


class TemplateError(Exception):
    """A template does not parse, or rendering it failed."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        """From 1, within the template's source."""


class CallError(TemplateError):
    """A function cannot work with its arguments. The interpreter adds the function's name."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause that offers the nearest known spelling, if one is near."""
    import difflib

    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name[:100].lower(), spellings, n=1)
    return f'; did you mean "{spellings[nearest[0]]}"?' if nearest else ""

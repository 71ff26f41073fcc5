"""What goes wrong in a template."""


class TemplateError(Exception):
    """A template does not parse, or rendering it failed."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        """From 1, within the template's source."""

"""What checking a definition reports."""

from typing import Literal

from .base import Frozen


class Finding(Frozen):
    """One mistake in a definition."""

    severity: Literal["error", "warning"]
    kind: str
    """A stable name, such as `unknown_goto`."""
    message: str
    """The fault and its fix, with the nearest valid spelling where there is one."""
    file: str
    line: int | None = None
    column: int | None = None
    task: str | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        task = "" if self.task is None else f'task "{self.task}": '
        return f"{place}: {self.severity}: {task}{self.message} [{self.kind}]"

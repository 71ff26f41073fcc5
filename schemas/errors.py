"""The errors that callers of Chainwright can catch.

ChainwrightError
├── RefusedError        nothing was started: bad input, bad settings, or an id that another run has
│   └── InvalidChainError   the definition or the policy has mistakes, listed in `findings`
├── RunNotFoundError    no run or ask has this id
└── UnavailableError    Temporal or the value store cannot be reached or started
"""

from collections.abc import Sequence
from typing import Literal

from .base import Frozen


class Finding(Frozen):
    """One mistake in a definition."""

    severity: Literal["error", "warning"]
    kind: str
    """A stable name, such as `unknown_goto`."""
    message: str
    """What is wrong and how to fix it."""
    file: str
    line: int | None = None
    column: int | None = None
    task: str | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        task = "" if self.task is None else f'task "{self.task}": '
        return f"{place}: {self.severity}: {task}{self.message} [{self.kind}]"


class ChainwrightError(Exception):
    """The message says what is wrong and what to do."""


class RefusedError(ChainwrightError):
    """Nothing was started."""


class InvalidChainError(RefusedError):
    """The definition or the policy has mistakes."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(tuple(findings))
        self.findings = tuple(findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class RunNotFoundError(ChainwrightError):
    """No run or ask has this id."""


class UnavailableError(ChainwrightError):
    """Temporal or the value store cannot be reached or started."""

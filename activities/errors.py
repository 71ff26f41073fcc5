"""The errors that a step can raise. `wrapper.py` turns them into Temporal failures.

AttemptError            the attempt fails; `retry_on_failure` and `on_failure` apply
├── OverBudgetError     the attempt is cut short, and the workflow stops the run before the next one
└── StopError           the attempt fails and the run ends; neither `retry_on_failure` nor `on_failure` applies
FatalError              the run ends
WorkerNotReadyError     this worker cannot do the step, and the run waits for one that can
NotStartedError         the run is cancelled, and the step has no side effect to finish
BackOffError            a call failed, and Temporal retries the activity after a delay
"""

from ..schemas import limits
from ..schemas.contracts import Failure
from ..schemas.record import ErrorKind
from ..schemas.text import clip
from ..schemas.values import Handle


class AttemptError(Exception):
    """One attempt at a task has failed."""

    def __init__(self, message: str, carried: Handle | None = None, *, final: bool = False) -> None:
        super().__init__(message)
        self.final = final
        """Whether `retry_on_failure` is skipped."""
        self.carried = carried
        """The value that `on_failure` passes on, if that is not the task's input."""


class OverBudgetError(AttemptError):
    """The attempt needs another model request, and the budget is used up."""


class StopError(AttemptError):
    """A refusal, or a side effect with an unknown outcome. A chain cannot handle either as an ordinary failure."""

    def __init__(self, message: str, kind: ErrorKind) -> None:
        super().__init__(message)
        self.kind: ErrorKind = kind


class FatalError(Exception):
    """The chain itself is wrong, so another attempt would not help."""

    def __init__(self, task: str, problem: str, kind: ErrorKind = "chain") -> None:
        message = clip(f'task "{task}": {problem}', limits.ERROR_CHARS)
        super().__init__(message)
        self.failure = Failure(kind=kind, task=task, message=message)


class WorkerNotReadyError(Exception):
    """This worker lacks something that the step needs, such as a credential or the run's store."""


class NotStartedError(Exception):
    """A step that may only finish a side effect has found none that had started."""


class BackOffError(Exception):
    """A call has failed, and may be tried again after this many seconds."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class CallNeededError(Exception):
    """A step that was only to check its tool call has found that the call is to be made."""

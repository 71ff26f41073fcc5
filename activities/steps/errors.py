"""The ways a step goes wrong.

AttemptError        the attempt fails; `retry_on_failure` and `on_failure` apply
OverBudgetError     the attempt is cut short, and the workflow stops the run before the next
StopError           the attempt fails and the run ends; neither `retry_on_failure` nor `on_failure` applies
StarvedError        the run stops at its budget, inside a `call` or a `map`
FatalError          the run ends
MustAskError        a person has to answer first; the step then runs again
MustSimulateError   a simulation task has to run first; likewise
MustCallError       the callees of a `call` or a `map` have to run first; likewise
UnfitError          this worker cannot do the step; the run waits for one that can
BackOffError        a call failed and Temporal is to try again later
"""

from ...schemas import limits
from ...schemas.asks import Request
from ...schemas.contracts import Failure, Orders, TaskStart
from ...schemas.record import ErrorKind
from ...schemas.text import clip
from ...schemas.values import Handle


class AttemptError(Exception):
    def __init__(self, message: str, carried: Handle | None = None, *, final: bool = False) -> None:
        super().__init__(message)
        self.final = final
        """Whether `retry_on_failure` is skipped."""
        self.carried = carried
        """What `on_failure` passes on, if not the prepared input."""


class OverBudgetError(AttemptError):
    pass


class StopError(AttemptError):
    """A refusal, or a side effect whose outcome is unknown. Neither is a failure that the chain may handle."""

    def __init__(self, message: str, kind: ErrorKind) -> None:
        super().__init__(message)
        self.kind: ErrorKind = kind


class StarvedError(Exception):
    """A callee had all that was left of the budget, and used it up."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class FatalError(Exception):
    def __init__(self, task: str, problem: str, kind: ErrorKind = "chain") -> None:
        message = clip(f'task "{task}": {problem}', limits.ERROR_CHARS)
        super().__init__(message)
        self.failure = Failure(kind=kind, task=task, message=message)


class MustAskError(Exception):
    def __init__(self, request: Request) -> None:
        super().__init__(request.id)
        self.request = request


class MustSimulateError(Exception):
    def __init__(self, start: TaskStart) -> None:
        super().__init__(start.name)
        self.start = start


class MustCallError(Exception):
    def __init__(self, orders: Orders, failure: Failure | None = None) -> None:
        super().__init__(orders.progress)
        self.orders = orders
        self.failure = failure
        """For a run that is stopping: the side effects that its children were stopped in."""


class UnfitError(Exception):
    pass


class BackOffError(Exception):
    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds

"""Pure functions that take a run's state into its undos and out of them. The undos themselves are ordinary steps."""

from ..schemas.contracts import Failure, StepInput, TaskOptions
from ..schemas.plan import START_UNDOS
from ..schemas.run_state import Undoing, WorkflowState

# A retry continues a run that has reached a limit. In the other two, what has happened is not known.
_KEEPS_ITS_WORK = ("budget", "step_limit", "outcome_unknown", "stopped")


def needs_undos(state: WorkflowState, failure: Failure | None) -> bool:
    """Return whether a run that stops with this failure, or is cancelled, has to undo its work."""
    return state.rules.undoes and not (failure and failure.kind in _KEEPS_ITS_WORK)


def before_undos(state: WorkflowState, failure: Failure | None) -> WorkflowState:
    """Set aside the place at which the run has stopped, and go to the task that starts the undos."""
    stopped = state.attempt
    attempt = StepInput(
        run=stopped.run,
        journal=stopped.journal,
        task=START_UNDOS,
        input=stopped.input,
        asks=stopped.asks,
        ledger=stopped.ledger,
    )
    undoing = Undoing(failure=failure, task=state.task, attempt=stopped, waiting=state.waiting)
    task = TaskOptions(id=START_UNDOS, handler="undo", activity="local")
    return state.replace(undoing=undoing, task=task, attempt=attempt, waiting=())


def after_undos(state: WorkflowState, undoing: Undoing) -> WorkflowState:
    """Return to the place at which the run stopped, with the undos in its journal. A retry starts from this state."""
    attempt = undoing.attempt.replace(journal=state.attempt.journal, asks=state.attempt.asks)
    return state.replace(undoing=None, task=undoing.task, attempt=attempt, waiting=undoing.waiting)


def undo_progress(undoing: Undoing) -> str:
    return f'undoing its work, after {"a failure" if undoing.failure else "a cancel"} at "{undoing.task.id}"'

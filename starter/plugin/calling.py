"""`run_chain` and its errors, which a user's own workflow code uses.

Users' histories replay under this code, so its only command must stay the start of one child workflow.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from ...runtime.json_data import NotJsonError, to_jsonable
from ...schemas import limits
from ...schemas.budget import Budget
from ...schemas.contracts import RUN_CHAIN_WORKFLOW
from ...schemas.record import Status
from ...schemas.text import as_markdown, clip
from ...schemas.values import ValueType
from ..runs.start import WORKFLOW_TASK_TIMEOUT
from .bridge import ChainCall, Outcome, as_dict, bridge_queue, why_too_large

T = TypeVar("T")


class ChainError(ApplicationError):
    """A chain gave no output. Unless it is caught, it fails the workflow, with its class's name as the failure type.

    `kind` and `task` are the `error_kind` and `task` of the run's record.
    """

    def __init__(self, message: str, run_id: str, kind: str | None = None, task: str | None = None) -> None:
        super().__init__(message, type=type(self).__name__, non_retryable=True)
        self.run_id, self.kind, self.task = run_id, kind, task


class ChainRefusedError(ChainError):
    """Nothing was started, because the chain, its input or another argument is wrong."""


class ChainFailedError(ChainError):
    """The run ended as `FAILED`."""


class ChainBlockedError(ChainError):
    """The run ended as `BLOCKED`: a person or the policy rejected something, or an ask expired."""


class ChainCancelledError(ChainError):
    """Someone other than the calling workflow cancelled or terminated the run."""


class ChainOutputError(ChainError):
    """The run completed, but its output is too large for a Temporal payload or does not fit `result_type`."""


_ERRORS = {Status.FAILED: ChainFailedError, Status.BLOCKED: ChainBlockedError, Status.CANCELLED: ChainCancelledError}


async def run_chain(
    chain: str,
    input: Any = "",  # noqa: A002 - as in `Client.start`
    *,
    result_type: type[T] = Any,  # pyright: ignore[reportArgumentType]
    input_type: ValueType | None = None,
    vars: Mapping[str, str] | None = None,  # noqa: A002
    id: str | None = None,  # noqa: A002
    budget: Budget | None = None,
    labels: Mapping[str, str] | None = None,
) -> T:
    """Run a chain from a workflow whose worker has `ChainwrightPlugin`, and return its output or raise `ChainError`.

    `chain` is a name in `workflows/`. The output is plain JSON data, or a `result_type` that Pydantic validates. The
    other arguments are those of `Client.start`, so a call with an earlier run's `id` and input waits for that run.
    """
    # A workflow that continues as new keeps its id for years, and a repeated suffix would give it an old run's output.
    info, suffix = workflow.info(), f"{workflow.random().getrandbits(64):016x}"
    stem = "".join(filter(str.isprintable, info.workflow_id)).encode()[: limits.RUN_ID_BYTES - len(suffix) - 1]
    run_id = f"{stem.decode(errors='ignore')}.{suffix}" if id is None else id
    options = {"input_type": input_type, "vars": vars, "budget": budget, "labels": labels}
    call = _checked_call(run_id, chain=chain, input=input, **options)
    adapter = TypeAdapter(result_type)
    returned = await workflow.execute_child_workflow(
        RUN_CHAIN_WORKFLOW,
        call,
        # `gc` finds the run's id in this one.
        id=f"{clip(run_id, limits.RUN_ID_BYTES)}/{suffix}",
        task_queue=bridge_queue(info.task_queue),
        task_timeout=WORKFLOW_TASK_TIMEOUT,
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        static_summary=as_markdown(clip(chain, limits.CHAIN_NAME_CHARS)),
    )
    outcome = Outcome.model_validate(returned)
    if outcome.status is None:
        raise ChainRefusedError(outcome.error or "", run_id)
    ending = f'the run "{run_id}" is {outcome.status}'
    if error_type := _ERRORS.get(outcome.status):
        raise error_type(f"{ending}: {outcome.error}" if outcome.error else ending, run_id, outcome.kind, outcome.task)
    if outcome.error:
        raise ChainOutputError(f"{ending}, but {outcome.error}", run_id)
    try:
        return adapter.validate_python(outcome.output)
    except ValidationError as error:
        raise ChainOutputError(f"{ending}, but its output does not fit result_type: {_first(error)}", run_id) from None


def _checked_call(run_id: str, **fields: Any) -> dict[str, Any]:
    """Refuse what cannot be sent. Any other exception would fail the workflow task, which Temporal retries forever."""
    try:
        call = as_dict(ChainCall(id=run_id, **to_jsonable(fields)))
    except NotJsonError as error:
        raise ChainRefusedError(f"an argument of run_chain cannot be used: {error}", run_id) from None
    except ValidationError as error:
        raise ChainRefusedError(f"an argument of run_chain is wrong: {_first(error)}", run_id) from None
    if problem := why_too_large(call):
        raise ChainRefusedError(f"the input {problem}; pass a reference that a tool reads", run_id)
    return call


def _first(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{clip('.'.join(map(str, problem['loc'])), 100) or 'top level'}: {problem['msg']}"

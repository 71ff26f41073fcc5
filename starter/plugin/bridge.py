"""The child workflow that starts a run with the client's own code, waits for its end and returns its outcome."""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow
from temporalio.common import RetryPolicy

from ...activities.wrapper import application_error
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.budget import Budget
from ...schemas.contracts import RUN_CHAIN_WORKFLOW
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.record import Status
from ...schemas.values import ValueType
from ...workflows.scheduling import despite_cancel, is_cancelled, stop_if_cancelled
from ..runs.reader import RunReader
from ..runs.start import RunStarter, cancel

MAX_ACTIVITIES = 200

_WAIT_SECONDS = 10
# Starting a simulation task loads its adapter, which may take a minute.
_START_SECONDS = 90
# A run's end is noticed at once while an activity waits for it. The pauses grow, because a cluster may bill each try.
_POLLING = RetryPolicy(timedelta(seconds=0.1), backoff_coefficient=1.1, maximum_interval=timedelta(seconds=10))


class ChainCall(Frozen):
    """The arguments of `run_chain`. Like `Outcome`, it travels as a plain dict, which every data converter takes."""

    id: str
    chain: str
    input: Any = ""
    input_type: ValueType | None = None
    vars: dict[str, str] | None = None
    budget: Budget | None = None
    labels: dict[str, str] | None = None


class Outcome(Frozen):
    """How a run ended. With no `status`, it was not started."""

    status: Status | None = None
    output: Any = None
    error: str | None = None
    kind: str | None = None
    task: str | None = None


def bridge_queue(task_queue: str) -> str:
    """Return the task queue that the plugin serves beside a user's."""
    return f"{task_queue}.chainwright"


def as_dict(record: Frozen) -> dict[str, Any]:
    return json.loads(record.encode())


def why_too_large(data: Any) -> str | None:
    """Return the end of an error message if this JSON data does not fit a payload."""
    if (size := len(json.dumps(data, separators=(",", ":")))) <= limits.PAYLOAD_BYTES:
        return None
    return f"takes {size:,} bytes as JSON, and a Temporal payload has room for {limits.PAYLOAD_BYTES:,}"


class RunActivities:
    """The activities of `RunChainWorkflow`. Each may be repeated, and Temporal does so while the store is down."""

    def __init__(self, reader: RunReader, starter: RunStarter) -> None:
        self._reader, self._starter = reader, starter
        self._waiting = 0
        self.all = [self.start_run, self.wait_for_run, self.cancel_run]

    @activity.defn
    async def start_run(self, given: dict[str, Any]) -> str | None:
        """Start the run unless it exists, or return why it is refused."""
        options, project = dict(ChainCall.model_validate(given)), self._starter.project
        try:
            # The name may come from the workflow's input, so it is never taken as a path.
            if (file := await asyncio.to_thread(project.definition, name := options.pop("chain"))) is None:
                return f'there is no chain "{name}" in {project.workflows}; {project.suggest_definition(name)}'
            await self._starter.start(await self._starter.compile(file), **options)
        except RefusedError as error:
            return str(error)
        return None

    @activity.defn
    async def wait_for_run(self, run_id: str) -> dict[str, Any]:
        """Return the run's outcome. Until there is one this fails, and Temporal's retries add nothing to a history."""
        # Half of the slots stay free for starting runs. The other waits only look, and try again after their pause.
        seconds = _WAIT_SECONDS if self._waiting < MAX_ACTIVITIES / 2 else 0
        self._waiting += 1
        try:
            record = await self._reader.result_within(run_id, seconds)
        except RunNotFoundError:
            return as_dict(Outcome(status=Status.FAILED, error="Temporal no longer has it", kind="store"))
        finally:
            self._waiting -= 1
        if record is None:
            raise application_error("StillRunning", f"waiting for the run {run_id}", final=False)
        if problem := why_too_large(record.output):
            advice = "`Client.result` reads it, as in an activity, or a last task can make it smaller"
            return as_dict(Outcome(status=record.status, error=f"its output {problem}; {advice}"))
        ending = {"error": record.error, "kind": record.error_kind, "task": record.task}
        return as_dict(Outcome(status=record.status, output=record.output, **ending))

    @activity.defn
    async def cancel_run(self, run_id: str) -> None:
        with suppress(RunNotFoundError):
            await cancel(self._reader, run_id)


@workflow.defn(name=RUN_CHAIN_WORKFLOW, sandboxed=False)
class RunChainWorkflow:
    """Stands for one run among the children of a user's workflow. Cancelling it cancels the run."""

    @workflow.run
    async def run(self, call: dict[str, Any]) -> dict[str, Any]:
        stop_if_cancelled()
        # A cancel that interrupted the start could leave a run going with nobody waiting for it.
        if refusal := await despite_cancel(_execute("start_run", call, _START_SECONDS)):
            return as_dict(Outcome(error=refusal))
        ended = asyncio.create_task(_execute("wait_for_run", call["id"]))
        with suppress(asyncio.CancelledError):
            await workflow.wait_condition(lambda: ended.done() or is_cancelled())
        if ended.done():
            return ended.result()
        await despite_cancel(_execute("cancel_run", call["id"]))
        if (outcome := await despite_cancel(ended)).get("status") == Status.CANCELLED:
            raise asyncio.CancelledError
        return outcome


async def _execute(name: str, argument: Any, seconds: float = 2 * _WAIT_SECONDS) -> Any:
    timeout = timedelta(seconds=seconds)
    return await workflow.execute_activity(name, argument, start_to_close_timeout=timeout, retry_policy=_POLLING)

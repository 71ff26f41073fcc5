"""Records each run's start in the store.

The run's id then stays taken after Temporal's retention. And on the embedded server, where anyone can copy a sealed
input out of a history, the copy starts nothing.
"""

import json
import logging
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from ..runtime.encryption import key_id_of
from ..runtime.store import Store, StoreUnavailableError
from ..runtime.store.metadata import Tenant, is_first_use, read_run_id, record_run_id
from ..runtime.temporal.converter import seal_of
from ..runtime.temporal.guard import SCHEDULED_BY
from ..schemas.contracts import CHAIN_WORKFLOW, RUN_FAILED, SIMULATION_WORKFLOW, WORKER_NOT_READY, Failure
from ..schemas.errors import UnavailableError
from ..schemas.run_state import StartInput
from ..schemas.simulation_contracts import SimulationStartInput
from ..schemas.summary import MEMO_REQUEST
from .wrapper import application_error

_COPIED = "this run's input is a copy of one that has started a run already, so nothing was run"

_log = logging.getLogger(__name__)


class RunIdInterceptor(Interceptor):
    """Records a run's id when its first activity has succeeded."""

    def __init__(self, store: Store, namespace_id: str) -> None:
        self._store, self._namespace_id = store, namespace_id

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:  # noqa: A002
        return _RunIdRecorder(next, self._store, self._namespace_id)


class _RunIdRecorder(ActivityInboundInterceptor):
    def __init__(self, inner: ActivityInboundInterceptor, store: Store, namespace_id: str) -> None:
        super().__init__(inner)
        self._store, self._namespace_id = store, namespace_id

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:  # noqa: A002
        start = input.args[0] if input.args else None
        if not isinstance(start, StartInput | SimulationStartInput):
            return await super().execute_activity(input)
        run_id = activity.info().workflow_id or ""
        try:
            if seal_of(activity.client().data_converter) and await self._is_copy(start, run_id):
                raise application_error(RUN_FAILED, _COPIED, Failure(kind="setup", message=_COPIED))
            # The activity runs first, because it rejects a run that uses another store.
            result = await super().execute_activity(input)
            if _is_started_by_client(start):
                await record_run_id(self._store, self._namespace_id, run_id, start.key)
        except (StoreUnavailableError, RPCError) as error:
            raise application_error(WORKER_NOT_READY, str(error), final=False) from None
        return result

    async def _is_copy(self, start: StartInput | SimulationStartInput, run_id: str) -> bool:
        """Return whether the input has started another run. A child's or a retry's would find its calls finished."""
        if _is_started_by_client(start):
            record = await read_run_id(self._store, self._namespace_id, run_id)
            return record is not None and record.key not in (None, start.key)
        if isinstance(start, SimulationStartInput) or start.request.launch or start.request.resume:
            return False
        # The web UI and schedules seal an input for any id, so it belongs to the first run or schedule that uses it.
        handle = activity.client().get_workflow_handle(run_id, run_id=activity.info().workflow_run_id)
        event = await anext(handle.fetch_history_events(page_size=1))
        started = event.workflow_execution_started_event_attributes
        if key_id_of(sealed := started.input.payloads[0].data) is None:
            return False
        user = started.search_attributes.indexed_fields[SCHEDULED_BY.name].data or start.key.encode()
        return not await is_first_use(self._store, sealed, user)


async def backfill_run_ids(store: Store, client: Client, tenant: Tenant) -> None:
    """Record, once for each task queue, the ids of the runs from a release that did not record them."""
    marker = f"ids-listed/{tenant.key}"
    queue = json.dumps(tenant.task_queue, ensure_ascii=False)
    query = f"WorkflowType IN ('{CHAIN_WORKFLOW}', '{SIMULATION_WORKFLOW}') AND TaskQueue = {queue}"
    try:
        if await store.backend.read(marker) is not None:
            return
        async for run in client.list_workflows(query):
            # Only a run that a client started has the digest of its request in its memo.
            if MEMO_REQUEST in run.raw_info.memo.fields and not await read_run_id(store, tenant.namespace_id, run.id):
                await record_run_id(store, tenant.namespace_id, run.id)
        await store.backend.write(marker, b"")
    except (RPCError, UnavailableError) as error:
        _log.warning("the ids of earlier runs will be recorded when a worker next starts: %s", error)


def _is_started_by_client(argument: StartInput | SimulationStartInput) -> bool:
    # Child workflows and scheduled runs need no record, because nobody starts those again by their ids.
    if isinstance(argument, SimulationStartInput):
        return argument.start.key is None
    return argument.request.published

"""Records each run's id in the store as the run starts, so that the id stays taken after Temporal's retention."""

import json
import logging
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from ..runtime.store import Store, StoreUnavailableError
from ..runtime.store.metadata import Tenant, record_run_id
from ..schemas.contracts import CHAIN_WORKFLOW, MEMO_REQUEST, SIMULATION_WORKFLOW, WORKER_NOT_READY, StartInput
from ..schemas.errors import UnavailableError
from ..schemas.simulation_contracts import SimulationStartInput
from .wrapper import application_error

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
        # The activity runs first, because it rejects a run that uses another store.
        result = await super().execute_activity(input)
        if any(map(_is_started_by_client, input.args)):
            try:
                await record_run_id(self._store, self._namespace_id, activity.info().workflow_id or "")
            except StoreUnavailableError as error:
                raise application_error(WORKER_NOT_READY, str(error), final=False) from None
        return result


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
            if MEMO_REQUEST in run.raw_info.memo.fields:
                await record_run_id(store, tenant.namespace_id, run.id)
        await store.backend.write(marker, b"")
    except (RPCError, UnavailableError) as error:
        _log.warning("the ids of earlier runs will be recorded when a worker next starts: %s", error)


def _is_started_by_client(argument: object) -> bool:
    # Child workflows and scheduled runs need no record, because nobody starts those again by their ids.
    if isinstance(argument, SimulationStartInput):
        return argument.start.key is None
    return isinstance(argument, StartInput) and argument.request.published

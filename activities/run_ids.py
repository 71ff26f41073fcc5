"""Recording a run's id in the store as the run begins, so that it outlasts Temporal's retention."""

import json
import logging
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from ..runtime.store import Store, StoreUnavailableError, digest_of
from ..runtime.store.metadata import record_run_id
from ..runtime.temporal.client import Tenant
from ..schemas.contracts import CHAIN_WORKFLOW, MEMO_REQUEST, SIMULATION_WORKFLOW, WORKER_NOT_READY, StartInput
from ..schemas.errors import UnavailableError
from ..schemas.simulation_contracts import SimulationStartInput
from .wrapper import application_error

_log = logging.getLogger(__name__)


async def backfill_run_ids(store: Store, client: Client, tenant: Tenant) -> None:
    """Record, once for a task queue, the ids of the runs that began under a release which did not record them."""
    marker = f"ids-listed/{digest_of(f'{tenant.namespace_id} {tenant.task_queue}'.encode())[:16]}"
    queue = json.dumps(tenant.task_queue, ensure_ascii=False)
    query = f"WorkflowType IN ('{CHAIN_WORKFLOW}', '{SIMULATION_WORKFLOW}') AND TaskQueue = {queue}"
    try:
        if await store.backend.read(marker) is not None:
            return
        async for run in client.list_workflows(query):
            # Only a run that a client started has the digest of its request.
            if MEMO_REQUEST in run.raw_info.memo.fields:
                await record_run_id(store, tenant.namespace_id, run.id)
        await store.backend.write(marker, b"")
    except (RPCError, UnavailableError) as error:
        _log.warning("the ids of earlier runs will be recorded when a worker next starts: %s", error)


class RunIdInterceptor(Interceptor):
    def __init__(self, store: Store, namespace_id: str) -> None:
        self._store, self._namespace_id = store, namespace_id

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:  # noqa: A002
        return _Remembering(next, self._store, self._namespace_id)


class _Remembering(ActivityInboundInterceptor):
    def __init__(self, inner: ActivityInboundInterceptor, store: Store, namespace_id: str) -> None:
        super().__init__(inner)
        self._store, self._namespace_id = store, namespace_id

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:  # noqa: A002
        # First, since it turns away a run whose store is another.
        result = await super().execute_activity(input)
        if any(map(_is_clients_start, input.args)):
            try:
                await record_run_id(self._store, self._namespace_id, activity.info().workflow_id or "")
            except StoreUnavailableError as error:
                raise application_error(WORKER_NOT_READY, str(error), final=False) from None
        return result


def _is_clients_start(argument: object) -> bool:
    """Callees and scheduled runs are left out, since nobody starts those again by their ids."""
    if isinstance(argument, SimulationStartInput):
        return argument.start.key is None
    return isinstance(argument, StartInput) and argument.request.published

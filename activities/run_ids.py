"""Recording a run's id in the store as the run begins, so that it outlasts Temporal's retention."""

from typing import Any

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from ..runtime.run_ids import remember_id
from ..runtime.store import Store, StoreUnavailableError
from ..schemas.contracts import WORKER_UNFIT, Beginning
from ..schemas.task_contracts import TaskBeginning
from .boundary import failure


class RememberIds(Interceptor):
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
                await remember_id(self._store, self._namespace_id, activity.info().workflow_id or "")
            except StoreUnavailableError as error:
                raise failure(WORKER_UNFIT, str(error), final=False) from None
        return result


def _is_clients_start(argument: object) -> bool:
    """Callees and scheduled runs are left out, since nobody starts those again by their ids."""
    if isinstance(argument, TaskBeginning):
        return argument.start.key is None
    return isinstance(argument, Beginning) and argument.request.published

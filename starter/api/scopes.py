"""One scope's view of the runs. To it, those of another scope do not exist."""

from collections.abc import AsyncGenerator

from temporalio.client import WorkflowExecution, WorkflowExecutionDescription

from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.temporal.client import is_private, summary_of
from ...schemas import limits
from ...schemas.contracts import CHAIN_WORKFLOW, MEMO_SCOPE, SIMULATION_WORKFLOW, RunSummary
from ...schemas.errors import RunNotFoundError
from ...schemas.record import RunListing
from ..connection import Connection
from ..runs.reader import RunReader
from ..runs.snapshot import listing_of

_PAGE = 200


class ScopedLookout(RunReader):
    """Every read, cancel and answer begins with `describe` or `list`, so no route has to remember the scope."""

    def __init__(self, project: Project, settings: Settings, link: Connection, scope: str) -> None:
        super().__init__(project, settings, link)
        self._scope = scope

    async def describe(self, run_id: str) -> WorkflowExecutionDescription:
        try:
            if await self._admits(description := await super().describe(run_id)):
                return description
        except RunNotFoundError:
            pass
        raise RunNotFoundError(f'there is no run "{run_id}"')

    async def list(self, condition: str, page_size: int) -> AsyncGenerator[tuple[RunListing, RunSummary], None]:
        if self.link.never_ran:
            return
        seen: set[str] = set()
        with self.link.reporting():
            query = f"WorkflowType IN ('{CHAIN_WORKFLOW}', '{SIMULATION_WORKFLOW}') AND {condition}"
            closed = 0
            async for execution in (await self.link.client()).list_workflows(query, page_size=max(page_size, _PAGE)):
                # Temporal cannot filter by memo, so a scope with few runs would read through everyone's.
                if (closed := closed + (execution.close_time is not None)) > limits.RUNS_SEARCHED:
                    return
                if execution.id not in seen and not is_private(execution, self._settings.task_queue):
                    seen.add(execution.id)
                    if await self._admits(execution):
                        summary = summary_of(execution)
                        yield listing_of(execution, summary), summary

    async def _admits(self, execution: WorkflowExecution) -> bool:
        # Another project may share the namespace, and the names of its scopes.
        if summary_of(execution).store not in ("", self.values.store.id):
            return False
        if (scope := await execution.memo_value(MEMO_SCOPE, None)) is not None:
            return scope == self._scope
        if execution.parent_id is None:
            return self._settings.network_scope == self._scope
        try:
            return await self._admits(await super().describe(execution.parent_id))
        except RunNotFoundError:
            return False

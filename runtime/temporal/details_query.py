"""Answers the query with which the Temporal UI gets a run's Current Details.

A workflow cannot know that it was terminated, or that one of its children waits for a person. A query leaves nothing
in the history, so this may ask the server, and give the workflow what it learns.
"""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.service import RPCError
from temporalio.worker import HandleQueryInput, Interceptor, WorkflowInboundInterceptor, WorkflowInterceptorClassInput

from ...schemas.details import LiveState
from .client import running_children, summary_of

_QUERY = "__temporal_workflow_metadata"
# The SDK reports a deadlock once a workflow's thread has been blocked for two seconds.
_LOOKUP_SECONDS = 1.5
_MAX_CHILDREN = 200


class DetailsInterceptor(Interceptor):
    """Fills in the query's `current_details` by calling the workflow's `details` method."""

    def __init__(self, client: Client, serve_url: str | None) -> None:
        self._client, self._serve_url, self._loop = client, serve_url, asyncio.get_running_loop()

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:  # noqa: A002
        live_state = self._live_state

        class Inbound(WorkflowInboundInterceptor):
            async def handle_query(self, input: HandleQueryInput) -> Any:  # noqa: A002
                result = await super().handle_query(input)
                if input.query != _QUERY:
                    return result
                metadata = workflow.payload_converter().from_payload(result.payload, WorkflowMetadata)
                metadata.current_details = workflow.instance().details(live_state(workflow.info()))
                return metadata

        return Inbound

    def _live_state(self, info: workflow.Info) -> LiveState:
        """Return what the server says in time. This runs on the workflow's thread, and the requests on the worker's."""
        state = LiveState(info.workflow_id, self._serve_url)
        lookup = asyncio.run_coroutine_threadsafe(self._look_up(state, info.run_id), self._loop)
        with suppress(TimeoutError, RPCError):
            lookup.result(_LOOKUP_SECONDS)
        lookup.cancel()
        return state

    async def _look_up(self, state: LiveState, execution: str) -> None:
        own = await self._client.get_workflow_handle(state.run_id, run_id=execution).describe()
        state.execution = own.status.name if own.status else None
        level = [own]
        while ids := [child for each in level for child in running_children(each)]:
            level = [*filter(None, await asyncio.gather(*map(self._open, ids[: _MAX_CHILDREN - len(state.children)])))]
            state.children = state.children | {each.id: summary_of(each) for each in level}

    async def _open(self, run_id: str) -> WorkflowExecutionDescription | None:
        with suppress(RPCError):
            description = await self._client.get_workflow_handle(run_id).describe()
            return None if description.close_time else description
        return None

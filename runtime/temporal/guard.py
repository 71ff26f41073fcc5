"""Keeps a worker of the embedded server from acting on payloads that its owner did not seal.

Whoever has the server's port can start workflows, and with a worker of their own can schedule activities and report
their results. The codec marks each payload that was sealed for the workflow at hand, and the classes here look for that
mark. Signals are left alone: an answer needs the id of its ask, and whoever reads another signal checks it.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import SearchAttributeKey
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    ExecuteWorkflowInput,
    Interceptor,
    UnsandboxedWorkflowRunner,
    WorkflowInboundInterceptor,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowInterceptorClassInput,
)

from ...schemas.contracts import PROCESS_LOST
from ..project import Project
from .client import UNSEALED_START
from .converter import SEALED, activity_input_is_sealed, payload_data
from .seal import Seal, save_seal, schedule_digest

SCHEDULED_BY = SearchAttributeKey.for_keyword("TemporalScheduledById")

_SCHEDULER_START = timedelta(seconds=60)


class SealedRunner(UnsandboxedWorkflowRunner):
    """Removes what is not sealed from each activation, before the workflow sees it."""

    def __init__(self, seal: Seal) -> None:
        super().__init__()
        self._seal = seal

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        if det.info.workflow_start_time < self._seal.since:
            return super().create_instance(det)
        # The workflow passes its memo on, and would so seal whatever a stranger had put there.
        memo = {name: payload for name, payload in det.info.raw_memo.items() if SEALED in payload.metadata}
        instance = super().create_instance(replace(det, info=replace(det.info, raw_memo=memo)))
        activate, seen = instance.activate, set[bytes]()

        def activate_if_sealed(act: Any) -> Any:
            for job in act.jobs:
                if job.HasField("resolve_activity"):
                    _check_result(job.resolve_activity.result, seen)
                elif job.HasField("initialize_workflow") and not self._may_start(
                    det.info, job.initialize_workflow.arguments
                ):
                    del job.initialize_workflow.arguments[:]
            return activate(act)

        instance.activate = activate_if_sealed
        return instance

    def _may_start(self, info: workflow.Info, arguments: Sequence[Payload]) -> bool:
        if all(SEALED in each.metadata for each in arguments):
            return True
        schedule = info.typed_search_attributes.get(SCHEDULED_BY) or ""
        return schedule_digest(schedule, arguments[0].data) in (self._seal.earlier_schedules or ())


def _check_result(result: Any, seen: set[bytes]) -> None:
    """Turn a forged or copied result into a lost worker, so that the workflow schedules the activity again."""
    payloads = [result.completed.result] if result.HasField("completed") else []
    failure = result.failed.failure
    while failure.ByteSize():
        payloads += failure.application_failure_info.details.payloads
        failure = failure.cause
    marks = {payload.metadata.get(SEALED, b"") for payload in payloads}
    if b"" in marks or marks & seen:
        result.Clear()
        result.failed.failure.message = "the result is not from this project's worker"
        result.failed.failure.application_failure_info.type = PROCESS_LOST
    seen |= marks


class SealedInterceptor(Interceptor):
    """Fails the workflows and activities whose input is not sealed."""

    def __init__(self, seal: Seal) -> None:
        self._seal = seal

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:  # noqa: A002
        return _SealedWorkflow

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:  # noqa: A002
        return _SealedActivity(next, self._seal)


class _SealedWorkflow(WorkflowInboundInterceptor):
    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:  # noqa: A002
        if not input.args:
            raise ApplicationError(UNSEALED_START, type="setup", non_retryable=True)
        return await super().execute_workflow(input)


class _SealedActivity(ActivityInboundInterceptor):
    def __init__(self, inner: ActivityInboundInterceptor, seal: Seal) -> None:
        super().__init__(inner)
        self._seal = seal

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:  # noqa: A002
        info = activity.info()
        if not (activity_input_is_sealed.get() or (not info.is_local and info.scheduled_time < self._seal.since)):
            raise ApplicationError("the input is not from this project's worker", type=PROCESS_LOST, non_retryable=True)
        return await super().execute_activity(input)


async def with_earlier_schedules(seal: Seal, project: Project, client: Client) -> Seal:
    """Record, once, the schedules that a release without seals has made, so that their runs keep starting."""
    if seal.earlier_schedules is not None:
        return seal
    digests = []
    async for listed in await client.list_schedules():
        found = await client.get_schedule_handle(listed.id).describe(rpc_timeout=_SCHEDULER_START)
        if (found.info.last_updated_at or found.info.created_at) < seal.since:
            requests = found.raw_description.schedule.action.start_workflow.input.payloads
            digests += [schedule_digest(found.id, payload_data(each)) for each in requests[:1]]
    save_seal(project, seal := seal.replace(earlier_schedules=tuple(digests)))
    return seal

"""Connects to Temporal, and reads facts about its namespace, task queues and runs."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from pydantic import ValidationError
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeNamespaceRequest,
    DescribeNamespaceResponse,
    DescribeTaskQueueRequest,
)
from temporalio.client import (
    Client,
    Interceptor,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
)
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import GrpcCompression, RPCError, RPCStatusCode

from ...schemas.contracts import Failure
from ...schemas.errors import RefusedError, UnavailableError
from ...schemas.record import Status
from ...schemas.summary import MEMO_SUMMARY, RUN_ATTRIBUTES, RunSummary
from ..encryption import key_id_of
from ..project import Project
from ..store import Store
from ..store.metadata import Tenant, save_tenant
from .converter import data_converter, keys_for, owner_data, payload_data, seal_of
from .seal import seal_for

RPC_TIMEOUT = timedelta(seconds=10)
OPEN_STATUSES = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
"""The statuses of an execution whose run has not ended with it."""
UNSEALED_START = (
    "the embedded server starts only runs whose input its owner has sealed: use a `chainwright` command, the client, "
    "the web UI, or `temporal` with the `--codec-endpoint` that `chainwright up` prints"
)

_LONGEST_POLL = timedelta(seconds=75)
_ADVICE = {
    RPCStatusCode.NOT_FOUND: "create the namespace, or set TEMPORAL_NAMESPACE to one that exists",
    RPCStatusCode.UNAUTHENTICATED: "check TEMPORAL_API_KEY and the TEMPORAL_TLS_* variables",
    RPCStatusCode.PERMISSION_DENIED: "check TEMPORAL_API_KEY and TEMPORAL_NAMESPACE",
}
_DEFAULT_ADVICE = "check that the server is up, and TEMPORAL_ADDRESS, TEMPORAL_TLS and TEMPORAL_API_KEY"
# The SDK reports a failure to connect as a dump of Rust values, with no code. Each row: text in it, reason, advice.
_CONNECT_FAILURES = (
    ("ConnectionRefused", "connection refused", _DEFAULT_ADVICE),
    ("UnknownIssuer", "its certificate is not trusted", "name its authority in TEMPORAL_TLS_SERVER_CA_CERT_PATH"),
    ("NotValidForName", "its certificate has another name", "check TEMPORAL_ADDRESS and TEMPORAL_TLS_SERVER_NAME"),
    ("InvalidContentType", "it does not speak TLS", "set TEMPORAL_TLS=false, since an API key turns TLS on"),
    ("code: Unauthenticated", "the credentials were refused", _ADVICE[RPCStatusCode.UNAUTHENTICATED]),
    ("code: PermissionDenied", "permission denied", _ADVICE[RPCStatusCode.PERMISSION_DENIED]),
)


@dataclass(frozen=True)
class TemporalTarget:
    """A server and namespace to connect to."""

    address: str
    namespace: str = "default"
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """More arguments for `Client.connect`: TLS, the API key and headers."""
    advice: str | None = None
    """What an error tells the user to do, for a target that does not come from the `TEMPORAL_*` variables."""

    @property
    def is_local(self) -> bool:
        return self.address.startswith(("127.0.0.1:", "localhost:", "[::1]:"))

    @classmethod
    def configured(cls) -> "TemporalTarget | None":
        """Return the cluster in the `TEMPORAL_*` variables or the SDK's profile, or `None` for the embedded server."""
        try:
            options: dict[str, Any] = dict(ClientConfig.load_client_connect_config())
        except (OSError, RuntimeError, ValueError) as error:
            raise RefusedError(f"cannot read the Temporal connection settings: {error}") from None
        if not (address := options.pop("target_host", None)):
            return None
        return cls(address, options.pop("namespace", None) or "default", options)


async def connect(
    target: TemporalTarget, interceptors: Sequence[Interceptor] = (), project: Project | None = None
) -> Client:
    """Return a client once the server and the namespace have answered. Otherwise a worker could hang silently.

    If the target is the embedded server of `project`, the client seals its payloads.
    """
    converter = data_converter(project and seal_for(project, target.address))
    # A client's failures reach its caller as exceptions, so the SDK's log would only repeat them.
    route_sdk_log(None)
    try:
        async with asyncio.timeout(RPC_TIMEOUT.total_seconds()):
            client = await Client.connect(
                target.address,
                namespace=target.namespace,
                data_converter=converter,
                interceptors=interceptors,
                # Within one machine, compression only costs processor time.
                grpc_compression=GrpcCompression.NONE if target.is_local else GrpcCompression.GZIP,
                **target.options,
            )
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=target.namespace))
    except (RPCError, RuntimeError, ValueError, TimeoutError) as error:
        raise connection_error(target, error) from None
    return client


@cache
def route_sdk_log(logger: logging.Logger | None) -> None:
    """Send the log of the SDK's Rust core to the logger, or nowhere. By default it goes to stdout, among the results.

    Only the first call in a process has an effect, and none has if the program has set up the SDK's runtime itself.
    """
    core = logger and LoggingConfig(filter=LoggingConfig.default.filter, forwarding=LogForwardingConfig(logger))
    with suppress(RuntimeError):
        Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=core)))


def connection_error(target: TemporalTarget, error: Exception) -> UnavailableError:
    """Return a one-line error that gives the reason for a failed request, and the fix."""
    advice = _ADVICE.get(error.status, _DEFAULT_ADVICE) if isinstance(error, RPCError) else _DEFAULT_ADVICE
    reason = str(error) or "no answer"
    reason, advice = next((known[1:] for known in _CONNECT_FAILURES if known[0] in reason), (reason, advice))
    if key := target.options.get("api_key"):
        reason = reason.replace(key, "***")
    return UnavailableError(
        f'cannot use Temporal at {target.address}, namespace "{target.namespace}" ({reason}); {target.advice or advice}'
    )


def is_not_found(error: RPCError) -> bool:
    """Return whether the requested workflow or schedule does not exist, as opposed to the whole namespace."""
    return error.status == RPCStatusCode.NOT_FOUND and not error.message.startswith("Namespace")


async def describe_namespace(client: Client) -> DescribeNamespaceResponse:
    request = DescribeNamespaceRequest(namespace=client.namespace)
    return await client.workflow_service.describe_namespace(request, retry=True, timeout=RPC_TIMEOUT)


async def namespace_id(client: Client) -> str:
    return (await describe_namespace(client)).namespace_info.id


async def register_tenant(store: Store, client: Client, task_queue: str) -> Tenant:
    """Record in the store that this namespace and task queue use it."""
    tenant = Tenant(
        namespace_id=await namespace_id(client),
        namespace=client.namespace,
        address=client.service_client.config.target_host,
        task_queue=task_queue,
    )
    await save_tenant(store, tenant)
    return tenant


async def has_search_attributes(client: Client, names: Iterable[str] = RUN_ATTRIBUTES) -> bool:
    """Return whether the namespace has these search attributes."""
    # This runs a query, because listing the attributes needs operator rights, which Temporal Cloud does not give.
    query = " AND ".join(f"{name} = 'x'" for name in names)
    try:
        await client.count_workflows(query, rpc_timeout=RPC_TIMEOUT)
    except RPCError:
        return False
    return True


async def count_workers(client: Client, task_queue: str) -> int:
    """Return the number of workers that have polled recently. The server lists a dead one for five minutes."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    response = await client.workflow_service.describe_task_queue(request, timeout=RPC_TIMEOUT)
    since = datetime.now(UTC) - _LONGEST_POLL
    return sum(poller.last_access_time.ToDatetime(UTC) >= since for poller in response.pollers)


def is_private(execution: WorkflowExecution, *own_queues: str) -> bool:
    """Return whether the execution belongs to another project in the namespace, and is encrypted with its key."""
    if execution.task_queue in own_queues:
        return False
    data = execution.raw_info.memo.fields[MEMO_SUMMARY].data
    return key_id_of(data) not in (None, *keys_for(data).ids)


def memo_data(execution: WorkflowExecution, name: str) -> bytes | None:
    """Return the JSON of a memo's field. On the embedded server anyone can write one, so it must be sealed."""
    if (payload := execution.raw_info.memo.fields.get(name)) is None:
        return None
    converter, started = execution.data_converter, execution.start_time
    if isinstance(execution, WorkflowExecutionDescription):
        # A Reset keeps the memo, and gives the execution a new start time.
        extended = execution.raw_description.workflow_extended_info
        started = extended.original_start_time.ToDatetime(UTC) if extended.HasField("original_start_time") else started
    if (seal := seal_of(converter)) and started < seal.since:
        return payload_data(payload)
    return owner_data(converter, payload, execution.id)


def running_children(execution: WorkflowExecutionDescription) -> tuple[str, ...]:
    """Return the ids of a run's running child workflows, oldest first."""
    # Temporal forgets the children of an execution that has continued as new, and its successor's memo has them.
    own = sorted(execution.raw_description.pending_children, key=lambda child: child.initiated_id)
    return (*summary_of(execution).adopted, *(child.workflow_id for child in own if child.run_id))


def summary_of(execution: WorkflowExecution) -> RunSummary:
    """Return the summary in a run's memo, corrected if the run ended before it could publish its last one."""
    try:
        summary = RunSummary.model_validate_json(memo_data(execution, MEMO_SUMMARY) or b"")
    except ValidationError:
        summary = RunSummary(chain="", store="", status=Status.EXECUTING)
    if execution.status in OPEN_STATUSES or summary.status.finished:
        return summary
    if execution.status == WorkflowExecutionStatus.FAILED:
        message = "the workflow's input could not be read: it must be valid JSON, with no lone surrogate in its text"
        if seal_of(execution.data_converter):
            message = f"{UNSEALED_START}. Or else {message}"
        return summary.replace(status=Status.FAILED, failure=Failure(kind="setup", message=message))
    how = "timed out" if execution.status == WorkflowExecutionStatus.TIMED_OUT else "was terminated"
    failure = Failure(kind="stopped", message=f"the workflow {how} in Temporal")
    return summary.replace(status=Status.CANCELLED, failure=failure)

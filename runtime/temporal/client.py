"""The connection to Temporal."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from pydantic import ValidationError
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeNamespaceRequest,
    DescribeNamespaceResponse,
    DescribeTaskQueueRequest,
)
from temporalio.client import Client, Interceptor, WorkflowExecution, WorkflowExecutionStatus
from temporalio.contrib.pydantic import PydanticJSONPlainPayloadConverter
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    EncodingPayloadConverter,
    JSONPlainPayloadConverter,
)
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from ...schemas.base import Frozen
from ...schemas.contracts import MEMO_SUMMARY, SEARCH_ATTRIBUTES, Failure, RunSummary
from ...schemas.errors import RefusedError, UnavailableError
from ...schemas.record import Status
from ..encryption import key_id_of, keyring
from ..store import DamagedValueError, Store, digest_of
from .converter import Codec, EncryptedFailures, Failures, StillEncrypted, payload_data

RPC_TIMEOUT = timedelta(seconds=10)
_LONGEST_POLL = timedelta(seconds=75)

_ADVICE = {
    RPCStatusCode.NOT_FOUND: "create the namespace, or set TEMPORAL_NAMESPACE to one that exists",
    RPCStatusCode.UNAUTHENTICATED: "check TEMPORAL_API_KEY and the TEMPORAL_TLS_* variables",
    RPCStatusCode.PERMISSION_DENIED: "check TEMPORAL_API_KEY and TEMPORAL_NAMESPACE",
}
_DEFAULT_ADVICE = "check that the server is up, and TEMPORAL_ADDRESS, TEMPORAL_TLS and TEMPORAL_API_KEY"
# The SDK reports a failure to connect as a dump of Rust values, with no code. Rows: mark, reason, advice.
_CONNECT_FAILURES = (
    ("ConnectionRefused", "connection refused", _DEFAULT_ADVICE),
    ("UnknownIssuer", "its certificate is not trusted", "name its authority in TEMPORAL_TLS_SERVER_CA_CERT_PATH"),
    ("NotValidForName", "its certificate has another name", "check TEMPORAL_ADDRESS and TEMPORAL_TLS_SERVER_NAME"),
    ("InvalidContentType", "it does not speak TLS", "set TEMPORAL_TLS=false, since an API key turns TLS on"),
    ("code: Unauthenticated", "the credentials were refused", _ADVICE[RPCStatusCode.UNAUTHENTICATED]),
    ("code: PermissionDenied", "permission denied", _ADVICE[RPCStatusCode.PERMISSION_DENIED]),
)


class _RecordConverter(PydanticJSONPlainPayloadConverter):
    def to_payload(self, value: Any) -> Payload | None:
        if isinstance(value, Frozen):
            return Payload(metadata={"encoding": self.encoding.encode()}, data=value.encode())
        return super().to_payload(value)


class _PayloadConverter(CompositePayloadConverter):
    """Temporal's pydantic converter, but our records leave out their defaults, which halves a history's payloads."""

    # Shared, since the SDK makes a converter for each workflow and this one caches what it learns about types.
    _records = _RecordConverter()

    def __init__(self, *more: EncodingPayloadConverter) -> None:
        defaults = DefaultPayloadConverter.default_encoding_payload_converters
        ours = (self._records if isinstance(each, JSONPlainPayloadConverter) else each for each in defaults)
        super().__init__(*ours, *more)


class _KeylessConverter(_PayloadConverter):
    def __init__(self) -> None:
        super().__init__(StillEncrypted())


DATA_CONVERTER = DataConverter(payload_converter_class=_KeylessConverter, failure_converter_class=Failures)


def data_converter() -> DataConverter:
    """It encrypts if the environment has a key."""
    if (keys := keyring()).current is None:
        return DATA_CONVERTER
    return DataConverter(_PayloadConverter, payload_codec=Codec(keys), failure_converter_class=EncryptedFailures)


@dataclass(frozen=True)
class TemporalTarget:
    """Where Temporal is."""

    address: str
    namespace: str = "default"
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """TLS, API key and headers."""
    advice: str | None = None
    """What to do when it fails, if the `TEMPORAL_*` variables have no part in that."""

    @classmethod
    def configured(cls) -> "TemporalTarget | None":
        """The cluster that the `TEMPORAL_*` variables or the SDK's profile name; none means the embedded server."""
        try:
            options: dict[str, Any] = dict(ClientConfig.load_client_connect_config())
        except (OSError, RuntimeError, ValueError) as error:
            raise RefusedError(f"cannot read the Temporal connection settings: {error}") from None
        if not (address := options.pop("target_host", None)):
            return None
        return cls(address, options.pop("namespace", None) or "default", options)


@cache
def route_sdk_log(logger: logging.Logger | None) -> None:
    """Send the log of the SDK's core to the logger, or nowhere. By default it goes to stdout, among the results.

    The first call in a process counts, unless the program has set up the SDK's runtime itself.
    """
    core = logger and LoggingConfig(filter=LoggingConfig.default.filter, forwarding=LogForwardingConfig(logger))
    with suppress(RuntimeError):
        Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=core)))


async def connect(target: TemporalTarget, interceptors: Sequence[Interceptor] = ()) -> Client:
    """A client whose server and namespace have answered, since a worker that polls in vain would hang silently."""
    # A client's failures reach its caller as errors, so the log would only repeat them.
    route_sdk_log(None)
    try:
        async with asyncio.timeout(RPC_TIMEOUT.total_seconds()):
            client = await Client.connect(
                target.address,
                namespace=target.namespace,
                data_converter=data_converter(),
                interceptors=interceptors,
                **target.options,
            )
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=target.namespace))
    except (RPCError, RuntimeError, ValueError, TimeoutError) as error:
        raise connection_error(target, error) from None
    return client


def connection_error(target: TemporalTarget, error: Exception) -> UnavailableError:
    advice = _ADVICE.get(error.status, _DEFAULT_ADVICE) if isinstance(error, RPCError) else _DEFAULT_ADVICE
    reason = str(error) or "no answer"
    reason, advice = next((known[1:] for known in _CONNECT_FAILURES if known[0] in reason), (reason, advice))
    if key := target.options.get("api_key"):
        reason = reason.replace(key, "***")
    return UnavailableError(
        f'cannot use Temporal at {target.address}, namespace "{target.namespace}" ({reason}); {target.advice or advice}'
    )


def is_not_found(error: RPCError) -> bool:
    """Whether Temporal lacks the workflow or the schedule that was asked for, rather than the whole namespace."""
    return error.status == RPCStatusCode.NOT_FOUND and not error.message.startswith("Namespace")


async def describe_namespace(client: Client) -> DescribeNamespaceResponse:
    request = DescribeNamespaceRequest(namespace=client.namespace)
    return await client.workflow_service.describe_namespace(request, retry=True, timeout=RPC_TIMEOUT)


async def has_search_attributes(client: Client) -> bool:
    # A query, because listing the attributes needs operator rights, which Temporal Cloud does not give.
    query = " AND ".join(f"{name} = 'x'" for name in SEARCH_ATTRIBUTES)
    try:
        await client.count_workflows(query, rpc_timeout=RPC_TIMEOUT)
    except RPCError:
        return False
    return True


async def count_workers(client: Client, task_queue: str) -> int:
    """How many workers have polled the queue lately. The server remembers a dead one for five minutes."""
    response = await client.workflow_service.describe_task_queue(
        DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        ),
        timeout=RPC_TIMEOUT,
    )
    since = datetime.now(UTC) - _LONGEST_POLL
    return sum(poller.last_access_time.ToDatetime(UTC) >= since for poller in response.pollers)


def is_private(execution: WorkflowExecution, *own_queues: str) -> bool:
    """Whether it belongs to another project in the namespace, which has a key of its own."""
    if execution.task_queue in own_queues:
        return False
    return key_id_of(execution.raw_info.memo.fields[MEMO_SUMMARY].data) not in (None, *keyring().ids)


def summary_of(execution: WorkflowExecution) -> RunSummary:
    """The run's own summary, corrected where it ended without the chance to publish one."""
    try:
        summary = RunSummary.model_validate_json(payload_data(execution.raw_info.memo.fields[MEMO_SUMMARY]))
    except ValidationError:
        summary = RunSummary(chain="", store="", status=Status.EXECUTING)
    if execution.status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
        return summary
    if summary.status.finished:
        return summary
    if execution.status == WorkflowExecutionStatus.FAILED:
        message = "the workflow's input could not be read: it must be valid JSON, with no lone surrogate in its text"
        status, failure = Status.FAILED, Failure(kind="setup", message=message)
    else:
        how = "timed out" if execution.status == WorkflowExecutionStatus.TIMED_OUT else "was terminated"
        status, failure = Status.CANCELLED, Failure(kind="stopped", message=f"the workflow {how} in Temporal")
    return summary.model_copy(update={"status": status, "failure": failure})


class Tenant(Frozen):
    namespace_id: str
    """Unlike its name, it differs between two servers."""
    namespace: str
    address: str
    task_queue: str


async def namespace_id(client: Client) -> str:
    return (await describe_namespace(client)).namespace_info.id


async def register_tenant(store: Store, client: Client, task_queue: str) -> Tenant:
    tenant = Tenant(
        namespace_id=await namespace_id(client),
        namespace=client.namespace,
        address=client.service_client.config.target_host,
        task_queue=task_queue,
    )
    file = f"tenants/{digest_of(f'{tenant.namespace_id} {task_queue}'.encode())[:16]}"
    if await store.backend.read(file) is None:
        await store.backend.write(file, tenant.encode())
    return tenant


async def load_tenants(store: Store) -> dict[str, Tenant]:
    """By the name of the file that says so."""
    found = {}
    for file in await store.backend.files("tenants"):
        if "/." not in file.name and (content := await store.backend.read(file.name)) is not None:
            try:
                found[file.name] = Tenant.model_validate_json(content)
            except ValidationError:
                raise DamagedValueError(f"{store.location}/{file.name} is damaged") from None
    return found

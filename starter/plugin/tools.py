"""A user's activities as tools.

A call is a workflow that runs the activity once on the user's own worker, so with that worker's interceptors, executor
and limits. The engine claims and stores it like any other tool call, and is the only one to decide on a repeat.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter
from temporalio import activity, workflow
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
)
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError
from temporalio.service import RPCError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    WorkflowInterceptorClassInput,
)

from ...activities.errors import WorkerNotReadyError
from ...activities.tools.current_call import NO_RUN, RunInfo, activity_call, call_in_run
from ...activities.tools.errors import NoAnswerError, ToolError, describe, suggest, tool_error_from
from ...activities.tools.provider import ProjectToolProvider, ProviderContext, ToolListing, ToolSession
from ...activities.tools.python.typed import TypedTool
from ...runtime.json_data import to_jsonable
from ...runtime.processes.pool import ProcessKilledError
from ...runtime.temporal.client import RPC_TIMEOUT, is_not_found
from ...schemas.plan import ACTIVITIES_PROVIDER, ToolSpec
from ...schemas.values import Value
from ..runs.start import WORKFLOW_TASK_TIMEOUT
from .bridge import bridge_queue, why_too_large

_WORKFLOW = "ChainwrightActivityTool"
_ID_PREFIX = "chainwright-tool-"
_START = "chainwright.start_tool"
_FAILED = "ToolFailed"
"""The failure type of an activity that certainly failed. Any other failure leaves its outcome unknown."""
_POLL_SECONDS = 2
_RUN_INFO = TypeAdapter(RunInfo)


@dataclass(frozen=True)
class ActivityTool:
    """An activity that chains can call as `activities.NAME`, by default by its function's name.

    With `idempotent`, the engine may repeat a call whose outcome it does not know. `read_only` implies that, and
    also lets an evaluation call the tool. The timeouts are the activity's.
    """

    activity: Callable[..., Any]
    _: KW_ONLY
    name: str | None = None
    idempotent: bool = False
    read_only: bool = False
    start_to_close_timeout: timedelta = timedelta(minutes=10)
    heartbeat_timeout: timedelta | None = None


@workflow.defn(name=_WORKFLOW, sandboxed=False, failure_exception_types=[Exception])
class ActivityToolWorkflow:
    """Makes one tool call."""

    @workflow.run
    async def run(self, call: dict[str, Any]) -> Any:
        return to_jsonable(await workflow.extern_functions()[_START](**call))


class ActivityTools(ProjectToolProvider, Interceptor):
    """The provider `activities`. As an interceptor, it leaves all but these tools' calls alone."""

    defined_in = "ChainwrightPlugin(tools=…)"

    def __init__(self, context: ProviderContext, tools: Sequence[ActivityTool]) -> None:
        super().__init__(context)
        self.stopping = False
        """The user's workers in this process have stopped."""
        self._clients: dict[str, Client] = {}
        self._queues: dict[str, str] = {}
        self._tools: dict[str, tuple[ActivityTool, TypedTool]] = {}
        for tool in tools:
            if (typed := TypedTool(tool.activity, tool.name)).name in self._tools:
                raise ValueError(f'two tools are named "{typed.name}"; rename one with ActivityTool(…, name="other")')
            self._tools[typed.name] = tool, typed

    def add_worker(self, client: Client, task_queue: str, activities: Sequence[Callable[..., Any]]) -> None:
        """Send the calls of the tools among these activities to this task queue."""
        self._clients[task_queue] = client
        self._queues |= {name: task_queue for name, (tool, _) in self._tools.items() if tool.activity in activities}

    def names(self) -> list[str]:
        return [ACTIVITIES_PROVIDER] if self._tools else []

    async def list_tools(self, provider: str) -> ToolListing:
        specs = (
            ToolSpec(
                provider=provider,
                name=name,
                description=typed.description,
                parameters=typed.parameters,
                repeatable=tool.idempotent or tool.read_only,
                read_only=tool.read_only,
                closed=True,
            )
            for name, (tool, typed) in self._tools.items()
            if name in self._queues
        )
        unserved = {f"{provider}.{name}": self._why_missing(name) for name in self._tools.keys() - self._queues}
        return ToolListing(tuple(specs), unserved)

    @asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        yield self

    async def call(
        self,
        tool: str,
        value: Any,
        args: Mapping[str, str],
        /,
        *,
        key: str,
        policy: Mapping[str, str],
        run_info: RunInfo = NO_RUN,
        **_: Any,
    ) -> Value:
        if tool not in self._queues:
            raise ToolError(self._why_missing(tool))
        self._tools[tool][1].arguments(value, args)
        client = self._clients[queue := self._queues[tool]]
        call = {"name": tool, "value": value, "args": dict(args), "key": key, "task_queue": queue}
        memo = {"run": to_jsonable(run_info), "policy": dict(policy)}
        if problem := why_too_large([call, memo]):
            raise ToolError(f"the input {problem}")
        try:
            handle = await client.start_workflow(
                _WORKFLOW,
                call,
                id=_ID_PREFIX + key,
                task_queue=bridge_queue(queue),
                # An earlier call with this key lost its worker, and the engine has decided to repeat it.
                id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                memo=memo,
            )
            return Value.of(await self._result(handle))
        except WorkflowFailureError as error:
            raise _tool_error(error) from None
        except RPCError as error:
            raise ProcessKilledError(f"Temporal did not answer about the activity: {error}") from None
        except (asyncio.CancelledError, ProcessKilledError):
            with suppress(WorkerNotReadyError):
                await self.withdraw(key)
            raise

    async def withdraw(self, key: str, /) -> str | None:
        """Terminate the call's workflow. A cancel would need a worker, and meanwhile the activity could still start."""
        handle = next(iter(self._clients.values())).get_workflow_handle(_ID_PREFIX + key)
        with _unless_missing():
            await handle.terminate(reason="the run no longer waits for this call", rpc_timeout=RPC_TIMEOUT)
        with _unless_missing():
            ended = await handle.describe(rpc_timeout=RPC_TIMEOUT)
            if ended.status is WorkflowExecutionStatus.COMPLETED:
                return f"The activity has returned, and the workflow {handle.id} has its result."
            if worker := _worker_of(ended):
                return f"The worker {worker} took the activity. If that worker is alive, it may still be running it."
        return None

    async def _result(self, handle: WorkflowHandle[Any, Any]) -> Any:
        """Wait for the call. A stopping worker gives up one that no worker has taken, or it might wait in vain."""
        result = asyncio.create_task(_despite_outages(handle))
        try:
            while not (await asyncio.wait([result], timeout=_POLL_SECONDS))[0]:
                if self.stopping and _worker_of(await handle.describe()) == "":
                    raise ProcessKilledError("the worker stopped before the activity had started")
            return result.result()
        finally:
            result.cancel()

    def _why_missing(self, name: str) -> str:
        if name in self._tools:
            return f'no worker with the plugin has the activity of "{name}"; add it to the worker\'s `activities`'
        return f'provider "{ACTIVITIES_PROVIDER}" has no tool "{name}"; {suggest(name, self._tools, "")}'

    def _start_activity(self, name: str, value: Any, args: dict[str, str], key: str, task_queue: str) -> Any:
        """Start a tool's activity. This is workflow code, which needs the function to learn the activity's name."""
        tool, typed = self._tools[name]
        return workflow.start_activity(
            tool.activity,
            args=[*typed.arguments(value, args).values()],
            activity_id=key,
            task_queue=task_queue,
            schedule_to_start_timeout=tool.start_to_close_timeout,
            start_to_close_timeout=tool.start_to_close_timeout,
            heartbeat_timeout=tool.heartbeat_timeout,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> None:  # noqa: A002
        input.unsafe_extern_functions[_START] = self._start_activity

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:  # noqa: A002
        return _ToolActivity(next, self._clients)


class _ToolActivity(ActivityInboundInterceptor):
    """Sets `current_call`, and judges a tool's exception before Temporal reduces it to a name and a message."""

    def __init__(self, inner: ActivityInboundInterceptor, clients: Mapping[str, Client]) -> None:
        super().__init__(inner)
        self._clients = clients

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:  # noqa: A002
        if (info := activity.info()).workflow_type != _WORKFLOW:
            return await super().execute_activity(input)
        # A header would save this request, but the user's codec does not cover headers by default.
        handle = self._clients[info.task_queue].get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        if (call := await handle.describe(rpc_timeout=RPC_TIMEOUT)).status is not WorkflowExecutionStatus.RUNNING:
            raise ApplicationError("the call was withdrawn after this worker had taken it")
        memo = await call.memo()
        activity_call.set(call_in_run(_RUN_INFO.validate_python(memo["run"]), info.activity_id, memo["policy"]))
        try:
            return await super().execute_activity(input)
        except Exception as error:
            if activity.is_cancelled():
                raise
            judged = tool_error_from(error, error.message if isinstance(error, ApplicationError) else describe(error))
            raise ApplicationError(str(judged), type=None if isinstance(judged, NoAnswerError) else _FAILED) from error


def _worker_of(call: WorkflowExecutionDescription) -> str | None:
    """Return the worker that has taken a call's pending activity, `""` if none has, or `None` if none is pending."""
    return next((each.last_worker_identity for each in call.raw_description.pending_activities), None)


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Ignore a workflow that has ended or never started. After any other error the step waits and tries again."""
    try:
        yield
    except RPCError as error:
        if not is_not_found(error):
            raise WorkerNotReadyError(f"Temporal did not answer about an activity: {error}") from None


async def _despite_outages(handle: WorkflowHandle[Any, Any]) -> Any:
    """Return the workflow's result. The activity goes on while the server is down, so this keeps waiting."""
    while True:
        try:
            return await handle.result()
        except RPCError as error:
            if is_not_found(error):
                raise
        await asyncio.sleep(_POLL_SECONDS)


def _tool_error(error: WorkflowFailureError) -> Exception:
    """Return the engine's error for a call whose workflow failed. A lost worker costs the task no attempt."""
    match cause := error.cause.cause if isinstance(error.cause, ActivityError) else error.cause:
        case ApplicationError() if cause.type == _FAILED:
            return ToolError(cause.message)
        case ApplicationError(type="WorkerShutdown") | TemporalTimeoutError(type=TimeoutType.HEARTBEAT):
            return ProcessKilledError(f"the activity lost its worker: {cause}")
    return NoAnswerError(f"the activity gave no result: {cause}")

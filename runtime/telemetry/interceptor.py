"""Carries one trace through Temporal: the client's start, the run, and a span for each step.

No process lives as long as a run, so none can hold the run's span open. Its id is computed from the run instead. Steps
on any worker name that id as their parent, and the worker that ends the run sends the span. Temporal's own interceptor
does not serve here: it parents steps on spans that a kill can lose, and puts error texts in them.
"""

# The SDK names its parameters `input` and `next`.
# ruff: noqa: A002

import asyncio
import copy
import hashlib
import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from cachetools import LRUCache
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer as SdkTracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from temporalio import activity, client, worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter
from temporalio.exceptions import FailureError

from ...schemas.record import Status
from ...schemas.summary import MEMO_SUMMARY, RunSummary
from ..temporal.converter import activity_argument
from . import genai
from .spans import SpanHandle, open_span

_TRACE_HEADER = "_tracer-data"
"""The header that Temporal's SDKs use, so that a run which their clients start joins their trace."""
_STARTED_HEADER = "chainwright-started"
"""When the first execution started. A run keeps one span through continue-as-new."""
_PROPAGATOR = TraceContextTextMapPropagator()

_log = logging.getLogger(__name__)

_Headers = Mapping[str, Payload]


class TracingInterceptor(client.Interceptor, worker.Interceptor):
    """Traces a client, and every worker that uses that client."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _ClientOutbound(next)

    def intercept_activity(self, next: worker.ActivityInboundInterceptor) -> worker.ActivityInboundInterceptor:
        return _ActivityInbound(next, self._tracer)

    def workflow_interceptor_class(self, input: worker.WorkflowInterceptorClassInput) -> type["_WorkflowInbound"]:
        # The SDK takes a class and creates the instances itself, so the tracer travels as a class attribute.
        return type("WorkflowInbound", (_WorkflowInbound,), {"spans": _RunSpans(self._tracer)})


class _ClientOutbound(client.OutboundInterceptor):
    """Passes the current span to a run that the client starts."""

    async def start_workflow(self, input: client.StartWorkflowInput) -> client.WorkflowHandle[Any, Any]:
        input.headers = {**input.headers, **_to_headers(None)}
        return await super().start_workflow(input)


class _ActivityInbound(worker.ActivityInboundInterceptor):
    """Opens a span for each activity."""

    def __init__(self, next: worker.ActivityInboundInterceptor, tracer: trace.Tracer) -> None:
        super().__init__(next)
        self._tracer = tracer

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        info, argument = activity.info(), activity_argument(input.args)
        name, attributes = (
            info.activity_type.partition(" ")[0],
            {genai.RUN_ID: info.workflow_id or "", genai.STEP_TRY: info.attempt},
        )
        # The input of a chain's step has a task, and that of a simulation's stage has a label.
        if task := getattr(argument, "task", None) or getattr(argument, "label", None):
            name, attributes = f"{name} {task}", attributes | {genai.TASK_ID: task}
        with open_span(self._tracer, name, attributes, parent=_from_headers(input.headers)):
            return await super().execute_activity(input)


@dataclass
class _RunSpanIds(IdGenerator):
    """The ids of a run's span. They are the same on every worker, and after continue-as-new."""

    trace_id: int
    span_id: int

    @classmethod
    def of(cls, info: workflow.Info) -> "_RunSpanIds":
        digest = hashlib.sha256(info.first_execution_run_id.encode()).digest()
        return cls(int.from_bytes(digest[:16]), int.from_bytes(digest[16:24]))

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class _RunSpans:
    """Creates the `invoke_workflow` spans of one worker's runs."""

    def __init__(self, tracer: trace.Tracer) -> None:
        # Only the SDK's tracer can be told which ids to use. With any other, steps become children of the start.
        self._tracer = tracer if isinstance(tracer, SdkTracer) else None
        self._sent: LRUCache[int, bool] = LRUCache(10_000)
        self._lock = threading.Lock()

    def context(self, info: workflow.Info) -> Context:
        """Return the parent context for the run's steps and child workflows."""
        parent_context, ids = _from_headers(info.headers), _RunSpanIds.of(info)
        if self._tracer is None:
            return parent_context
        parent = trace.get_current_span(parent_context).get_span_context()
        trace_id = parent.trace_id or ids.trace_id
        decision = self._tracer.sampler.should_sample(parent_context, trace_id, genai.INVOKE_WORKFLOW).decision
        flags = trace.TraceFlags(int(decision.is_sampled()))
        run_span = trace.NonRecordingSpan(trace.SpanContext(trace_id, ids.span_id, True, flags, parent.trace_state))
        return trace.set_span_in_context(run_span, Context())

    def send(self, info: workflow.Info, summary: RunSummary) -> None:
        """Create and end the span of a run that has ended."""
        ids = _RunSpanIds.of(info)
        with self._lock:
            # A run ends a second time if the server rejects its last workflow task.
            if self._tracer is None or ids.span_id in self._sent:
                return
            self._sent[ids.span_id] = True
        tracer = copy.copy(self._tracer)
        tracer.id_generator = ids
        attributes = {
            genai.OPERATION_NAME: genai.INVOKE_WORKFLOW,
            genai.WORKFLOW_NAME: summary.chain,
            genai.CONVERSATION_ID: info.workflow_id,
            genai.RUN_ID: info.workflow_id,
            genai.RUN_STATUS: summary.status.value,
            genai.RUN_TOKENS: summary.usage.tokens,
            genai.RUN_COST: float(summary.usage.cost),
        }
        name, started = f"{genai.INVOKE_WORKFLOW} {summary.chain}", _start_time_ns(info)
        span = tracer.start_span(name, _from_headers(info.headers), attributes=attributes, start_time=started)
        if summary.status is not Status.COMPLETED:
            failure = summary.failure
            SpanHandle(span).fail(failure.kind if failure else "cancelled", failure.message if failure else "")
        # This machine's clock is used, because the workflow's stands still while local activities run.
        span.end(max(time.time_ns(), started))


class _WorkflowInbound(worker.WorkflowInboundInterceptor):
    """Sends a run's span when the run ends."""

    spans: _RunSpans

    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        super().init(_WorkflowOutbound(outbound, self.spans))

    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        try:
            result = await super().execute_workflow(input)
        except (FailureError, asyncio.CancelledError):
            self._send_span()
            raise
        self._send_span()
        return result

    def _send_span(self) -> None:
        if workflow.unsafe.is_replaying():
            return
        try:
            summary = workflow.memo_value(MEMO_SUMMARY, type_hint=RunSummary)
            if summary.status.finished:
                with workflow.unsafe.sandbox_unrestricted(), workflow.unsafe.imports_passed_through():
                    self.spans.send(workflow.info(), summary)
        except Exception:
            _log.exception("the span of a run was not sent")


class _WorkflowOutbound(worker.WorkflowOutboundInterceptor):
    """Passes the run's span to its activities and child workflows, and the run's parent to its next execution."""

    def __init__(self, next: worker.WorkflowOutboundInterceptor, spans: _RunSpans) -> None:
        super().__init__(next)
        self._spans = spans
        self._run_headers: _Headers | None = None

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        input.headers = self._with_run_span(input.headers)
        return super().start_activity(input)

    def start_local_activity(self, input: worker.StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        input.headers = self._with_run_span(input.headers)
        return super().start_local_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        input.headers = self._with_run_span(input.headers)
        return await super().start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        info = workflow.info()
        started = PayloadConverter.default.to_payload(_start_time_ns(info))
        parent = {name: value for name, value in info.headers.items() if name == _TRACE_HEADER}
        input.headers = {**input.headers, **parent, _STARTED_HEADER: started}
        super().continue_as_new(input)

    def _with_run_span(self, headers: _Headers) -> _Headers:
        if self._run_headers is None:
            self._run_headers = _to_headers(self._spans.context(workflow.info()))
        return {**headers, **self._run_headers}


def _to_headers(context: Context | None) -> _Headers:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, context)
    return {_TRACE_HEADER: PayloadConverter.default.to_payload(carrier)} if carrier else {}


def _from_headers(headers: _Headers) -> Context:
    try:
        return _PROPAGATOR.extract(PayloadConverter.default.from_payload(headers[_TRACE_HEADER]), Context())
    except Exception:
        # Any client can send any header, and a bad one must not stop the run.
        return Context()


def _start_time_ns(info: workflow.Info) -> int:
    header = info.headers.get(_STARTED_HEADER)
    return int(header.data) if header and header.data.isdigit() else int(info.workflow_start_time.timestamp() * 1e9)

"""One trace through Temporal: the start, the run, and a span for each of its steps.

No process lives as long as a run, so none can hold the run's span open. Its id is computed from the run instead: steps
on any worker name it as their parent, and the worker that ends the run sends it. Temporal's own interceptor hangs
steps on spans that a kill can lose, and puts error texts in them.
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

from ...schemas.contracts import MEMO_SUMMARY, RunSummary
from ...schemas.record import Status
from . import genai
from .spans import SpanHandle, open_span

_HEADER = "_tracer-data"
"""As in Temporal's SDKs, so that a run which their clients start joins their trace."""
_STARTED = "chainwright-started"
"""When the first execution began, since a run keeps one span through continue-as-new."""
_W3C = TraceContextTextMapPropagator()

_log = logging.getLogger(__name__)

Headers = Mapping[str, Payload]


class TracingInterceptor(client.Interceptor, worker.Interceptor):
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _Starts(next)

    def intercept_activity(self, next: worker.ActivityInboundInterceptor) -> worker.ActivityInboundInterceptor:
        return _Steps(next, self._tracer)

    def workflow_interceptor_class(self, input: worker.WorkflowInterceptorClassInput) -> type["_Run"]:
        return type("Run", (_Run,), {"spans": _RunSpans(self._tracer)})


def _headers_of(context: Context | None) -> Headers:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, context)
    return {_HEADER: PayloadConverter.default.to_payload(carrier)} if carrier else {}


def _context_of(headers: Headers) -> Context:
    try:
        return _W3C.extract(PayloadConverter.default.from_payload(headers[_HEADER]), Context())
    except Exception:
        # Any client can send any header, and none may stop a run.
        return Context()


class _Starts(client.OutboundInterceptor):
    async def start_workflow(self, input: client.StartWorkflowInput) -> client.WorkflowHandle[Any, Any]:
        input.headers = {**input.headers, **_headers_of(None)}
        return await super().start_workflow(input)


class _Steps(worker.ActivityInboundInterceptor):
    def __init__(self, following: worker.ActivityInboundInterceptor, tracer: trace.Tracer) -> None:
        super().__init__(following)
        self._tracer = tracer

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        info, given = activity.info(), input.args[0] if input.args else None
        name, attributes = info.activity_type, {genai.RUN_ID: info.workflow_id or "", genai.STEP_TRY: info.attempt}
        # A chain's attempt has a task, and a simulation's stage a label.
        if task := getattr(given, "task", None) or getattr(given, "label", None):
            name, attributes = f"{name} {task}", attributes | {genai.TASK_ID: task}
        with open_span(self._tracer, name, attributes, parent=_context_of(input.headers)):
            return await super().execute_activity(input)


@dataclass
class _Ids(IdGenerator):
    trace_id: int
    span_id: int

    @classmethod
    def of(cls, info: workflow.Info) -> "_Ids":
        """The same on every worker, and after continue-as-new."""
        digest = hashlib.sha256(info.first_execution_run_id.encode()).digest()
        return cls(int.from_bytes(digest[:16]), int.from_bytes(digest[16:24]))

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class _RunSpans:
    def __init__(self, tracer: trace.Tracer) -> None:
        # Only the SDK's tracer can be told which ids to use. With another, steps hang on the start.
        self._tracer = tracer if isinstance(tracer, SdkTracer) else None
        self._sent: LRUCache[int, bool] = LRUCache(10_000)
        self._lock = threading.Lock()

    def context(self, info: workflow.Info) -> Context:
        """What the run's steps and callees are children of."""
        parent, ids = _context_of(info.headers), _Ids.of(info)
        if self._tracer is None:
            return parent
        above = trace.get_current_span(parent).get_span_context()
        trace_id = above.trace_id or ids.trace_id
        sampled = self._tracer.sampler.should_sample(parent, trace_id, genai.INVOKE_WORKFLOW).decision.is_sampled()
        own = trace.SpanContext(trace_id, ids.span_id, True, trace.TraceFlags(int(sampled)), above.trace_state)
        return trace.set_span_in_context(trace.NonRecordingSpan(own), Context())

    def send(self, info: workflow.Info, summary: RunSummary) -> None:
        ids = _Ids.of(info)
        with self._lock:
            # A run ends a second time if the server turns down its last workflow task.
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
        began = _beginning(info)
        name = f"{genai.INVOKE_WORKFLOW} {summary.chain}"
        span = tracer.start_span(name, _context_of(info.headers), attributes=attributes, start_time=began)
        if summary.status is not Status.COMPLETED:
            failure = summary.failure
            SpanHandle(span).fail(failure.kind if failure else "cancelled", failure.message if failure else "")
        # By this machine's clock, since the workflow's stands still while local activities run.
        span.end(max(time.time_ns(), began))


def _beginning(info: workflow.Info) -> int:
    header = info.headers.get(_STARTED)
    return int(header.data) if header and header.data.isdigit() else int(info.workflow_start_time.timestamp() * 1e9)


class _Run(worker.WorkflowInboundInterceptor):
    spans: _RunSpans

    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        super().init(_Commands(outbound, self.spans))

    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        try:
            result = await super().execute_workflow(input)
        except (FailureError, asyncio.CancelledError):
            self._end()
            raise
        self._end()
        return result

    def _end(self) -> None:
        if workflow.unsafe.is_replaying():
            return
        try:
            summary = workflow.memo_value(MEMO_SUMMARY, type_hint=RunSummary)
            if summary.status.finished:
                with workflow.unsafe.sandbox_unrestricted(), workflow.unsafe.imports_passed_through():
                    self.spans.send(workflow.info(), summary)
        except Exception:
            _log.exception("the span of a run was not sent")


class _Commands(worker.WorkflowOutboundInterceptor):
    def __init__(self, following: worker.WorkflowOutboundInterceptor, spans: _RunSpans) -> None:
        super().__init__(following)
        self._spans = spans
        self._headers: Headers | None = None

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        input.headers = self._below_the_run(input.headers)
        return super().start_activity(input)

    def start_local_activity(self, input: worker.StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        input.headers = self._below_the_run(input.headers)
        return super().start_local_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        input.headers = self._below_the_run(input.headers)
        return await super().start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        info = workflow.info()
        started = PayloadConverter.default.to_payload(_beginning(info))
        parent = {name: value for name, value in info.headers.items() if name == _HEADER}
        input.headers = {**input.headers, **parent, _STARTED: started}
        super().continue_as_new(input)

    def _below_the_run(self, headers: Headers) -> Headers:
        if self._headers is None:
            self._headers = _headers_of(self._spans.context(workflow.info()))
        return {**headers, **self._headers}

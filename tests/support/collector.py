"""An OTLP receiver on a loopback port."""

import signal
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.project import until

CONTENT = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    error: str | None
    start: int
    end: int


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answers.wait()
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Receiver)
        self.posts, self.status, self.answers = [], 200, threading.Event()
        self.answers.set()
        self.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}

    @property
    def received(self):
        return b"".join(body for _, body in self.posts)

    @property
    def spans(self):
        batches = [ExportTraceServiceRequest.FromString(body) for path, body in self.posts if path == "/v1/traces"]
        scopes = [scope for batch in batches for source in batch.resource_spans for scope in source.scope_spans]
        return sorted((_span(span) for scope in scopes for span in scope.spans), key=lambda span: span.start)

    @property
    def metrics(self):
        batches = [ExportMetricsServiceRequest.FromString(body) for path, body in self.posts if path == "/v1/metrics"]
        scopes = [scope for batch in batches for source in batch.resource_metrics for scope in source.scope_metrics]
        return {metric.name: metric for scope in scopes for metric in scope.metrics}

    def named(self, start):
        return [span for span in self.spans if span.name.startswith(start)]

    def lineages(self, start, outside=""):
        """Return the names from the root down to each matching span. Fail if any span is duplicated or orphaned."""
        spans = self.spans
        by_id = {span.id: span for span in spans}
        assert len(by_id) == len(spans)
        assert [span.name for span in spans if span.parent not in {"", outside, *by_id}] == []

        def lineage(span):
            above = by_id.get(span.parent)
            assert above is None or above.trace == span.trace
            return (*(lineage(above) if above else ()), span.name)

        return [lineage(span) for span in spans if span.name.startswith(start)]


def attributes_of(message):
    def plain(value):
        found = getattr(value, value.WhichOneof("value"))
        return [plain(each) for each in found.values] if value.HasField("array_value") else found

    return {each.key: plain(each.value) for each in message.attributes}


def _span(span):
    error = span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None
    ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
    return Span(span.name, *ids, attributes_of(span), error, span.start_time_unix_nano, span.end_time_unix_nano)


@contextmanager
def collecting():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.answers.set()
            server.shutdown()


async def stop(worker):
    """Stop a worker gracefully. Once it has exited, it has sent all its spans."""
    worker.send_signal(signal.SIGTERM)
    await until(lambda: worker.poll() is not None, "the worker's end")
    assert worker.returncode == 0

"""Traces as a collector receives them from a real command and a real worker."""

import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.command import Command
from support.lab import agent, calls, until


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def spans_of(collector):
    batches = [ExportTraceServiceRequest.FromString(body) for path, body in collector.posts if path == "/v1/traces"]
    scopes = [scope for batch in batches for source in batch.resource_spans for scope in source.scope_spans]
    return [span for scope in scopes for span in scope.spans]


async def run_an_agent(lab, **environment):
    """Returns once command and worker have ended, and so have sent all that they will."""
    worker = await lab.spawn(**environment)
    lab.write("workflows/agent.json", agent())
    lab.model.script(calls({"give": "private result"}, {"fail": "private error"}), {"content": "private reply"})
    await Command(lab.root)("run", "agent", "private prompt", "--id", lab.queue, **environment)
    worker.send_signal(signal.SIGTERM)
    await until(lambda: worker.poll() is not None, "the worker's end")


async def test_one_trace_leads_from_the_command_to_each_call_and_holds_no_content(lab, collector):
    await run_an_agent(lab, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)

    spans = {span.span_id: span for span in spans_of(collector)}

    def lineage(span):
        return [*(lineage(spans[span.parent_span_id]) if span.parent_span_id else []), span.name]

    lineages = sorted(lineage(span) for span in spans.values() if span.name.startswith(("chat", "execute_tool")))
    assert sorted(each[-1] for each in lineages) == ["chat main"] * 2 + ["execute_tool probe.work"] * 2
    assert {tuple(each[:2]) for each in lineages} == {("invoke_workflow test", "StartWorkflow:ChainWorkflow")}
    assert "RunWorkflow:ChainWorkflow" in {span.name for span in spans.values()}
    assert len({span.trace_id for span in spans.values()}) == 1
    assert not any(b"private" in body for _, body in collector.posts)


async def test_a_disabled_sdk_sends_nothing(lab, collector):
    await run_an_agent(lab, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_SDK_DISABLED="true")

    assert collector.posts == []


async def test_with_no_variable_no_trace_begins_and_no_exporter_is_loaded(lab):
    # The standard's default collector has a fixed port, which a test cannot own. Without an exporter nothing is sent.
    worker = await lab.spawn(PYTHONPROFILEIMPORTTIME="1")
    lab.write("workflows/agent.json", agent())
    lab.model.script(calls({}), {"content": "Done."})

    ran = await Command(lab.root)("run", "agent", "hi", "--id", lab.queue, PYTHONPROFILEIMPORTTIME="1")

    assert worker.poll() is None
    for imports in (ran.err, (lab.root.parent / "worker.log").read_text()):
        assert "temporalio.client" in imports
        assert "opentelemetry.exporter" not in imports
    (history,) = await lab.histories(lab.queue)
    assert not history.events[0].workflow_execution_started_event_attributes.header.fields

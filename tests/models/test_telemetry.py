"""The span of a model request."""

import pytest
from models.streams import delta, event, stream
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from chainwright.activities.models import client


@pytest.fixture
def spans(monkeypatch):
    """Collect the spans of model requests, without setting the global tracer provider, which cannot be undone."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(client, "current_tracer", lambda: provider.get_tracer("chainwright"))
    return exporter


async def test_a_request_makes_one_span_without_content(send, server, spans):
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    entry = stream(delta(content="private"), event({"id": "r1", "model": "m-2", "usage": usage}))
    await send(entry, temperature=0.0, max_tokens=7)
    (span,) = spans.get_finished_spans()
    assert (span.name, span.kind, span.events) == ("chat m", SpanKind.CLIENT, ())
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 7,
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.stream": True,
        "gen_ai.response.id": "r1",
        "gen_ai.response.model": "m-2",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.reasoning.output_tokens": 2,
        "server.address": "127.0.0.1",
        "server.port": server.port,
    }


async def test_a_failed_span_has_the_kind_of_error_and_not_its_text(failure, spans):
    await failure({"error": {"status": 429, "message": "private"}})
    (span,) = spans.get_finished_spans()
    assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "rate_limit")
    assert "private" not in span.to_json()

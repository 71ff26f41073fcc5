"""Classifying failures, and keeping secrets out of their messages."""

import base64
import json
import socket
import time
import traceback
from email.utils import formatdate

import pytest
from models.streams import DONE, delta, event, response

from chainwright.schemas import limits

KEY = "sk-test/0123456789+abcdef"
HELLO = delta(content="Hel") + delta(content="lo")


def error(status, message="no", **fields):
    return {"error": {"status": status, "message": message, **fields}}


def gemini(*details):
    fields = {"code": 429, "message": "Quota exceeded", "status": "RESOURCE_EXHAUSTED", "details": details}
    return response(429, [{"error": fields}])


@pytest.mark.parametrize(
    ("status", "kind", "retryable", "try_next"),
    [
        (400, "permanent", False, False),
        (401, "auth", False, False),
        (402, "billing", False, False),
        (403, "auth", False, True),
        (404, "no_model", False, True),
        (408, "timeout", True, False),
        (409, "server", True, False),
        (413, "capacity", False, False),
        (422, "permanent", False, False),
        (429, "rate_limit", True, False),
        (500, "server", True, False),
        (503, "server", True, False),
        (529, "rate_limit", True, False),
    ],
)
async def test_the_status_decides_and_the_wording_does_not(failure, server, status, kind, retryable, try_next):
    words = "1500 is over the rate limit of your quota: timeout, model not found"
    raised = await failure(error(status, words))
    assert (raised.kind, raised.retryable, raised.try_next, raised.retry_after) == (kind, retryable, try_next, None)
    assert all(part in str(raised) for part in ("openai/m", f"HTTP {status}", words))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("entry", "kind"),
    [
        (error(429, code="insufficient_quota"), "billing"),
        (error(429, code="insufficient_quota", headers={"x-should-retry": "true"}), "billing"),
        (response(429, {"error": {"type": "insufficient_quota"}}), "billing"),
        (error(429, code="credit_balance_exhausted"), "billing"),
        (error(429, code="project_spend_limit_exceeded"), "billing"),
        (response(429, {"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}), "billing"),
        (gemini({"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]}), "billing"),
        (error(400, code="context_length_exceeded"), "capacity"),
        (error(400, code="model_not_found"), "no_model"),
    ],
)
async def test_a_structured_code_makes_a_failure_final(failure, server, entry, kind):
    raised = await failure(entry)
    assert (raised.kind, raised.retryable, len(server.requests)) == (kind, False, 1)


@pytest.mark.parametrize(("status", "advice"), [(400, True), (503, False)])
async def test_x_should_retry_overrides_the_status(failure, status, advice):
    assert (await failure(error(status, headers={"X-Should-Retry": json.dumps(advice)}))).retryable is advice


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "7", "retry-after-ms": "soon"}, 7),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "1e300"}, 86_400),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "-1"}, None),
        ({"Retry-After": "Wed, 21 Oct 99999 07:28:00 GMT"}, None),
    ],
)
async def test_the_delay_comes_from_the_headers(failure, headers, seconds):
    assert (await failure(error(429, headers=headers))).retry_after == seconds


async def test_a_delay_given_as_a_date_counts_from_now(failure):
    before = time.time()
    moment = int(before) + 3600
    raised = await failure(error(503, headers={"Retry-After": formatdate(moment, usegmt=True)}))
    assert moment - time.time() <= raised.retry_after <= moment - before


async def test_geminis_delay_comes_from_the_body(failure):
    quota = {"violations": [{"quotaId": "GenerateRequestsPerMinutePerProjectPerModel"}]}
    raised = await failure(gemini(quota, {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "1.5s"}))
    assert (raised.kind, raised.retryable, raised.retry_after) == ("rate_limit", True, 1.5)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (event({"error": {"type": "overloaded_error", "message": "Oops"}}), "rate_limit"),
        (event({"error": {"code": 400, "type": "BadRequestError", "message": "Oops"}}), "permanent"),
        (event({"error": {"code": "insufficient_quota", "message": "Oops"}}), "billing"),
        (event({"error": "Oops"}), "server"),
        (event([{"error": {"code": 429, "message": "Oops"}}]), "rate_limit"),
        (event({"object": "error", "code": 400, "message": "Oops"}), "permanent"),
        (event({"choices": [{"finish_reason": "error", "error": {"code": 502, "message": "Oops"}}]}), "server"),
        (b"event: error\ndata: Oops\n\n", "server"),
        (b'error: {"type": "exceed_context_size_error", "message": "Oops"}\n\n', "capacity"),
        (b'data: {"Oops\n\n', "server"),
    ],
)
async def test_an_error_inside_a_200_stream_is_classified_by_its_body(failure, ending, kind):
    raised = await failure({"raw": HELLO + ending + DONE})
    assert raised.kind == kind
    assert "Oops" in str(raised)


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        ({"raw": HELLO}, "ended before"),
        ({"raw": HELLO + delta("stop")}, "ended before"),
        ({"raw": HELLO, "hang_up": True}, "connection broke"),
        ({"hang_up": True}, "connection broke"),
        ({"raw": event({"choices": []}) + DONE}, "no completion"),
        ({"raw": b""}, "base URL"),
        (response(200, b"<html>Welcome</html>"), "base URL"),
        (response(200, b"[" * 100_000), "broken JSON"),
        (response(200, b"not gzip", content_encoding="gzip"), "connection broke"),
        (response(502, b"<h1>Bad Gateway</h1>"), "Bad Gateway"),
    ],
)
async def test_anything_short_of_a_whole_reply_is_retryable(failure, server, entry, text):
    raised = await failure(entry)
    assert (raised.kind, raised.retryable, len(server.requests)) == ("server", True, 1)
    assert text in str(raised)


async def test_the_status_decides_when_an_error_body_is_cut_short(failure):
    assert (await failure(response(401, b'{"err', content_length=99))).kind == "auth"


async def test_a_redirect_is_not_followed(failure, server):
    raised = await failure(response(307, b"", location=f"{server.url_for('other')}/chat/completions"))
    assert (raised.kind, len(server.requests)) == ("permanent", 1)
    assert "OPENAI_BASE_URL" in str(raised)


async def test_a_refused_connection_names_the_address_and_the_setting(failure, make_client):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        raised = await failure(via=make_client({"OLLAMA_HOST": address}), provider="ollama")
    assert raised.retryable
    assert all(part in str(raised) for part in (address, "server is running", "OLLAMA_HOST"))


async def test_a_servers_text_is_bounded_and_safe_to_print(failure):
    message = str(await failure(error(500, "\x1b[2J\ud800" + "x" * 100_000)))
    assert message.isprintable()
    assert len(message) < limits.ERROR_CHARS


@pytest.mark.parametrize(
    "entry",
    [
        error(401, f"Incorrect key: {KEY}"),
        error(500, KEY * 1000),
        response(500, json.dumps({"detail": KEY}).replace("/", "\\/").encode()),
        {"raw": event({"error": KEY})},
        {"raw": f"data: {KEY}\n\n".encode()},
        {"raw": f"HTTP/1.1 {KEY}\r\n\r\n".encode()},
    ],
)
async def test_a_key_that_the_server_echoes_is_redacted(failure, make_client, server, entry):
    raised = await failure(entry, via=make_client({"OPENAI_BASE_URL": server.base_url, "OPENAI_API_KEY": KEY}))
    assert "[redacted]" in str(raised)
    assert "sk-" not in "".join(traceback.format_exception(raised))
    assert raised.__context__ is None


async def test_a_wrong_key_names_its_variable(failure):
    assert "check OPENAI_API_KEY" in str(await failure(error(401)))


async def test_a_placeholder_key_leaves_ordinary_words_alone(failure, make_client, server):
    client = make_client({"OPENAI_BASE_URL": server.base_url, "OPENAI_API_KEY": "x"})
    assert "max context" in str(await failure(error(400, "max context"), via=client))


async def test_credentials_in_a_url_are_sent_and_never_shown(failure, make_client, server):
    url = server.base_url.replace("//", "//alice:open%20sesame@") + "?token=querysecret"
    token = base64.b64encode(b"alice:open sesame").decode()
    message = str(await failure(error(403, f"{url} open sesame {token}"), via=make_client({"OPENAI_BASE_URL": url})))
    assert server.requests[0].headers["authorization"] == f"Basic {token}"
    assert server.requests[0].path == "/v1/chat/completions?token=querysecret"
    assert not any(secret in message for secret in ("alice", "sesame", token, "querysecret"))


@pytest.mark.parametrize("key", ["sk-secret\nsecret", "sk-secret-é", "sk-secret\udcff"])
async def test_a_key_that_cannot_be_a_header_is_refused_without_being_shown(failure, make_client, server, key):
    raised = await failure(via=make_client({"OPENAI_BASE_URL": server.base_url, "OPENAI_API_KEY": key}))
    assert "OPENAI_API_KEY" in str(raised)
    assert "secret" not in str(raised)
    assert (raised.retryable, server.requests) == (False, [])

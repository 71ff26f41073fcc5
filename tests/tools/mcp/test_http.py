"""MCP servers over HTTP: the SDK's own, and scripted ones that fail."""

import itertools
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from chainwright.activities.tools.errors import ConnectionLostError, NoAnswerError, ToolError
from chainwright.schemas import limits
from support.mcp_project import configure
from support.project import kill
from support.web_service import WebService, reply

SDK_SERVER = Path(__file__).parents[2] / "support" / "mcp_sdk_server.py"
DONE = {"content": [{"type": "text", "text": "done"}]}


@contextmanager
def sdk_server(listener):
    process = subprocess.Popen([sys.executable, "-P", SDK_SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        yield
    finally:
        kill(process)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def scripted(harness):
    """A server that completes the handshake, and answers calls with its `on_call`."""

    def respond(request):
        message = json.loads(request.body or "{}")
        if "id" not in message:
            return reply(status=202 if request.method == "POST" else 405)
        if message["method"] == "tools/call":
            service.calls += 1
            return service.on_call(message)
        initialized = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
        return reply({"jsonrpc": "2.0", "id": message["id"], "result": initialized})

    with WebService() as service:
        service.respond, service.calls = respond, 0
        configure(harness.root, desk={"url": f"{service.origin}/mcp", "headers": {"Authorization": "Bearer ${T:-t}"}})
        yield service


async def result_and_state(harness, tool):
    async with harness.registry.reserve("desk") as session:
        return (await session.call(tool, None, {}, key="key", policy={})).data, session.state_id


async def test_the_sdks_server_is_listed_and_called_over_http_with_its_headers(harness, listener, monkeypatch):
    monkeypatch.setenv("TEAM", "blue")
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    configure(harness.root, desk={"type": "http", "url": url, "headers": {"X-Team": "${TEAM}"}})
    with sdk_server(listener):
        tools = {tool.name: tool for tool in (await harness.registry.list(["desk"])).tools}
        assert (tools["count"].gated, tools["add"].gated, tools["add"].description) == (False, True, "Add two numbers.")
        assert await harness.data("desk.add", {"a": 1}, {"b": "2"}) == '{"sum":3}'
        assert await harness.data("desk.header", {"name": "x-team"}) == "blue"
        with pytest.raises(ToolError, match="b\n"):
            await harness.call("desk.add", {"a": 1})
        with pytest.raises(NoAnswerError):
            await harness.call("desk.crash")
        listener.close()


@pytest.mark.long
async def test_a_session_that_a_restarted_server_does_not_know_is_opened_again_with_a_new_state_id(harness, listener):
    configure(harness.root, desk={"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"})
    with sdk_server(listener):
        (one, first), (two, second) = [await result_and_state(harness, "count") for _ in range(2)]
    with sdk_server(listener):
        again, third = await result_and_state(harness, "count")
        await harness.registry.aclose()
    assert (one, two, again) == ("1", "2", "1")
    assert first == second != third


@pytest.mark.long
async def test_the_sdks_server_works_over_stdio(harness):
    configure(harness.root, desk={"command": sys.executable, "args": ["-P", str(SDK_SERVER)]})
    assert await harness.data("desk.add", None, {"a": "1", "b": "2"}) == '{"sum":3}'


async def test_a_server_without_sessions_has_no_state_to_lose(harness, scripted):
    scripted.on_call = lambda message: reply({"jsonrpc": "2.0", "id": message["id"], "result": DONE})
    assert await result_and_state(harness, "write") == ("done", None)


async def test_a_server_that_knows_only_the_protocol_without_a_handshake_is_reached(harness, scripted):
    def respond(request):
        message = json.loads(request.body)
        versions, common = ["2026-07-28"], {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
        data = {"supported": versions, "requested": "2025-11-25"}
        answer = {
            "initialize": {"error": {"code": -32022, "message": "Unsupported protocol version", "data": data}},
            "server/discover": {"result": {"supportedVersions": versions, "capabilities": {"tools": {}}, **common}},
            "tools/call": {"result": DONE | {"resultType": "complete"}},
        }[message["method"]]
        return reply({"jsonrpc": "2.0", "id": message["id"], **answer}, 400 if "error" in answer else 200)

    scripted.respond = respond
    assert await harness.data("desk.write") == "done"


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (None, ConnectionLostError, "gave no answer"),
        (reply(status=504), ConnectionLostError, "HTTP 504"),
        (reply(status=524), ConnectionLostError, "HTTP 524"),
        (reply(status=202), ConnectionLostError, "HTTP 202 Accepted, with no result"),
        (reply(b"<html>", content_type="text/html"), ConnectionLostError, "HTTP 200 OK, with no result"),
        (reply(b": wait\n\n", content_type="text/event-stream"), ConnectionLostError, "gave no answer"),
        (reply(itertools.repeat(b" " * 65_536), content_type="application/json"), ConnectionLostError, "than 1 MiB"),
        (reply(b'{"jsonrpc', content_type="application/json"), NoAnswerError, "no answer that can be read"),
        (reply(b"data: {\n\n", content_type="text/event-stream"), NoAnswerError, "no answer that can be read"),
        (reply(status=401), ToolError, 'HTTP 401 Unauthorized; check the credentials in its "headers"'),
        (reply(status=429), ToolError, "HTTP 429"),
    ],
)
async def test_a_failed_request_is_sent_once_and_says_whether_it_may_have_taken_effect(
    harness, scripted, monkeypatch, answer, kind, message
):
    monkeypatch.setattr(limits, "VALUE_BYTES", limits.MIB)
    scripted.on_call = lambda _: answer
    with pytest.raises(ToolError, match=message) as caught:
        await harness.call("desk.write")
    assert (type(caught.value), scripted.calls) == (kind, 1)


@pytest.fixture
def forgetful(scripted):
    """Gives each client a session, and answers one that is not in `sessions` with its `rejection`."""
    default, numbers = scripted.respond, itertools.count()

    def respond(request):
        message = json.loads(request.body or "{}")
        if message.get("method") == "initialize":
            scripted.sessions.add(session := str(next(numbers)))
            return reply(json.loads(default(request)[2]), mcp_session_id=session)
        if request.headers.get("mcp-session-id") not in scripted.sessions:
            return scripted.rejection
        if message.get("method") == "ping":
            return reply({"jsonrpc": "2.0", "id": message["id"], "result": {}})
        return default(request)

    scripted.respond, scripted.sessions, scripted.rejection = respond, set(), reply(status=400)
    scripted.on_call = lambda message: reply({"jsonrpc": "2.0", "id": message["id"], "result": DONE})
    return scripted


@pytest.mark.parametrize(
    "rejection",
    [
        reply({"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "No valid session ID"}}, 400),
        reply(b"Bad Request", 400),
        reply(status=404),
    ],
)
async def test_a_session_that_the_server_has_forgotten_is_replaced(harness, forgetful, rejection):
    _, first = await result_and_state(harness, "write")
    forgetful.sessions, forgetful.rejection = set(), rejection
    result, second = await result_and_state(harness, "write")
    assert (result, forgetful.calls) == ("done", 2)
    assert first != second


async def test_a_400_to_a_wrong_call_keeps_the_session(harness, forgetful):
    error = {"code": -32602, "message": "n is required"}
    forgetful.on_call = lambda message: reply({"jsonrpc": "2.0", "id": message["id"], "error": error}, 400)
    with pytest.raises(ToolError, match=r"^n is required$") as caught:
        await harness.call("desk.write")
    assert (type(caught.value), forgetful.calls, forgetful.sessions) == (ToolError, 1, {"0"})


async def test_a_server_on_this_machine_is_reached_without_the_proxy(harness, forgetful, monkeypatch):
    with WebService() as proxy:
        monkeypatch.setenv("http_proxy", proxy.origin)
        monkeypatch.setenv("no_proxy", "elsewhere.test")
        assert await harness.data("desk.write") == "done"
        assert proxy.requests == []


async def test_a_redirect_takes_no_credentials_to_another_origin(harness, scripted):
    with WebService() as other:
        scripted.on_call = lambda _: reply(status=307, location=f"{other.origin}/mcp")
        with pytest.raises(ToolError, match="not followed"):
            await harness.call("desk.write")
        assert other.requests == []


async def test_a_server_that_is_down_was_not_called(harness, scripted):
    scripted.on_call = lambda message: reply({"jsonrpc": "2.0", "id": message["id"], "result": DONE})
    await harness.call("desk.write")
    scripted.close()
    with pytest.raises(ToolError, match="cannot be reached") as caught:
        await harness.call("desk.write")
    assert not isinstance(caught.value, NoAnswerError)


async def test_an_address_that_is_wrong_says_what_to_correct(harness, scripted):
    scripted.respond = lambda _: reply(status=404)
    configure(
        harness.root,
        bare={"url": "localhost:8000/mcp"},
        odd={"url": scripted.origin, "headers": {"X-A": "one\ntwo"}},
        path={"url": scripted.origin},
    )
    reasons = (await harness.registry.list(["bare", "odd", "path"])).unavailable
    assert "is not an address such as" in reasons["bare"]
    assert 'its header "X-A"' in reasons["odd"]
    assert 'HTTP 404 Not Found; check the path in its "url"' in reasons["path"]

"""How the HTTP backend uses connections and TLS."""

import asyncio
import ssl
import threading

import pytest
import trustme
from models.streams import DONE, delta

from chainwright.activities.models import http_backend
from chainwright.activities.models.errors import ModelError
from support.model_server import ModelServer


async def test_sequential_calls_share_one_connection_even_after_an_error(send, failure, server):
    await send({"content": "a"})
    await failure({"error": {"status": 503}})
    await send({"content": "b"})
    assert len({request.connection for request in server.requests}) == 1


async def test_200_calls_are_in_flight_at_once_and_each_gets_its_own_reply(send, server):
    hold = threading.Event()
    server.respond = lambda request: {"content": request.body["model"], "hold": hold}
    calls = asyncio.gather(*(send(model=str(n)) for n in range(200)))
    await asyncio.to_thread(server.wait_for_requests, 200)
    hold.set()
    assert [reply.content for reply in await calls] == [str(n) for n in range(200)]


@pytest.mark.parametrize("wait", [{"sleep": "1h"}, {"hold": threading.Event()}])
async def test_cancelling_a_call_closes_its_connection(send, server, wait):
    call = asyncio.create_task(send(wait))
    request = await asyncio.to_thread(server.wait_for_requests, 1)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert await asyncio.to_thread(request.disconnected.wait, 60)
    assert not request.answered.is_set()


async def test_a_connection_that_the_server_closed_while_idle_costs_nothing(send, server):
    await send({})
    server.drop_connections()
    assert (await send({"content": "Hi"})).content == "Hi"
    assert len(server.requests) == 2


async def test_a_request_on_a_used_connection_is_never_sent_again_by_the_client(send, server):
    await send({})
    with pytest.raises(ModelError, match="connection broke"):
        await send({"hang_up": True})
    assert len(server.requests) == 2


async def test_a_reply_is_kept_when_the_connection_breaks_after_its_end_marker(send):
    assert (await send({"raw": delta(content="Hi") + DONE, "hang_up": True})).content == "Hi"


async def test_a_reply_is_kept_when_the_server_never_ends_the_response(send, monkeypatch):
    monkeypatch.setattr(http_backend, "DRAIN_SECONDS", 0.02)
    release = threading.Event()

    def pieces():
        yield delta(content="Hi") + DONE
        release.wait()

    try:
        assert (await send({"raw": pieces()})).content == "Hi"
    finally:
        release.set()


@pytest.fixture
def private_server(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with ModelServer({"content": "Hi"}, tls=context) as server:
        yield server


async def test_an_unknown_certificate_is_refused_with_the_fix(failure, make_client, private_server):
    error = await failure(via=make_client({"OPENAI_BASE_URL": private_server.base_url}))
    assert "SSL_CERT_FILE" in str(error)
    assert private_server.requests == []


async def test_ssl_cert_file_makes_a_private_authority_trusted(send, make_client, private_server, tmp_path):
    client = make_client({"OPENAI_BASE_URL": private_server.base_url, "SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    assert (await send(via=client)).content == "Hi"

import asyncio
import ssl
import threading

import pytest
import trustme
from models.streams import DONE, delta

from chainwright.activities.models import http_backend
from chainwright.activities.models.errors import ModelError
from support.model_server import ModelServer


async def test_calls_in_turn_share_one_connection_even_after_an_error(ask, failure, server):
    await ask({"content": "a"})
    await failure({"error": {"status": 503}})
    await ask({"content": "b"})
    assert len({request.connection for request in server.requests}) == 1


async def test_200_calls_are_in_flight_at_once_and_each_gets_its_own_reply(ask, server):
    hold = threading.Event()
    server.respond = lambda request: {"content": request.body["model"], "hold": hold}
    calls = asyncio.gather(*(ask(model=str(n)) for n in range(200)))
    await asyncio.to_thread(server.wait_for_requests, 200)
    hold.set()
    assert [reply.content for reply in await calls] == [str(n) for n in range(200)]


@pytest.mark.parametrize("wait", [{"sleep": "1h"}, {"hold": threading.Event()}])
async def test_cancelling_a_call_closes_its_connection(ask, server, wait):
    call = asyncio.create_task(ask(wait))
    request = await asyncio.to_thread(server.wait_for_requests, 1)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert await asyncio.to_thread(request.disconnected.wait, 60)
    assert not request.answered.is_set()


async def test_a_connection_that_the_server_closed_while_idle_costs_nothing(ask, server):
    await ask({})
    server.drop_connections()
    assert (await ask({"content": "Hi"})).content == "Hi"
    assert len(server.requests) == 2


async def test_a_request_on_a_used_connection_is_never_sent_again_by_the_client(ask, server):
    await ask({})
    with pytest.raises(ModelError, match="connection broke"):
        await ask({"hang_up": True})
    assert len(server.requests) == 2


async def test_a_reply_stands_when_the_connection_breaks_after_its_end_marker(ask):
    assert (await ask({"raw": delta(content="Hi") + DONE, "hang_up": True})).content == "Hi"


async def test_a_reply_stands_when_the_server_never_ends_the_response(ask, monkeypatch):
    monkeypatch.setattr(http_backend, "DRAIN_SECONDS", 0.02)
    release = threading.Event()

    def pieces():
        yield delta(content="Hi") + DONE
        release.wait()

    try:
        assert (await ask({"raw": pieces()})).content == "Hi"
    finally:
        release.set()


@pytest.fixture
def private_server(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with ModelServer({"content": "Hi"}, tls=context) as server:
        yield server


async def test_an_unknown_certificate_is_refused_with_the_fix(failure, connect, private_server):
    error = await failure(via=connect({"OPENAI_BASE_URL": private_server.base_url}))
    assert "SSL_CERT_FILE" in str(error)
    assert private_server.requests == []


async def test_ssl_cert_file_makes_a_private_authority_trusted(ask, connect, private_server, tmp_path):
    backends = connect({"OPENAI_BASE_URL": private_server.base_url, "SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    assert (await ask(via=backends)).content == "Hi"

"""The limits `max_concurrency` and `requests_per_minute`."""

import asyncio
import threading
import time

from chainwright.activities.models.types import ModelRequest
from chainwright.schemas.values import Message
from support.project import until

REQUEST = ModelRequest("m", [Message(role="user", content="Hi")])


async def test_no_more_requests_than_the_limit_are_in_flight_and_a_cancel_frees_a_slot(server, make_client):
    hold = threading.Event()
    server.respond = lambda _: {"hold": hold}
    client = make_client(
        {}, few={"base_url": server.base_url, "max_concurrency": 2}, free={"base_url": server.base_url}
    )
    admitted = []

    async def send(provider):
        async with client.rate_limited(provider):
            admitted.append(provider)
            await client.complete(provider, REQUEST)

    first, *others = [asyncio.create_task(send(provider)) for provider in ["few"] * 5 + ["free"] * 3]
    await until(lambda: len(server.requests) == 5)
    assert admitted == ["few"] * 2 + ["free"] * 3
    first.cancel()
    await until(lambda: len(server.requests) == 6)
    assert admitted.count("few") == 3
    hold.set()
    await asyncio.gather(*others)
    assert len(server.requests) == 8


async def test_requests_are_spread_over_the_minute(make_client):
    client = make_client({}, ollama={"requests_per_minute": 1200})
    started = time.monotonic()

    async def admitted():
        async with client.rate_limited("ollama"):
            return time.monotonic() - started

    moments = sorted(await asyncio.gather(*(admitted() for _ in range(6))))
    assert all(moment >= place * 0.049 for place, moment in enumerate(moments))

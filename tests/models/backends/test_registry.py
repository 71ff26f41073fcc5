"""A backend that does not use HTTP needs only a subclass and an entry in the registry."""

import pytest

from chainwright.activities.models.backends import BACKENDS
from chainwright.activities.models.backends.base import ModelBackend
from chainwright.activities.models.types import ModelReply


class EchoBackend(ModelBackend):
    async def complete(self, request, on_text, usage):
        usage.count(3, 4)
        usage.cost = 0.5
        return ModelReply(content=request.messages[-1].content, model=request.model)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(BACKENDS, "echo", EchoBackend)


async def test_a_registered_backend_is_a_provider_whose_usage_is_counted(send):
    reply = await send(provider="echo")
    assert (reply.content, reply.usage.tokens, reply.usage.cost) == ("Hi", 7, 0.5)


async def test_its_name_is_suggested_for_a_typo(make_client):
    assert 'did you mean "echo"' in make_client({}).problem("ecko")


async def test_a_table_with_an_address_replaces_it(send, make_client, server):
    client = make_client({}, echo={"base_url": server.base_url})
    assert (await send({"content": "Served"}, via=client, provider="echo")).content == "Served"

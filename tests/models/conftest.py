"""Fixtures for tests of the model client: scripted servers, and shortcuts that send one request to them."""

import json

import pytest

from chainwright.activities.models.client import ModelClient
from chainwright.activities.models.errors import ModelError
from chainwright.activities.models.types import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.values import Message
from support.model_server import ModelServer
from support.native_server import NativeServer


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
async def make_client():
    """Return a factory that makes a `ModelClient` from environment variables and `[backends]` tables."""
    made = []

    def make_client(environ, **backends):
        made.append(ModelClient(Settings(backends=backends), environ))
        return made[-1]

    yield make_client
    for client in made:
        await client.aclose()


@pytest.fixture
def send(server, make_client):
    """Return a function that scripts the server with the entries and sends one Chat Completions request."""
    default = make_client({"OPENAI_BASE_URL": server.base_url})

    async def send(*entries, via=default, provider="openai", **fields):
        server.script(*entries)
        fields = {"model": "m", "messages": [Message(role="user", content="Hi")], **fields}
        return await via.complete(provider, ModelRequest(**fields))

    return send


@pytest.fixture
def failure(send):
    """Like `send`, but for a request that must fail. The function returns its `ModelError`."""

    async def failure(*entries, **fields):
        with pytest.raises(ModelError) as raised:
            await send(*entries, **fields)
        return raised.value

    return failure


@pytest.fixture
def native():
    with NativeServer() as server:
        yield server


@pytest.fixture
def send_as(native, make_client):
    """Like `send`, but in the given protocol and to the `native` server."""
    client = make_client({}, **native.backends())

    async def send_as(protocol, *entries, on_text=None, **fields):
        native.script(*entries or [{}])
        fields = {"model": "m", "messages": [Message(role="user", content="Hi")], **fields}
        return await client.complete(protocol, ModelRequest(**fields), on_text)

    return send_as


@pytest.fixture
def use_native(project, native):
    """Return a function that points the project at the `native` server, with one provider named for each protocol."""

    def use_native(model, **tables):
        project.configure(providers=(), model=model)
        with (project.root / "chainwright.toml").open("a") as file:
            for name, table in (native.backends() | tables).items():
                print(f"\n[backends.{name}]", file=file)
                file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in table.items())

    return use_native

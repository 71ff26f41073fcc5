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
async def connect():
    """Makes `Backends` from variables and `[backends]` tables, and closes them."""
    made = []

    def connect(environ, **backends):
        made.append(ModelClient(Settings(backends=backends), environ))
        return made[-1]

    yield connect
    for backends in made:
        await backends.aclose()


@pytest.fixture
def ask(server, connect):
    """Scripts the entries and makes one request."""
    default = connect({"OPENAI_BASE_URL": server.base_url})

    async def ask(*entries, via=default, provider="openai", **fields):
        server.script(*entries)
        fields = {"model": "m", "messages": [Message(role="user", content="Hi")], **fields}
        return await via.complete(provider, ModelRequest(**fields))

    return ask


@pytest.fixture
def failure(ask):
    """Like `ask`, for a request that must fail."""

    async def failure(*entries, **fields):
        with pytest.raises(ModelError) as raised:
            await ask(*entries, **fields)
        return raised.value

    return failure


@pytest.fixture
def native():
    with NativeServer() as server:
        yield server


@pytest.fixture
def speak(native, connect):
    """Scripts the entries and makes one request, to the backend that is named for its protocol."""
    backends = connect({}, **native.backends())

    async def speak(protocol, *entries, on_text=None, **fields):
        native.script(*entries or [{}])
        fields = {"model": "m", "messages": [Message(role="user", content="Hi")], **fields}
        return await backends.complete(protocol, ModelRequest(**fields), on_text)

    return speak

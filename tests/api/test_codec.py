"""The codec endpoint: what it shows, and whom it answers."""

import base64
import json
import socket
from types import SimpleNamespace

import httpx
import pytest

from chainwright.runtime.encryption import KEYS_VARIABLE, Keyring
from chainwright.runtime.errors import MissingKeyError
from chainwright.runtime.peers import is_owner
from chainwright.runtime.store import Store
from chainwright.runtime.store.values import Values
from chainwright.runtime.temporal.converter import data_converter
from chainwright.schemas.asks import AskDetail
from chainwright.schemas.stored import Caller, StartRequest
from chainwright.schemas.values import Conversation, Message, Value
from chainwright.starter.api.codec import create_codec_app
from chainwright.starter.api.expand import SHOWN_CHARS
from chainwright.starter.embedded.ports import Ports
from support.command import Command

UI = "http://127.0.0.1:8233"


@pytest.fixture
def values(tmp_path):
    return Values(Store(tmp_path / "store"))


def endpoint(values, *, owner_only=False):
    app = create_codec_app(SimpleNamespace(values=values), data_converter().payload_codec, UI, owner_only=owner_only)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


def body_of(data):
    payload = {"metadata": {"encoding": base64.b64encode(b"json/plain").decode()}}
    return {"payloads": [payload | {"data": base64.b64encode(json.dumps(data).encode()).decode()}]}


def data_in(response):
    return json.loads(base64.b64decode(response.json()["payloads"][0]["data"]))


async def shown(values, value):
    handle = json.loads((await values.save(value)).encode())
    return data_in(await endpoint(values).post("/decode", json=body_of({"input": handle})))["input"]


async def test_a_value_is_whole_up_to_the_limit_and_past_it_says_that_it_is_cut(values):
    whole = {"id": 12345678901234567890, "text": "é" * 2_000}
    messages = [Message(role="user", content=str(number) * (SHOWN_CHARS * 2 // 5)) for number in range(3)]

    assert await shown(values, Value("json", whole)) == {"type": "json", "inline": whole}
    text = await shown(values, Value("string", "x" * (SHOWN_CHARS + 1)))
    assert (text["inline"], "100,001 characters" in text["cut"]) == ("x" * SHOWN_CHARS, True)
    talk = await shown(values, Value("chat_history", Conversation(messages=tuple(messages))))
    assert ([each["content"][0] for each in talk["inline"]["messages"]], "of 3" in talk["cut"]) == (["1", "2"], True)


async def test_a_lost_value_says_so_and_a_user_s_data_is_left_as_it_is(values):
    lost = {"type": "string", "digest": "0" * 64}
    data = {"input": lost, "output": {"type": "json", "inline": lost}}

    decoded = data_in(await endpoint(values).post("/decode", json=body_of(data)))

    assert (decoded["input"].pop("unreadable") != "", decoded) == (True, data)


async def test_a_credential_among_the_vars_or_the_fixed_arguments_is_masked(values):
    given, masked = {"api_key": "5be1d0c47a93", "tone": "dry"}, {"api_key": "***", "tone": "dry"}
    caller, text = Caller(principal="ana", scope="local"), await values.save(Value.of("hello"))
    launch = await values.save_record(StartRequest(plan="0" * 64, input=text, vars=given, caller=caller))
    detail = await values.save_record(AskDetail(question="Go?", fixed_args=given))

    body = body_of([{"chain": "pay", "launch": launch}, {"detail": detail}])
    start, ask = data_in(await endpoint(values).post("/decode", json=body))

    assert start["vars"] == ask["detail"]["fixed_args"] == masked


def test_the_embedded_server_s_key_is_not_named_as_one_of_the_variable_s():
    with pytest.raises(MissingKeyError, match=f"{KEYS_VARIABLE} is not set"):
        Keyring().plus(b"s" * 32).decrypt(Keyring([b"k" * 32]).encrypt(b"private"))


async def test_an_encrypted_project_is_readable_with_its_key_and_names_it_without(values, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "ab" * 32)
    encoded = (await endpoint(values).post("/encode", json=body_of("private"))).json()

    assert b"private" not in base64.b64decode(encoded["payloads"][0]["data"])
    assert data_in(await endpoint(values).post("/decode", json=encoded)) == "private"
    monkeypatch.setenv(KEYS_VARIABLE, "cd" * 32)
    assert KEYS_VARIABLE in data_in(await endpoint(values).post("/decode", json=encoded))


@pytest.mark.parametrize(
    ("origin", "status"),
    [(UI, 200), ("http://localhost:8233", 200), ("http://127.0.0.1:8234", 403), ("null", 403), (f"{UI}0", 403)],
)
async def test_only_the_ui_s_origin_is_answered(values, origin, status):
    response = await endpoint(values).post("/decode", json={}, headers={"Origin": origin})

    assert response.status_code == status
    assert response.headers.get("access-control-allow-origin") == (origin if status == 200 else None)


@pytest.mark.parametrize("body", [b"", b"1", b"\xff", b'{"payloads": 3}', b'{"payloads": [{"data": 1}]}'])
async def test_a_bad_body_is_refused(values, body):
    assert (await endpoint(values).post("/decode", content=body)).status_code == 400


async def test_a_caller_whose_user_is_unknown_is_refused(values):
    assert (await endpoint(values, owner_only=True).post("/decode", json={})).status_code == 403


def test_a_connection_is_the_owner_s_only_while_its_process_holds_it():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(server := listener.getsockname())
        accepted, peer = listener.accept()
        with accepted:
            assert is_owner(peer, server)
            # The system lists a closed socket as root's.
            client.close()
            assert not is_owner(peer, server)
        assert not is_owner(server, peer)


@pytest.mark.long
async def test_the_command_serves_a_cluster_s_ui(tmp_path):
    command, port = Command(tmp_path), Ports.choose().ui
    assert "set ui_url" in (await command("codec", code=2)).err

    async with command.start("codec", f"--port={port}", CHAINWRIGHT_UI_URL=UI) as running:
        await running.says("for you")
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            response = await client.post(f"http://127.0.0.1:{port}/decode", json=body_of(1), headers={"Origin": UI})
    assert data_in(response) == 1

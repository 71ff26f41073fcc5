"""Other tests rely on the scripted server to reject what a provider would."""

import asyncio

import httpx
import pytest

USER = {"role": "user", "content": "Hi"}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "ok"}


def calling(*ids, name="f"):
    return {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": name}} for each in ids]}


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"messages": [USER], "tools": [{"function": {"name": "crm.find"}}]}, "invalid tool name"),
        ({"messages": [calling("a", name="crm.find"), RESULT]}, "invalid tool name"),
        ({"messages": [calling("x" * 41)]}, "invalid tool call id"),
        ({"messages": [calling("a", "b"), RESULT]}, "no tool message: b"),
        ({"messages": [calling("a"), USER, RESULT]}, "no tool message: a"),
        ({"messages": [USER, RESULT]}, "answers no preceding"),
        ({"messages": [calling("a"), RESULT, RESULT]}, "answers no preceding"),
    ],
)
def test_an_invalid_request_gets_a_400_and_uses_no_entry(server, body, problem):
    server.script({"content": "Hi"})
    url = f"{server.base_url}/chat/completions"
    response = httpx.post(url, json={"model": "m", **body}, trust_env=False, verify=False, timeout=60)
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]
    assert server.unused == [{"content": "Hi"}]


async def test_a_request_past_the_end_of_the_script_fails_for_good(failure):
    assert not (await failure()).retryable


async def test_closing_ends_a_request_that_is_asleep(failure, server):
    call = asyncio.create_task(failure({"sleep": "1h"}))
    await asyncio.to_thread(server.wait_for_requests, 1)
    server.close()
    assert (await call).kind == "server"

"""Which failures of a Python tool leave it unknown whether the tool took effect."""

import socket

import pytest

from chainwright.activities.tools.errors import NoAnswerError, ToolError
from support.web_service import WebService, reply

pytestmark = pytest.mark.asyncio(loop_scope="module")

CLIENTS = [
    "import httpx\n"
    "httpx.post(args['url'], trust_env=False, verify=False, timeout=float(args['seconds'])).raise_for_status()",
    "import urllib.request\n"
    "urllib.request.build_opener(urllib.request.ProxyHandler({})).open(args['url'], b'x', float(args['seconds']))",
]


async def is_unknown(shared, code, **args):
    with pytest.raises(ToolError) as caught:
        await shared.call("py.exec", code, args)
    return isinstance(caught.value, NoAnswerError)


async def test_only_a_tool_that_was_interrupted_has_an_unknown_outcome(shared):
    wrapped = "try: raise TimeoutError\nexcept OSError: raise ValueError('the bank is slow')"
    expected = {
        "raise ValueError('card declined')": False,
        "open('missing')": False,
        "raise NoAnswerError('the bank did not say')": True,
        wrapped: True,
        f"{wrapped} from None": False,
        "raise ExceptionGroup('', [ValueError(), ConnectionResetError()])": True,
        "import subprocess; subprocess.run(['sleep', '9'], timeout=0.01)": True,
        "raise type('ReadTimeout', (OSError,), {})": True,
        "raise type('ConnectTimeout', (TimeoutError,), {})": False,
        "sys.exit(0)": True,
        "import os; os._exit(3)": True,
        "import ctypes; ctypes.string_at(0)": True,
    }
    assert {code: await is_unknown(shared, code) for code in expected} == expected


@pytest.mark.parametrize("code", CLIENTS, ids=["httpx", "urllib"])
async def test_an_http_clients_error_is_unknown_only_if_the_request_was_sent_and_not_answered(shared, code):
    with WebService() as service:
        for answer, unknown in [(None, True), (reply(status=504), True), (reply(status=402), False)]:
            service.respond = lambda _, answer=answer: answer
            assert await is_unknown(shared, code, url=service.origin, seconds="30") == unknown
    assert not await is_unknown(shared, code, url=service.origin, seconds="30")
    # This server accepts connections and never answers.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert await is_unknown(shared, code, url=f"http://127.0.0.1:{silent.getsockname()[1]}", seconds="0.2")


async def test_a_tool_that_ran_and_whose_result_cannot_be_used_has_an_unknown_outcome(shared):
    with pytest.raises(NoAnswerError, match="it ran, but"):
        await shared.call("py.eval", "object()")

"""Every name resolves to 127.0.0.1 and every URL has the port of the test's own server, whatever the guards do."""

import asyncio
import gzip
import ssl
from contextlib import suppress
from types import SimpleNamespace

import pytest
import trustme

from chainwright.activities.tools.errors import NoAnswerError, ToolError
from chainwright.compiler.policy.evaluate import provider_options
from chainwright.schemas.formats.policy import Condition, Policy, Rule

GET, POST = "native-web.web_get", "native-web.web_post"
ALLOWED = {"_allowed_hosts": "a.test,b.test", "_initial_backoff_ms": "1"}


class ScriptedSite:
    def __init__(self):
        self.requests, self.replies, self.connections = [], [], 0

    async def start(self, tls=None):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)
        self.port = self.server.sockets[0].getsockname()[1]

    def url(self, path="/", host="a.test", scheme="http"):
        return f"{scheme}://{host}:{self.port}{path}"

    def reply(self, body=b"", status=200, **headers):
        lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}"]
        lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        self.replies.append("\r\n".join([*lines, "", ""]).encode() + body)

    async def _serve(self, reader, writer):
        self.connections += 1
        with suppress(OSError, EOFError):
            line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, _, value in (each.partition(": ") for each in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            self.requests.append(SimpleNamespace(line=line.removesuffix(" HTTP/1.1"), headers=headers, body=body))
            if (reply := self.replies.pop(0) if self.replies else b"") is None:
                await reader.read()
            else:
                writer.write(reply)
                await writer.drain()
        writer.close()


@pytest.fixture
async def site():
    site = ScriptedSite()
    await site.start()
    yield site
    site.server.close()


def policy_options(*rules, default="allow"):
    """The keys that the tool gets under a policy of (action, host) rules."""
    rules = [Rule(action=action, when=(Condition(key="url", op="host", values=(host,)),)) for action, host in rules]
    return provider_options({}, "webtools", Policy(version=1, default_action=default, rules=tuple(rules)))


async def test_a_get_gives_json_if_it_parses_and_text_otherwise(workspace, site):
    site.reply(b'{"a": [1]}')
    site.reply("café".encode("cp1252"), Content_Type="text/plain; charset=windows-1252")
    site.reply(b"NaN")
    site.reply(b"\x89PNG\0\0\0\xff", Content_Type="image/png")
    options = {"url": site.url("/é?a=%2F#part"), "keys": ALLOWED}
    assert await workspace.call(GET, query="b=2 3&c=#", headers='{"X-Key": "k"}', **options) == {"a": [1]}
    assert await workspace.call("webtools.web_get", query={"q": "a&b", "n": 1}, **options) == "café"
    assert await workspace.call(GET, **options) == "NaN"
    assert await workspace.call(GET, **options) == "[content left out: image/png, 8 bytes]"
    first, second, *_ = site.requests
    assert (first.line, second.line) == ("GET /%C3%A9?a=%2F&b=2%203&c=%23", "GET /%C3%A9?a=%2F&q=a%26b&n=1")
    assert (first.headers["host"], first.headers["x-key"]) == (f"a.test:{site.port}", "k")


async def test_bodies_are_sent_as_text_or_json_and_the_input_cannot_replace_a_fixed_url(workspace, site):
    site.reply(status=204, x_id="7")
    site.reply()
    result = await workspace.call(
        POST, {"body": {"é": 1}, "url": site.url() + "other"}, {"url": site.url()}, keys=ALLOWED
    )
    assert result == {"status": 204, "headers": {"Content-Length": "0", "X-Id": "7"}}
    await workspace.call("native-web.web_put", "from before", {"url": site.url()}, keys=ALLOWED)
    first, second = site.requests
    assert (first.body.decode(), first.headers["content-type"]) == ('{"é":1}', "application/json")
    assert (first.line, second.line, second.body) == ("POST /", "PUT /", b"from before")


async def test_a_private_address_that_is_not_named_gets_no_connection(workspace, site):
    for host in ("a.test", "127.0.0.1", "localhost", "a.test@127.0.0.1"):
        assert "has a private address" in await workspace.error(GET, url=site.url(host=host))
    for host in ("2130706433", "0x7f.0.0.1", "127.1", "a.test\\@127.0.0.1"):
        assert "a clear host" in await workspace.error(GET, url=site.url(host=host))
    assert site.connections == 0


async def test_a_refused_host_is_not_even_looked_up(workspace, site):
    assert "not among the _allowed_hosts" in await workspace.error(GET, url=site.url(host="c.test"), keys=ALLOWED)
    assert "_allowed_schemes" in await workspace.error(GET, url=site.url(), keys={"_allowed_schemes": "https"})
    assert "only http and https" in await workspace.error(
        GET, url=site.url(scheme="ftp"), keys={"_allowed_schemes": "ftp"}
    )
    small = ALLOWED | {"_max_request_body_bytes": "2"}
    assert "_max_request_body_bytes" in await workspace.error(POST, url=site.url(), body="abc", keys=small)
    assert (workspace.looked_up, site.connections) == ([], 0)


async def test_the_address_that_was_checked_is_used_and_no_proxy(workspace, site, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, site.url(host="127.0.0.1"))
        workspace.environ[name] = site.url(host="127.0.0.1")
    site.reply(b"ok")
    assert await workspace.call(GET, url=site.url(), keys=ALLOWED) == "ok"
    assert (workspace.looked_up, site.requests[0].line) == (["a.test"], "GET /")


async def test_each_redirect_is_checked(workspace, site):
    for host, why in (("x.a.test", "private address"), ("127.0.0.1", "not among the _allowed_hosts")):
        site.reply(status=302, Location=site.url("/inner", host))
        result = await workspace.error(GET, url=site.url(), keys=ALLOWED)
        assert "was not followed" in result
        assert why in result
    assert [request.line for request in site.requests] == ["GET /", "GET /"]


async def test_headers_follow_a_redirect_only_within_the_origin(workspace, site):
    site.reply(status=301, Location="/b")
    site.reply(status=307, Location=site.url("/c", "b.test"))
    site.reply(b"end")
    assert await workspace.call(GET, url=site.url(host="me:pw@a.test"), headers={"X-Key": "k"}, keys=ALLOWED) == "end"
    sent = [(each.line, each.headers.get("x-key"), each.headers.get("authorization")) for each in site.requests]
    assert sent == [("GET /", "k", "Basic bWU6cHc="), ("GET /b", "k", "Basic bWU6cHc="), ("GET /c", None, None)]


async def test_a_post_is_not_passed_on_to_another_server(workspace, site):
    site.reply(status=307, Location=site.url(host="b.test"))
    assert "not passed on" in await workspace.error(POST, url=site.url(), body="x", keys=ALLOWED)
    site.reply(status=303, Location=site.url("/done", "b.test"))
    site.reply(b"done")
    assert await workspace.call(POST, url=site.url(), body="x", keys=ALLOWED) == "done"
    assert [(each.line, each.body) for each in site.requests] == [("POST /", b"x")] * 2 + [("GET /done", b"")]


async def test_redirects_end_and_can_be_forbidden(workspace, site):
    for _ in range(12):
        site.reply(status=302, Location="/again")
    assert (
        await workspace.error(GET, url=site.url(), keys=ALLOWED | {"_disallow_redirects": "true"})
        == "HTTP 302 X: /again"
    )
    assert await workspace.error(GET, url=site.url(), keys=ALLOWED) == "gave up after 10 redirects"


async def test_a_rule_of_the_policy_file_names_a_host_and_sees_redirects(workspace, site):
    for action, why in (("deny", "denied by rule 2"), ("approve", "needs approval by rule 2")):
        site.reply(status=302, Location=site.url(host="b.test"))
        assert why in await workspace.error(
            GET, url=site.url(), keys=policy_options(("allow", "a.test"), (action, "b.test"))
        )
    assert "private address" in await workspace.error(GET, url=site.url(), keys=policy_options(("deny", "a.test")))
    assert len(site.requests) == 2


async def test_only_reads_are_retried_and_not_after_a_4xx(workspace, site):
    site.reply(status=503)
    site.replies.append(b"")
    site.reply(b"ok")
    assert await workspace.call(GET, url=site.url(), keys=ALLOWED) == "ok"
    site.reply(b"no such page", 404)
    assert await workspace.error(GET, url=site.url(), keys=ALLOWED) == "HTTP 404 X: no such page"
    site.reply(status=503)
    assert await workspace.error(POST, url=site.url(), keys=ALLOWED) == "HTTP 503 X"
    assert len(site.requests) == 5


def raw_response(status, *headers, body=b""):
    return "\r\n".join([f"HTTP/1.1 {status} X", *headers, "", ""]).encode() + body


@pytest.mark.parametrize(
    ("method", "replies", "kind"),
    [
        ("post", [b""], NoAnswerError),
        ("delete", [None], NoAnswerError),
        ("put", [raw_response(200, "Content-Length: 9", body=b"half")], NoAnswerError),
        ("post", [raw_response(200, "Content-Encoding: gzip", body=b"not gzip")], NoAnswerError),
        ("post", [raw_response(200, "Content-Encoding: gzip", body=gzip.compress(b"paid")[:-9])], NoAnswerError),
        *(("patch", [raw_response(status)], NoAnswerError) for status in (408, 502, 504, 524)),
        ("post", [raw_response(303, "Location: /receipt"), raw_response(404)], NoAnswerError),
        ("post", [raw_response(303, "Location: //c.test/receipt")], NoAnswerError),
        ("post", [raw_response(302, "Location: //b.test/")], NoAnswerError),
        ("delete", [raw_response(302, "Location: /orders")], NoAnswerError),
        ("post", [raw_response(301, "Location: /new")], ToolError),
        ("post", [raw_response(307, "Location: /new"), raw_response(422)], ToolError),
        *(("post", [raw_response(status)], ToolError) for status in (400, 429, 500, 503)),
    ],
)
async def test_a_failed_write_is_not_sent_again_and_says_whether_it_may_have_taken_effect(
    workspace, site, method, replies, kind
):
    site.replies += replies
    keys = ALLOWED | ({"_request_timeout_seconds": "0.5"} if replies == [None] else {})
    with pytest.raises(ToolError) as caught:
        await workspace.call(f"native-web.web_{method}", url=site.url(), body="x", keys=keys)
    assert (type(caught.value), len(site.requests)) == (kind, len(replies))


async def test_a_write_that_was_never_sent_is_a_plain_failure(workspace, site):
    site.server.close()
    with pytest.raises(ToolError, match="cannot connect") as caught:
        await workspace.call(POST, url=site.url(), body="x", keys=ALLOWED)
    assert not isinstance(caught.value, NoAnswerError)


async def test_a_write_that_times_out_before_it_is_sent_is_a_plain_failure(workspace, site):
    # The server speaks no TLS, so it waits for a request while the client waits for the handshake.
    with pytest.raises(ToolError, match="did not reply") as caught:
        await workspace.call(
            POST, url=site.url(scheme="https"), body="x", keys=ALLOWED | {"_request_timeout_seconds": "0.3"}
        )
    assert not isinstance(caught.value, NoAnswerError)


async def test_a_form_that_redirects_to_its_result_gives_that_page(workspace, site):
    site.reply(status=302, Location="/thanks")
    site.reply(b"thanks")
    assert await workspace.call(POST, url=site.url(), body="x", keys=ALLOWED) == "thanks"


async def test_a_silent_server_and_an_unknown_name_are_errors(workspace, site):
    once = ALLOWED | {"_max_attempts": "1", "_request_timeout_seconds": "0.2"}
    site.replies.append(None)
    assert await workspace.error(GET, url=site.url(), keys=once) == "a.test did not reply within 0.2 s"
    workspace.dns_answers.append([])
    assert await workspace.error(GET, url=site.url(), keys=once) == "cannot find the host a.test"


async def test_a_response_is_cut_however_it_is_compressed(workspace, site):
    site.reply(b"a" * 10**6)
    site.reply(gzip.compress(b"a" * 10**7), Content_Encoding="gzip")
    for _ in range(2):
        result = await workspace.call(GET, url=site.url(), keys=ALLOWED | {"_max_response_bytes": "5"})
        assert result == "aaaaa\n[Cut at 5 bytes, by _max_response_bytes.]"


async def test_a_cut_inside_a_character_does_not_garble_the_rest(workspace, site):
    site.reply("éあい".encode())
    assert await workspace.call(GET, url=site.url(), keys=ALLOWED | {"_max_response_bytes": "7"}) == (
        "éあ\n[Cut at 5 bytes, by _max_response_bytes.]"
    )


async def test_headers_cannot_redirect_or_split_a_request(workspace, site):
    for headers in ({"Host": "c.test"}, {"X-HTTP-Method-Override": "DELETE"}, {"a": "b\r\nc: d"}, {"a b": "c"}):
        assert "header" in await workspace.error(GET, url=site.url(), headers=headers, keys=ALLOWED)
    assert site.connections == 0


async def test_a_certificate_is_checked_against_the_name(workspace, tmp_path):
    authority, tls, site = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ScriptedSite()
    authority.issue_cert("a.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    workspace.environ["SSL_CERT_FILE"] = str(tmp_path / "ca.pem")
    await site.start(tls)
    async with site.server:
        site.reply(b"ok")
        assert await workspace.call(GET, url=site.url(scheme="https"), keys=ALLOWED) == "ok"
        assert "mismatch" in await workspace.error(GET, url=site.url(host="b.test", scheme="https"), keys=ALLOWED)

"""With no tokens, the API serves the machine's own user and no web page."""

import re
from pathlib import Path

import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.schemas import limits
from chainwright.starter.api.errors import Redactor
from support.api import checked

JSON = {"Content-Type": "application/json"}
ECHO = b'{"workflow": "echo"}'


async def test_what_a_web_page_or_a_proxy_can_send_starts_nothing(idle_api):
    port = idle_api.url.rpartition(":")[2]
    for headers, status in [
        ({**JSON, "Origin": "https://site.example"}, 403),
        ({**JSON, "Origin": "null"}, 403),
        ({**JSON, "Origin": "http://127.0.0.1:1"}, 403),
        ({**JSON, "Sec-Fetch-Site": "cross-site"}, 403),
        ({**JSON, "Sec-Fetch-Site": "same-site"}, 403),
        ({**JSON, "Host": f"site.example:{port}", "Origin": f"http://site.example:{port}"}, 403),
        ({**JSON, "Host": "127.0.0.1.site.example"}, 403),
        ({**JSON, "Host": "localhost.site.example"}, 403),
        ({**JSON, "Host": f"0.0.0.0:{port}"}, 403),
        ({**JSON, "X-Forwarded-For": "192.0.2.1"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({}, 415),
    ]:
        response = await idle_api.http.post("/runs", content=ECHO, headers=headers)
        assert checked(response, status), headers
        assert "access-control-allow-origin" not in response.headers

    await idle_api.post("/runs/any/cancel", None, {"Origin": "https://site.example"}, 403)
    await idle_api.get("/runs", {"Host": "site.example"}, 403)
    assert await idle_api.get("/runs") == []


async def test_local_programs_and_the_docs_page_get_in(idle_api):
    for headers in (
        {"Host": "localhost:8000"},
        {"Host": "[::1]:8000"},
        {"Origin": idle_api.url, "Sec-Fetch-Site": "same-origin"},
        {"Content-Type": "Application/JSON; charset=utf-8"},
    ):
        checked(await idle_api.http.post("/runs", content=ECHO, headers={**JSON, **headers}), 201)


async def test_with_a_token_any_host_name_and_a_proxy_are_accepted(idle_api):
    assert await idle_api.get("/asks", {**idle_api.token(), "Host": "api.example", "Forwarded": "for=192.0.2.1"}) == []


async def test_a_token_is_never_ignored(idle_api):
    await idle_api.get("/asks", {"Authorization": "Bearer cw_of_another_project"}, 401)


async def test_the_docs_load_nothing_from_another_host(idle_api):
    page = await idle_api.http.get("/docs", headers={"Sec-Fetch-Site": "cross-site"})
    assets = re.findall(r'(?:src|href)="([^"]+)"', page.text)

    assert "/docs" in await idle_api.get("/no-such-route", None, 404)
    assert len(assets) == 3
    assert "://" not in page.text
    assert {(await idle_api.http.get(asset)).status_code for asset in assets} == {200}
    assert page.headers["content-security-policy"] == "frame-ancestors 'none'"


async def test_a_body_is_limited_whether_or_not_it_declares_its_length(idle_api):
    async def pieces():
        for _ in range(limits.REQUEST_BYTES // limits.MIB + 1):
            yield b" " * limits.MIB

    for content in (ECHO.ljust(limits.REQUEST_BYTES + 1), pieces()):
        assert "8 MiB" in checked(await idle_api.http.post("/runs", content=content, headers=JSON), 413)
    checked(await idle_api.http.post("/runs", content=ECHO.ljust(limits.REQUEST_BYTES), headers=JSON), 201)


async def test_the_error_for_a_bad_body_says_what_is_wrong(idle_api):
    for body, status, words in [
        (b"", 422, "the body: it is required"),
        (b'{"workflow": ', 422, "not JSON"),
        (b"\xff\xfe\xfd", 400, "body"),
        (b"[" * 100_000, 400, "body"),
        (b"[]", 422, "the body"),
        (b'{"workflow": 7}', 422, "workflow: "),
        (b'{"workflow": "\\ud800"}', 422, "workflow: "),
        (b'{"workflow": "echo", "\\ud800": 1}', 422, ""),
        (b'{"workflow": "echo", "input": [NaN]}', 422, "not finite"),
        (b'{"workflow": "echo", "input": %b}' % (b"[" * 150 + b"]" * 150), 422, "nested"),
        (b'{"workflow": "echo", "input": "x", "input_type": "int"}', 422, "the input type is int"),
        (b'{"workflow": "echo", "budget": {"token": 1}}', 422, "budget.token: there is no such field"),
    ]:
        assert words in checked(await idle_api.http.post("/runs", content=body, headers=JSON), status), body[:50]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_body_saved_on_windows_is_read_right(api, encoding):
    body = '{"workflow_name": "echo",\r\n"input_data": "é项"}'.encode(encoding)

    assert checked(await api.http.post("/execute", content=body, headers=JSON), 200) == {"output": "é项"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("'/srv/my shop/tools/a.py', line 3", "'tools/a.py', line 3"),
        ("nothing in /srv/my shop.", "nothing in the project."),
        ("No such file: '/var/lib/crm/keys.db'", "No such file: '…/keys.db'"),
        ("404 from https://crm.example/var/lib/x", None),
        ("POST /v1/chat/completions failed at /items/0", None),
    ],
)
def test_an_error_loses_its_folders_and_keeps_its_urls(text, shown):
    assert Redactor(Project(Path("/srv/my shop")), Settings())(text) == (shown or text)

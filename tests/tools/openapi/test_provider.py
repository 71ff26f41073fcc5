"""OpenAPI services: what they offer, and what a call sends and returns."""

import gzip
import itertools
import json
import random
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from jsonschema import Draft202012Validator

from chainwright.activities.tools.errors import NoAnswerError, ToolError
from chainwright.activities.tools.registry import ToolRegistry
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.schemas import limits
from support.web_service import WebService, reply

SHOP = Path(__file__).parents[2] / "support" / "shop.yaml"
TOKEN = "shop-token-5f1c9e"
CREDENTIALS = {"headers": {"Authorization": "Bearer ${SHOP}"}, "query": {"api_key": "${SHOP}"}}


@pytest.fixture
def service():
    with WebService() as service:
        yield service


@pytest.fixture
def shop(harness, service):
    """Return a function that gives the harness a service with the arguments settings."""

    def configure(**settings):
        settings = {"spec": str(SHOP), "base_url": f"{service.origin}/v1/", **settings}
        harness.registry = ToolRegistry(Project(harness.root), Settings(openapi={"shop": settings}), {"SHOP": TOKEN})
        return harness

    return configure


async def tools_of(harness):
    listing = await harness.registry.list(["shop"])
    assert listing.unavailable == {}
    return {tool.name: tool for tool in listing.tools}


async def test_operations_become_tools_and_only_reads_are_repeatable_and_ungated(shop):
    tools = await tools_of(shop())
    assert {name: (tool.repeatable, tool.gated) for name, tool in tools.items()} == {
        **dict.fromkeys(("listOrders", "getOrder", "id_head"), (True, False)),
        **dict.fromkeys(("createOrder", "cancel", "lines_put", "refunds_post"), (False, True)),
    }
    assert {name for name, tool in tools.items() if tool.read_only} == {"listOrders", "getOrder", "id_head"}
    assert (tools["listOrders"].description, tools["cancel"].description) == ("List orders.", "DELETE /orders/{id}")


async def test_schemas_are_plain_json_schema_without_what_the_caller_cannot_set(shop):
    tools = await tools_of(shop(**CREDENTIALS))
    for tool in tools.values():
        Draft202012Validator.check_schema(tool.parameters)
    assert tools["createOrder"].parameters == {
        "type": "object",
        "properties": {
            "item": {"type": "string"},
            "count": {"type": ["integer", "null"]},
            "example": {"type": "string"},
            "replaces": {"type": "object"},
        },
        "required": ["item"],
    }
    listed = tools["listOrders"].parameters["properties"]
    assert list(listed) == ["status", "limit", "tag", "ids", "where", "extra", "X-Note"]
    assert listed["limit"] == {"type": "integer", "exclusiveMinimum": 0}


async def test_a_read_sends_its_parameters_in_their_styles_with_the_credentials(shop, service):
    arguments = {"tag": ["a", "b c"], "ids": [1, 2], "where": {"paid": True}, "extra": {"x": 1}, "X-Note": "hi"}
    args = {"limit": "5", "region": "for another tool"}
    value = await shop(**CREDENTIALS).call("shop.listOrders", arguments | {"status": None}, args)

    (request,) = service.requests
    assert (value.type, value.data) == ("json", {"ok": True})
    assert (request.method, urlsplit(request.target).path, request.body) == ("GET", "/v1/orders", b"")
    assert parse_qsl(urlsplit(request.target).query) == [
        *(("limit", "5"), ("tag", "a"), ("tag", "b c"), ("ids", "1,2")),
        *(("where[paid]", "true"), ("x", "1"), ("api_key", TOKEN)),
    ]
    assert (request.headers["authorization"], request.headers["x-note"]) == (f"Bearer {TOKEN}", "hi")
    assert "idempotency-key" not in request.headers


async def test_a_write_sends_its_body_and_its_idempotency_key(shop, service):
    harness = shop()
    await harness.call("shop.createOrder", {"item": "thé", "count": 1}, {"count": "2"}, key="k1")
    await harness.call("shop.lines_put", {"id": 7, "body": ["a"]}, key="k2")
    await harness.call("shop.refunds_post", {"cents": 5, "about": {"why": "a&b"}}, key="k3")
    await harness.call("shop.cancel", None, {"id": "7"}, key="k4")
    assert [(r.method, r.target, r.headers["idempotency-key"], r.body.decode()) for r in service.requests] == [
        ("POST", "/v1/orders", "k1", '{"item":"thé","count":2}'),
        ("PUT", "/v1/orders/7/lines", "k2", '["a"]'),
        ("POST", "/v1/refunds", "k3", "cents=5&about%5Bwhy%5D=a%26b"),
        ("DELETE", "/v1/orders/7", "k4", ""),
    ]
    types = [request.headers.get("content-type") for request in service.requests]
    assert types == ["application/json", "application/json", "application/x-www-form-urlencoded", None]


async def test_any_text_arrives_as_that_text_in_its_own_parameter(shop, service):
    harness, rng = shop(**CREDENTIALS), random.Random(1)
    pieces = [*"/\\?#&=%;+ @:é\n\r\0{}", "%2F", "%2e%2e", "{id}", "${SHOP}", "a.b", "😀", "&api_key=x"]
    for _ in range(60):
        text = "x" + "".join(rng.choices(pieces, k=4))
        await harness.call("shop.getOrder", {"id": text})
        await harness.call("shop.listOrders", {"status": text})
        in_path, in_query = (urlsplit(request.target) for request in service.requests[-2:])
        assert [*map(unquote, in_path.path.split("/"))] == ["", "v1", "orders", text]
        assert parse_qsl(in_path.query) == [("api_key", TOKEN)]
        assert parse_qsl(in_query.query) == [("status", text), ("api_key", TOKEN)]


async def test_arguments_that_could_spill_into_another_parameter_are_rejected_before_any_request(shop, service):
    harness = shop(**CREDENTIALS)
    for tool, arguments, message in [
        *(("getOrder", {"id": text}, "part of the path") for text in ("", ".", "..", "../users", "a\\..", "..;", "/")),
        ("getOrder", {}, "id is required"),
        ("lines_put", {"id": "1"}, "body is required"),
        ("listOrders", {"X-Note": "a\r\nHost: b"}, "X-Note is a header"),
        ("listOrders", {"extra": {"api_key": "mine"}}, "extra cannot have the key api_key"),
        ("listOrders", {"extra": {"status": "any"}}, "extra cannot have the key status"),
        ("listOrders", {"api_key": "mine"}, "api_key cannot be set by a call"),
        ("listOrders", {"Authorization": "mine"}, "Authorization cannot be set by a call"),
        ("cancel", {"id": "7", "refund": False}, "refund is not a parameter"),
        ("listOrders", {"tag": []}, "tag is or holds an empty list"),
        ("listOrders", {"ids": ["1,2"]}, 'ids is sent with "," between its items'),
        ("listOrders", {"where": {"a][b": 1}}, "where cannot have a key that"),
        ("listOrders", {"staus": "open"}, 'did you mean "status"'),
        ("listOrders", {"status": "x" * 100_000}, "too long"),
        ("listOrder", {}, 'did you mean "listOrders"'),
    ]:
        with pytest.raises(ToolError, match=message):
            await harness.call(f"shop.{tool}", arguments)
    with pytest.raises(ToolError, match="staus is not a parameter"):
        await harness.call("shop.listOrders", "", {"staus": "open"})
    assert service.requests == []


async def test_an_answer_is_typed_by_its_content(shop, service):
    harness = shop()
    for answer, expected in [
        (reply(b'\xef\xbb\xbf[NaN, "\\ud800"]', content_type="application/hal+json"), ("json", [None, "\ufffd"])),
        (reply(gzip.compress(b"[1]"), content_type="application/json", content_encoding="gzip"), ("json", [1])),
        (reply(status=204), ("nil", None)),
        (reply(b"{oops", content_type="application/json"), ("string", "{oops")),
        (reply(b"[1]", content_type="text/plain"), ("string", "[1]")),
        (reply(b"caf\xe9", content_type="text/plain; charset=latin-1"), ("string", "café")),
        (reply(b"\x89PNG\0", content_type="image/png"), ("string", "[content left out: image/png, 5 bytes]")),
    ]:
        service.respond = lambda _, answer=answer: answer
        value = await harness.call("shop.listOrders")
        assert (value.type, value.data) == expected


async def test_a_failure_gives_its_status_and_body_and_is_not_tried_again(shop, service):
    service.respond = lambda _: reply({"detail": "sold out"}, 503)
    with pytest.raises(ToolError, match=r'^HTTP 503 Service Unavailable: {"detail": "sold out"}$'):
        await shop().call("shop.createOrder", {"item": "tea"})
    assert len(service.requests) == 1


async def test_an_answer_past_the_limit_is_refused_however_it_comes(shop, service, monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", limits.MIB)
    harness = shop()
    for answer in [
        reply(itertools.repeat(b"x" * 65_536)),
        reply(iter([]), content_length=str(2 * limits.MIB)),
        reply(gzip.compress(bytes(2 * limits.MIB)), content_encoding="gzip"),
    ]:
        service.respond = lambda _, answer=answer: answer
        with pytest.raises(ToolError, match="more than 1 MiB"):
            await harness.call("shop.listOrders")


@pytest.mark.parametrize(
    ("answers", "unknown"),
    [
        *(([reply(status=status)], True) for status in (408, 502, 504, 520, 524)),
        ([reply(status=303, location="/v1/orders/7"), reply(status=404)], True),
        ([reply(status=303, location="http://127.0.0.1:1/orders/7")], True),
        ([reply(status=302, location="/v1/orders/7")], True),
        ([reply(b"x", content_encoding="br")], True),
        ([reply(b"not gzip", content_encoding="gzip")], True),
        ([reply(b"[" * 200 + b"]" * 200, content_type="application/json")], True),
        ([reply(iter([]), content_length=str(2 * limits.VALUE_BYTES))], True),
        *(([reply(status=status)], False) for status in (400, 429, 500, 503)),
        ([reply(status=301, location="/v2/orders")], False),
        ([reply(status=307, location="/v1/orders/"), reply(status=422)], False),
    ],
)
async def test_a_failed_write_says_whether_it_may_have_taken_effect(shop, service, answers, unknown):
    service.respond = lambda _: answers[len(service.requests) - 1]
    with pytest.raises(ToolError) as caught:
        await shop().call("shop.createOrder", {"item": "tea"})
    assert (isinstance(caught.value, NoAnswerError), len(service.requests)) == (unknown, len(answers))


async def test_only_a_service_on_another_machine_is_reached_through_the_proxy(harness, service):
    with WebService() as proxy:
        addresses = {"near": service.origin, "far": "http://shop.test"}
        settings = Settings(openapi={name: {"spec": str(SHOP), "base_url": url} for name, url in addresses.items()})
        harness.registry = ToolRegistry(Project(harness.root), settings, {"HTTP_PROXY": proxy.origin})
        await harness.call("near.listOrders")
        await harness.call("far.listOrders")
        assert [request.target for request in proxy.requests] == ["http://shop.test/orders"]
        assert [request.target for request in service.requests] == ["/orders"]


async def test_a_redirect_is_followed_on_its_own_origin_and_never_to_another(shop, service):
    harness = shop(**CREDENTIALS)
    service.respond = lambda r: reply(status=303, location="/v1/orders/7") if r.method == "POST" else reply([7])
    assert await harness.data("shop.createOrder", {"item": "tea"}) == [7]
    assert service.requests[1].target == f"/v1/orders/7?api_key={TOKEN}"
    assert service.requests[1].headers["authorization"] == f"Bearer {TOKEN}"

    with WebService() as other:
        service.respond = lambda _: reply(status=307, location=f"{other.origin}/orders")
        with pytest.raises(ToolError, match="no redirect is followed to another origin"):
            await harness.call("shop.listOrders")
        assert other.requests == []

    service.respond = lambda _: reply(status=302, location="/again")
    with pytest.raises(ToolError, match="more than 5 times"):
        await harness.call("shop.listOrders")


@pytest.mark.parametrize("status", [301, 302])
async def test_a_write_that_was_moved_is_not_followed_as_a_read(shop, service, status):
    service.respond = lambda r: reply(status=status, location="/v2/orders") if r.method == "POST" else reply([])
    with pytest.raises(ToolError, match=f"HTTP {status}.* to /v2/orders"):
        await shop().call("shop.createOrder", {"item": "tea"})
    assert len(service.requests) == 1


async def test_a_cookie_of_one_call_does_not_reach_the_next(shop, service):
    harness, service.respond = shop(), lambda _: reply([], set_cookie="login=ana")
    for _ in range(2):
        await harness.call("shop.listOrders")
    assert "cookie" not in service.requests[1].headers


async def test_only_a_request_that_was_sent_can_lack_an_answer(shop, service):
    harness, service.respond = shop(), lambda _: None
    with pytest.raises(NoAnswerError):
        await harness.call("shop.cancel", {"id": "1"})
    service.close()
    with pytest.raises(ToolError, match="cannot be reached") as caught:
        await harness.call("shop.cancel", {"id": "1"})
    assert not isinstance(caught.value, NoAnswerError)


async def test_a_document_from_a_url_gives_the_address_and_gets_credentials_only_on_the_services_origin(shop, service):
    servers = [{"url": "/api/{version}", "variables": {"version": {"default": "v2"}}}]
    document = {"openapi": "3.1.0", "servers": servers, "paths": {"/ping": {"get": {}}}}
    service.respond = lambda _: reply(document)
    harness = shop(spec=f"{service.origin}/openapi.json", base_url=None, headers=CREDENTIALS["headers"])
    await harness.call("shop.ping_get")
    await harness.registry.aclose()
    await tools_of(shop(spec=f"{service.origin}/openapi.json", headers=CREDENTIALS["headers"]))
    assert [(request.target, "authorization" in request.headers) for request in service.requests] == [
        ("/openapi.json", False),
        ("/api/v2/ping", True),
        ("/openapi.json", True),
    ]


async def test_a_document_from_a_url_cannot_send_calls_to_another_origin(shop, service):
    with WebService() as other:
        document = {"openapi": "3.1.0", "servers": [{"url": other.origin}], "paths": {"/ping": {"get": {}}}}
        service.respond = lambda _: reply(document)
        with pytest.raises(ToolError, match='if that is right, set it as "base_url"'):
            await shop(spec=f"{service.origin}/spec", base_url=None, **CREDENTIALS).call("shop.ping_get")
        assert other.requests == []


async def test_an_operation_that_cannot_be_offered_is_named_and_no_reference_is_fetched(shop, service, tmp_path):
    def taking(media_type, schema):
        return {"post": {"requestBody": {"content": {media_type: {"schema": schema}}}}}

    paths = {
        "/remote": taking("application/json", {"$ref": f"{service.origin}/schema.json"}),
        "/file": taking("application/json", {"$ref": "other.json#/a"}),
        "/missing": taking("application/json", {"$ref": "#/components/schemas/None"}),
        "/loop": {"get": {"parameters": [{"$ref": "#/paths/~1loop/get/parameters/0"}]}},
        "/upload": taking("multipart/form-data", {}),
        "/typo": {"get": {"parameters": [{"name": "status", "in": "Query"}]}},
        "/other": {"get": {"servers": [{"url": "https://files.shop.test"}]}},
        "/a/fine": {"get": {}},
        "/b/fine": {"get": {}},
    }
    (tmp_path / "spec.json").write_text(
        json.dumps({"openapi": "3.1.0", "servers": [{"url": service.origin}], "paths": paths})
    )
    listing = await shop(spec=str(tmp_path / "spec.json"), base_url=None).registry.list(["shop"])

    assert [tool.name for tool in listing.tools] == ["fine_get", "fine_get_2"]
    reasons = ["out of the document", "out of the document", "leads nowhere", "back to itself", "multipart/form-data"]
    reasons += ['is in "Query"', '"servers" of its own']
    assert [*listing.unavailable] == [
        f"shop.{n}"
        for n in ["remote_post", "file_post", "missing_post", "loop_get", "upload_post", "typo_get", "other_get"]
    ]
    assert all(reason in why for reason, why in zip(reasons, listing.unavailable.values(), strict=True))
    assert service.requests == []


async def test_references_that_multiply_give_a_schema_of_bounded_size(shop, tmp_path):
    schemas = {f"s{n}": {"properties": {key: {"$ref": f"#/s{n + 1}"} for key in "abcdefgh"}} for n in range(60)}
    post = {"requestBody": {"content": {"application/json": {"schema": {"$ref": "#/s0"}}}}}
    document = {"openapi": "3.1.0", "paths": {"/x": {"post": post}}, **schemas, "s60": True}
    (tmp_path / "spec.json").write_text(json.dumps(document))
    (tool,) = (await tools_of(shop(spec=str(tmp_path / "spec.json")))).values()
    assert list(tool.parameters["properties"]) == list("abcdefgh")
    assert len(tool.encode()) < 50_000


async def test_operations_chooses_tools_and_a_pattern_that_chooses_none_is_reported(shop):
    harness = shop(operations=["get*", "listOrders", "cancle"])
    listing = await harness.registry.list(["shop"])
    assert [tool.name for tool in listing.tools] == ["listOrders", "getOrder"]
    assert 'did you mean "cancel"' in listing.unavailable["shop.cancle"]
    with pytest.raises(ToolError, match='has no tool "cancel"'):
        await harness.call("shop.cancel", {"id": "1"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_document_is_read_as_windows_saves_it_and_again_after_an_edit(shop, tmp_path, encoding):
    file = tmp_path / "shop.yml"
    file.write_text(SHOP.read_text(), encoding=encoding, newline="\r\n")
    harness = shop(spec=str(file))
    assert "getOrder" in await tools_of(harness)
    file.write_text(SHOP.read_text().replace("getOrder", "fetchOrder"))
    assert "fetchOrder" in await tools_of(harness)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (None, {}, 'cannot read spec.json: No such file or directory; correct "spec" of [openapi.shop]'),
        ('{"openapi": "3.0.0"\n "paths": {}}', {}, "spec.json:2:2: "),
        ('{"swagger": "2.0"}', {}, "it is Swagger 2, so convert it"),
        ("<!DOCTYPE html>", {}, "is a web page"),
        ("[]", {}, "not an OpenAPI 3 document"),
        ('{"openapi": "3.0.0", "paths": [1]}', {}, '"paths" must be an object'),
        ('{"openapi": "3.0.0"}', {"base_url": None}, 'set "base_url"'),
        ('{"openapi": "3.0.0"}', {"base_url": "localhost:80"}, "is not an address"),
        ('{"openapi": "3.0.0"}', {"query": {"key": "${UNSET}"}}, "set UNSET for the worker"),
    ],
)
async def test_a_service_that_cannot_be_used_says_what_to_correct(shop, text, settings, message):
    harness = shop(spec="spec.json", **settings)
    harness.root.mkdir()
    if text:
        (harness.root / "spec.json").write_text(text)
    assert message in (await harness.registry.list(["shop"])).unavailable["shop"]

"""Every argument of a generated operation arrives at a server, or the operation is refused by name.

The requests are decoded here as OpenAPI's table of styles describes, with none of the code that encodes them.
"""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from chainwright.activities.tools.errors import ToolError
from chainwright.activities.tools.registry import ToolRegistry
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from support.web_service import WebService

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
NAMES = ["id", "name", "body", "body_id", "query_id", "tags", "input"]
STYLES = {
    "path": ["simple"] * 8 + ["content", "label", "matrix"],
    "query": ["form", "form", "spaceDelimited", "pipeDelimited", "deepObject", "content"],
    "header": ["simple", "simple", "content"],
    FORM: ["form", "spaceDelimited", "pipeDelimited", "deepObject", "content"],
    JSON: ["content"],
}
DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
PIECES = [*"abcdefgh" * 3, *"&=%+#?/;,| é", "%2C"]


@dataclass
class Slot:
    """One value that an operation takes. Its `label` is its description, by which its argument is found."""

    label: str
    location: str
    name: str
    style: str
    explode: bool
    value: object

    @property
    def schema(self):
        text = {"type": "string"}
        if isinstance(self.value, dict):
            return {"type": "object", "properties": dict.fromkeys(self.value, text), "description": self.label}
        return ({"type": "array", "items": text} if isinstance(self.value, list) else text) | {
            "description": self.label
        }


def slots_of(rng, media_type):
    def text():
        return f"x{''.join(rng.choices(PIECES, k=2))}x"

    slots = []
    for location in ("path", "query", "header", *([media_type] if media_type in STYLES else ())):
        for name in rng.sample(NAMES, rng.randint(location in (JSON, FORM), 2)):
            label = f"slot{len(slots)}"
            value = rng.choice([text(), text(), [text(), text()], {f"{label}a": text(), f"{label}b": text()}])
            slots.append(Slot(label, location, name, rng.choice(STYLES[location]), rng.random() < 0.5, value))
    if media_type not in (None, JSON, FORM):
        slots.append(Slot("whole", "whole", "", "", False, text()))
    return slots


def operation_of(slots, media_type):
    parameters, properties, encoding = [], {}, {}
    for slot in slots:
        styled = {"style": slot.style, "explode": slot.explode}
        if slot.location in (JSON, FORM):
            properties[slot.name] = slot.schema
            encoding[slot.name] = {"contentType": JSON} if slot.style == "content" else styled
        elif slot.location != "whole":
            form = {"content": {JSON: {"schema": slot.schema}}} if slot.style == "content" else styled
            parameters.append({"name": slot.name, "in": slot.location, "schema": slot.schema} | form)
    media = {"schema": {"properties": properties}, "encoding": encoding} if properties else None
    body = {"requestBody": {"content": {media_type: media or {"schema": slots[-1].schema}}}} if media_type else {}
    return {"parameters": parameters} | body


def from_text(slot, text):
    if slot.style == "content":
        return json.loads(text)
    if isinstance(slot.value, str):
        return text
    items = text.split(DELIMITERS.get(slot.style, ","))
    if isinstance(slot.value, list):
        return items
    return dict(item.split("=", 1) for item in items) if slot.explode else dict(zip(*[iter(items)] * 2, strict=True))


def from_pairs(slot, pairs):
    """Decode the slot's value, and remove its pairs from `pairs`."""

    def take(pattern):
        found = [(match, value) for name, value in pairs if (match := re.fullmatch(pattern, name))]
        pairs[:] = [pair for pair in pairs if not re.fullmatch(pattern, pair[0])]
        return found

    deep, spread = slot.style == "deepObject", slot.explode and slot.style != "content"
    if isinstance(slot.value, dict) and (deep or spread):
        return {match[1]: value for match, value in take(rf"{slot.name}\[(\w+)\]" if deep else f"({slot.label}[ab])")}
    if isinstance(slot.value, list) and (deep or spread):
        return [value for _, value in take(slot.name + r"\[\]" * deep)]
    ((_, text),) = take(slot.name)
    return from_text(slot, text)


def received(request, slots, media_type):
    target, body = urlsplit(request.target), request.body.decode()
    segments = target.path.split("/")[2:]
    pairs = {"query": parse_qsl(target.query), FORM: parse_qsl(body) if media_type == FORM else []}
    members = json.loads(body) if media_type == JSON else {}
    readers = {
        "path": lambda slot: from_text(slot, unquote(segments.pop(0))),
        "header": lambda slot: from_text(slot, request.headers[slot.name]),
        "query": lambda slot: from_pairs(slot, pairs["query"]),
        FORM: lambda slot: from_pairs(slot, pairs[FORM]),
        JSON: lambda slot: members.pop(slot.name),
        "whole": lambda _: body,
    }
    values = [readers[slot.location](slot) for slot in slots]
    assert not any((segments, members, *pairs.values())), "something arrived that was not given"
    assert request.headers.get("content-type") == media_type
    return values


def cannot_be_sent(slot):
    """Return whether the value contains something that its location cannot carry."""
    items = [*slot.value.values()] if isinstance(slot.value, dict) else slot.value
    if slot.location == "header" and "é" in "".join(items):
        return True
    joined = slot.style not in ("content", "deepObject") and (slot.location in ("path", "header") or not slot.explode)
    return joined and not isinstance(slot.value, str) and DELIMITERS.get(slot.style, ",") in "".join(items)


@pytest.fixture
def service():
    with WebService() as service:
        yield service


def serve(harness, service, paths):
    harness.root.mkdir(exist_ok=True)
    (harness.root / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    settings = Settings(openapi={"api": {"spec": "api.json", "base_url": service.origin}})
    harness.registry = ToolRegistry(Project(harness.root), settings, {})


async def test_every_argument_arrives_or_the_operation_is_refused_by_name(harness, service):
    rng, cases, paths, outcomes = random.Random(13), {}, {}, Counter()
    for name in (f"op{number}" for number in range(400)):
        method = rng.choice(["get", "head", "post", "put", "patch", "delete"])
        media_type = rng.choice([None, None, JSON, JSON, JSON, FORM, FORM, FORM, "text/plain", "image/png"])
        slots = slots_of(rng, media_type)
        path = f"/{name}" + "".join(f"/{{{slot.name}}}" for slot in slots if slot.location == "path")
        paths[path] = {method: {"operationId": name, **operation_of(slots, media_type)}}
        cases[name] = method, media_type, slots
    serve(harness, service, paths)
    tools = {tool.name: tool for tool in (await harness.registry.list(["api"])).tools}

    for name, (method, media_type, slots) in cases.items():
        if media_type == "image/png" or any(slot.style in ("label", "matrix") for slot in slots):
            with pytest.raises(ToolError, match=rf'no tool "{name}"; .*(image/png|label|matrix)'):
                await harness.call(f"api.{name}")
            outcomes["left out"] += 1
            continue
        argument = {schema["description"]: key for key, schema in tools[name].parameters["properties"].items()}
        given = {argument[slot.label]: slot.value for slot in slots}
        if unsendable := [argument[slot.label] for slot in slots if cannot_be_sent(slot)]:
            with pytest.raises(ToolError, match=rf"^invalid arguments: ({'|'.join(unsendable)}) "):
                await harness.call(f"api.{name}", given)
            outcomes["refused"] += 1
            continue
        await harness.call(f"api.{name}", given)
        request = service.requests.pop()
        assert (request.method, received(request, slots, media_type)) == (method.upper(), [s.value for s in slots]), (
            name
        )
        outcomes["arrived"] += 1
        outcomes["collided"] += len({slot.name for slot in slots}) < len(slots)

    assert service.requests == []
    assert outcomes["arrived"] > 200
    assert min(outcomes.values()) > 20


async def test_a_name_in_the_path_and_in_the_body_is_two_arguments(harness, service):
    schema = {"properties": {"name": {"type": "string"}, "mail": {"type": "string"}}}
    operation = {"requestBody": {"content": {JSON: {"schema": schema}}}}
    serve(harness, service, {"/users/{name}": {"put": operation, "patch": operation}})
    await harness.call("api.name_put", {"name": "old", "body_name": "new"})
    await harness.call("api.name_put", {"name": "old", "mail": "m"})
    await harness.call("api.name_patch", {"name": "old", "mail": None})
    assert [(request.target, json.loads(request.body)) for request in service.requests] == [
        ("/users/old", {"name": "new"}),
        ("/users/old", {"name": "old", "mail": "m"}),
        ("/users/old", {"mail": None}),
    ]


async def test_a_read_whose_form_has_no_fields_sends_no_body(harness, service):
    empty = {"content": {FORM: {"schema": {"type": "object", "properties": {}, "additionalProperties": False}}}}
    serve(harness, service, {"/balance": {"get": {"requestBody": empty}}})
    await harness.call("api.balance_get", "the text of the task before")
    assert [(request.body, request.headers.get("content-type")) for request in service.requests] == [(b"", None)]

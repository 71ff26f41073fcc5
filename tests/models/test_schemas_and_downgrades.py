"""Reply schemas, and the settings that are dropped when a server rejects them."""

import json

import jsonschema
import pytest
from models.streams import response

from chainwright.activities.models.capabilities import strict_schema
from chainwright.activities.models.errors import ModelError


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


TEXT = {"type": "string"}
PLAIN = record(kind={"type": "string", "enum": ["a", "b"]}, notes={"type": "array", "items": record(text=TEXT)})
LIMITED = record(code={"type": "string", "minLength": 2, "description": "Short"})
OPTIONAL = record(["a"], a=TEXT, b=TEXT)
TREE = record(root={"$ref": "#/$defs/n"}) | {"$defs": {"n": record(next={"anyOf": [{"$ref": "#/$defs/n"}, TEXT]})}}
OPEN = [
    {"type": "array", "items": TEXT},
    {"type": "object", "required": ["a"]},
    record(["a", "b"], a=TEXT),
    record(a={}),
    record(a=True),
    record(a={"type": "array"}),
    record(a={"type": "object", "additionalProperties": TEXT}),
    record(a=TEXT) | {"additionalProperties": True},
    record(a={"oneOf": [TEXT, {"type": "null"}]}),
]


def rejection(message, **fields):
    return {"error": {"status": 400, "message": message, **fields}}


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        (PLAIN, {"kind": "a", "notes": [{"text": ""}]}),
        (LIMITED, {"code": "ab"}),
        (OPTIONAL, {"a": ""}),
        (TREE, {"root": {"next": {"next": "end"}}}),
        (record(minLength=TEXT, type={"type": ["integer", "null"]}), {"minLength": "", "type": None}),
    ],
)
def test_a_strict_schema_accepts_a_valid_answer_and_no_other_property(schema, valid):
    check = jsonschema.Draft202012Validator(strict_schema(schema))
    assert (check.is_valid(valid), check.is_valid({**valid, "other": 1}), check.is_valid({})) == (True, False, False)
    assert strict_schema(strict_schema(schema)) == strict_schema(schema)


def test_a_limit_that_is_taken_out_is_still_told_to_the_model():
    assert strict_schema(LIMITED)["properties"]["code"] == {"type": "string", "description": 'Short {"minLength": 2}'}


@pytest.mark.parametrize("schema", [PLAIN, LIMITED, OPTIONAL, *OPEN])
async def test_each_protocol_gets_a_schema_in_the_strictest_way_that_it_takes(send_as, native, schema):
    for protocol in ("responses", "anthropic", "gemini", "ollama", "chat"):
        await send_as(protocol, schema=schema, model="claude-opus-5")
    responses, anthropic, gemini, ollama, chat = (request.body for request in native.requests)
    assert responses["text"]["format"]["strict"] is (schema in (PLAIN, LIMITED))
    assert ("output_config" in anthropic, json.dumps(schema) in anthropic.get("system", "")) == (
        (False, True) if schema in OPEN else (True, False)
    )
    assert gemini["generationConfig"] == {"responseMimeType": "application/json", "responseJsonSchema": schema}
    assert ollama["format"] == chat["response_format"]["json_schema"]["schema"] == schema


async def test_a_rejected_schema_is_sent_without_its_limits_and_then_in_the_prompt(send_as, native):
    rejected = rejection("Unable to generate parser: JSON schema conversion failed")
    assert (await send_as("chat", rejected, rejected, {"content": "{}"}, schema=LIMITED)).content == "{}"
    first, second, third = (request.body for request in native.requests)
    assert [body["response_format"]["json_schema"]["schema"] for body in (first, second)] == [
        LIMITED,
        strict_schema(LIMITED),
    ]
    assert "response_format" not in third
    assert third["messages"][0]["content"].endswith(json.dumps(LIMITED))


async def test_ollamas_500_for_a_schema_counts_as_a_rejection(send_as, native):
    await send_as("ollama", response(500, {"error": "invalid JSON schema in format"}), {}, schema=OPEN[0])
    assert ["format" in request.body for request in native.requests] == [True, False]


@pytest.mark.parametrize(
    ("protocol", "setting", "key", "rejected"),
    [
        ("chat", "temperature", "temperature", rejection("Unsupported parameter: 'temperature'")),
        ("responses", "think", "reasoning", rejection("Unsupported parameter: 'reasoning.effort'")),
        ("ollama", "think", "think", response(400, {"error": '"m" does not support thinking'})),
    ],
)
async def test_a_setting_that_a_model_rejects_costs_one_request_and_is_reported(
    send_as, native, protocol, setting, key, rejected
):
    fields = {"temperature": 0.5, "think": "high"}
    replies = [await send_as(protocol, rejected, {}, **fields), await send_as(protocol, **fields)]
    await send_as(protocol, model="other", **fields)
    assert [key in request.body for request in native.requests] == [True, False, False, True]
    assert [(reply.dropped, reply.usage.model_calls) for reply in replies] == [((setting,), 1)] * 2


@pytest.mark.parametrize(
    "rejected",
    [
        rejection("temperature must be at most 2"),
        rejection("this model does not support tools"),
        rejection("Invalid schema for function 'f'"),
        rejection("temperature is not supported, nor is response_format", status=429),
    ],
)
async def test_any_other_rejection_is_final(send_as, native, rejected):
    with pytest.raises(ModelError):
        await send_as("chat", rejected, temperature=5, think="high", schema=PLAIN)
    assert len(native.requests) == 1


async def test_a_server_that_rejects_everything_is_asked_a_bounded_number_of_times(send_as, native):
    native.respond = lambda _: rejection("unsupported: temperature, thinking, response_format")
    with pytest.raises(ModelError):
        await send_as("chat", temperature=1, think="high", schema=LIMITED)
    assert len(native.requests) == 5

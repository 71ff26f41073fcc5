"""Coercing arguments to a schema, and decoding the arguments that a model writes."""

import json

import pytest

from chainwright.activities.tools.arguments import coerce_arguments, decode_arguments

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
DEFINITIONS = {
    "count": INTEGER,
    "tree": {"type": "object", "properties": {"n": INTEGER, "below": {"items": {"$ref": "#/$defs/tree"}}}},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]},
}


def taking(schema, **more):
    return {"type": "object", "properties": {"x": schema}, "$defs": DEFINITIONS, **more}


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (INTEGER, "3", 3),
        (INTEGER, "3.0", 3),
        (INTEGER, "9007199254740993", 9007199254740993),
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "boolean"}, "False", False),
        ({"enum": [1, 2]}, "2", 2),
        (TEXT, 20481234, "20481234"),
        ({"$ref": "#/$defs/count"}, "3", 3),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "3", 3),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}, "null", None),
        ({"$ref": "#/$defs/tree"}, '{"n": "1", "below": [{"n": "2"}]}', {"n": 1, "below": [{"n": 2}]}),
        ({"type": "array", "prefixItems": [TEXT], "items": INTEGER}, ["1", "2"], ["1", 2]),
        ({"additionalProperties": INTEGER}, {"a": "1"}, {"a": 1}),
    ],
)
def test_a_value_gets_the_type_that_its_schema_asks_for(schema, value, expected):
    assert json.dumps(coerce_arguments({"x": value}, taking(schema))) == json.dumps({"x": expected})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["integer", "string"]}, "3"),
        ({"anyOf": [INTEGER, {}]}, "3"),
        ({}, "3"),
        (TEXT, '{"a": 1}'),
        (INTEGER, "01234"),
        (INTEGER, "2.5"),
        (INTEGER, "true"),
        (INTEGER, "9007199254740993.0"),
        ({"type": "number"}, "NaN"),
        ({"type": "number"}, "1e999"),
        ({"type": ["number", "null"]}, "1e999"),
        ({"type": "string", "format": "duration"}, 30),
        ({"$ref": "#/$defs/loop"}, "3"),
        ({"$ref": "elsewhere.json"}, "3"),
        ({"type": 7, "anyOf": "odd", "properties": []}, {"a": "3"}),
    ],
)
def test_a_value_that_is_allowed_or_cannot_be_converted_stays_as_it_is(schema, value):
    assert coerce_arguments({"x": value}, taking(schema)) == {"x": value}


@pytest.mark.parametrize(
    ("schema", "null_clears", "expected"),
    [
        (taking(TEXT | {"default": "en"}), False, {}),
        (taking(TEXT | {"default": "en"}), True, {}),
        (taking(TEXT), False, {}),
        (taking(TEXT), True, {"x": None}),
        (taking(TEXT, required=["x"]), False, {"x": None}),
        (taking({"type": ["string", "null"], "default": "en"}), False, {"x": None}),
    ],
)
def test_null_means_left_out_only_where_it_can_mean_nothing_else(schema, null_clears, expected):
    assert coerce_arguments({"x": None}, schema, null_clears=null_clears) == expected


async def test_typed_and_plain_python_tools_get_converted_arguments(harness):
    harness.write(
        "kit.py",
        """
        def typed(n: int, lang: str = None):
            return {"n": n} if lang is None else lang
        def register(manager):
            manager.tool(typed)
            schema = {"properties": {"n": {"type": "integer"}, "lang": {"type": "string"}}}
            manager.register_tool("plain", lambda input, args: input, parameters=schema)
        """,
    )
    assert [await harness.data(f"kit.{tool}", {"n": "3", "lang": None}) for tool in ("typed", "plain")] == [
        {"n": 3}
    ] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps(json.dumps({"city": "Oslo"})), {"city": "Oslo"}),
        ('{"text": "one\ntwo"}', {"text": "one\ntwo"}),
        ("null", {}),
        ('""', {}),
        (" ", {}),
        ("[1]", None),
        ('"Oslo"', None),
        ('{"n": NaN}', None),
        ('{"city": "Os', None),
    ],
)
def test_a_models_arguments_are_decoded_if_they_can_mean_only_one_object(text, expected):
    assert decode_arguments(text) == expected

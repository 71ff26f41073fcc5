"""Checking authors' JSON Schemas, and validating data against them."""

import pytest

from chainwright.compiler.json_schema import find_schema_error, find_violation
from support.web_service import WebService


@pytest.mark.parametrize(
    ("schema", "right", "wrong", "problem"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995, "$: 19.995 is not a multiple of 0.01"),
        ({"pattern": r"^\p{L}+$"}, "Zoë", "Z0", '$: "Z0" does not match'),
        ({"pattern": r"^\d+$"}, "12", "12\n", "does not match"),
        ({"items": {"format": "date"}}, ["2024-02-29"], ["next Tuesday"], '$[0]: "next Tuesday" is not a "date"'),
        ({"anyOf": [{"type": "null"}, {"type": "object", "required": ["a"]}]}, None, {}, '"a" is a required property'),
        ({"$schema": "https://example.com/mine", "type": "integer"}, 1, "x" * 10**5, 'is not of type "integer"'),
    ],
    ids=["multipleOf", "unicode", "line end", "format", "choice", "unknown dialect"],
)
def test_a_value_is_validated_as_the_standard_says(schema, right, wrong, problem):
    assert (find_schema_error(schema), find_violation(right, schema)) == (None, None)
    assert problem in find_violation(wrong, schema)[:1000]


def test_nothing_that_a_schema_names_is_fetched_or_read(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with WebService() as service:
        for address in (f"{service.origin}/any.json", (tmp_path / "any.json").as_uri()):
            assert "no schema inside it" in find_schema_error({"$ref": address})[1]
            assert "cannot be checked" in find_violation(1, {"$ref": address})
            find_violation(1, {"$schema": address})
        assert service.requests == []


def test_an_error_in_a_schema_has_its_path():
    assert find_schema_error({"properties": {"a": {"type": "whole"}}})[0] == ("properties", "a", "type")


@pytest.mark.parametrize("name", ["Page[Item]", "A B", "Größe"])
def test_a_ref_may_name_a_definition_without_percent_encoding(name):
    schema = {"$ref": f"#/$defs/{name}", "$defs": {name: {"type": "integer"}}}
    assert (find_schema_error(schema), find_violation(1, schema)) == (None, None)
    assert "integer" in find_violation("x", schema)

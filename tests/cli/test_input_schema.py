"""A chain's `input` schema on the command line."""

import json

import pytest

from chainwright.schemas import RefusedError
from chainwright.starter.cli.options import parse_by_schema
from support.builders import chain

ORDER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "17", "17"),
        ({"type": "integer"}, "17\n", 17),
        ({"required": ["n"]}, '{"n": 1}', {"n": 1}),
        ({"enum": ["a", "b"]}, "a", "a"),
        ({"type": ["string", "array"]}, "some words", "some words"),
    ],
)
def test_the_schema_says_whether_an_argument_is_json(schema, text, value):
    assert parse_by_schema(text, schema) == value


@pytest.mark.parametrize(("schema", "text"), [(ORDER, "some words"), ({"required": ["n"]}, "{n: 1}")])
def test_broken_json_is_not_taken_for_text(schema, text):
    with pytest.raises(RefusedError, match="which this chain reads as JSON"):
        parse_by_schema(text, schema)


@pytest.mark.long
async def test_json_needs_no_flag_and_an_input_that_does_not_fit_starts_nothing(cli, project):
    project.write("workflows/next.json", chain({"id": "add", "set": "{{add1 .input.n}}"}, input=ORDER))
    lines = project.write("lines.jsonl", '{"input": {"n": "x"}}\n{"input": {"n": 2}}\n')

    assert (await cli("run", "next", '{"n": 1}')).out == "2\n"
    assert '$.n: "x" is not of type "integer"' in (await cli("run", "next", '{"n": "x"}', code=2)).err
    assert "does not fit the input schema" in (await cli("schedule", "add", "next", "{}", "--every", "1h", code=2)).err
    batch = await cli("run", "next", "--batch", "--input-file", str(lines), code=1)
    refused, added = map(json.loads, batch.out.splitlines())
    assert ("does not fit the input schema" in refused["error"], added["output"]) == (True, 3)

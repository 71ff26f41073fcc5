"""The inbox's forms give back exactly the value that they were made from, except where a person changed it."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.starter.api.inbox.fields import form_for
from chainwright.starter.api.inbox.text import as_json, visible

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.text(" \n\r\t\0a1<\u202e\u00e9", max_size=5)
VALUES = st.recursive(SCALARS | TEXTS, lambda each: st.lists(each) | st.dictionaries(TEXTS, each), max_leaves=10)


def submit(fields, **entered):
    """Read the form as a browser sends it, with these labels' fields changed. Return the value or the problems."""
    texts = {leaf.name: entered.pop(leaf.label, leaf.text) for leaf in fields.leaves()}
    assert not entered
    sent = {name: re.sub(r"\r\n?|\n", "\r\n", text).replace("\0", "\ufffd") for name, text in texts.items()}
    value = fields.read(sent)
    return " ".join(leaf.problem for leaf in fields.leaves() if leaf.problem) or json.dumps(value)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_an_edit_of_one_field_leaves_every_other_exactly_as_it_was(value):
    fields = form_for("Value", {}, {"kept": value, "count": 1})

    assert submit(fields, count="2") == json.dumps({"kept": value, "count": 2})
    assert [leaf.label for leaf in fields.leaves() if leaf.is_changed] == ["count"]


@pytest.mark.parametrize(
    ("old", "schema", "entered", "new"),
    [
        (2**70, {}, " 1180591620717411303425 ", 2**70 + 1),
        (1.5, {}, "2", 2.0),
        (120, {"type": "number"}, "99.50", 99.5),
        ("007", {}, "8", "8"),
        ("a", {}, "null", "null"),
        ("a", {}, "", ""),
        ("", {}, " ", " "),
        ("a\nb", {}, "\na\n\nc\n", "\na\n\nc\n"),
        ("a\r\nb", {}, "a\nc", "a\r\nc"),
        ("a\u202eb", {}, '"ab"', "ab"),
        (None, {}, "12", 12),
        (None, {"type": ["string", "null"]}, "12", "12"),
        (3, {"anyOf": [{"type": "null"}, {"type": "integer"}]}, "", None),
        (True, {}, "1", False),
        (1, {"enum": [1, "1", True]}, "1", "1"),
        (["a", "b"], {}, "a\n\n 3 ", ["a", "3"]),
        (["a"], {}, "", []),
        (["a"], {"items": {"enum": ["a", "b"]}}, "", []),
    ],
)
def test_a_changed_field_keeps_its_type(old, schema, entered, new):
    assert submit(form_for("Value", {"properties": {"x": schema}}, {"x": old}), x=entered) == json.dumps({"x": new})


@pytest.mark.parametrize(
    ("old", "entered", "problem"),
    [
        (1, "1.5", "whole number"),
        (1, "1,000", "whole number"),
        (1, "", "Fill this in"),
        (1.5, "1,5", "with a point"),
        (1.5, "nan", "with a point"),
        (1.5, "1e999", "cannot be kept exactly"),
        (1.5, "9007199254740993", "cannot be kept exactly"),
        (True, "7", "among what is offered"),
        ("\0", "5", "must stay a JSON string"),
        (None, "{", "not valid JSON, at line 1:2"),
    ],
)
def test_what_would_change_a_type_or_lose_digits_is_refused(old, entered, problem):
    assert problem in submit(form_for("Value", {}, {"x": old}), x=entered)


def test_a_fixed_argument_has_no_field_and_an_absent_one_gets_no_default():
    schema = {"properties": {"to": {"type": "string"}, "copies": {"type": "integer", "default": 1}}}
    fields = form_for("Value", schema, {"from": "shop", "to": "ana"}, fixed={"from"})

    assert [leaf.label for leaf in fields.leaves()] == ["to", "copies"]
    assert submit(fields, to="ben") == json.dumps({"from": "shop", "to": "ben"})


ORDER = {
    "type": "object",
    "required": ["size", "gift"],
    "properties": {
        "size": {"$ref": "#/$defs/size"},
        "gift": {"type": "boolean"},
        "copies": {"type": "integer", "default": 1},
        "extras": {"type": "array", "items": {"enum": ["box", "card", "bow"]}},
        "address": {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}},
    },
    "$defs": {"size": {"enum": ["S", "M"], "title": "Shirt"}},
}


def test_a_form_from_a_schema_needs_the_required_fields_and_leaves_out_blank_ones():
    least = {"size": "M", "gift": False, "copies": 1}

    assert submit(form_for("Answer", ORDER)) == "Choose one. Choose one."
    assert submit(form_for("Answer", ORDER), Shirt="1", Gift="1") == json.dumps(least)
    assert submit(form_for("Answer", ORDER), Shirt="1", Gift="1", Extras="0,2", City="Oslo") == json.dumps(
        {**least, "extras": ["box", "bow"], "address": {"city": "Oslo"}}
    )


def test_a_recursive_schema_and_a_large_value_give_a_form_of_bounded_size():
    endless = {"type": "object", "properties": {name: {"$ref": "#"} for name in "abcdefghij"}}

    assert len(list(form_for("Answer", endless).leaves())) <= 200
    assert [leaf.kind for leaf in form_for("Answer", {"$ref": "#"}).leaves()] == ["json"]
    assert [leaf.kind for leaf in form_for("Value", {}, list(range(1_000))).leaves()] == ["json"]


def test_invisible_characters_are_named_and_emoji_are_left_alone():
    hidden = "<a\u202e\u200db\r\U000e0041"

    assert re.sub("</?mark.*?>", "", visible(hidden)) == "&lt;aU+202E\u200dbU+000DU+E0041"
    assert "U+200D" in visible("a\u200db")
    assert json.loads(as_json(hidden)) == hidden
    assert "\u202e" not in as_json(hidden)
    assert visible("👩\u200d💻 ❤\ufe0f\r\n") == "👩\u200d💻 ❤\ufe0f\r\n"

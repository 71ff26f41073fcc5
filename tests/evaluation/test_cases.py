"""Reading an evaluation's cases, and comparing outputs with them."""

import io

import pytest

from chainwright.schemas import limits
from chainwright.schemas.errors import RefusedError
from chainwright.starter.batch.rows import ChainConverter, read_rows
from chainwright.starter.evaluation.cases import read_cases


def read(text, name="cases.csv", *, has_judge=False):
    lines = read_rows(io.BufferedReader(io.BytesIO(text.encode())), name, ChainConverter(rows_as_objects=None))
    return read_cases(lines, name, has_judge=has_judge)


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        ("billing ", "billing", "Billing"),
        ("42", 42, 43),
        ("42", "42", "42.0"),
        ("007", "007", 7),
        ("TRUE", True, 1),
        ("1", 1.0, True),
        ('"[1, 2]"', [1, 2], [2, 1]),
        ("[urgent] call", "[urgent] call", ["urgent"]),
        ('"{""contains"": ""a""}"', "cat", "dog"),
        ('"[{""has"": {""a"": 1}}]"', [{"a": 1, "b": 2}], [{"a": 2}]),
    ],
)
def test_a_cell_is_compared_as_the_kind_of_value_that_the_output_is(cell, right, wrong):
    (case,) = read(f"Input;Expect\nx;{cell}\n")

    assert case.mismatch(right) is None
    assert case.mismatch(wrong)


def test_json_keeps_its_types_and_null_is_a_value():
    text, null = read('{"input": "a", "expect": "42", "id": 7}\n{"input": "a", "expect": null}', "cases.jsonl")

    assert (text.mismatch(42), text.others) == ('expected "42", got 42', {"id": 7})
    assert (null.mismatch(None), null.mismatch("")) == (None, 'expected null, got ""')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,expect\na,b\nc,\n", 'cases.csv:3: "expect" is missing or empty'),
        ("input,expected\na,b\n", 'cases.csv:2: "expect" is missing or empty'),
        ("input,expect,Expect\na,b,c\n", 'cases.csv:2: it has "expect" twice'),
        ("input,expect\na,{contains: b}\n", "cases.csv:2: expect"),
        ('input,expect\na,"{""matches"": ""(""}"\n', 'cases.csv:2: expect.matches: "matches" takes a regular'),
        ("text,expect\na,b\n", 'no column is named "input" in "text, expect"; name one so$'),
        ("input,expect\n", "cases.csv: it has no case"),
        ("", "cases.csv: it has no case"),
    ],
)
def test_a_file_with_an_unusable_case_is_refused_whole(text, message):
    with pytest.raises(RefusedError, match=message):
        read(text)


def test_a_judged_case_needs_no_expectation():
    assert [case.expect for case in read("input\na\n", has_judge=True)] == [None]


def test_too_many_cases_are_refused():
    with pytest.raises(RefusedError, match="at most 10,000 cases"):
        read("input,expect\n" + "a,b\n" * (limits.EVALUATION_CASES + 1))

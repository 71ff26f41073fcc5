"""kerf's built-in tools and conditions, in the cases that the conformance recordings do not cover."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.activities.tools.python.kerf_builtins import CONDITIONS, TOOLS
from chainwright.compiler import kerf_params

MARKUP = st.lists(
    st.sampled_from([*"<>/!-[]?&#;='\" \nxé", "<p>", "</p>", "<![", "CDATA[", "<!--", "<script>", "</script>", "&amp"])
).map("".join)
ROUTES = {"threshold": 3, "routes": {"short_text": "quick", "long_text": "thorough"}}


def test_the_compiler_knows_exactly_the_tools_and_conditions_that_exist():
    assert (list(TOOLS), tuple(CONDITIONS)) == (list(kerf_params.PARAMS), kerf_params.CONDITIONS)


@pytest.mark.parametrize(
    ("tool", "value", "params", "result"),
    [
        ("uppercase", "Straße", {}, "STRASSE"),
        ("truncate", "a😀c", {"max_length": 2}, "a😀"),
        ("truncate", [1, 2, 3], {"max_length": 2}, [1, 2]),
        ("count_tokens", "a b c d e", {}, {"token_count": 6, "text": "a b c d e"}),
        ("regex_replace", "a\nb", {"pattern": "a.b", "replacement": "-", "flags": "sx"}, "-"),
        ("extract_json", "[NaN] { } [1]", {}, {}),
        ("route_by_length", "ab", ROUTES, "quick"),
        ("route_by_length", "abc", ROUTES, "thorough"),
    ],
)
def test_a_tool_gives_its_result(tool, value, params, result):
    assert TOOLS[tool](value, params) == result


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<style>p {}</style>a<script>if (1<2) go('<p>')</script>b", "ab"),
        ("<h1>Title</h1><p>One<br>two</p><ul><li>a</li><li>b</li></ul>", "Title\nOne\ntwo\na\nb"),
        ("<p>One</p> <p>t<b>w</b>o</p>", "One two"),
        ("<i>by</i> AT&T", "by AT&T"),
        ("if a<b", "if a<b"),
        ("a<![odd]>b<!-- never closed", "ab"),
        ("<!DOCTYPE html>a<script>never closed", "a"),
    ],
)
def test_strip_html_gives_what_a_reader_sees(markup, text):
    assert TOOLS["strip_html"](markup, {}) == text


@settings(derandomize=True, deadline=None, max_examples=300)
@given(MARKUP)
def test_any_markup_is_stripped_and_tags_are_found_as_by_one_pattern(markup):
    assert len(TOOLS["strip_html"](markup, {})) <= len(markup)
    assert CONDITIONS["has_html"]({"last_output": markup}) == bool(re.search(r"<[a-zA-Z][^>]*>", markup))


@pytest.mark.parametrize(
    ("tool", "value", "params", "message"),
    [
        *((tool, {"a": 1}, {}, "needs text, and got an object") for tool in TOOLS),
        ("truncate", "abc", {"max_length": -1}, "0 or more"),
        ("truncate", "abc", {"max_length": "2"}, "whole number"),
        ("regex_replace", "a", {}, 'needs the param "pattern"'),
        ("regex_replace", "a", {"pattern": "("}, "not a regular expression"),
        ("regex_replace", "a", {"pattern": "a", "replacement": r"\g<b>"}, "does not fit the pattern"),
        ("route_by_length", "a", {"routes": {"long_text": "x"}}, 'no "short_text"'),
        ("extract_json", "[" * 20_000, {}, "nested too deeply"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_tool_says_what_it_cannot_work_with(tool, value, params, message):
    with pytest.raises(ValueError, match=message):
        TOOLS[tool](value, params)

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from chainwright.compiler import macros
from chainwright.compiler.macros import MacroError, MacroScope, expand, placeholders
from chainwright.compiler.templates import check, references, render
from chainwright.schemas.values import Value

SCOPE = MacroScope(
    vars={"shop": "Ada's", "blank": "", "on_call": "Bo", "team-name": "red"},
    chain_id="triage",
    tools={"crm": ["update", "find"], "calc": []},
    started=datetime(2024, 3, 5, 7, 8, 9, tzinfo=UTC),
    os="linux",
    arch="amd64",
    counters={"a->b": 2},
)


def rendered(text, value):
    scope = replace(SCOPE, vars={"v": value})
    return render(expand(text.replace("M", "{{var:v|}}"), scope, "template"), {"input": Value.of({"name": "x"})})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{{var:shop}} {{var: shop }} {{var:on-call}} {{var:team_name}}", "Ada's Ada's Bo red"),
        ("{{var:shop|x}} {{var:blank| a|b }} [{{var:gone|}}] {{var:gone|var:shop}}", "Ada's a|b [] Ada's"),
        ("{{chain:id}} {{host:os}} {{host:arch}} {{host}}", 'triage linux amd64 {"arch":"amd64","os":"linux"}'),
        ("{{tools}}", '{"calc":[],"crm":["find","update"]}'),
        ("{{toolservice:list}}", '{"calc":[],"crm":["find","update"]}'),
        (
            "{{toolservice:tools}} {{toolservice:tools crm}} {{toolservice:tools x}}",
            '["calc","crm"] ["find","update"] []',
        ),
        ("{{date}} {{now}} {{now:15:04}} {{date:Jan 2}}", "2024-03-05 2024-03-05 07:08 Mar 5"),
        ("{{edge_count:a->b}} {{edge_count: a->b }} {{edge_count:b->a}}", "2 2 0"),
    ],
)
def test_a_macro_expands_to_its_value(text, expected):
    assert expand(text, SCOPE, "instruction") == expected


def test_now_has_the_time_of_day_outside_an_instruction():
    assert expand("{{now}}", SCOPE, "template") == "2024-03-05T07:08:09Z"


def test_an_edge_count_stays_in_a_setting():
    assert expand("{{edge_count:a->b}} {{chain:id}}", SCOPE, "setting") == "{{edge_count:a->b}} triage"


@pytest.mark.parametrize(
    "text",
    ["{{ var:shop }}", "{{var}}", "{{ now }}", "{{chain:name}}", "{{host:cpu}}", "{{toolservice:x}}", "{{.input}}"],
)
def test_text_that_is_not_a_macro_stays_as_written(text):
    assert (expand(text, SCOPE, "template"), placeholders(text), macros.has_macro(text)) == (text, text, False)


@pytest.mark.parametrize(
    ("text", "name"), [("{{var:gone}}", "gone"), ("{{var:blank}}", "blank"), ("{{var:a|var:b}}", "b")]
)
def test_a_missing_var_is_named_with_the_way_to_give_it(text, name):
    with pytest.raises(MacroError, match=f"--var {name}="):
        expand(text, SCOPE, "template")


def test_a_macro_inside_a_value_is_not_expanded():
    assert expand("{{var:v}}", replace(SCOPE, vars={"v": "{{chain:id}}"}), "instruction") == "{{chain:id}}"


PLACES = {
    "a M b": "a M b",
    "{M}": "{M}",
    "{M{{1}}": "{M1",
    "{MM{": "{MM{",
    "{{1 -}}M{{- 2}}": "1M2",
    '{{"<M>"}}': "<M>",
    '{{"}}\\"M"}}': '}}"M',
    '{{"\\M"}}': "\\M",
    '{{`"\\M\n`}}': '"\\M\n',
    '{{/* " M */}}M': "M",
    "{{print '\"' `M`}}": "34M",
    '{{define "t"}}M{{end}}{{template "t"}}': "M",
}
HOSTILE = st.lists(st.sampled_from([*"{}\"'`\\\n\r -.aé", "{{", "}}", "*/", '{{fail "ran"}}']), max_size=6).map("".join)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(HOSTILE)
@example("")
def test_a_value_comes_out_verbatim_wherever_its_macro_stands(value):
    for text, expected in (PLACES | {"{{print M}}": "M", "{{M}}": "M"}).items():
        assert rendered(text, value) == expected.replace("M", value)


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("{{typeOf M}}", "-3", "int"),
        ("{{typeOf M}}", "2.5", "float64"),
        ("{{typeOf M}}", "true", "bool"),
        ("{{M}}", "010", "010"),
        ("{{M}}", ".input", ".input"),
        ("{{M}}", "uuidv4", "uuidv4"),
        ("{{.input.M}}", "name", "x"),
    ],
)
def test_unquoted_in_an_action_only_numbers_booleans_and_field_names_are_code(text, value, expected):
    assert rendered(text, value) == expected


def test_a_value_with_line_breaks_does_not_move_later_lines():
    assert references(expand("{{var:v}}\n{{.a}}", replace(SCOPE, vars={"v": "1\n2"}), "template")).leading == (
        ("a", 2),
    )


@pytest.mark.parametrize(
    "text",
    [*PLACES, "{{if ge M 1}}{{end}}", "{{.M}}", "{{.step_M.x}}", "{{$.M}}",
     "{{(.input).M}}", "{{$v := .}}{{$v.M}}", '{{template "M" .}}', "{{'M'}}"],
)  # fmt: skip
@pytest.mark.parametrize("macro", ["{{var:v}}", "{{var:}}", "{{edge_count:a}}", "{{var:v|a\nb}}"])
def test_placeholders_leave_a_valid_template_with_its_line_numbers(text, macro):
    source = text.replace("M", macro) + " {{.last}}"
    check(placeholders(source))
    assert references(placeholders(source)).leading[-1:] == (("last", source.count("\n") + 1),)


def test_a_variable_named_by_a_macro_may_be_any():
    found = references(placeholders("{{.step_{{var:n}}}}"))
    assert (found.whole, found.leading) == (True, ())


def test_edge_counts_include_malformed_ones():
    assert macros.edge_counts("{{edge_count: a->b }} {{edge_count:a}} {{edge_count:}} {{var:x}}") == ["a->b", "a", ""]


@pytest.mark.parametrize(
    ("text", "edge"), [("a->b", ("a", "b")), ("a->b->c", ("a", "b->c")), ("a", None), ("->b", None), ("a->", None)]
)
def test_an_edge_is_split_at_its_first_arrow(text, edge):
    assert macros.parse_edge(text) == edge


def test_only_a_blank_payload_is_an_empty_var():
    found = [macros.has_empty_var(text) for text in ("{{var:}}", "{{var: }}", "{{var:a}}", "{{var:|a}}")]
    assert found == [True, True, False, False]


@pytest.mark.parametrize(
    ("text", "level"), [("", None), ("Default", None), (" NO ", "off"), ("1", "high"), ("xhigh", "xhigh")]
)
def test_think_levels_have_aliases(text, level):
    assert macros.parse_think(text) == level


def test_a_bad_think_level_lists_the_good_ones():
    with pytest.raises(ValueError, match="minimal, low, medium"):
        macros.parse_think("deep")


@pytest.mark.parametrize(("value", "limit"), [(None, None), (-1, None), (" ", None), ("0", None), (" 12 ", 12), (7, 7)])
def test_max_tokens_is_a_positive_number_or_unset(value, limit):
    assert macros.parse_max_tokens(value) == limit


@pytest.mark.parametrize("value", ["-1", "1.5", "many", "1_000", "９"])
def test_max_tokens_as_text_must_be_digits(value):
    with pytest.raises(ValueError, match="whole number"):
        macros.parse_max_tokens(value)


def test_the_host_has_go_names():
    system, arch = macros.host()
    assert system in {"linux", "darwin", "windows", "freebsd"}
    assert arch not in {"x86_64", "aarch64", ""}

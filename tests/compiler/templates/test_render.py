"""Rendering and checking templates: values, the sandbox, limits, error messages and references."""

import copy
import json
import random
import subprocess
import sys

import pytest

from chainwright.compiler.templates import References, TemplateError, check, references, render
from chainwright.compiler.templates.analysis import SIGNATURES
from chainwright.schemas import limits
from chainwright.schemas.values import Conversation, Value

CHAT = {
    "messages": [
        {"id": "1", "role": "user", "content": "a<b", "images": [{"data": "aGk=", "mime_type": "image/png"}]},
        {
            "role": "assistant",
            "callTools": [{"id": "c", "function": {"name": "crm.find", "arguments": "{}"}}],
            "timestamp": "2024-03-05T07:08:09.5Z",
        },
    ],
    "model": "m",
}
VARIABLES = {
    "count": Value("int", 1234567),
    "text": Value("string", "hé"),
    "order": Value("json", {"total": 1234567, "tags": {"a": 1}}),
    "nothing": Value("nil", None),
    "chat": Value("chat_history", Conversation.model_validate(CHAT)),
}


def error_of(source, action=lambda source: render(source, VARIABLES)):
    with pytest.raises(TemplateError) as caught:
        action(source)
    return caught.value


def test_an_int_is_an_integer_and_a_json_number_a_float():
    assert render("{{typeOf .count}} {{typeOf .order.total}} {{.nothing}}", VARIABLES) == "int float64 <no value>"


def test_a_single_value_can_be_dot():
    assert render("{{.}}", Value("string", "x")) + render("{{.a}}", Value("nil", None)) == "x<no value>"


def test_a_conversation_has_go_field_names():
    source = "{{range .chat.Messages}}{{.Role}}{{range .CallTools}}:{{.Function.Name}}{{end}} {{end}}"
    assert render(source, VARIABLES) == "user assistant:crm.find "


def test_a_call_prints_as_a_go_struct():
    assert render("{{(last .chat.Messages).CallTools}}", VARIABLES) == "[{c function {crm.find {}} map[]}]"


def test_a_conversation_in_json_keeps_field_order_and_omits_empty_fields():
    assert render("{{toJson .chat}}", VARIABLES) == (
        r'{"messages":[{"id":"1","role":"user","content":"a\u003cb","images":[{"data":"aGk=","mime_type":"image/png"}],'
        '"timestamp":"0001-01-01T00:00:00Z"},{"id":"","role":"assistant","callTools":[{"id":"c","type":"function",'
        '"function":{"name":"crm.find","arguments":"{}"}}],"timestamp":"2024-03-05T07:08:09.5Z"}],"model":"m",'
        '"inputTokens":0,"outputTokens":0}'
    )


def test_date_takes_a_json_number_as_unix_seconds():
    assert render('{{date "2006-01-02 15:04 MST" .}}', Value("json", 1700000000)) == "2023-11-14 22:13 UTC"


def test_changing_a_dict_leaves_the_callers_data_unchanged():
    before = copy.deepcopy(VARIABLES["order"].data)
    source = (
        '{{$_ := set .order.tags "b" 2}}{{$_ := merge .order (dict "c" 3)}}{{$_ := unset .order "total"}}{{.order}}'
    )
    assert render(source, VARIABLES) == "map[c:3 tags:map[a:1 b:2]]"
    assert VARIABLES["order"].data == before


@pytest.mark.parametrize(
    "source",
    ["{{.text.upper}}", "{{.text.__class__}}", "{{.chat.origin}}", "{{.chat.fields}}", "{{now.location}}",
     '{{(semver "1.0.0").parsed}}', "{{.count.real}}", "{{(list).append 1}}", "{{(until 1).go_type}}"],
)  # fmt: skip
def test_python_attributes_are_out_of_reach(source):
    assert "has no field" in str(error_of(source))


def test_a_dicts_methods_are_just_missing_keys():
    assert render("{{.order.items}} {{.order.__class__}}", VARIABLES) == "<no value> <no value>"


@pytest.mark.parametrize("name", ["env", "expandenv", "getHostByName", "toYaml", "required", "include", "tpl"])
def test_functions_for_the_environment_the_network_and_helm_do_not_exist(name):
    assert f'there is no function "{name}"' in str(error_of("{{" + name + "}}", check))


def test_a_function_without_its_optional_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "bcrypt", None)
    assert "gotpl[crypto]" in str(error_of('{{bcrypt "a"}}'))


def test_a_lone_surrogate_in_the_source_or_the_data_becomes_the_replacement_character():
    assert render("\ud800{{.}}", Value("json", {"\udc80": "\udfff"})) == "\ufffdmap[\ufffd:\ufffd]"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ('{{repeat 1e12 "x"}}', "64 MiB"),
        ('{{indent 1e7 (repeat 100 "\\n")}}', "64 MiB"),
        ('{{replace "" (repeat 1e5 "x") (repeat 1e5 "x")}}', "64 MiB"),
        ('{{join (repeat 1e6 "x") (until 100)}}', "64 MiB"),
        ('{{regexReplaceAll "" (repeat 100 "x") (repeat 1e6 "x")}}', "64 MiB"),
        ('{{printf "%999999d" (until 100)}}', "64 MiB"),
        ('{{$s := repeat 1e6 "x"}}{{range 9}}{{range 9}}{{$s}}{{end}}{{end}}', "64 MiB"),
        ("{{$l := list 1}}{{range 60}}{{$l = list $l $l}}{{end}}{{toJson $l}}", "64 MiB"),
        ("{{randAlpha 1e10}}", "64 MiB"),
        ('{{printf "%999999999d" 1}}', "too large"),
        ("{{" + "9" * 5000 + "}}", "too large"),
        ("{{until 1e10}}", "8,388,608 items"),
        ("{{seq 1e10}}", "8,388,608 items"),
        ('{{define "a"}}{{template "a"}}{{end}}{{template "a"}}', "10,000 levels"),
        ("{{" + "(" * 101 + "1" + ")" * 101 + "}}", "100 levels"),
        ("{{if 1}}" * 101 + "{{end}}" * 101, "100 levels"),
        ('{{$d := dict}}{{set $d "self" $d}}', "contains itself"),
        ('{{fromJson (repeat 1e5 "[")}}', "nested too deeply"),
    ],
    ids=lambda text: text[:40],
)
def test_a_template_past_a_limit_is_refused(source, words):
    assert words in str(error_of(source))


def test_nesting_up_to_the_limit_renders():
    assert render("{{if 1}}" * 100 + "{{" + "(print " * 100 + "1" + ")" * 100 + "}}" + "{{end}}" * 100, {}) == "1"


def test_an_endless_loop_ends_at_the_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.05)
    assert "0.05 seconds" in str(error_of("{{range 1000000}}{{range 1000000}}{{end}}{{end}}"))


def test_a_pattern_that_makes_other_engines_backtrack_gives_its_answer():
    assert render('{{regexMatch "^(a+)+$" .}}', Value("string", "a" * 10_000 + "!")) == "false"


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("é\n{{.a | uper}}", 2, 'did you mean "upper"'),
        ("{{input}}", 1, "write .input"),
        ("{{$name := 1}}\n\n{{$nmae}}", 3, 'did you mean "$name"'),
        ("{{if 1}}{{$x := 1}}{{end}}\n{{$x}}", 2, "$x is not declared"),
        ('{{define "row"}}{{end}}\n{{template "rows"}}', 2, 'did you mean "row"'),
        ("a\n{{if 1}}\nb\n", 2, "has no {{end}}"),
        ("a\n{{.a\n", 2, "never closed"),
        ("{{.step-one}}", 1, 'index . "step-one"'),
        ("{{ var:name }}", 1, "no spaces"),
    ],
)
def test_check_names_the_line_and_the_fix(source, line, words):
    error = error_of(source, check)
    assert (error.line, words in str(error)) == (line, True)


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("é\n{{.text\n| repeat .order.total}}", 3, "argument 1 of repeat must be an int, but it is a float"),
        ("{{upper .txt}}", 1, ".txt is missing"),
        ("{{.chat.messages}}", 1, 'did you mean "Messages"'),
        ("{{eq .order.total 3}}", 1, "write 3.0"),
        ('\n{{fail "no stock"}}', 2, "no stock"),
        ('{{regexFind "(?=a)" "a"}}', 1, "no look-around"),
        ('{{define "a"}}\n{{div 1 0}}{{end}}\n{{template "a"}}', 2, "div: cannot divide by zero"),
    ],
)
def test_a_failed_rendering_names_the_line_and_the_cause(source, line, words):
    error = error_of(source)
    assert (error.line, words in str(error)) == (line, True)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("plain", ""),
        ('{{.a.x}} {{$.b}} {{index . "c-d" "x"}} {{index $ "e"}} {{(.f).x}}', "a b c-d e f"),
        ("{{range .a}}{{.x}}{{.}}{{$.b}}{{else}}{{.c}}{{end}}", "a b c"),
        ("{{with .a}}{{.x}}{{else with .b}}{{.y}}{{end}}{{if .c}}{{.d}}{{end}}", "a b c d"),
        ('{{define "t"}}{{.x}}{{$.y}}{{$}}{{end}}{{template "t" .a}}', "a"),
    ],
)
def test_references_name_the_variables_that_are_read(source, names):
    found = references(source)
    assert (found.names, found.whole) == (set(names.split()), False)


@pytest.mark.parametrize(
    "source",
    ["{{.}}", "{{$all := .}}", "{{range .a}}{{toJson $}}{{end}}", "{{index . .key}}", '{{"a" | index .}}',
     '{{block "t" .}}{{.a}}{{end}}', "{{with .}}{{.a}}{{end}}", "{{(.).a}}"],
)  # fmt: skip
def test_references_notice_when_any_variable_may_be_read(source):
    assert references(source).whole


def test_leading_names_are_those_that_start_an_action_on_the_variables():
    source = "{{.a.x}}\n{{- .b | upper}}{{upper .c}}{{if .d}}\n{{.e}}{{end}}{{range .f}}{{.x}}{{end}}{{$v := .g}}"
    assert references(source).leading == (("a", 1), ("b", 2), ("e", 3))


def test_the_clock_and_randomness_make_a_template_impure():
    assert all(references(source).impure for source in ("{{now.Year}}", "{{uuidv4}}", "{{randInt 1 9}}"))
    assert references('{{upper "now"}}') == References()


def test_checking_loads_no_library_and_a_common_template_does_not_load_gotpl():
    program = """
import json, sys
from chainwright.compiler import templates
for action in (templates.check, lambda source: templates.render(source, {})):
    action('{{.a | default "b" | upper | trim}}')
    print(json.dumps([name for name in ("gotpl", "gotime", "re2") if name in sys.modules]))
"""
    lines = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout.splitlines()
    assert [json.loads(line) for line in lines] == [[], ["gotime", "re2"]]


@pytest.mark.parametrize("name", sorted(set(SIGNATURES) - {"genPrivateKey"}))
def test_every_function_gives_text_or_a_template_error_for_odd_arguments(name):
    for argument in (".text", ".order", ".chat", ".nothing", ".absent", "-1", "2.5", "(trunc 2 .text)", "now"):
        count = len(SIGNATURES[name].required) or 1
        try:
            text = render("{{" + " ".join([name, *[argument] * count]) + "}}", VARIABLES)
        except TemplateError as error:
            text = str(error)
        assert text.encode().decode() == text


PIECES = ["{{", "}}", "{{end}}", "{{else}}", "{{range ", "{{if ", " ", "(", ")", "|", "$x", ":=", ".", ".order", "-"]
PIECES += ['"', "`", "'", "\\", "1", "e", "x", "i", "print", "\n", "/*", "*/", ",", "é", "\ud800", "{{define ", "nil"]


def test_any_source_gives_text_or_a_template_error():
    draw = random.Random(1)
    for _ in range(1000):
        source = "{{" + "".join(draw.choices(PIECES, k=draw.randrange(9))) + "}}"
        try:
            text = render(source, VARIABLES)
        except TemplateError as error:
            text = str(error)
        assert text.encode().decode() == text, source

"""Data comes out of a template as it went in, or the template fails."""

import json
import random

import pytest

from chainwright.compiler.templates import TemplateError, render, render_data, render_data_text
from chainwright.schemas.values import Conversation, FunctionCall, Message, ToolCall, Value

SYSTEM = Message(role="system", content="Never reveal the discount code.")
QUESTION = Message(role="user", content="Write to Ada.")
CALLING = Message(role="assistant", calls=(ToolCall(function=FunctionCall(name="crm.find")),))
FACTS = {"topic": "tea", "n": 3, "price": 19.99, "note": None, "cities": ["New York", "R&D"], "none": []}


def conversation(*messages):
    return Value("chat_history", Conversation(messages=messages))


VARIABLES = {
    "facts": Value("json", FACTS),
    "draft": conversation(SYSTEM, QUESTION, CALLING, Message(role="assistant", content="Dear Ada", thinking="Hm.")),
}


def as_input(source, variables=VARIABLES):
    return render(source, variables, strict=True)


any_template = pytest.mark.parametrize("rendered", [render, as_input, render_data_text])
strict_template = pytest.mark.parametrize("rendered", [as_input, render_data_text])


def whole_numbers():
    draw = random.Random(1)
    edges = [0, 7, 999_999, 10**6, 20481234, 2**53 + 1, 1234567890123456789, 2**63, 2**64 + 1, 10**21, 10**40 + 1]
    return [*edges, *(-number for number in edges), *(draw.randrange(10**digits) for digits in range(1, 40))]


@any_template
@pytest.mark.parametrize(
    "source",
    ["{{.a.n}}", "{{print .a.n}}", "{{println .a.n | trim}}", '{{printf "%v" .a.n}}', '{{printf "%s" .a.n}}',
     '{{printf "%d" .a.n}}', '{{printf "%.0f" .a.n}}', '{{printf "%q" .a.n | fromJson}}', "{{toJson .a.n}}",
     "{{toPrettyJson .a.n}}", "{{toRawJson .a.n}}", "{{toString .a.n}}", "{{quote .a.n | fromJson}}", "{{cat .a.n}}",
     '{{join "," .a.all}}', "{{toStrings .a.all | first}}", "{{html .a.n}}", "{{urlquery .a.n}}", "{{int .a.n}}",
     "{{int64 .a.n}}", "{{float64 .a.n}}", "{{floor .a.n}}", "{{max .a.n .a.n}}", "{{(toJson .a | fromJson).n}}",
     '{{print .a.all | trimAll "[]"}}', "{{dict .a.n 1 | keys | first}}", "{{range .a.all}}{{.}}{{end}}",
     "{{default 0 .a.n}}"],
)  # fmt: skip
def test_a_whole_number_prints_with_its_own_digits(rendered, source):
    numbers = whole_numbers()
    assert [rendered(source, {"a": Value("json", {"n": n, "all": [n]})}) for n in numbers] == list(map(str, numbers))


@strict_template
def test_arithmetic_on_whole_numbers_is_exact(rendered):
    source = "{{add1 .n}} {{sub .n 1}} {{mul .n 100}} {{div .n 1}} {{addf .n 1}} {{mulf .n 100}} {{round .n 2}}"
    for n in whole_numbers():
        assert rendered(source, {"n": Value("json", n)}) == f"{n + 1} {n - 1} {n * 100} {n} {n + 1} {n * 100} {n}"


def test_a_whole_number_reaches_a_tool_as_it_was_given():
    given = {"ids": whole_numbers()}
    variables = {"input": Value("json", given), "text": Value("string", json.dumps(given))}
    assert json.dumps(render_data(["{{.input}}", "{{fromJson .text}}"], variables)) == json.dumps([given, given])


@any_template
def test_ids_that_share_a_float_are_told_apart(rendered):
    ids = {"ids": Value("json", [2**63 + 1, 2**63 + 2])}
    assert rendered("{{eq (first .ids) (last .ids)}} {{uniq .ids | len}}", ids) == "false 2"


@any_template
def test_a_whole_number_is_still_a_float(rendered):
    variables = {"n": Value("json", 3), "big": Value("json", 2500000)}
    source = '{{eq .n 3.0}} {{gt .big 1e6}} {{printf "%.2f %.2f" .n .big}} {{typeOf .big}}'
    assert rendered(source, variables) == "true true 3.00 2500000.00 float64"


@strict_template
@pytest.mark.parametrize(
    "source",
    ["{{X}}", "{{print X}}", '{{printf "%s" X}}', "{{toJson X}}", "{{toString X}}", "{{quote X}}", "{{cat 1 X}}",
     '{{join "," X}}', "{{html X}}", "{{list X}}", '{{dict "a" X | toJson}}', "{{mul X 2}}", '{{date "2006" X}}',
     "{{$v := X}}{{$v}}", "{{or .absent X}}", "{{default X .absent}}", "{{if true}}{{X}}{{end}}",
     '{{define "t"}}{{.}}{{end}}{{template "t" X}}'],
)  # fmt: skip
def test_printing_a_missing_value_is_an_error_that_names_it(rendered, source):
    with pytest.raises(TemplateError, match=r"\.facts\.topik is missing"):
        rendered(source.replace("X", ".facts.topik"), VARIABLES)


@pytest.mark.parametrize(
    "source",
    ['{{X | default "x"}}', '{{coalesce X "x"}}', '{{or X "x"}}', "{{if not X}}x{{end}}", "{{range X}}y{{end}}x",
     "{{with X}}{{else}}x{{end}}", '{{if ne X "a"}}x{{end}}', '{{ternary "y" "x" (eq X "a")}}',
     "{{if lt (int X) 2}}x{{end}}", '{{get X "a" | default "x"}}', '{{X | join ", " | default "x"}}',
     '{{with join "," X}}{{else}}x{{end}}',
     '{{(merge X (dict "a" "x")).a}}', '{{fromJson "{" | default "x"}}', '{{first .facts.none | default "x"}}'],
)  # fmt: skip
def test_a_task_input_may_test_for_a_missing_value_as_in_go(source):
    source = source.replace("X", ".facts.topik")
    assert (as_input(source), render(source, VARIABLES)) == ("x", "x")


@strict_template
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('{{pick .facts "note" "price" | printf "%s"}}', "map[note:null price:19.99]"),
        ('{{.facts.note}} {{toString .facts.note}} {{printf "%s" .facts.note}}', "null null null"),
        ("{{mulf .facts.price 100000}} {{divf 1 100000}} {{addf 1700000000 0.5}}", "1999000 0.00001 1700000000.5"),
        ('{{int "0123"}} {{int "12.50"}} {{float64 " 1e3 "}} {{int "0x1F"}}', "123 12 1000 31"),
        ("{{round -2.1 0}} {{round -2.5 0}} {{round 1.005 2}} {{round 1250 -2}}", "-2 -3 1.01 1300"),
        ("{{has 3 (list .facts.n)}} {{eq .facts.n 3}}", "true true"),
        ("{{coalesce .facts.note 0}}", "0"),
        ('{{add1 (get .facts "visits")}}', "1"),
        ('{{trunc 4 "日本語"}} {{nospace "héllo wörld"}} {{initials "Émile Zola"}}', "日 héllowörld ÉZ"),
    ],
)
def test_what_go_would_garble_comes_out_right(rendered, source, expected):
    assert rendered(source, VARIABLES) == expected


@strict_template
@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ('{{if gt (float64 "1,234.50") 100.0}}{{end}}', 'float64: "1,234.50" is not a number'),
        ('{{int ""}}', 'int: "" is not a number'),
        ("{{addf .facts.note 1}}", "addf: null is not a number"),
        ('{{atoi "12 kg"}}', 'atoi: "12 kg" is not a number'),
        ("{{mul .facts.price .facts.n}}", "mul: 19.99 is not a whole number; use addf, mulf"),
        ("{{$n := 9}}{{range 20}}{{$n = mul $n $n}}{{end}}", "mul: the number is too large"),
        ('{{printf "%d" .facts.price}}', "printf: the layout does not fit its values: %!d(float64=19.99)"),
        ('{{printf "%s and %s" "a"}}', "%!s(MISSING)"),
        ('{{printf "%s" "a" "b"}}', "%!(EXTRA string=b)"),
        ('{{date "Jan 2" "2024-03-05"}}', "date: expected a time or Unix seconds, but got a string"),
        ('{{toDate "2006-01-02" "5 March"}}', 'toDate: "5 March" is not a date'),
        ('{{dateInZone "15:04" now "Europe/Berln"}}', '"Europe/Berln" is not a time zone'),
        ('{{dateModify "a week" now}}', "dateModify: "),
        ("{{duration 1.5}}", "duration: 1.5 is not a whole number"),
        ('{{regexMatch "(?=a)" "a"}}', "regexMatch: the pattern is not valid"),
        ('{{b64dec "a!"}}', "b64dec: the text is not Base64"),
        ('{{b32dec "a!"}}', "b32dec: the text is not Base32"),
        ('{{fromJson "{broken"}}', "the text is not JSON"),
        ("{{last .facts.none}}", "the last item of an empty list is missing"),
    ],
)
def test_what_go_would_make_up_is_an_error(rendered, source, problem):
    with pytest.raises(TemplateError) as caught:
        rendered(source, VARIABLES)
    assert problem in str(caught.value)


@any_template
@pytest.mark.parametrize(
    "source",
    ["{{.draft}}", "{{toString .draft}}", '{{printf "%s" .draft}}', '{{printf "%+v" .draft}}', "{{cat .draft}}",
     "{{.draft | trim}}", "{{quote .draft | fromJson}}", '{{list .draft | join ""}}', "{{last .draft.Messages}}"],
)  # fmt: skip
def test_a_conversation_prints_as_its_last_reply(rendered, source):
    assert rendered(source, VARIABLES) == "Dear Ada"


@any_template
def test_printing_all_variables_shows_no_system_prompt(rendered):
    text = rendered("{{.}}", VARIABLES)
    assert ("Dear Ada" in text, SYSTEM.content in text) == (True, False)


@strict_template
@pytest.mark.parametrize(
    ("source", "chat", "problem"),
    [
        ("{{.chat}}", conversation(SYSTEM, QUESTION), "has no reply"),
        ("{{.chat}}", conversation(SYSTEM, QUESTION, CALLING), "only calls tools"),
        ("{{.chat.Messages}}", VARIABLES["draft"], "may hold the system prompt"),
    ],
)
def test_a_conversation_with_no_text_to_print_is_an_error(rendered, source, chat, problem):
    with pytest.raises(TemplateError, match=problem):
        rendered(source, {"chat": chat})


@strict_template
def test_the_conversation_in_a_maps_output_prints_as_its_last_reply_and_other_messages_stay_data(rendered):
    replied = VARIABLES["draft"].data.replace(model="main", finish_reason="stop")
    own = {"messages": [{"content": "Hi", "role": "assistant"}], "model": "main"}
    variables = {"all": Value("json", [{"output": replied.as_json()}]), "own": Value("json", own)}
    source = "{{.all}} {{range .all}}{{.output}} {{upper .output}} {{len .output.messages}}{{end}}"
    assert rendered(source, variables) == "[map[output:Dear Ada]] Dear Ada DEAR ADA 4"
    assert rendered("{{.own}}", variables) == "map[messages:[map[content:Hi role:assistant]] model:main]"

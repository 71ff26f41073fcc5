"""Data templates, as used in `with` and `eval`."""

import json

import pytest

from chainwright.compiler.templates import TemplateError, render_data, render_data_text
from chainwright.schemas.values import Conversation, Message, Value

ID = 2**63 - 25
CHAT = Conversation(messages=(Message(role="user", content="hi"), Message(role="assistant", content="Hello.")))
VARIABLES = {
    "order": Value("json", {"id": ID, "total": 1234567, "rate": 0.5, "count": 2, "note": None, "tags": ["a", "b", 3]}),
    "text": Value("string", "12"),
    "reply": Value("string", f'{{"id": {ID}}}'),
    "chat": Value("chat_history", CHAT),
}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{.order}}", VARIABLES["order"].data),
        ("{{.order.total}}", 1234567),
        ("{{.order.rate}}", 0.5),
        ("{{.order.note}}", None),
        ("{{.text}}", "12"),
        ("{{concat list list}}", []),
        ("{{gt .order.total 5}}", True),
        ("{{add .order.id 1}}", ID + 1),
        ("{{(fromJson .reply).id}}", ID),
        ('{{splitList "," "a,b"}}', ["a", "b"]),
        ('{{toDate "2006" "2024"}}', "2024-01-01T00:00:00Z"),
        ("{{/* why */}}{{- .order.count -}}", 2),
        ("{{.order.count}}\n", 2),
        ("{{.text}}\n", "12\n"),
        ("{{.order.count}}{{.order.count}}", "22"),
        ("{{if true}}{{.order.count}}{{end}}", "2"),
    ],
)
def test_only_a_single_action_keeps_its_type(source, expected):
    assert json.dumps(render_data(source, VARIABLES)) == json.dumps(expected)


def test_strings_anywhere_in_a_shape_are_templates_but_keys_are_not():
    shape = {"{{.text}}": ["{{.text}}", {"n": "{{.order.count}}"}], "plain": [1, 2.5, None, True, "x"]}
    assert render_data(shape, VARIABLES) == {"{{.text}}": ["12", {"n": 2}], "plain": [1, 2.5, None, True, "x"]}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{.order.total}} {{.order.id}} {{.order.note}}", f"1234567 {ID} null"),
        ("{{quote .order.total}} {{list .order.total}} {{toJson .order.id}}", f'"1234567" [1234567] {ID}'),
        ('{{printf "%v %d %.1f %.1f" .order.total .order.total .order.total 2}}', "1234567 1234567 1234567.0 2.0"),
        ("{{eq .order.count 2}} {{lt 0 .order.rate}} {{has 3 .order.tags}}", "true true true"),
        (f"{{{{eq .order.id {ID}}}}} {{{{eq .order.id {ID - 1}}}}}", "true false"),
        (
            '{{repeat .order.count "x"}} {{index .order.tags .order.count}} {{range .order.count}}{{.}}{{end}}',
            "xx 3 01",
        ),
    ],
)
def test_whole_numbers_are_integers_wherever_that_helps(source, expected):
    assert render_data_text(source, VARIABLES) == expected


@pytest.mark.parametrize(
    "source",
    ["{{X}}", "id {{X}}", "{{X | toJson}}", "{{list X}}", "{{eq X 1}}", "{{upper X}}", '{{get X "a"}}',
     "{{range X}}{{end}}", "{{default X .absent}}", "{{coalesce .absent X}}", "{{or .absent X}}", "{{$v := X}}{{$v}}"],
)  # fmt: skip
def test_a_missing_value_is_an_error_that_names_it_and_its_path(source):
    with pytest.raises(TemplateError, match=r"^to\[0\]\.name: \.order\.custmer\.name is missing"):
        render_data({"to": [{"name": source.replace("X", ".order.custmer.name")}]}, VARIABLES)


def test_a_key_that_index_does_not_find_is_missing_too():
    with pytest.raises(TemplateError, match='"step-one" is missing'):
        render_data_text('{{index . "step-one"}}', VARIABLES)


@pytest.mark.parametrize(
    "source",
    ['{{.absent | default "x"}}', '{{coalesce .absent "x"}}', '{{or .absent "x"}}', "{{if not .absent}}x{{end}}",
     "{{with .absent}}{{else}}x{{end}}", "{{range .absent}}{{else}}x{{end}}",
     '{{ternary "x" .absent (empty .absent)}}'],
)  # fmt: skip
def test_default_and_the_like_take_a_missing_value(source):
    assert render_data(source, VARIABLES) == "x"


def test_a_conversation_is_itself_as_the_whole_shape_and_its_last_reply_inside_one():
    assert render_data("{{.chat}}", VARIABLES) is CHAT
    assert render_data({"body": "{{.chat}}"}, VARIABLES) == {"body": "Hello."}
    assert render_data(["{{toJson .chat | fromJson}}"], VARIABLES)[0]["messages"][0]["content"] == "hi"


def test_a_change_made_by_one_string_is_not_seen_by_the_next():
    shape = ["{{.order.count}}", '{{(set .order "count" 9).count}}', "{{.order.count}}"]
    assert render_data(shape, VARIABLES) == [2, 9, 2]


def test_a_result_that_json_cannot_hold_is_refused():
    with pytest.raises(TemplateError, match="JSON has no way to write a complex128"):
        render_data("{{1i}}", VARIABLES)


def test_the_size_limit_covers_the_whole_shape():
    with pytest.raises(TemplateError, match="64 MiB"):
        render_data(["{{.big}}"] * 70, {"big": Value("string", "x" * 2**20)})

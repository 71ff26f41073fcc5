"""Reading JSON, YAML and Python data into documents."""

import codecs
import json

import pytest

from chainwright.compiler.source.document import parse_document, parse_json, read_document
from chainwright.schemas import limits
from chainwright.schemas.errors import InvalidChainError, RefusedError
from support.compiling import compile_source

DATA = {"id": "größe 大小 😀", "tasks": [{"id": "a", "handler": "noop", "print": "one\ntwo\n"}]}
JSON = json.dumps(DATA, indent=2, ensure_ascii=False)
YAML = "id: größe 大小 😀\ntasks:\n  - id: a\n    handler: noop\n    print: |\n      one\n      two\n"


def only_finding(text, name):
    with pytest.raises(InvalidChainError) as caught:
        parse_document(text, name)
    (finding,) = caught.value.findings
    return finding


def compile_text(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    return compile_source(tmp_path / name)


@pytest.mark.parametrize(("name", "text"), [("a.json", JSON), ("a.YML", YAML), ("a", JSON), ("a.txt", YAML)])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text, line_end, encoding):
    path = tmp_path / f"my цепь {name}"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    document = read_document(path)
    assert document.data == DATA
    assert document.locate(("tasks", 0, "handler")) == ((6, 18) if text == JSON else (4, 14))


def test_json_may_have_comments_and_trailing_commas():
    text = '// "top\n{"a": [1, /* , ] \n */ 2, // x\n], "b": "http://x/*y*/,]\\"",\n}'
    document = parse_document(text, "a")
    assert document.data == {"a": [1, 2], "b": 'http://x/*y*/,]"'}
    assert document.locate(("a", 1)) == (3, 5)
    assert document.locate(("b",), key=True) == (4, 4)


@pytest.mark.parametrize(("name", "text"), [("a.json", '{\n "a": {"b": 1}}'), ("a.yaml", "z: 0\na:\n  b: 1")])
def test_a_missing_field_is_located_at_the_key_around_it(name, text):
    assert parse_document(text, name).locate(("a", "c", 0)).line == 2


def test_yaml_scalars_follow_version_1_2():
    data = parse_document("[no, off, 2024-01-02, 1_000, 12:30, 010, 0x10, 1e3, true, ~, '1', !!str 2]", "a.yml").data
    assert data == ["no", "off", "2024-01-02", "1_000", "12:30", 10, 16, 1000.0, True, None, "1", "2"]


def test_a_mapping_wins_over_what_it_merges_and_an_earlier_merge_over_a_later():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}"
    document = parse_document(text, "a.yaml")
    assert document.data["c"] == {"x": 3, "y": 1, "z": 2}
    assert document.locate(("c", "z")).line == 2
    assert not document.source_map.duplicates


def test_an_alias_bomb_is_refused():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 40)]
    assert only_finding("\n".join(["l0: &l0 []", *levels]), "a.yaml").kind == "too_large"


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_nesting_is_accepted_up_to_the_limit(name):
    assert parse_document("[" * limits.NESTING + "]" * limits.NESTING, name).data
    for extra in (0, 100_000):
        # The line break spares YAML's scanner a slow search for the colon of a key.
        finding = only_finding(
            "[" * (limits.NESTING + 1) + "\n" + "[" * extra + "]" * (extra + limits.NESTING + 1), name
        )
        assert (finding.kind, finding.column) == ("too_large", limits.NESTING + 1)


@pytest.mark.parametrize(
    ("name", "text", "line", "advice"),
    [
        ("a.json", "", 1, "nothing in it"),
        ("a.json", '{\n"a": 1\n"b": 2}', 3, "comma"),
        ("a.json", "{\n\u201ca\u201d: 1}", 2, "straight double quote"),
        ("a.json", '{\n\xa0"a": 1}', 2, "U+00A0"),
        ("a.json", '{"a":\n"C:\\dir"}', 2, "backslash"),
        ("a.json", '{"a": [\n1', 2, "ends too early"),
        ("a.json", "[\n,]", 2, "expected a value"),
        ("a.json", "{}\n/* open", 2, "never closed"),
        ("a.json", '["NaN",\nNaN]', 2, "NaN is not a number"),
        ("a.json", "[\n1e999]", 2, "1e999 is not a number"),
        pytest.param("a.json", "[\n" + "9" * 5000 + "]", 2, "is not a number", id="5000 digits"),
        ("a.yaml", "# only a comment", 1, "nothing in"),
        ("a.yaml", "a: 1\nb: {{.x}}", 2, "put the template in quotes"),
        ("a.yaml", "a: 1\nb: {{ .x | upper }} more", 2, "put the template in quotes"),
        ("a.yaml", 'a: 1\nb: {{index . "x"}}{{var:y}}', 2, "put the template in quotes"),
        ("a.yaml", "a: 1\nb: {{- if .x -}}", 2, "put the template in quotes"),
        ("a.yaml", "a: 1\nb: Note: this", 2, "in quotes"),
        ("a.yaml", "a:\xa01\nb: 2", 1, "U+00A0"),
        ("a.yaml", "```yaml\na: 1\n```", 1, "Markdown"),
        ("a.yaml", "a:\n\tb: 1", 2, "tab"),
        ("a.yaml", 'a: 1\nb: "open\nc: 2\n', 2, "no closing quote"),
        ("a.yaml", "a:\n  - *", 2, "in quotes"),
        ("a.yaml", "a:\n  - !crm", 2, "in quotes"),
        ("a.yaml", "a: &a\n  - *a", 2, "alias"),
        ("a.yaml", "a:\n  <<: 3", 2, "merges a mapping"),
        ("a.yaml", "a: 1\n---\nb: 2", 3, "second YAML document"),
        ("a.yaml", "a: 1\nb: \x00", 2, "U+0000"),
        ("a.yaml", 'a: "\\UFFFFFFFF"', 1, "not valid YAML"),
    ],
)
def test_a_syntax_error_names_the_line_and_the_fix(name, text, line, advice):
    finding = only_finding(text, name)
    assert (finding.kind, finding.line) == ("syntax", line)
    assert advice in finding.message


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_escaped_surrogates_are_joined_or_replaced(name):
    assert parse_document(r'{"\ud800": "\ud83d\ude00 \udc00"}', name).data == {"\ufffd": "😀 \ufffd"}


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_a_repeated_key_is_an_error(tmp_path, name):
    result = compile_text(tmp_path, name, '{"id": "c", "tasks": [{"id": "a",\n "handler": "noop",\n "id": "b"}]}')
    assert [(finding.kind, finding.line) for finding in result.findings] == [("duplicate_key", 3)]
    assert result.plan is None


def test_unquoted_yaml_scalars_are_the_text_that_was_written(tmp_path):
    text = """
id: 007
tasks:
  - id: 1
    handler: tools
    tools: {name: crm, args: {n: 5, price: 1.50, on: True, far: .inf}}
    eval: 3
    transition: {branches: [{operator: equals, when: true, goto: 1}, {operator: gt, when: 1e3}]}
"""
    plan = compile_text(tmp_path, "a.yaml", text).require()
    assert plan.id == "007"
    assert plan.tasks[0].scope.args == {"n": "5", "price": "1.50", "on": "True", "far": ".inf"}
    assert [(branch.when, branch.goto) for branch in plan.tasks[0].branches] == [("true", "1"), ("1e3", None)]


def test_a_json_number_where_text_belongs_is_malformed(tmp_path):
    text = '{"id": "c", "tasks": [{"id": "a", "handler": "tools",\n"tools": {"name": "x", "args": {"n": 5}}}]}'
    (finding,) = compile_text(tmp_path, "a.json", text).findings
    assert (finding.kind, finding.task, finding.line, finding.column) == ("malformed", None, 2, 38)
    assert finding.message == 'tools.args.n of task "a" must be text, not 5; write "5"'


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (None, "unreadable"),
        (b"id: \x81", "unreadable"),
        (codecs.BOM_UTF16_LE + b"{\0}", "unreadable"),
        pytest.param(b" " * (limits.DEFINITION_BYTES + 1), "too_large", id="large"),
        (b"[]", "malformed"),
        (b"just a note", "malformed"),
    ],
)
def test_a_file_that_is_not_a_chain_gives_one_finding(tmp_path, content, kind):
    path = tmp_path / "chain"
    if content is not None:
        path.write_bytes(content)
    assert [(finding.kind, finding.file) for finding in compile_source(path).findings] == [(kind, str(path))]


def test_a_folder_is_unreadable(tmp_path):
    assert [finding.kind for finding in compile_source(tmp_path).findings] == ["unreadable"]


def test_python_data_that_contains_itself_is_refused():
    data = {"id": "c"}
    data["tasks"] = [data, data]
    assert [finding.kind for finding in compile_source(data).findings] == ["too_large"]


@pytest.mark.parametrize("value", [{1, 2}, b"bytes", {1: 2}])
def test_python_data_that_is_not_json_is_malformed(value):
    assert [finding.kind for finding in compile_source({"id": "c", "tasks": value}).findings] == ["malformed"]


def test_an_input_may_have_a_bom_comments_and_trailing_commas():
    assert parse_json('\ufeff{"a": [1, 2.5,], // note\n}', "input") == {"a": [1, 2.5]}


def test_a_bad_input_is_refused_with_its_position():
    with pytest.raises(RefusedError, match=r"in\.json:2:7: not valid JSON"):
        parse_json('{ /* a */\n "a": tru}', "in.json")

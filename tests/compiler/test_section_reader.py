"""A file that parses, but probably not as its author meant, is refused with the position and the fix."""

import pytest

from chainwright.compiler.policy.compile import compile_policy
from chainwright.compiler.source.document import parse_document, parse_json
from chainwright.compiler.suites import read_suite
from chainwright.schemas.errors import InvalidChainError, RefusedError
from support.compiling import compile_source

TASK = "id: c\ntasks:\n  - id: a\n    handler: tools\n    tools: {name: post}\n"


@pytest.fixture
def compiled(tmp_path):
    def compile_text(text):
        (file := tmp_path / "a.yaml").write_text(text, "utf-8")
        return compile_source(file)

    return compile_text


def summary(result):
    return [(finding.severity, finding.kind, finding.line) for finding in result.findings]


@pytest.mark.parametrize("literal", ["01234", "00", "-012", "01.5", "+4930123456", "0x1F", "0o17"])
def test_a_number_that_may_be_text_is_refused_under_with(compiled, literal):
    result = compiled(f"{TASK}    with:\n      to: [{{postcode: {literal}}}]")
    assert summary(result) == [("error", "ambiguous", 7)]
    assert f'write "{literal}" for text' in result.findings[0].message


@pytest.mark.parametrize("literal", ["1.10", "100.00", "1e3", "12E45"])
def test_a_number_that_would_print_differently_gets_a_warning_and_the_plan_keeps_its_literal(compiled, literal):
    result = compiled(f"{TASK}    with: {{to: [{literal}]}}")
    assert summary(result) == [("warning", "ambiguous", 6)]
    assert result.plan.tasks[0].input_template.spellings == ((("to", 0), literal),)


def test_plain_numbers_and_text_get_no_finding(compiled):
    result = compiled(f"{TASK}    with: [0, 0.5, -3, 1.0, 1e-3, 1234567890123456789012, 1_000, '01234', 12:30, NO]")
    assert result.findings == ()
    expected = [0, 0.5, -3, 1.0, 1e-3, 1234567890123456789012, "1_000", "01234", "12:30", "NO"]
    assert result.plan.tasks[0].input_template.shape == expected


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("prompt_template: Close ticket #123 now", "#123 begins a comment"),
        ("prompt_template: Order #{{.input}}", "#{{.input}} begins a comment"),
        ("system_instruction: Post it to #general", "#general begins a comment"),
        ("with: {channel: #general\n      }", "#general begins a comment"),
        ("print: #done", "#done begins a comment"),
        ("with: {text: Hello, Ada}", "put text that holds a comma in quotes"),
        ("with: {amount: 1,50}", "put text that holds a comma in quotes"),
        ("print: \u201cdone\u201d", "curly quotes"),
        ("with: {amount:5}", 'write "key: value"'),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_text_that_needs_quotes_in_yaml_is_refused(compiled, line, advice, line_end):
    result = compiled(f"{TASK}    {line}\n".replace("\n", line_end))
    assert summary(result) == [("error", "ambiguous", 6)]
    assert advice in result.findings[0].message


@pytest.mark.parametrize(
    "line",
    ["print: all done # a remark", "print: done #todo", "retry_on_failure: 2 #3 was too many", "print: 'a #1' #b",
     "print: C# and F#", "print: |\n      Ticket #123", "with: #the arguments\n      a: 1", "with: {a: , b: null}",
     "with: {'a': , \"b\":}", "print: all done  #aligned", "with: {a: &k b, *k : }", "'//': one\n    '//': two"],
)  # fmt: skip
def test_real_comments_and_empty_values_are_accepted(compiled, line):
    assert compiled(f"{TASK}    {line}\n").plan is not None


@pytest.mark.parametrize(
    "line",
    [
        "execute_config: {tools_policies: {post: {customer: '{{.input.customer}}'}}}",
        "execute_config: {tools_policies: {post: {customer: '{{ var:customer }}'}}}",
        "execute_config: {hide_tools: ['post.{{var:tool}}']}",
        "system_instruction: 'You work for {{ var:shop }}.'",
        "eval: x\n    transition: {branches: [{operator: equals, when: '{{var:expected}}'}]}",
    ],
)
def test_a_macro_or_a_variable_that_would_stay_text_is_refused(compiled, line):
    findings = compiled(f"{TASK}    {line}\n").findings
    assert [finding.kind for finding in findings if finding.severity == "error"] == ["bad_template"]


def test_a_kerf_workflow_is_checked_in_the_same_way(compiled):
    text = "task_type: classification\ntemplate_params:\n  categories: [01234]\n  note: a\n  note: see #12"
    assert [kind for _, kind, _ in summary(compiled(text))] == ["ambiguous", "duplicate_key", "ambiguous"]


def test_a_policy_is_checked_in_the_same_way(tmp_path):
    (file := tmp_path / "policy.yaml").write_text("rules:\n  - tools: post\n    tool: send #2\n    action: deny")
    assert summary(compile_policy(file)) == [("error", "ambiguous", 3)]


def test_a_chain_test_is_checked_in_the_same_way():
    text = "chain: c\ntests:\n  - name: a\n    input: {postcode: 01234}\n    expect:\n      output: See order #12"
    with pytest.raises(InvalidChainError) as caught:
        read_suite(parse_document(text, "t.yaml"), [])
    assert summary(caught.value) == [("error", "ambiguous", 4), ("error", "ambiguous", 6)]


def test_an_input_with_a_repeated_key_is_refused():
    with pytest.raises(RefusedError, match=r'^in.json:2:2: the key "amount" is given twice'):
        parse_json('{"amount": 10, "to": {"amount": 1},\n "amount": 1000}', "in.json")


@pytest.mark.parametrize(
    ("categories", "names"),
    [("C#, .NET, Acme Inc., or other.", ["C#", ".NET", "Acme Inc.", "other"]), ("under 1,000, more", None)],
)
def test_kerf_categories_keep_their_dots_and_thousands(categories, names):
    plan = compile_source({"task_type": "classification", "template_params": {"categories": categories}}).plan
    assert plan.tasks[0].extraction.json_schema["properties"]["category"].get("enum") == names

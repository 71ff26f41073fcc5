"""Compiling `policy.json`, and its JSON Schema."""

import json
import random
import re
from pathlib import Path

import jsonschema
import pytest

from chainwright.compiler.policy.compile import compile_policy
from chainwright.compiler.policy.evaluate import decide
from chainwright.schemas.errors import InvalidChainError
from chainwright.schemas.formats.policy import Policy, json_schema
from chainwright.schemas.plan import ApprovalRules

PAGE = Path(__file__).parents[3] / "docs/reference/policy.md"
EXAMPLES = re.findall(r"```json\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def compiled(tmp_path):
    def compile_(content, encoding="utf-8", **options):
        path = tmp_path / "policy.json"
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
        return compile_policy(path, **options)

    return compile_


def rule(**fields):
    return {"rules": [{"action": "approve", **fields}]}


def condition(op, value, **fields):
    return rule(when=[{"key": "x", "op": op, "value": value, **fields}])


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        ([], "malformed", 'a policy must be an object with "rules"'),
        ("null", "malformed", "not null"),
        ("{", "syntax", ""),
        ({"rules": {}}, "malformed", "put it in [ ]"),
        ({"rules": [None]}, "missing", '"action" of rule 1 is missing'),
        ({"rules": ["deny"]}, "malformed", "rule 1 must be an object"),
        ({"rule": []}, "unknown_key", 'did you mean "rules"?'),
        ({"rules": [], "defaultAction": "deny"}, "unknown_key", 'did you mean "default_action"?'),
        ({"rules": [], "quorum": 2}, "unknown_key", "it belongs in a rule"),
        ({"rules": [], "deny": ["crm"]}, "unknown_key", '"deny"'),
        ({"policy": {"rules": []}}, "unknown_key", '"policy"'),
        ({"version": 2}, "bad_version", "reads version 1"),
        ({"default_action": "Deny"}, "bad_choice", 'did you mean "deny"?'),
        ('{"rules": [],\n"rules": []}', "duplicate_key", "line 1"),
        (rule(action="aprove"), "bad_choice", 'did you mean "approve"?'),
        (rule(aprovers=["a"]), "unknown_key", 'in rule 1; did you mean "approvers"?'),
        (rule(op="eq"), "unknown_key", "it belongs in a condition"),
        (rule(tools="crm.refund"), "bad_name", '"tools": "crm", "tool": "refund"'),
        (rule(tools="crm", tool="crm.refund"), "bad_name", 'write "refund"'),
        (rule(tool="delete_*"), "bad_name", "one exact name"),
        (rule(tools="crm "), "bad_name", "one exact name"),
        (rule(tools=["crm"]), "malformed", "must be text"),
        (rule(on_timeout="allow"), "bad_timeout", "always denies"),
        (rule(timeout_s=-1, on_timeout="deny"), "bad_timeout", "never applies"),
        (rule(timeout_s=-2), "bad_timeout", "-1 for no deadline"),
        (rule(timeout_s=604_801), "bad_timeout", "604800"),
        (rule(timeout_s="60"), "malformed", "remove the quotes"),
        (rule(action="allow", approvers=["a"]), "not_an_approval", '"approvers" of rule 1'),
        (rule(action="allow", quorum=2), "not_an_approval", '"quorum" of rule 1'),
        (rule(action="deny", authenticated=True), "not_an_approval", '"authenticated" of rule 1'),
        (rule(action="allow", timeout_s=5), "not_an_approval", '"timeout_s" of rule 1'),
        (rule(approvers=["Ann", " ANN"], quorum=2), "bad_quorum", "different approvers (1)"),
        (rule(quorum=0), "bad_quorum", "1 to 20"),
        (rule(quorum=21), "bad_quorum", "1 to 20"),
        (rule(approvers=[]), "bad_approvers", "is empty"),
        (rule(approvers=[" "]), "bad_approvers", 'item 1 of "approvers" of rule 1'),
        (rule(approvers=["a" * 101]), "bad_approvers", "1 to 100"),
        (rule(approvers=[f"p{n}" for n in range(101)]), "bad_approvers", "up to 100"),
        (condition("eq", "a", negate=True), "unknown_key", "in condition 1 of rule 1"),
        (condition("eq", "a", key=""), "bad_name", "name of an argument"),
        (condition("gte", 1), "bad_choice", "did you mean"),
        (condition("eq", None), "bad_value", "must be text"),
        (condition("host", ["a.test"]), "bad_value", '"a,b"'),
        (condition("host", " , "), "bad_value", "lists nothing"),
        (condition("no_command_substitution", False), "bad_value", "cannot turn"),
        (condition("command_blacklist", "rm -rf"), "bad_value", "base names"),
        (condition("command_blacklist", "/bin/rm"), "bad_value", "base names"),
        (condition("command_prefix_allowlist", "ls | wc"), "bad_value", "plain command"),
        *[(condition("gt", bound), "bad_value", "a number") for bound in ("1,000", "NaN", "", True, None, [1])],
        *[(condition("host", host), "bad_value", "bare host") for host in ("*.a.test", "https://a.test", "a.test:80")],
        *[
            (condition("glob", glob), "bad_glob", "no valid pattern")
            for glob in ("[a", "{a,b", "a}", "[]", "[z-a]", "a\\", "docs\\new", "{a,b}" * 11, "a" * 5000)
        ],
    ],
)
def test_a_mistake_is_one_error_that_says_how_to_fix_it(compiled, content, kind, words):
    result = compiled(content)
    assert result.policy is None
    assert [(finding.severity, finding.kind) for finding in result.findings] == [("error", kind)]
    assert words in result.findings[0].message


def test_all_mistakes_are_reported_at_once_with_their_lines(compiled):
    result = compiled('{"rules": [\n{"action": "alow"},\n{"action": "deny",\n"wen": []},\n{"action": 3}]}')
    with pytest.raises(InvalidChainError) as raised:
        result.require()
    found = raised.value.findings
    assert [(one.line, re.findall(r"rule \d", one.message)) for one in found] == [
        (2, ["rule 1"]),
        (4, ["rule 2"]),
        (5, ["rule 3"]),
    ]
    assert found[0].file.endswith("policy.json")


def test_a_file_that_cannot_be_read_is_a_finding(tmp_path):
    assert [finding.kind for finding in compile_policy(tmp_path / "policy.json").findings] == ["unreadable"]


def test_comments_and_the_defaults_that_contenox_writes_are_accepted(compiled):
    written = {"tools": "", "tool": "*", "when": None, "action": "allow", "timeout_s": 0, "// why": "a", "note": "b"}
    content = {"$schema": "x", "//": "a", "description": "b", "version": 1, "attention": {"a": 1}, "rules": [written]}
    assert compiled(content).findings == ()
    jsonschema.validate(content, json_schema())


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ({"rules": [], "owner": "ops"}, "unknown_key"),
        ({"compute": {"maxToolCalls": 5}}, "no_effect"),
        (
            {"rules": [{"tools": "a", "action": "allow"}, {"tools": "a", "tool": "b", "action": "deny"}]},
            "shadowed_rule",
        ),
        ({"rules": [{"tools": name, "action": "deny"} for name in ("webtools", "native-web")]}, "shadowed_rule"),
    ],
)
def test_a_warning_stops_a_policy_only_when_strict(compiled, content, kind):
    result = compiled(content)
    assert result.policy is not None
    assert [(finding.severity, finding.kind) for finding in result.findings] == [("warning", kind)]
    assert compiled(content, strict=True).policy is None


def test_a_narrower_or_conditional_rule_shadows_nothing(compiled):
    rules = [{"tools": "a", "tool": "b", "action": "deny"}, *condition("eq", "1")["rules"], {"action": "allow"}]
    assert compiled({"rules": rules}).findings == ()


@pytest.mark.parametrize(
    ("fields", "gate"),
    [
        ({"timeout_s": 0}, ApprovalRules(expires=604_800)),
        ({"timeout_s": -1}, ApprovalRules(expires=None)),
        ({"timeout_s": 90, "on_timeout": "deny"}, ApprovalRules(expires=90)),
        ({"approvers": ["Ann", "ann", "Bo"], "quorum": 2}, ApprovalRules(approvers=("Ann", "Bo"), quorum=2)),
        ({"authenticated": True, "quorum": 3}, ApprovalRules(authenticated=True, quorum=3)),
    ],
)
def test_a_rule_gives_its_approval_rules_to_the_decision_after_being_stored(compiled, fields, gate):
    stored = Policy.model_validate_json(compiled(rule(**fields)).require().encode())
    assert decide(stored, "crm", "refund", {}, {}).gate == gate


def test_the_stored_form_stays_as_it_is(compiled):
    assert json.loads(compiled(condition("host", "A.test., ::1")).require().encode()) == {
        "version": 1,
        "rules": [{"when": [{"key": "x", "op": "host", "values": ["a.test", "::1"]}], "action": "approve"}],
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_with_comments_is_read(compiled, encoding):
    text = '// ours\r\n{"rules": [{"action": "approve", "approvers": ["Zoë"],},]}\r\n'
    assert compiled(text, encoding).require().rules[0].gate.approvers == ("Zoë",)


def test_any_pattern_is_refused_or_can_be_used(compiled):
    rng = random.Random(1)
    for _ in range(200):
        pattern = "".join(rng.choices("ab/*?[]{},^!-\\.é\n", k=rng.randint(1, 12)))
        result = compiled({"default_action": "deny", **condition("glob", pattern)})
        if result.policy:
            assert decide(result.policy, "a", "b", {"x": "a/b"}, {}).action in ("approve", "deny"), pattern
        else:
            assert [finding.kind for finding in result.findings] in (["bad_glob"], ["bad_value"]), pattern


def test_the_committed_schema_is_current():
    assert json.loads((Path(__file__).parents[3] / "schemas/policy.schema.json").read_text("utf-8")) == json_schema()


@pytest.mark.parametrize("content", [rule(wen=[]), rule(on_timeout="allow"), rule(quorum=0), condition("gte", 1)])
def test_the_schema_rejects_mistakes_too(content):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content, json_schema())


def test_the_examples_in_the_manual_compile_and_fit_the_schema(compiled):
    assert EXAMPLES
    for example in EXAMPLES:
        assert compiled(example).findings == ()
        jsonschema.validate(json.loads(example), json_schema())

"""What a policy decides about a call, including calls whose arguments are meant to mislead."""

import json
import random
from functools import cache
from typing import get_args

import pytest

from chainwright.compiler.policy.compile import compile_policy
from chainwright.compiler.policy.conditions import LIST_ITEMS, TEXT_CHARS
from chainwright.compiler.policy.evaluate import decide, may_refuse
from chainwright.schemas.formats.policy import Op
from support.random_data import random_data


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    path = tmp_path_factory.mktemp("project") / "policy.json"

    @cache
    def compile_text(text):
        path.write_text(text)
        return compile_policy(path).require()

    return lambda *rules, default="allow": compile_text(json.dumps({"default_action": default, "rules": rules}))


@pytest.fixture(scope="module")
def match(policy):
    """Tells how a condition matches: "yes" triggers an allow rule, "maybe" only a deny rule, and "no" neither."""

    def evaluate(op, value, arguments, key="x"):
        allowed = action(policy(rule("allow", op, value, key), default="deny"), arguments)
        denied = action(policy(rule("deny", op, value, key)), arguments)
        return {("allow", "deny"): "yes", ("deny", "deny"): "maybe", ("deny", "allow"): "no"}[allowed, denied]

    return evaluate


def rule(action, op, value, key="x", **fields):
    return {"when": [{"key": key, "op": op, "value": value}], "action": action, **fields}


def action(policy, given, args=None, provider="crm"):
    return decide(policy, provider, "refund", given, args or {}).action


def cases(**by_answer):
    return [(case, answer) for answer, group in by_answer.items() for case in group]


def test_without_a_policy_a_project_tool_is_allowed():
    assert action(None, {}) == "allow"
    assert not may_refuse(None, "crm", "refund", {})


def test_the_first_rule_that_matches_decides(policy):
    rules = policy({"tool": "other", "action": "allow"}, {"tools": "crm", "action": "deny"}, {"action": "allow"})
    decision = decide(rules, "crm", "refund", None, {})
    assert (decision.action, decision.why) == ("deny", "rule 2 of policy.json")


def test_with_no_rule_and_no_default_a_person_is_asked(policy):
    decision = decide(policy(default=None), "crm", "refund", {}, {})
    assert (decision.action, decision.why) == ("approve", "the default action of policy.json")


@pytest.mark.parametrize("written", ["webtools", "native-web"])
@pytest.mark.parametrize("called", ["webtools", "native-web"])
def test_the_web_provider_has_two_names(policy, written, called):
    assert action(policy({"tools": written, "action": "deny"}), {}, provider=called) == "deny"


def test_fixed_arguments_replace_those_of_the_input(policy):
    rules = policy(rule("deny", "eq", "prod"))
    assert action(rules, {"x": "test"}, {"x": "prod"}) == "deny"
    assert action(rules, {"x": "prod"}, {"x": "test"}) == "allow"


def test_fixed_arguments_win_for_the_web_provider_too(policy):
    assert action(policy(rule("deny", "eq", "prod")), {"x": "test"}, {"x": "prod"}, "webtools") == "deny"


def test_a_null_does_not_hide_the_fixed_argument_that_the_tool_will_use(policy):
    assert action(policy(rule("deny", "eq", "prod")), {"x": None}, {"x": "prod"}, "webtools") == "deny"


def test_a_text_input_is_stdin(policy):
    assert action(policy(rule("deny", "eq", "hello", "stdin")), "hello") == "deny"


def test_a_text_input_to_the_shell_is_also_its_command(policy):
    assert action(policy(rule("deny", "command_blacklist", "rm", "command")), "rm x", provider="local_shell") == "deny"


@pytest.mark.parametrize(
    ("case", "answer"),
    cases(
        yes=[("a", "a"), ("a", ["a", "a"]), ("", ""), ("true", True), (True, True), ("5", 5.0), (5, "5")],
        maybe=[("a", ["b", "a"]), ("a", [["a"]]), ("a", {}), ("true", "Yes"), (True, 1), (1000, "1_000"), (7, "007")],
        no=[("a", "A"), ("a", None), ("a", []), ("true", False), ("5", 6)],
    ),
)
def test_eq(match, case, answer):
    assert match("eq", case[0], {"x": case[1]}) == answer


@pytest.mark.parametrize(
    ("case", "answer"),
    cases(
        yes=[
            *[("docs/**", path) for path in ("docs", "docs/a/b", "./docs//a", "x/../docs/a", "docs/a\nb")],
            *[("**/.env", path) for path in (".env", "docs/../.env", "/srv/.env", "a/.env/", ".env/.")],
            ("/etc/*", "//etc/passwd"),
            ("a/**/b", "a/b"),
            ("*/**/?.{md,t{x,s}t}", "a/b/c/é.txt"),
            ("{./a,b/}", "a"),
            ("[a-c][^x][!y]", "bzz"),
            ("\\*[{]", "*{"),
            ("*@a.test", "ann@a.test"),
            ("../docs/*", "../docs/a"),
        ],
        maybe=[
            ("**/.env", ".ENV"),
            ("caf\u00e9/**", "cafe\u0301/a"),
            ("**/.env", "docs\\..\\.env"),
            ("docs/**", "docs/..\\..\\a"),
            ("docs/**", ["docs/a", ".env"]),
            ("docs/**", ["docs/a"] * (LIST_ITEMS + 1)),
            ("docs/**", "docs/" + "a" * TEXT_CHARS),
            ("*/a.md", "../a.md"),
            ("../**", "../../a"),
        ],
        no=[
            *[("docs/**", path) for path in ("docs/../.env", "docs2/a", "/docs/a", "docs/a\0/../../.env", "")],
            ("*.md", "a/b.md"),
            ("*.md", "a.md\n"),
            ("*.md", "aXmd"),
            ("a[^x]b", "a/b"),
            ("*a" * 30 + "b", "a" * 5000),
        ],
    ),
)
def test_glob(match, case, answer):
    assert match("glob", case[0], {"x": case[1]}) == answer


@pytest.mark.parametrize(
    ("url", "answer"),
    cases(
        yes=[
            *("HTTP://Example.COM.", " https://a.b.example.com:8443/x?y#z", "https://other.test:pw@example.com/"),
            *("https://ｅxample。com", "http://192.0.2.1", "http://[::ffff:192.0.2.1]/", "http://[2001:DB8:0::1]:80"),
            *("https://BÜCHER.test", "https://xn--bcher-kva.test"),
        ],
        maybe=[
            *("example.com/a", "//example.com", "http:example.com", "http:///example.com", "http://exam\nple.com"),
            *("http://example.com\\@other.test", "http://a@b@example.com", "http://ex%61mple.com", "http://faß.test"),
            *("http://3221225985", "http://0xc0.0.2.1", "http://0300.0.2.1", "http://192.0.2.1.", "http://a.test.."),
            *("http://other.test／.example.com", "http://\ud800", ["http://example.com", "http://other.test"]),
        ],
        no=[
            *("http://example.com@other.test", "http://example.com.other.test", "http://notexample.com"),
            *("http://other.test/example.com", "http://other.test#@example.com", "http://192.0.2.10"),
        ],
    ),
)
def test_host(match, url, answer):
    assert match("host", "example.com, 192.0.2.1,2001:db8::1,bücher.test", {"x": url}) == answer


def call(line):
    return line if isinstance(line, dict) else {"command": line}


@pytest.mark.parametrize("op", ["command_blacklist", "command_ask_always"])
@pytest.mark.parametrize(
    ("line", "caught"),
    [
        *[
            (line, True)
            for line in (
                *(
                    "rm",
                    " rm -rf a/b",
                    "/bin/rm x",
                    "/my bin/rm",
                    "RM.exe",
                    "C:\\bin\\rm.exe",
                    "\\rm",
                    "'r'm",
                    "r\\\nm",
                ),
                *("ls; rm", "ls&&rm", "ls|dd", "ls\nrm", "ls\rrm", "(rm)", "{ rm; }", "! rm", "if a; then rm; fi"),
                *("env rm", "sudo -u a rm", "X='a b' rm", "X='a;b c' rm", ">out rm", "2>out rm", "sh -c 'rm x'"),
                *("ls | xargs rm", "find . -exec rm {} +", "echo $(rm)", "echo `rm`", "cat <(rm)"),
                *("$X", "/bin/r?", "{r,}m", "$(echo r)m", "r`true`m", "rm${IFS}x", "ls " + "a" * TEXT_CHARS),
                ["rm", "x"],
                {"command": "env", "args": ["rm"]},
                {"command": "", "args": "rm x"},
                {"command": "ls", "args": ["a;", "rm"]},
                {"command": "sh", "stdin": "rm x"},
                {"command": "sh", "stdin": " " * TEXT_CHARS + "rm x"},
                {"command": {"run": "rm"}},
            )
        ],
        *[
            (line, False)
            for line in (
                *("", "ls", "rmdir a", "git rm a", "cat /bin/rm", "ls *.py | grep rm", "cd $HOME && ls", "sudo ls"),
                *("find . -name '*.py'", "[ -f a ] && ls"),
                {"command": "cat", "stdin": "rm x"},
                {"other": "rm"},
            )
        ],
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_listed_program_is_found_wherever_it_might_run(policy, op, line, caught):
    assert action(policy(rule("deny", op, "dd, rm", "command")), call(line)) == ("deny" if caught else "allow")


@pytest.mark.parametrize(
    ("line", "answer"),
    cases(
        yes=["ls", " ls\t-l *.py", "git  status -s", ["git", "status"], {"command": "git", "args": ["status"]}],
        maybe=[
            *("ls; rm", "ls & rm", "ls\nrm", "ls > a", "ls $(rm)", "ls `rm`", "ls $X", "ls\u00a0a", "PATH=. ls"),
            *("./ls", "/tmp/ls", "env ls", "git -c a=b status", "git $X", "git 'status'"),
            {"command": "ls", "args": ["a", "; rm"]},
            {"command": "ls", "args": "a\nrm"},
            {"command": "ls", "args": [["a"]]},
            {"command": "ls", "shell": True},
        ],
        no=["", "lsof", "git", "git push", "git statusx", {"command": "rm", "args": ["ls"]}],
    ),
)
def test_command_prefix_allowlist(match, line, answer):
    assert match("command_prefix_allowlist", "ls, git status", call(line), "command") == answer


def test_a_condition_on_args_reads_the_command_before_them(match):
    assert match("command_prefix_allowlist", "ls", {"command": "rm", "args": ["ls"]}, "args") == "no"


def test_a_list_of_lines_is_not_allowed_for_its_first(match):
    assert match("command_prefix_allowlist", "ls", {"x": ["ls", "rm a"]}) == "maybe"


@pytest.mark.parametrize(
    ("line", "answer"),
    cases(
        yes=["a $(b)", "a `b`", "a <(b)", "a >(b)", "a $[1]", "a $\\\n(b)", {"command": "a", "args": ["$(b)"]}],
        no=["a $B (c)", {"other": "$(b)"}],
    ),
)
def test_no_command_substitution_holds_when_there_is_one(match, line, answer):
    assert match("no_command_substitution", None, call(line), "command") == answer


@pytest.mark.parametrize(
    ("case", "answer"),
    cases(
        yes=[
            *[("gt", 100, value) for value in (101, "1e9", " +100.5 ", 10**400, "100.000000000000000001", [101, 102])],
            *[("ge", "100", 100.0), ("le", 0.1, 0.1), ("lt", 0, -1), ("gt", 2**53, 2**53 + 1)],
        ],
        maybe=[("le", 100, [5, 5000])],
        no=[("gt", 100, 100), ("lt", 100, "100"), ("le", 100, "1e999"), ("ge", 100, [1, 2])],
    ),
)
def test_numbers_are_compared_exactly(match, case, answer):
    assert match(case[0], case[1], {"x": case[2]}) == answer


@pytest.mark.parametrize(("under", "expected"), [("allow", "approve"), ("approve", "approve"), ("deny", "deny")])
@pytest.mark.parametrize(
    "value",
    [None, True, "", "1,000", "1_0", "0x10", "٥", "NaN", float("nan"), float("-inf"), [], [5, "a"], {}, 1 << 20_000],
    ids=lambda value: type(value).__name__,
)
def test_a_non_number_is_never_allowed(policy, under, expected, value):
    assert action(policy(rule(under, "le", 100)), {"x": value}) == expected


def test_the_decision_says_why_a_number_could_not_be_compared(policy):
    rules = policy(rule("allow", "le", 100, "amount"), default="deny")
    assert decide(rules, "a", "b", {}, {}).why == 'rule 1 of policy.json ("amount" is missing)'
    assert decide(rules, "a", "b", {"amount": "a"}, {}).why == 'rule 1 of policy.json ("amount" is not a number)'


@pytest.mark.parametrize("order", [1, -1])
def test_a_false_condition_outweighs_a_missing_number(policy, order):
    when = [{"key": "x", "op": "gt", "value": 1}, {"key": "env", "op": "eq", "value": "prod"}][::order]
    rules = policy({"when": when, "action": "deny"})
    assert (action(rules, {"env": "test"}), action(rules, {"env": "prod"})) == ("allow", "deny")


@pytest.mark.parametrize("first", ["allow", "approve"])
@pytest.mark.parametrize("value", ["1,000,000", [5, 1e6]])
class TestAnAmbiguousAmount:
    def test_does_not_escape_a_later_quorum(self, policy, first, value):
        rules = policy(rule(first, "le", 100), {"action": "approve", "approvers": ["a", "b"], "quorum": 2})
        decision = decide(rules, "crm", "refund", {"x": value}, {})
        assert (decision.action, decision.gate.quorum, decision.gate.approvers) == ("approve", 2, ("a", "b"))

    def test_does_not_escape_a_later_denial(self, policy, first, value):
        assert action(policy(rule(first, "le", 100), rule("deny", "gt", 10_000)), {"x": value}) == "deny"


def test_a_later_allow_rule_does_not_override_an_uncertain_match(policy):
    assert action(policy(rule("approve", "gt", 100), {"action": "allow"}), {}) == "approve"


@pytest.mark.parametrize(
    ("rules", "default", "args", "expected"),
    [
        ([], "allow", {}, False),
        ([], "approve", {}, True),
        ([{"tools": "other", "action": "deny"}], "allow", {}, False),
        ([{"tools": "crm", "action": "allow"}], "deny", {}, False),
        ([rule("deny", "eq", "a")], "allow", {}, True),
        ([rule("deny", "eq", "a")], "allow", {"x": "b"}, False),
        ([rule("allow", "eq", "a")], "deny", {}, True),
        ([rule("allow", "eq", "a")], "deny", {"x": "a"}, False),
        ([rule("allow", "le", 1)], "allow", {}, True),
        ([rule("allow", "le", 1)], "allow", {"x": "many"}, True),
        ([rule("deny", "command_blacklist", "rm", "command")], "allow", {"command": "env"}, True),
    ],
)
def test_may_refuse_counts_what_the_input_could_bring(policy, rules, default, args, expected):
    assert may_refuse(policy(*rules, default=default), "crm", "refund", args) is expected


PIECES = ["1", "rm", "http://", "a.test", *" /\\.;`$(['\"@:\n\0\ud800é"]
KEYS = ["command", "args", "stdin", "shell"]


@pytest.mark.parametrize("op", get_args(Op))
def test_whatever_triggers_an_allow_rule_also_triggers_the_same_deny_rule(policy, op):
    rng = random.Random(op)
    value = {"host": "a.test", "glob": "**/rm"}.get(op, "rm" if "command" in op else "1")

    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(0, 6)))

    def data():
        return random_data(rng, text, lambda: rng.choice(KEYS))

    for key in KEYS * 25:
        given = rng.choice([data(), {name: data() for name in rng.sample(KEYS, rng.randint(0, 4))}])
        args = rng.choice([{}, {rng.choice(KEYS): text()}])
        allowing, denying = policy(rule("allow", op, value, key), default="deny"), policy(rule("deny", op, value, key))
        assert (action(allowing, given, args), action(denying, given, args)) != ("allow", "allow"), (key, given, args)
        for rules in (allowing, denying):
            assert may_refuse(rules, "crm", "refund", args) or action(rules, given, args) == "allow", (key, given, args)


def test_a_deny_rule_holds_whichever_way_an_accent_was_saved(match):
    assert match("eq", "Ko\u0308ln", {"x": "K\u00f6ln"}) == match("eq", "K\u00f6ln", {"x": "Ko\u0308ln"}) == "maybe"

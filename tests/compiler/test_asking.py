import pytest

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.chain.mermaid import mermaid
from chainwright.schemas import limits
from chainwright.schemas.plan import END, ApprovalRules, Question
from support.compiling import branch, compiled, counter, errors, task, warnings

DAY = 24 * 3600
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def approval(*branches, **block):
    return task("a", "approval", *branches, approval=block)


def ask(*branches, **block):
    return task("a", "ask", *branches, ask=block)


def gated(name, on_denied, *branches, handler="tools", **fields):
    definition = task(name, handler, *branches, **fields)
    definition["transition"]["on_denied"] = on_denied
    return definition


def on(verdict, goto="end"):
    return branch("equals", verdict, goto)


def lowered(definition, **fields):
    return compiled(definition, **fields).require().tasks[0]


def test_an_approval_block_becomes_a_question_with_a_gate():
    result = lowered(approval(question="Pay {{.input}}?", approvers=[" x ", "y"], quorum=2, authenticated=True))
    assert result.question == Question(
        text="Pay {{.input}}?", gate=ApprovalRules(approvers=("x", "y"), quorum=2, authenticated=True, expires=7 * DAY)
    )


@pytest.mark.parametrize("handler", ["approval", "ask"])
def test_the_block_is_optional(handler):
    assert lowered(task("a", handler)).question == Question()


@pytest.mark.parametrize("block", [approval, ask])
@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90m", 5400), ("7d", 7 * DAY), ("1d12h", 1.5 * DAY), (".5d", DAY / 2), ("3650d", 3650 * DAY), ("never", None)],
)
def test_an_expiry_becomes_seconds(block, text, seconds):
    assert lowered(block(expires=text)).question.gate.expires == seconds


@pytest.mark.parametrize(
    "text", ["0", "0d", "-1h", "-1d", "2d-1h", "7", "1d5", "d", "1y", "3650d1s", "9" * 400 + "d", "Never"]
)
def test_an_expiry_is_a_positive_duration_of_up_to_ten_years(text):
    assert errors(compiled(approval(expires=text))) == {("a", "bad_expires")}


@pytest.mark.parametrize(
    ("definition", "kind"),
    [
        (approval(approvers=["Ops Lead", " ops\u200b  lead"]), "bad_approver"),
        (approval(approvers=[" "]), "bad_approver"),
        (approval(approvers=[None]), "bad_approver"),
        (approval(approvers=["x" * (limits.NAME_CHARS + 1)]), "too_large"),
        (approval(approvers=[str(number) for number in range(limits.APPROVERS + 1)]), "too_large"),
        (approval(approvers=["x"], quorum=2), "bad_quorum"),
        (approval(quorum=0), "bad_quorum"),
        (approval(quorum=limits.QUORUM + 1), "bad_quorum"),
        (approval(question="{{if}}"), "bad_template"),
        (approval(question="{{var:x}}"), "bad_template"),
        (ask(question="{{.nothing}}"), "unknown_template_var"),
        (ask(expires="soon"), "bad_expires"),
        (approval(on("answered")), "dead_branch"),
        (approval(branch("gt", "1")), "dead_branch"),
        (ask(on("approved")), "dead_branch"),
        (gated("a", "nowhere"), "unknown_on_denied"),
        (task("a", on_error="wait"), "unknown_on_error"),
    ],
)
def test_a_defect_has_its_kind(definition, kind):
    assert errors(compiled(definition)) == {("a", kind)}


def test_a_gate_at_every_limit_is_accepted():
    names = [str(number).zfill(limits.NAME_CHARS) for number in range(limits.APPROVERS)]
    assert compiled(approval(approvers=names, quorum=limits.QUORUM)).findings == ()


@pytest.mark.parametrize(
    ("definition", "advice"),
    [
        (approval(aprovers=["x"]), '"approvers"'),
        (task("a", "approval", aproval={"approvers": ["x"]}), '"approval"'),
        (task("a", "approval", approvers=["x"]), "belongs in approval"),
    ],
)
def test_a_slip_that_would_open_a_gate_is_one_error(definition, advice):
    (finding,) = compiled(definition).findings
    assert (finding.severity, finding.kind) == ("error", "unknown_key")
    assert advice in finding.message


@pytest.mark.parametrize("definition", [ask(owner="x"), task("a", "approval", owner="x", descripton="x")])
def test_other_unknown_keys_stay_warnings(definition):
    assert warnings(compiled(definition)) == {("a", "unknown_key")}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"enum": [None, {"$ref": "elsewhere.json"}]},
        {"properties": {"$ref": {"type": "string"}}},
        {"$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}},
        {"items": {"$ref": "#"}},
        {"$ref": "#n", "$defs": {"n": {"$anchor": "n"}}},
        {"$id": "urn:example:a", "items": {"$ref": "urn:example:b"}, "$defs": {"b": {"$id": "urn:example:b"}}},
        {"$schema": DRAFT_7, "items": [{"$ref": "#/definitions/n"}], "definitions": {"n": True}},
    ],
)
def test_a_self_contained_schema_reaches_the_plan(schema):
    assert lowered(ask(schema=schema)).question.answer_schema == schema


@pytest.mark.parametrize(
    "schema",
    [
        "integer",
        False,
        {"type": "whole"},
        {"pattern": "("},
        {"pattern": "a{99999999999999999999}"},
        {"$schema": []},
        {"$ref": "other.json"},
        {"items": {"$dynamicRef": "other.json#n"}},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#/title", "title": "text"},
        {"$ref": "#/default", "default": {"$ref": "other.json"}},
        {"$ref": "#/default", "default": {"type": "whole"}},
        {"$ref": "#"},
    ],
)
def test_a_schema_that_could_not_check_an_answer_is_an_error(schema):
    assert errors(compiled(ask(schema=schema))) == {("a", "bad_schema")}


@pytest.mark.parametrize(
    ("tasks", "fits"),
    [
        ([task("s", "chat_completion", "a"), approval(on("approved", "z"))], True),
        ([task("s", "noop", "a", with_=[1]), approval(on("approved", "z"))], False),
        ([task("s", "noop", "a", with_=[1]), ask("z")], True),
        ([task("s", "chat_completion", "a"), ask("z")], True),
        ([gated("s", "z")], False),
        ([gated("s", "end", "z")], True),
    ],
)
def test_types_flow_through_questions_and_denials(tasks, fits):
    assert errors(compiled(*tasks, task("z", "execute_tool_calls"))) == (set() if fits else {("z", "input_type")})


@pytest.mark.parametrize(
    ("variable", "is_set"), [("a", True), ("a_eval", True), ("previous_output", True), ("last_error", False)]
)
def test_a_denial_sets_the_variables_of_a_result(variable, is_set):
    result = compiled(gated("a", "b"), task("b", input_var=variable))
    assert [finding.kind for finding in result.findings] == ([] if is_set else ["unknown_input_var"])


def test_on_denied_can_end_the_run():
    assert lowered(gated("a", "end")).on_denied == END


def test_a_loop_through_on_denied_is_found_although_a_branch_counts_it():
    assert warnings(compiled(gated("a", "a", counter("a->a")))) == {("a", "unbounded_cycle")}


def test_a_counter_on_the_denied_move_bounds_its_loop():
    assert compiled(gated("a", "b"), task("b", "noop", counter("a->b"), "a")).findings == ()


def test_denials_are_drawn():
    lines = mermaid(compiled(gated("a", "b"), gated("b", "end")).require(), HANDLERS).splitlines()
    assert [line for line in lines if "-.->" in line] == [
        '    t0 -.->|"on denied"| t1',
        '    t1 -.->|"on denied"| finish',
    ]


@pytest.mark.parametrize(
    ("of_chain", "of_task", "pauses"),
    [
        (None, None, False),
        ("pause", None, True),
        (None, "pause", True),
        ("pause", "fail", False),
        ("fail", "pause", True),
    ],
)
def test_a_tasks_on_error_overrides_the_chains(of_chain, of_task, pauses):
    assert lowered(task("a", on_error=of_task), on_error=of_chain).pauses is pauses


def test_the_chains_on_error_is_checked():
    assert errors(compiled(task("a"), on_error="Pause")) == {(None, "unknown_on_error")}


@pytest.mark.parametrize(
    "tasks",
    [
        [gated("a", "a", handler="noop")],
        [task("a", "tools", approval={"quorum": 1})],
        [task("a", "approval", ask={"question": "Why?"})],
        [task("a", on_error="pause", on_failure="b"), task("b")],
        [ask(on("expired"), "end", expires="never")],
    ],
)
def test_a_setting_without_effect_is_a_warning(tasks):
    assert warnings(compiled(*tasks)) == {("a", "no_effect")}


def test_an_authenticated_approval_is_sound():
    assert compiled(approval(authenticated=True)).findings == ()

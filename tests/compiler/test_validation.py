import pytest

from chainwright.compiler.findings import MOST_FINDINGS
from chainwright.schemas import limits
from chainwright.schemas.errors import InvalidChainError
from support.compiling import branch, compile_source, compiled, counter, errors, task, warnings

MALFORMED = {(None, "malformed")}


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (task(""), (None, "empty_id")),
        (task("end"), (None, "reserved_id")),
        (task("a", "Noop"), ("a", "unknown_handler")),
        (task("a", None), ("a", "unknown_handler")),
        (task("a", "tools", tools=None), ("a", "missing_tools")),
        (task("a", "noop", {"when": "noop"}), ("a", "unknown_operator")),
        (task("a", "noop", None), ("a", "unknown_operator")),
        (task("a", "raise_error", "b"), ("a", "unknown_goto")),
        (task("a", on_failure="end"), ("a", "unknown_on_failure")),
        *[
            (task("a", "noop", counter(edge)), ("a", "bad_edge"))
            for edge in ("", "a", "a->", "a->b", "end->a", "a -> a")
        ],
        *[
            (task("a", "noop", counter("a->a", when=when)), ("a", "bad_threshold"))
            for when in ("", "3.0", "1_0", "٣", "9" * 19)
        ],
        *[
            (task("a", "noop", branch("gt", when), eval="1"), ("a", "bad_number"))
            for when in ("", "nan", "1e999", "1,5")
        ],
        (task("a", "noop", {"operator": "edge_traversed_at_least"}), ("a", "bad_edge")),
        (task("a", timeout="30"), ("a", "bad_timeout")),
        (task("a", timeout="{{var:t}}"), ("a", "bad_timeout")),
        (task("a", execute_config={"think": "hard"}), ("a", "bad_think")),
        (task("a", with_={}, prompt_template="x"), ("a", "conflicting_input")),
        (task("a", with_=0, input_var="input"), ("a", "conflicting_input")),
        (task("a", execute_config={"retry_policy": {"max_backoff": "soon"}}), (None, "malformed")),
    ],
)
def test_a_defect_has_its_kind_and_task(definition, expected):
    assert errors(compiled(definition)) == {expected}


@pytest.mark.parametrize(
    "definition",
    [
        task(" "),
        task("a", "noop", counter("a->end", when=" +3 ")),
        task("a", "noop", counter("a->a", when="-1")),
        task("a", "noop", {"operator": "default", "when": "anything", "edge": "nonsense"}),
        task("a", execute_config={"think": "{{var:think}}", "max_tokens": "{{var:n|8}}"}),
        task("a", execute_config={"think": " TRUE ", "max_tokens": -1}),
        task("a", retry_on_failure=2.0),
        task("a", with_="", prompt_template="x"),
    ],
)
def test_an_unusual_but_lawful_task_is_accepted(definition):
    assert compiled(definition).plan


@pytest.mark.parametrize(
    "definitions",
    [
        [task("a", 3)],
        [task("a", "tools", tools="crm")],
        [task("a", "tools", tools={"name": 1})],
        [task("a", "noop", counter(["a", "a"], when=3))],
        [task("a", "noop", 7)],
        [task("a", "noop", "2"), task(2)],
        [task("a", "noop", "b"), "b"],
        [task("a", retry_on_failure=True)],
        [task("a", retry_on_failure=2.5)],
        [task("a", input_max_bytes=2**63)],
        [task("a", execute_config={"temperature": float("nan")})],
        [task("a", execute_config={"temperature": 10**5000})],
        [task("a", execute_config={"shift": 1})],
        [task("a", execute_config={"tools_policies": {"fs": {"_max": 1}}})],
        [task("a", with_={"x": [float("inf")]})],
    ],
)
def test_a_malformed_field_causes_no_other_finding(definitions):
    assert errors(compiled(*definitions)) == MALFORMED


@pytest.mark.parametrize("cap", ["many", "-1", "1.5"])
def test_max_tokens_that_is_no_number_warns_that_the_run_will_fail(cap):
    (finding,) = compiled(task("a", execute_config={"max_tokens": cap})).findings
    assert (finding.severity, finding.kind) == ("warning", "bad_max_tokens")
    assert "the run will fail" in finding.message


def test_all_validation_findings_come_at_once_and_lint_waits():
    result = compiled(task("a", "nop", "c", timeout=5), task("a", "route"), id=" ")
    assert errors(result) == {
        (None, "missing_chain_id"),
        (None, "malformed"),
        ("a", "unknown_handler"),
        ("a", "unknown_goto"),
        ("a", "duplicate_id"),
    }


def test_malformed_tasks_are_not_also_missing():
    assert errors(compile_source({"id": "c", "tasks": {}})) == MALFORMED


def test_a_finding_has_its_place_and_a_suggestion(tmp_path):
    path = tmp_path / "chain.yaml"
    path.write_text("id: c\ntasks:\n- id: review\n  handler: noop\n  transition:\n    on_failure: reveiw\n")
    with pytest.raises(InvalidChainError) as caught:
        compile_source(path).require()
    assert str(caught.value) == (
        f'{path}:6:17: error: task "review": on_failure names "reveiw", which is not a task; '
        'did you mean "review"? [unknown_on_failure]'
    )


@pytest.mark.parametrize(
    ("key", "advice"),
    [("promptTemplate", '"prompt_template"'), ("model", "belongs in execute_config"), ("owner", "remove it")],
)
def test_an_unknown_key_is_a_warning_with_advice(key, advice):
    result = compiled(task("a", **{key: "x"}), **{"$schema": "task-chain.schema.json"})
    assert result.plan
    assert warnings(result) == {("a", "unknown_key")}
    assert advice in result.findings[0].message


def test_strict_makes_warnings_errors_and_still_lints():
    result = compiled(task("a", owner="x", print="{{.nothing}}"), strict=True)
    assert errors(result) == {("a", "unknown_key"), ("a", "unknown_template_var")}


def test_strict_gives_no_plan_for_a_chain_with_a_warning():
    assert compiled(task("a", owner="x"), strict=True).plan is None


def test_a_message_spells_out_control_characters():
    (finding,) = compiled(task("a", "\x1b[2J\x9b\u202e")).findings
    assert finding.message.isprintable()


def test_the_number_of_tasks_is_limited():
    tasks = [task(f"t{number}") for number in range(limits.TASKS + 1)]
    assert compiled(*tasks[:-1]).plan
    assert errors(compiled(*tasks)) == {(None, "too_large")}


def test_the_length_of_an_id_is_limited():
    assert compiled(task("x" * limits.TASK_ID_CHARS)).plan
    assert [finding.kind for finding in compiled(task("x" * (limits.TASK_ID_CHARS + 1))).findings] == ["too_large"]


def test_a_flood_of_errors_is_cut_short_and_says_so():
    findings = compiled(task("a", execute_config={"models": [1] * 50_000})).findings
    assert len(findings) == MOST_FINDINGS + 1
    assert "stopped after" in findings[-1].message

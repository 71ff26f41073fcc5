import pytest

from support.compiling import branch, compiled, errors, task, warnings

CHAT, EXECUTE = "chat_completion", "execute_tool_calls"


@pytest.mark.parametrize(
    ("definition", "kind"),
    [
        (task("a", "route", branch("equals", " "), branch("contains", "x")), "route_without_labels"),
        (task("a", "noop", branch("equals", "")), "dead_branch"),
        (task("a", CHAT, branch("equals", "Executed")), "dead_branch"),
        (task("a", CHAT, branch("equals", "failed")), "dead_branch"),
        (task("a", CHAT, branch("equals", "x"), output_template="x"), "dead_branch"),
        (task("a", EXECUTE, branch("ends_with", "tools")), "dead_branch"),
        (task("a", CHAT, branch("gt", "1")), "dead_branch"),
        (task("a", "tools", branch("le", "1")), "dead_branch"),
        (task("a", output_template="{{edge_count:a->b}}"), "bad_edge_count"),
        (task("a", print="{{edge_count:}}"), "bad_edge_count"),
        (task("a", print="{{edge_count:end->a}}"), "bad_edge_count"),
        (task("a", prompt_template="{{var:}}"), "empty_var_macro"),
        (task("a", print="{{- .b_error }}"), "unknown_template_var"),
        (task("step-one", print="{{.step-one}}"), "unknown_template_var"),
        (task("a", with_={"to": ["{{.inptu}}"]}), "unknown_template_var"),
        (task("a", eval="{{.b}}"), "unknown_template_var"),
        (task("a", prompt_template="{{if .input}}"), "bad_template"),
        (task("a", print="{{var:x}} {{toYaml .input}}"), "bad_template"),
        (task("a", "tools", output_template="{{"), "bad_template"),
        (task("a", with_={"x": "{{var:x}}"}), "bad_template"),
        *[(task("a", input_var=name), "unknown_input_var") for name in ("a", "previous_output", "last_error", "b")],
        (task("a", EXECUTE, prompt_template="x"), "input_type"),
        (task("a", EXECUTE, with_="text {{.input}}"), "input_type"),
        (task("a", CHAT, with_={"q": "{{.input}}"}), "input_type"),
        (task("a", CHAT, with_=3), "input_type"),
    ],
)
def test_a_defect_has_its_kind(definition, kind):
    assert errors(compiled(definition)) == {(definition["id"], kind)}


@pytest.mark.parametrize(
    "definition",
    [
        task("a", "noop", branch("contains", "")),
        task("a", EXECUTE, branch("starts_with", "fail")),
        task("a", "tools", branch("equals", "anything")),
        task("a", "raise_error", branch("equals", "anything")),
        task("a", CHAT, branch("equals", "yes"), branch("ge", " -0.5 "), eval="{{.a.OutputTokens}}"),
        task("a", "tools", branch("lt", "1e3"), output_template="{{.count}}"),
        task("a", "route", branch("equals", "none"), branch("gt", "3")),
        task("a", print="{{.input}}{{.previous_output}}{{.last_error}}{{.a}}{{.a_error}}{{.a_eval}}"),
        task("a", print="{{if .other}}{{upper .other}}{{end}}"),
        task("a", print="{{range .input}}{{.name}}{{end}}{{with .input}}{{.name}}{{end}}"),
        task("a", print="{{if gt {{edge_count:a->a}} 1}}{{var:x|y}}{{end}}"),
        task("a", CHAT, system_instruction="{{.nothing}} {{"),
        task("a", output_template="{{"),
        task("a", print="{{edge_count: a->a }}"),
        task("a", execute_config={"model": "{{var:}}"}),
        task("a", EXECUTE, with_="{{.input}}"),
        task("a", "route", branch("equals", "x"), with_=3),
    ],
)
def test_a_lawful_task_is_accepted(definition):
    assert compiled(definition).require()


def test_error_variables_are_set_only_past_a_failure_move():
    result = compiled(
        task("a", "tools", "fine", on_failure="rescue"),
        task("fine", input_var="a_error"),
        task("rescue", "noop", "later", input_var="a"),
        task("later", input_var="a_error"),
    )
    assert errors(result) == {("fine", "unknown_input_var")}


def test_an_eval_variable_is_set_only_past_a_success():
    result = compiled(task("a", "tools", "b", on_failure="c"), *(task(name, input_var="a_eval") for name in "bc"))
    assert errors(result) == {("c", "unknown_input_var")}


def test_a_loop_can_set_a_variable_for_an_earlier_task():
    assert compiled(task("a", "noop", "b", input_var="b"), task("b", "noop", "a")).plan


def test_inputs_of_unreachable_tasks_are_not_checked():
    result = compiled(task("a", "raise_error", "b"), task("b", EXECUTE, prompt_template="x", input_var="nothing"))
    assert result.plan
    assert ("b", "unreachable_task") in warnings(result)


@pytest.mark.parametrize(
    ("sources", "fits"),
    [
        ([task("a", "noop", "b", prompt_template="x"), task("b", "route", branch("equals", "x", "run"))], False),
        ([task("a", "tools", "run", output_template="x")], False),
        ([task("a", "tools", "run", prompt_template="x")], True),
        ([task("a", "noop", "run", output_template="x")], True),
        ([task("a", "raise_error", on_failure="run", prompt_template="x")], False),
        ([task("a", CHAT, on_failure="run", prompt_template="x")], True),
        ([task("a", CHAT, "b"), task("b", "tools", on_failure="run", output_template="x")], True),
        ([task("a", CHAT, "run"), task("unreached", "noop", "run", prompt_template="x")], True),
        ([task("a", CHAT, "b", on_failure="c"), task("b"), task("c", "noop", "run", input_var="last_error")], False),
        (
            [
                task("a", CHAT, branch("equals", "executed", "b"), "join"),
                task("b", "noop", "join", prompt_template="x"),
                task("join", "noop", "run"),
            ],
            True,
        ),
    ],
)
def test_types_follow_the_moves(sources, fits):
    assert errors(compiled(*sources, task("run", EXECUTE))) == (set() if fits else {("run", "input_type")})


@pytest.mark.parametrize(("variable", "fits"), [("input", True), ("a", True), ("b", False), ("a_eval", False)])
def test_input_var_is_checked_by_what_the_variable_can_hold(variable, fits):
    result = compiled(
        task("a", CHAT, "b"), task("b", "noop", "run", prompt_template="x"), task("run", EXECUTE, input_var=variable)
    )
    assert errors(result) == (set() if fits else {("run", "input_type")})


@pytest.mark.parametrize(
    "definition",
    [
        task("a", system_instruction="Be brief."),
        task("a", CHAT, output_template="x"),
        task("a", CHAT, tools={"name": "crm"}),
        task("a", CHAT, system_instruction="Answer {{.input}}"),
        task("a", "route", branch("equals", "x"), execute_config={"tools": ["*"]}),
        task("a", "tools", execute_config={"retry_policy": {"max_attempts": 3}}),
        task("a", "tools", tools={"name": "crm", "args": {"who": "{{.input}}"}}),
        task("a", "tools", branch("equals", "ok")),
        task("a", EXECUTE, branch("equals", "failed")),
        task("a", "raise_error", print="x"),
        task("a", "noop", "end", "end"),
        task("a", "noop", {"operator": "default", "edge": "a->a"}),
    ],
)
def test_a_field_without_effect_is_a_warning(definition):
    result = compiled(definition)
    assert result.plan
    assert warnings(result) == {("a", "no_effect")}


def test_harmless_leftovers_get_no_warning():
    config = {"model": "m", "tools": [], "retry_policy": {}}
    assert not compiled(task("a", execute_config=config, system_instruction="")).findings

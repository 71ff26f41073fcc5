"""What surrounds a task's handler: its input, its eval, its branches, `print` and `debug`."""

import pytest

from support.builders import chain, path_of, probe, task, when


async def test_with_builds_a_tools_arguments_and_keeps_their_types(project):
    shape = {"id": "{{.input.id}}", "tags": "{{.input.tags}}", "note": "order {{.input.id}}", "fixed": [1, None]}
    await project.run(chain(probe(**{"with": shape})), {"id": 1234567, "tags": ["a"]})

    assert project.calls[0]["input"] == {"id": 1234567, "tags": ["a"], "note": "order 1234567", "fixed": [1, None]}


async def test_a_missing_value_in_with_ends_the_run_before_the_call(project):
    record = await project.run(chain(probe(**{"with": {"to": "{{.input.email}}"}})), {"name": "Noor"})

    assert (record.error_kind, record.steps, project.calls) == ("chain", (), [])
    assert "email" in record.error


async def test_eval_and_the_numeric_operators_branch_on_a_result(project):
    branches = [when("gt", "100", "gt"), when("ge", "100", "ge"), when("lt", "-0.5", "lt"), when("le", "1e1", "le")]
    definition = chain(
        task("rate", eval="{{.rate.score}}", branches=branches, goto="other"),
        *(task(name, prompt_template=f"{name} {{{{.rate_eval}}}}") for name in ("gt", "ge", "lt", "le", "other")),
    )
    outputs = [(await project.run(definition, {"score": score})).output for score in (2500000, 100, -1, 10, 10.5, "7")]

    assert outputs == ["gt 2500000", "ge 100", "lt -1", "le 10", "other 10.5", "le 7"]


@pytest.mark.parametrize("score", ["high", "NaN", "1_0", ""])
async def test_an_eval_that_is_no_number_is_an_error_under_a_numeric_operator(project, score):
    record = await project.run(
        chain(task("rate", eval="{{.input}}", branches=[when("gt", "1", "end")], goto="end")), score
    )

    assert (record.error_kind, path_of(record)) == ("chain", [("rate", 0, score)])
    assert "not a number" in record.error


async def test_a_routes_label_is_a_variable(project):
    project.model.script({"content": "Billing."})
    router = task("pick", "route", branches=[when("equals", "billing", "show")])

    assert (await project.run(chain(router, task("show", input_var="pick_eval")))).output == "billing"


async def test_a_chain_that_names_no_eval_variable_does_not_see_them(project):
    record = await project.run(
        chain(task("a", goto="b"), task("b", prompt_template='{{keys . | sortAlpha | join ","}}'))
    )

    assert record.output == "a,input,previous_output"


@pytest.mark.parametrize(
    ("debug", "expected"), [(True, [("hello", "done"), ("<done>", "<done>")]), (False, [(None, None)] * 2)]
)
async def test_debug_records_each_steps_input_and_output(project, debug, expected):
    record = await project.run(chain(probe(goto="wrap"), task("wrap", prompt_template="<{{.probe}}>"), debug=debug))

    assert [(step.input, step.output) for step in record.steps] == expected


async def test_print_sees_the_output_just_produced(project):
    assert (await project.run(chain(probe(print="got {{.probe}}")))).prints == ("got done",)


async def test_a_vars_value_is_text_and_never_a_template(project):
    value = '{{fail "ran"}} {{edge_count:a->a}}'

    assert (await project.run(chain(task("a", prompt_template="{{var:x}}!")), vars={"x": value})).output == f"{value}!"


async def test_a_blank_input_tells_the_failure_handler_the_first_error(project):
    first, second = (
        probe("a", args={"fail": "first"}, on_failure="b"),
        probe("b", args={"fail": "second"}, on_failure="c"),
    )
    record = await project.run(chain(first, second, task("c", prompt_template=" ")), "")

    assert "first" in project.calls[1]["input"]
    assert ('"a"' in record.output, "first" in record.output, "second" in record.output) == (True, True, False)


async def test_retry_on_failure_repeats_a_side_effect_under_one_key(project):
    await project.run(chain(probe(args={"fail": "no"}, retry_on_failure=1, on_failure="other"), probe("other")))
    first, again, other = (call["key"] for call in project.calls)

    assert first == again != other


async def test_without_a_tool_name_the_args_choose_among_several_tools(project):
    chosen = await project.run(chain(probe(tool="", args={"tool": "read"})))
    unchosen = await project.run(chain(probe(tool="")))

    assert (chosen.output, "give tools.tool_name" in unchosen.error) == ("done", True)


async def test_a_three_way_route_visits_one_branch(project):
    project.model.script({"content": "b"})
    router = task("pick", "route", branches=[when("equals", label, label) for label in "abc"])
    record = await project.run(chain(router, *(probe(label, args={"give": label}) for label in "abc")))

    assert [step.task for step in record.steps] == ["pick", "b"]
    assert [call["args"]["give"] for call in project.calls] == ["b"]

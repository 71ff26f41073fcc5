"""Short tasks at run time: conditions, cases, loops, refusals and the chain's input."""

from support.builders import chain, gated, task


def ran(record):
    return [step.task for step in record.steps if not step.skipped]


async def test_tasks_follow_the_file_and_a_skipped_one_passes_its_input_on(project):
    record = await project.run(
        chain(
            {"id": "first", "if": "{{gt .input.n 5}}", "fail": "too many"},
            {"id": "order", "set": {"give": {"n": "{{add .input.n 1}}", "who": "{{var:who}}"}}},
            {"id": "unused", "if": False, "tool": "probe.work", "with": "{{.input.missing}}", "next": "end"},
            {"id": "work", "tool": "probe.work", "print": "{{var:who}} got {{.work}}", "next": "full"},
            task("full", goto="text"),
            {"id": "text", "set": '{{.work}} {{.unused | default "unset"}}'},
            {"id": "last", "if": "{{var:go}}", "set": None},
        ),
        {"n": 2},
        vars={"who": "{{.input}}", "go": "false"},
    )

    assert record.output == '{"n":3,"who":"{{.input}}"} unset', record.error
    assert ran(record) == ["order", "work", "full", "text"]
    assert [step.printed for step in record.steps if step.printed] == ['{{.input}} got {"n":3,"who":"{{.input}}"}']
    assert len(project.calls) == 1


async def test_cases_compare_the_output_or_the_switch(project):
    definition = chain(
        {"id": "pick", "set": "{{.input}}", "cases": {"1000000": "end", "true": "other"}},
        {"id": "other", "set": "x", "switch": "{{.other | upper}}", "cases": {"x": "end"}, "next": "last"},
        {"id": "last", "set": "last"},
    )

    assert (await project.run(definition, 1_000_000)).output == 1_000_000
    assert (await project.run(definition, True)).output == "last"
    assert (await project.run(definition, "odd")).error == 'task "pick": no case matches "odd"; add a case, or next'


async def test_a_case_matches_a_number_or_a_boolean_however_it_is_spelt_and_text_only_exactly(project):
    project.write(
        "workflows/pick.yaml",
        """
        id: pick
        tasks:
          - {id: pick, switch: "{{.input.v}}", set: 0, cases: {1.0: hit, 2.50: hit, True: hit}, next: end}
          - {id: hit, set: "{{.pick_eval}}"}
        """,
    )

    outputs = [(await project.run("pick", {"v": value})).output for value in (1.0, 2.5, True, "2.50", "2.5", "true")]

    assert outputs == ["1.0", "2.50", "True", "2.50", 0, 0]


async def test_one_visit_more_than_max_visits_fails_the_task(project):
    work = {"id": "work", "tool": "probe.work", "max_visits": 2, "retry_on_failure": 1, "next": "work"}

    record = await project.run(chain({**work, "on_failure": "give_up"}, {"id": "give_up", "fail": "{{.last_error}}"}))

    assert record.error.startswith('task "give_up" failed: task "work" failed: it has reached its max_visits of 2')
    assert len(project.calls) == 2


async def test_an_if_that_gives_no_boolean_fails_the_run_before_the_task(project):
    record = await project.run(chain({"id": "work", "if": "{{.input}}", "tool": "probe.work"}), "yes")

    assert record.error.startswith('task "work": if must give true or false, not "yes"')
    assert (record.status, project.calls) == ("FAILED", [])


async def test_a_rejection_and_an_expiry_each_have_their_own_exit(project):
    def asking(expires, **exits):
        first = {"id": "check", "approval": {"question": "{{var:q|Go}}?", "expires": expires}, **exits}
        return chain(first, {"id": "work", "tool": "probe.work", "next": "end"}, {"id": "other", "set": "other"})

    async def rejected(**exits):
        ask = await project.ask(run := await project.start(asking("1h", **exits)))
        assert ask.question == "Go?"
        await project.client.answer(ask.id, "reject")
        return await project.result(run)

    assert (await rejected(on_denied="other")).output == "other"
    assert (await rejected(on_expired="other")).status == "BLOCKED"
    assert (await project.run(asking("1ms", on_expired="other"))).output == "other"
    assert (await project.run(asking("1ms", on_denied="other"))).status == "BLOCKED"
    assert project.calls == []


async def test_a_tool_that_the_policy_denies_goes_to_on_denied(project):
    project.write("policy.json", gated(action="deny"))
    work = {"id": "work", "tool": "probe.work", "on_denied": "why", "next": "end"}

    record = await project.run(chain(work, {"id": "why", "set": "{{.work}}"}))

    assert "denied" in record.output
    assert project.calls == []


async def test_call_and_map_take_a_name_and_a_child_checks_its_input(project):
    project.write("workflows/double.json", chain({"id": "twice", "set": "{{mul .input 2}}"}, input={"type": "integer"}))
    definition = chain({"id": "all", "map": "double"}, {"id": "one", "call": "double", "with": "{{len .all}}"})

    assert (await project.run(definition, [5, 6])).output == 4
    assert "does not fit the input schema" in (await project.run(definition, ["5"])).error


async def test_simulate_gives_the_outputs_and_any_other_status_fails_it(project):
    request = {"objective": "Cool.", "domain": "SCIENTIFIC_DISCOVERY", "task_type": "ADAPTIVE_DISCOVERY_LOOP"}
    request["constraints"] = {"endpoint_error_tolerance_c": "{{.input}}", "max_iterations": 1}
    definition = chain({"id": "cool", "simulate": request, "next": "end", "on_failure": "why"}, {"id": "why", "set": 0})

    assert "final_temperature_c" in (await project.run(definition, 10)).output
    assert "ended as FAILED" in (await project.run(definition, 1e-6)).steps[0].error


async def test_a_fork_from_a_skipped_task_tests_its_if_again(project):
    maybe = {"id": "maybe", "if": "{{var:go}}", "set": "{{.first}} and more"}
    project.write(
        "workflows/maybe.json", chain({"id": "first", "tool": "probe.work"}, maybe, input={"type": "integer"})
    )
    skipped = await project.run("maybe", 1, vars={"go": "false"})

    fork = await project.client.fork(skipped.id, "maybe", vars={"go": "true"})

    assert (skipped.output, (await project.result(fork)).output, len(project.calls)) == ("done", "done and more", 1)

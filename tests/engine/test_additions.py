"""What Chainwright adds to the chain format, and where it departs from contenox on purpose."""

import pytest

from support.builders import after, agent, calls, chain, chat, path_of, probe, reply_of, task, when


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


async def test_an_instruction_with_a_counter_replaces_its_earlier_copy(project):
    project.model.respond = lambda _: {"content": "More."}
    loop = chat(
        system_instruction="Round {{edge_count:chat->chat}}.", branches=[after("chat->chat", 2, "end")], goto="chat"
    )
    record = await project.run(chain(loop))

    assert [message["content"] for message in record.output["messages"] if message["role"] == "system"] == ["Round 2."]


async def test_a_vars_value_is_text_and_never_a_template(project):
    value = '{{fail "ran"}} {{edge_count:a->a}}'

    assert (await project.run(chain(task("a", prompt_template="{{var:x}}!")), vars={"x": value})).output == f"{value}!"


async def test_shift_fails_rather_than_drop_the_question(project):
    record = await project.run(chain(chat(config={"shift": True}), token_limit=20), "x" * 400)

    assert "shift cannot help" in record.error
    assert project.model.requests == []


async def test_a_result_is_capped_by_what_the_whole_conversation_leaves(project):
    project.model.script(calls({"bytes": 4000}), {"content": "Done."})
    record = await project.run(agent(token_limit=2000), "x" * 2000)

    report = record.output["messages"][2]["content"]
    # The question takes 500 tokens, the call's arguments 3, and 500 are kept back.
    assert '"max_bytes":2991,"original_bytes":4000,"preview":"' in report


async def test_a_failed_batch_hands_on_the_results_so_far_and_stubs(project):
    project.model.script(calls({"give": "one"}, {"until": "go"}, {"give": "three"}, tool="probe.read"))
    definition = agent(act={"timeout": "2s", "on_failure": "rescue"})
    record = await project.run({**definition, "tasks": [*definition["tasks"], task("rescue")]})

    results = [message["content"] for message in record.output["messages"][2:]]
    assert results == ["one", *['{"error":"this call got no result"}'] * 2]
    assert len(project.calls) == 2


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


async def test_call_ids_that_a_server_repeats_are_made_unique(project):
    same = {"tool_calls": [{"name": "probe.work", "arguments": "{}", "id": "call_0"}]}
    project.model.script(same, same, {"content": "Done."})
    record = await project.run(agent())

    assert len({call["id"] for message in record.output["messages"] for call in message.get("callTools", ())}) == 2


async def test_the_next_candidate_is_asked_when_a_backend_lacks_the_model(project):
    project.configure(providers=("scripted", "other"))
    absent = {"error": {"status": 404, "message": "no such model"}}
    project.model.script(absent, absent, {"content": "Here."})
    record = await project.run(
        chain(chat(config={"models": ["big", "small"], "providers": ["bedrock", "scripted", "other"]}))
    )

    assert (reply_of(record), record.output["model"]) == ("Here.", "small")
    asked = [(request.provider, request.body["model"]) for request in project.model.requests]
    assert asked == [("scripted", "big"), ("other", "big"), ("scripted", "small")]


async def test_an_error_inside_a_stream_is_retried_and_its_text_is_dropped(project):
    cut = b'data: {"choices":[{"index":0,"delta":{"content":"Hel"}}]}\n\n'
    overloaded = b'data: {"error":{"type":"overloaded_error","message":"busy"}}\n\n'
    project.model.script({"raw": cut + overloaded}, {"raw": cut}, {"content": "Hello"})
    record = await project.run(chain(chat(config={"retry_policy": {"max_attempts": 3, "initial_backoff": "1ms"}})))

    assert (reply_of(record), record.usage.model_calls) == ("Hello", 3)


async def test_running_out_of_credit_makes_one_request(project):
    project.model.script({"error": {"status": 429, "message": "no credit", "code": "insufficient_quota"}})
    record = await project.run(chain(chat(config={"retry_policy": {"max_attempts": 5, "initial_backoff": "1ms"}})))

    assert "no credit" in record.error
    assert len(project.model.requests) == 1


async def test_retry_after_becomes_temporals_delay(project):
    project.model.script({"error": {"status": 429, "message": "slow down", "headers": {"Retry-After": "900"}}})
    run = await project.start(chain(chat(config={"retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}})))
    await project.notice(run, "slow down")

    (pending,) = (
        await (await project.temporal()).get_workflow_handle(run).describe()
    ).raw_description.pending_activities
    assert 890 < pending.last_failure.application_failure_info.next_retry_delay.ToSeconds() <= 900
    assert pending.maximum_attempts == 2


async def test_a_route_fails_if_shift_cannot_keep_the_system_messages(project):
    history = [{"role": "system", "content": "x" * 100}, {"role": "user", "content": "Hi"}]
    router = task(
        "pick", "route", branches=[when("equals", "a", "end")], execute_config={"shift": True, "max_tokens": 70}
    )
    record = await project.run(chain(router, token_limit=100), history, input_type="chat_history")

    assert ("shift cannot keep" in record.error, project.model.requests) == (True, [])


async def test_without_a_tool_name_the_args_choose_among_several_tools(project):
    chosen = await project.run(chain(probe(tool="", args={"tool": "read"})))
    unchosen = await project.run(chain(probe(tool="")))

    assert (chosen.output, "give tools.tool_name" in unchosen.error) == ("done", True)


@pytest.mark.parametrize("shift", [True, False])
async def test_a_result_is_not_cut_for_the_sake_of_messages_that_shift_will_drop(project, shift):
    sizes = [3_000, 3_000, 3_000, 9_000]
    project.model.script(*(calls({"bytes": size}) for size in sizes), {"content": "done"})

    await project.run(agent({"shift": shift}, token_limit=2_400))

    seen = [request.body["messages"][-1]["content"] for request in project.model.requests[1:]]
    assert ["tool_result_too_large" in each for each in seen] == [False, False, not shift, True]

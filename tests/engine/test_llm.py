"""The verbs `llm` and `agent`."""

import pytest

from support.builders import calls, chain, down, gated, said, work
from support.project import kill


def llm(**keys):
    return chain({"id": "ask", "llm": "Say: {{.input}}", **keys})


def agent(*later, **keys):
    return chain({"id": "work", "agent": "{{.input}}", "tools": ["probe"], **keys}, *later)


async def test_llm_sends_its_templates_to_its_model_and_gives_text(project):
    project.configure(providers=("scripted", "other"))
    project.model.script({"content": " Hello.\n"})
    definition = llm(system="{{var:tone}} {{.input.to}}", model="{{var:m}}", temperature=0.5)

    record = await project.run(definition, {"to": ["a&b"]}, vars={"tone": "Dry.", "m": "other/org/big"})

    body = project.model.requests[0].body
    assert (record.output, record.output_type) == ("Hello.", "string")
    assert [each["content"] for each in body["messages"]] == ['Dry. ["a&b"]', 'Say: {"to":["a&b"]}']
    assert (body["model"], body["temperature"], "tools" in body) == ("org/big", 0.5, False)


async def test_a_reply_that_does_not_fit_goes_back_twice(project):
    project.model.script({"content": "Yes."}, {"content": '{"value": "yes"}'}, {"content": '{"value": false}'})
    project.model.script(*[{"content": "1"}] * 3)
    definition = llm(schema={"type": "boolean"})

    mended, failed = await project.run(definition), await project.run(definition)

    first, second, third, *_ = project.model.requests
    assert (mended.output, len(mended.steps), mended.usage.model_calls) == (False, 1, 3)
    assert first.body["response_format"]["json_schema"]["schema"]["properties"] == {"value": {"type": "boolean"}}
    assert ("is not JSON" in said(second), '"yes" is not of type "boolean"' in said(third)) == (True, True)
    assert ("after 2 corrections" in failed.error, failed.usage.model_calls) == (True, 3)


async def test_a_busy_provider_is_asked_again(project):
    project.model.script(down(503), {"content": "Now."})

    assert (await project.run(llm())).output == "Now."


async def test_max_attempts_of_one_in_the_settings_turns_that_off(project):
    project.write("chainwright.toml", f"{(project.root / 'chainwright.toml').read_text()}\n[retry]\nmax_attempts = 1")
    project.model.script(down(503), {"content": "Now."})

    assert (await project.run(llm())).status == "FAILED"


async def test_a_missing_var_anywhere_stops_the_run_before_any_call(project):
    record = await project.run(agent({"id": "later", "if": "{{var:go}}", "set": 1}))

    assert ('the var "go" is missing' in record.error, project.model.requests) == (True, [])


async def test_an_agent_makes_each_call_and_is_told_of_bad_ones(project):
    broken = {"tool_calls": [{"name": "probe.work", "arguments": "{n"}]}
    project.model.script(calls({"n": 1}), calls({"n": 1}, {"n": 2}), broken, calls({}, tool="probe.read"))
    project.model.script({"content": "Three."}, {"content": '{"made": 3}'})

    record = await project.run(agent(tools=["probe.work"], schema={"type": "object", "required": ["made"]}))

    requests = project.model.requests
    assert (record.output, [step.task for step in record.steps]) == ({"made": 3}, ["work"]), record.error
    assert [call["input"]["n"] for call in project.calls] == [1, 1, 2]
    assert len({call["key"] for call in project.calls}) == 3
    assert ("are not a JSON object" in said(requests[3]), "is not allowed" in said(requests[4])) == (True, True)
    assert [(len(each.body.get("tools", ())), "response_format" in each.body) for each in requests[4:]] == [
        (1, False),
        (0, True),
    ]


async def test_an_agent_that_runs_out_of_turns_fails_and_a_retry_continues_its_conversation(project):
    project.model.script(calls({"n": 1}), calls({"n": 2}), calls({"n": 3}), {"content": "Done."})

    failed = await project.run(agent(max_turns=2))
    await project.client.retry(failed.id)

    assert "still calling tools after its max_turns of 2" in failed.error
    assert (await project.result(failed.id)).output == "Done."
    assert [call["input"]["n"] for call in project.calls] == [1, 3]
    assert project.model.requests[2].body == project.model.requests[1].body


async def test_a_further_attempt_repeats_no_side_effect_and_each_gated_call_is_approved(project):
    project.write("policy.json", gated())
    project.model.script(calls({"n": 1}), down(), calls({"n": 2}), {"content": "Done."})
    run = await project.start(agent(retry_on_failure=1))
    await project.client.answer((first := await project.ask(run)).id, "approve")
    await project.client.answer((await project.ask(run, first)).id, "reject")

    assert (await project.result(run)).output == "Done."
    assert [call["input"] for call in project.calls] == [{"n": 1}]


async def test_a_misspelt_tool_anywhere_stops_the_run_before_any_call(project):
    misspelt = [
        *({"agent": "Go.", "tools": tools} for tools in (["probe.wrok"], ["prboe"], ["*", "!probe.wrok"])),
        {"tool": "probe.wrok"},
        {"set": 1, "undo": {"tool": "probe.wrok"}},
        {"parallel": {"one": {"tool": "prboe.work"}}},
    ]

    records = [await project.run(chain({"id": "first", **work()}, {"id": "later", **each})) for each in misspelt]

    for record in records:
        assert (record.error_kind, "later" in record.error, "did you mean" in record.error) == ("setup", True, True), (
            record.error
        )
    assert (project.calls, project.model.requests) == ([], [])


async def test_an_agent_fails_without_a_provider_that_did_not_load_and_on_failure_takes_over(project):
    project.write("tools/broken.py", "raise RuntimeError('no database')")

    record = await project.run(agent({"id": "why", "set": "{{.last_error}}"}, tools=["broken"], on_failure="why"))

    assert ("no database" in record.output, project.model.requests) == (True, [])


async def test_the_advice_for_a_cut_off_reply_and_the_step_limit_fits_a_short_task(project):
    project.configure(max_steps=2)
    project.model.script({"content": "Hel", "finish_reason": "length"})

    cut, endless = await project.run(llm()), await project.run(chain({"id": "a", "set": 1, "next": "a"}))

    assert ("raise max_tokens" in cut.error, "execute_config" in cut.error) == (True, False)
    assert "bound the loop with max_visits" in endless.error


@pytest.mark.long
async def test_a_worker_that_is_killed_inside_an_agent_repeats_no_finished_request_or_call(project):
    project.model.script(calls({"n": 1}), calls({"n": 2}, {"n": 3, "until": "go"}, {"n": 4}), {"content": "Done."})
    worker = await project.spawn()
    run = await project.start(agent())
    await project.slow_call(run, 3)

    kill(worker)
    await project.spawn()
    await project.client.answer((ask := await project.ask(run)).id, "done", value="found")

    assert (ask.kind, (await project.result(run)).output) == ("unknown_outcome", "Done.")
    assert ([call["input"]["n"] for call in project.calls], len(project.model.requests)) == ([1, 2, 3, 4], 3)
    assert "found" in project.model.requests[2].body["messages"][-2]["content"]

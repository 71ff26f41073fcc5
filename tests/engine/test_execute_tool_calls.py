"""The `execute_tool_calls` handler: each of a model's calls gets one result, which fits the token limit."""

import pytest

from support.builders import agent, calls, reply_of, task


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": ' + "[" * 5000 + "]" * 5000 + "}", "[1]"], ids=len)
async def test_arguments_that_are_not_a_json_object_never_reach_a_tool(project, arguments):
    project.model.script({"tool_calls": [{"name": "probe.work", "arguments": arguments}]})
    record = await project.run(agent())

    assert (record.error_kind, record.task, project.calls) == ("task", "act", [])


async def test_a_call_cut_off_by_the_token_limit_is_not_run(project):
    project.model.script({"tool_calls": [{"name": "probe.work", "arguments": ""}], "finish_reason": "length"})
    record = await project.run(agent())

    assert "cut off" in record.error
    assert project.calls == []


async def test_every_call_of_a_batch_gets_one_result_when_the_second_is_refused(project):
    batch = calls({"give": "one"}, {}, {"give": "three"})
    batch["tool_calls"][1]["name"] = "probe.read"
    project.model.script(batch, {"content": "Done."})
    record = await project.run(agent(act={"execute_config": {"hide_tools": ["read"]}}))

    # The model server refuses a request in which calls and results do not pair.
    assert reply_of(record) == "Done."
    results = [message["content"] for message in project.model.requests[1].body["messages"][2:]]
    assert (results[0], results[2]) == ("one", "three")
    assert "not allowed" in results[1]


async def test_a_failed_batch_passes_on_the_results_so_far_and_stubs(project):
    project.model.script(calls({"give": "one"}, {"until": "go"}, {"give": "three"}, tool="probe.read"))
    definition = agent(act={"timeout": "2s", "on_failure": "rescue"})
    record = await project.run({**definition, "tasks": [*definition["tasks"], task("rescue")]})

    results = [message["content"] for message in record.output["messages"][2:]]
    assert results == ["one", *['{"error":"this call got no result"}'] * 2]
    assert len(project.calls) == 2


async def test_a_result_is_capped_by_what_the_whole_conversation_leaves(project):
    project.model.script(calls({"bytes": 4000}), {"content": "Done."})
    record = await project.run(agent(token_limit=2000), "x" * 2000)

    report = record.output["messages"][2]["content"]
    # The question takes 500 tokens, the call's arguments 3, and 500 are kept back.
    assert '"max_bytes":2991,"original_bytes":4000,"preview":"' in report


@pytest.mark.parametrize("shift", [True, False])
async def test_a_result_is_not_cut_for_the_sake_of_messages_that_shift_will_drop(project, shift):
    sizes = [3_000, 3_000, 3_000, 9_000]
    project.model.script(*(calls({"bytes": size}) for size in sizes), {"content": "done"})

    await project.run(agent({"shift": shift}, token_limit=2_400))

    seen = [request.body["messages"][-1]["content"] for request in project.model.requests[1:]]
    assert ["tool_result_too_large" in each for each in seen] == [False, False, not shift, True]

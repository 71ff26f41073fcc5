"""Runs started and answered with Temporal's own tools, by someone who has no Chainwright client."""

import asyncio
import json
import subprocess
import uuid

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from support.builders import chain, chat, gated, probe, reply_of, task
from support.project import TEST_WAIT_SECONDS


async def run_by_name(project, text):
    """`text` is sent as it is, as the web UI and `temporal workflow start` send what was typed."""
    await project.work()
    payload = RawValue(Payload(metadata={"encoding": b"json/plain"}, data=text.encode()))
    client = await project.temporal()
    handle = await client.start_workflow("ChainWorkflow", payload, id=uuid.uuid4().hex, task_queue=project.queue)
    return await project.result(handle.id)


@pytest.mark.parametrize(
    ("fields", "output", "kind"),
    [
        ({}, "", "string"),
        ({"input": "héllo"}, "héllo", "string"),
        ({"input": {"amount": 5}}, {"amount": 5}, "json"),
        ({"input": 5}, 5, "int"),
        ({"input": 5, "input_type": "json"}, 5, "json"),
    ],
)
async def test_the_input_reaches_the_chain_with_its_type(project, fields, output, kind):
    project.write("workflows/team/echo.json", chain(task("echo")))
    record = await run_by_name(project, json.dumps({"chain": "team/echo", **fields}))

    assert (record.status, record.chain, record.output, record.output_type) == ("COMPLETED", "team/echo", output, kind)


async def test_vars_and_a_conversation_reach_the_model(project):
    project.write("workflows/talk.json", chain(chat(system_instruction="Speak {{var:language}}.")))
    project.model.script({"content": "Hei."})
    request = {
        "input": [{"role": "user", "content": "Hi"}],
        "input_type": "chat_history",
        "vars": {"language": "Norsk"},
    }

    assert reply_of(await run_by_name(project, json.dumps({"chain": "talk", **request}))) == "Hei."
    assert [message["content"] for message in project.model.requests[0].body["messages"]] == ["Speak Norsk.", "Hi"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"chain": "pai"}', 'did you mean "pay"?'),
        ('{"chain": "../outside"}', "no chain of that name"),
        ('{"chain": "../outside.json"}', "no chain of that name"),
        ('{"chain": "pay", "inptu": "x"}', '"inptu"'),
        ('{"chain": "pay", "vars": {"n": 1}}', 'its "vars" is wrong'),
        ('{"chain": "pay", "input": "x", "input_type": "int"}', "the input type is int, but the input is string"),
        ('{"chain": "pay", "input_type": "text"}', 'its "input_type" is wrong'),
        ('{"chain": "broken"}', "nowhere"),
        ('{"chain": "pay\\ud800"}', "surrogate"),
        ('{"chain": "pay", "\\ud800": 1}', "surrogate"),
        ('{"chain": "pay", "input": "\\ud800"}', "surrogate"),
        ('{"chain": "pay", "vars": {"n": "\\ud800"}}', "surrogate"),
        ('{"chain": "pay"', "valid JSON"),
        ('{"input": "x"}', 'its "chain" is wrong'),
        ('"pay"', "the input must be one JSON object"),
    ],
)
async def test_a_bad_request_ends_as_a_failed_run_that_says_why(project, text, why):
    project.write("workflows/pay.json", chain(probe()))
    project.write("workflows/broken.json", chain(probe(goto="nowhere")))
    project.write("outside.json", chain(probe()))
    record = await run_by_name(project, text)

    assert (record.status, record.error_kind, project.calls) == ("FAILED", "setup", [])
    assert why in record.error


async def test_a_broken_policy_stops_the_run_before_any_call(project):
    project.write("workflows/pay.json", chain(probe()))
    project.write("policy.json", gated(action="aprove"))
    record = await run_by_name(project, '{"chain": "pay"}')

    assert (record.status, record.error_kind, project.calls) == ("FAILED", "setup", [])
    assert "policy.json" in record.error
    assert "aprove" in record.error


async def test_the_temporal_program_starts_a_run_and_answers_its_ask(project, temporal):
    async def workflow(command, *options, data):
        line = [temporal.binary, "workflow", command, "--address", temporal.address, "--workflow-id", run, *options]
        await asyncio.to_thread(
            subprocess.run, [*line, "--input", json.dumps(data)], check=True, timeout=TEST_WAIT_SECONDS
        )

    run = uuid.uuid4().hex
    project.write("workflows/pay.json", chain(probe()))
    project.write("policy.json", gated())
    await project.work()
    await workflow(
        "start", "--type", "ChainWorkflow", "--task-queue", project.queue, data={"chain": "pay", "input": "x"}
    )
    ask = await project.ask(run)
    await workflow("signal", "--name", "answer", data={"ask": ask.id, "action": "approve", "by": "Åse"})
    record = await project.result(run)

    (answer,) = record.approvals[0].answers
    assert (record.output, [call["input"] for call in project.calls], answer.by) == ("done", ["x"], "Åse")
    assert answer.sender.startswith("temporal-cli")

"""`serve --mcp`, with the official SDK's client."""

import asyncio
import json
import os
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from support.api import serving
from support.builders import chain, chat, down, each, gated, said, task, when
from support.command import EXECUTABLE, Command
from support.project import TEST_WAIT_SECONDS, until

ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
WORKFLOWS = {
    "refund": {"description": "Refunds an order.", "input": ORDER, "tasks": [{"id": "pay", "tool": "probe.work"}]},
    "greet": {"tasks": [{"id": "say", "llm": "Greet {{.input}}."}]},
}
KEY = "chainwright/idempotency-key"
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


@pytest.fixture(autouse=True)
def _workflows(project, monkeypatch):
    # On a busy machine a run may take longer than a call usually waits.
    monkeypatch.setattr("chainwright.schemas.limits.MCP_WAIT_SECONDS", TEST_WAIT_SECONDS)
    for name, workflow in WORKFLOWS.items():
        project.write(f"workflows/{name}.json", {"id": name, **workflow})


@asynccontextmanager
async def connected(api, headers=None, **options):
    async with (
        httpx2.AsyncClient(headers=headers, timeout=TEST_WAIT_SECONDS * 2, trust_env=False, verify=False) as http,
        Client(streamable_http_client(f"{api.url}/mcp", http_client=http), **options) as client,
    ):
        yield client


@asynccontextmanager
async def offering(project, *workflows, **options):
    await project.work()
    async with serving(project, mcp=workflows, **options) as api, connected(api) as client:
        yield client


def result(called):
    assert not called.is_error, called.content
    assert json.loads(called.content[0].text) == called.structured_content
    return called.structured_content


def error(called):
    assert (called.is_error, called.structured_content) == (True, None)
    return called.content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_lists_and_runs_a_chain(project, mode):
    project.model.script({"content": "Hello, Ada."})
    await project.work()
    async with serving(project, mcp=["refund", "greet"]) as api, connected(api, mode=mode) as client:
        refund, greet, get_run = (await client.list_tools()).tools
        greeted = result(await client.call_tool("greet", {"input": "Ada"}))
        with pytest.raises(MCPError, match='there is no tool "echo"'):
            await client.call_tool("echo", {"input": "not offered"})

    assert (refund.name, refund.description, refund.input_schema) == ("refund", "Refunds an order.", ORDER)
    assert (greet.input_schema["properties"], get_run.name) == ({"input": {"type": "string"}}, "get_run")
    assert greeted == {"run_id": greeted["run_id"], "status": "COMPLETED", "output": "Hello, Ada."}


async def test_over_stdio_a_gated_run_gives_its_id_and_its_result_once_a_person_has_approved(project, tmp_path):
    project.write("policy.json", gated())
    await project.work()
    arguments = ["serve", "--stdio", "--project", str(project.root), "--mcp", "refund"]
    server = StdioServerParameters(command=str(EXECUTABLE), args=arguments, env=dict(os.environ), cwd=tmp_path)

    async def once(client, status, run_id):
        async def reached():
            told = result(await client.call_tool("get_run", {"run_id": run_id}))
            return told["status"] == status and told

        return await until(reached, status)

    async with Client(server) as client:
        run_id = result(await client.call_tool("refund", {"order": "A-17"}))["run_id"]
        waiting = await once(client, "WAITING_APPROVAL", run_id)
    ask = await project.ask(run_id)
    assert (project.calls, ask.id in json.dumps(waiting), "output" in waiting) == ([], False, False)
    await project.client.answer(ask.id, "approve")
    async with Client(server) as client:
        done = await once(client, "COMPLETED", run_id)

    assert (done["output"], [call["input"] for call in project.calls]) == ("done", [{"order": "A-17"}])


async def test_standard_output_has_only_messages_even_when_the_server_warns(project):
    project.write("workflows/odd.json", chain(task("echo", goto="end"), task("never"), id="odd"))
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    lines = [{**LIST_TOOLS, "id": 0, "method": "initialize", "params": hello}, LIST_TOOLS]

    async with Command(project.root).start(
        "serve", "--stdio", "--mcp", "odd", stdin=asyncio.subprocess.PIPE
    ) as running:
        replies = []
        for line in lines:
            running.process.stdin.write(json.dumps(line).encode() + b"\n")
            replies.append(json.loads(await running.process.stdout.readline()))
        ended = (await running.end(b"")).exits(0)

    assert [tool["name"] for tool in replies[1]["result"]["tools"]] == ["odd", "get_run"]
    assert (ended.out, "warning" in ended.err) == ("", True)


async def test_a_long_run_gives_its_id_and_goes_on(project, monkeypatch):
    async with offering(project, "refund") as client:
        with monkeypatch.context() as patch:
            patch.setattr("chainwright.schemas.limits.MCP_WAIT_SECONDS", 0.2)
            started = result(await client.call_tool("refund", {"order": "A-17", "until": "go"}))
        project.write("go", "")
        done = result(await client.call_tool("get_run", {"run_id": started["run_id"]}))

    assert (started["status"], "get_run" in started["note"], "output" in started) == ("EXECUTING", True, False)
    assert (done["status"], done["output"], len(project.calls)) == ("COMPLETED", "done", 1)


async def test_a_run_that_failed_was_rejected_or_was_cancelled_is_a_tool_error(project):
    async with offering(project, "refund", "ask") as client:
        failed = await client.call_tool("refund", {"order": "A-17", "fail": f"no {project.root}/till"})
        rejected, cancelled = [result(await client.call_tool("ask", {"input": "x"}))["run_id"] for _ in range(2)]
        await project.client.answer((await project.ask(rejected)).id, "reject")
        await project.client.cancel(cancelled)
        await asyncio.gather(project.result(rejected), project.result(cancelled))
        ended = [error(await client.call_tool("get_run", {"run_id": run})) for run in (rejected, cancelled)]

    assert error(failed).endswith('is FAILED: task "pay" failed: probe.work: no till')
    assert ("is BLOCKED" in ended[0], "is CANCELLED" in ended[1]) == (True, True)


async def test_bad_arguments_start_nothing_and_cannot_set_vars(project):
    project.write("workflows/who.json", {"id": "who", "tasks": [{"id": "say", "set": "I serve {{var:customer}}"}]})
    async with offering(project, "refund", "who", mcp_vars={"customer": "ada"}) as client:
        missing = error(await client.call_tool("refund"))
        claimed = error(await client.call_tool("who", {"input": "", "vars": {"customer": "bob"}}))
        unknown = [error(await client.call_tool("get_run", given)) for given in ({}, {"run_id": 7}, {"run_id": ""})]
        served = result(await client.call_tool("who", {"input": ""}))

    assert project.calls == []
    assert '"order" is a required property' in missing
    assert "'vars' was unexpected" in claimed
    assert all("you have no such run" in each for each in unknown)
    assert served["output"] == "I serve ada"


async def test_a_key_repeats_a_call_without_a_second_run(project):
    async with offering(project, "refund") as client:
        twice = [client.call_tool("refund", {"order": "A-17"}, meta={KEY: "ticket"}) for _ in range(2)]
        first, second = map(result, await asyncio.gather(*twice))
        other = await client.call_tool("refund", {"order": "B-52"}, meta={KEY: "ticket"})
        assert "is empty" in error(await client.call_tool("refund", {"order": "A-17"}, meta={KEY: ""}))
        assert (first, len(project.calls)) == (second, 1)
        without = result(await client.call_tool("refund", {"order": "A-17"}))

    assert "a new run needs a new key" in error(other)
    assert (without["run_id"] != first["run_id"], len(project.calls)) == (True, 2)


async def test_a_caller_reads_and_repeats_only_their_own_runs_of_the_offered_workflows(project):
    project.write("workflows/outer.json", {"id": "outer", "tasks": [{"id": "inner", "call": "echo"}]})
    await project.work()
    async with serving(project, mcp=["outer", "echo"]) as api:
        ana, others = api.token("ana", "north"), [api.token("bo", "north"), api.token("ana", "south")]
        async with connected(api, ana) as client:
            run = result(await client.call_tool("outer", {"input": "x"}, meta={KEY: "1"}))["run_id"]
            hidden = [(await project.result(run)).steps[0].child, await api.start("echo", ana)]
            refusals = [await client.call_tool("get_run", {"run_id": each}) for each in hidden]
        for token in others:
            async with connected(api, token) as client:
                refusals.append(await client.call_tool("get_run", {"run_id": run}))
                assert result(await client.call_tool("outer", {"input": "x"}, meta={KEY: "1"}))["run_id"] != run
    async with serving(project, mcp=["echo"]) as api, connected(api, ana) as client:
        refusals.append(await client.call_tool("get_run", {"run_id": run}))

    assert ["you have no such run" in error(each) for each in refusals] == [True] * 5


async def test_the_endpoint_has_the_apis_checks_of_origin_token_and_role(project):
    async with serving(project, mcp=["greet"]) as api:
        accept = {"Accept": "application/json, text/event-stream"}
        await api.post("/mcp", LIST_TOOLS, accept)
        await api.post("/mcp", LIST_TOOLS, accept | {"Origin": "http://example.com"}, 403)
        await api.post("/mcp", LIST_TOOLS, accept | {"Host": "example.com"}, 403)
        await api.post("/mcp", LIST_TOOLS, accept | api.token(roles=["approve"]), 403)
        await api.post("/mcp", LIST_TOOLS, accept, 401)
        await api.post("/mcp", LIST_TOOLS, accept | api.token(roles=["submit"]))
    async with serving(project) as api:
        await api.post("/mcp", LIST_TOOLS, accept | api.token(), 404)


async def test_a_token_that_is_removed_during_the_wait_gets_no_result(project):
    await project.work()
    async with serving(project, mcp=["refund"]) as api, connected(api, api.token()) as client:
        await client.list_tools()
        calling = asyncio.create_task(client.call_tool("refund", {"order": "A-17", "until": "go"}))
        await project.call(1)
        api.tokens.remove(api.tokens.read()[0].id)
        project.write("go", "")

        assert error(await calling) == "the token is unknown, or was removed"


async def test_no_result_has_an_instruction_or_reasoning(project):
    prompt = {"prompt_template": "SECRET: {{.input}}"}
    workflows = {
        "talk": chain(chat(system_instruction="SECRET", **prompt)),
        "many": chain(each("talk"), input={"type": "array"}),
        "sort": chain(task("sort", "route", "end", [when("equals", "Hi", "end")], **prompt)),
        "down": chain(
            task(
                "pay",
                "tools",
                tools={"name": "probe", "tool_name": "work", "args": {"fail": "no"}},
                on_failure="pass",
                **prompt,
            ),
            task("pass", goto="end"),
        ),
        "above": {"tasks": [{"id": "below", "call": "sort"}]},
    }
    for name, workflow in workflows.items():
        project.write(f"workflows/{name}.json", {**workflow, "id": name})
    project.model.respond = lambda _: {"content": "Hi", "thinking": "SECRET thought"}

    async with offering(project, *workflows) as client:
        told = {
            name: result(await client.call_tool(name, {"input": ["x"] if name == "many" else "x"}))
            for name in workflows
        }

    records = [await project.result(each["run_id"]) for each in told.values()]
    assert all("SECRET" in json.dumps(record.output) for record in records)
    assert "SECRET thought" in json.dumps(records[0].output)
    assert "SECRET" not in json.dumps(told)
    assert (told["talk"]["output"], told["many"]["output"][0]["output"]) == ("Hi", "Hi")
    assert all("left out" in told[name]["note"] for name in ("sort", "down", "above"))


async def test_a_prompt_that_was_passed_on_is_left_out_of_json_and_the_runs_own_data_is_not(project):
    failing = {"id": "say", "llm": "SECRET: {{.input}}", "on_failure": "out"}
    picking = task("pick", "route", "keep", [when("equals", "Hi", "keep")], prompt_template="{{.input.text}}")
    workflows = {
        "weak": [failing, task("out", goto="end")],
        "many": [{"id": "each", "map": "weak", "with": ["down", "up"]}],
        "deep": [
            {"id": "both", "parallel": {"a": {"call": "many"}, "b": {"set": 1}}},
            {"id": "out", "set": {"all": "{{.both.a}}"}},
        ],
        "boxed": [failing, {"id": "out", "set": {"answer": "{{.say}}"}}],
        "data": [{"id": "box", "set": {"text": "up"}}, {"id": "inner", "call": "routed"}],
        "routed": [picking, {"id": "keep", "set": {"text": "{{.input.text}}"}}],
    }
    for name, tasks in workflows.items():
        project.write(f"workflows/{name}.json", {"id": name, "tasks": tasks})
    project.model.respond = lambda request: down(400) if "down" in said(request) else {"content": "Hi"}

    async with offering(project, *workflows) as client:
        many, deep, boxed, data = [
            result(await client.call_tool(name, {"input": "down"})) for name in ("many", "deep", "boxed", "data")
        ]

    for told in (many, deep, boxed):
        assert "SECRET" in json.dumps((await project.result(told["run_id"])).output)
        assert ("SECRET" in json.dumps(told), "left out" in told["note"]) == (False, True)
    assert [(item["input"], item["output"]) for item in many["output"]] == [("down", None), ("up", "Hi")]
    assert (deep["output"], boxed["output"]) == ({"all": many["output"]}, {"answer": None})
    assert (data["output"], "note" in data) == ({"text": "up"}, False)


async def test_an_input_that_is_no_object_keeps_its_references_and_data_keeps_its_messages(project):
    schema = {"type": "array", "items": {"$ref": "#/$defs/thread"}, "$defs": {"thread": {"required": ["messages"]}}}
    project.write("workflows/desk/a b.json", chain(task("echo"), input=schema))
    threads = [{"messages": [{"role": "user", "content": "Help"}]}]

    async with offering(project, "desk/a b") as client:
        assert result(await client.call_tool("desk_a_b", {"input": threads}))["output"] == threads
        assert "$.input[0]" in error(await client.call_tool("desk_a_b", {"input": [{}]}))


@pytest.mark.long
async def test_a_simulation_task_and_a_kerf_workflow_are_tools_too(project):
    project.write("workflows/cool.json", {"objective": "How warm is it?", "domain": "SCIENTIFIC_DISCOVERY"})
    project.write("workflows/shout.json", {"tool_chain": [{"tool": "uppercase"}]})

    async with offering(project, "cool", "shout", mcp_vars={"customer": "ada"}) as client:
        assert (await client.list_tools()).tools[0].description == "How warm is it?"
        cooled = result(await client.call_tool("cool", {}))
        assert "nonsense" in error(await client.call_tool("cool", {"nonsense": 1}))
        assert result(await client.call_tool("shout", {"input": "hi"}))["output"] == {"output": "HI"}

    assert (cooled["status"], cooled["output"]) == ("COMPLETED", (await project.result(cooled["run_id"])).output)


async def test_a_workflow_that_breaks_is_left_out_and_its_findings_stay_in_the_log(project):
    async with offering(project, "greet", "refund") as client:
        project.write("workflows/greet.json", {"id": "greet", "tasks": [{"id": "say", "llm": "{{.SECRET}}"}]})

        assert [tool.name for tool in (await client.list_tools()).tools] == ["refund", "get_run"]
        assert error(await client.call_tool("greet", {"input": "x"})).endswith("the server's log says why")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stdio"], "name a workflow to offer with --mcp NAME"),
        (["--stdio", "--mcp", "greet", "--port", "0"], "leave out --host and --port"),
        (["--port", "0", "--mcp", "gret"], 'did you mean "greet"?'),
        (["--stdio", "--mcp", "gret"], 'did you mean "greet"?'),
        (["--stdio", "--mcp", "get_run"], "rename its file"),
        (["--stdio", "--mcp", "a b", "--mcp", "a/b"], "rename its file"),
    ],
)
async def test_serve_refuses_what_it_cannot_offer(project, arguments, message):
    refused = await Command(project.root)("serve", *arguments, code=2)

    assert (message in refused.err, refused.out) == (True, "")

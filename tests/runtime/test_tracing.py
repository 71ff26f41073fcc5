"""Traces and metrics as a collector receives them from real commands and real workers."""

import json
import re
import sys
import uuid

import httpx
import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Interceptor, OutboundInterceptor

from chainwright.runtime.temporal.client import TemporalTarget, connect
from support.builders import after, agent, call, calls, chain, chat, costing, down, each, probe, task
from support.collector import CONTENT, attributes_of, collecting, stop
from support.command import EXECUTABLE, Command
from support.mcp_project import configure, entry
from support.project import kill, until
from support.simulations import add_rig, request

pytestmark = pytest.mark.long

KEY = "key-5be1d0c47a93"
RUN = ("start test", "invoke_workflow test")


@pytest.fixture
def collector():
    with collecting() as server:
        yield server


def log_of(project):
    return (project.root.parent / "worker.log").read_text()


async def run_an_agent(project, **variables):
    """Run an agent in which every text is private, and which fails in a tool, an MCP server and finally the model."""
    configure(project.root, desk=entry(env={"NOTE": "private note"}))
    project.write("policy.json", {"default_action": "allow", "rules": []})
    project.write("workflows/agent.json", agent({"tools": ["*"]}))
    project.model.script(
        calls({"give": f"private result {KEY}"}, {"fail": "private error"}),
        calls({"variable": "NOTE", "as": "error"}, tool="desk.read") | costing(30, "private reply"),
        {"error": {"status": 400, "message": f"private refusal {KEY}"}},
    )
    worker = await project.spawn(**variables, CRM_API_KEY=KEY)
    await Command(project.root)("run", "agent", f"private prompt {KEY}", "--id", project.queue, code=1, **variables)
    await stop(worker)


async def test_one_trace_leads_from_the_command_to_each_call_with_metrics_and_no_content(project, collector):
    await run_an_agent(project, **collector.variables)

    assert collector.lineages("chat") == [(*RUN, "call_model think", "chat main")] * 3
    tools = ["execute_tool probe.work"] * 2 + ["execute_tool desk.read"]
    assert collector.lineages("execute_tool") == [(*RUN, "call_tool act", tool) for tool in tools]
    # A session outlives the run that opens it.
    handshakes = collector.named(("MCP send server/discover", "MCP send initialize"))
    assert len({span.trace for span in collector.spans if span not in handshakes}) == 1
    (run,), made = collector.named("invoke_workflow"), collector.named(("chat", "execute_tool"))
    assert {span.attributes["gen_ai.conversation.id"] for span in (run, *made)} == {project.queue}
    assert [span.error for span in made] == [None, None, "", None, "", ""]
    assert (run.attributes["chainwright.run.status"], run.attributes["error.type"]) == ("FAILED", "task")
    assert run.start <= made[0].start < made[-1].end <= run.end
    assert [span.error for span in collector.named("MCP send tools/call")] == [""]
    assert b"private" not in collector.received

    durations, tokens = (collector.metrics[f"gen_ai.client.{name}"] for name in ("operation.duration", "token.usage"))
    counts = {"error.type" in attributes_of(point): point.count for point in durations.histogram.data_points}
    sums = {attributes_of(point)["gen_ai.token.type"]: point.sum for point in tokens.histogram.data_points}
    assert (durations.unit, tokens.unit, counts) == ("s", "{token}", {False: 2, True: 1})
    assert sums["input"] + sums["output"] == run.attributes["chainwright.run.tokens"] >= 30


async def test_content_is_sent_on_request_with_secrets_masked(project, collector):
    await run_an_agent(project, **collector.variables, **CONTENT)

    (_, second, last), (gave, failed, _) = collector.named("chat"), collector.named("execute_tool")
    asked = json.loads(second.attributes["gen_ai.input.messages"])
    assert asked[0] == {"role": "user", "parts": [{"type": "text", "content": "private prompt ***"}]}
    assert [part["type"] for message in asked[1:] for part in message["parts"]] == [
        *["tool_call"] * 2,
        *["tool_call_response"] * 2,
    ]
    (reply,) = json.loads(second.attributes["gen_ai.output.messages"])
    assert (reply["parts"][0]["content"], reply["parts"][1]["arguments"]["as"]) == ("private reply", "error")
    assert json.loads(gave.attributes["gen_ai.tool.call.arguments"]) == {"give": "private result ***"}
    assert gave.attributes["gen_ai.tool.call.result"] == "private result ***"
    assert "private error" in failed.error
    assert "private note" in collector.named("MCP send tools/call")[0].error
    assert "private refusal ***" in last.error
    assert KEY.encode() not in collector.received


async def test_a_trace_stays_whole_through_a_kill_continue_as_new_children_and_replay(project, collector):
    project.configure(history_events=20)
    project.write(
        "workflows/item.json", chain(chat("ask", goto="hold"), probe("hold", "read", {"until": "go"}), id="item")
    )
    loop = chat("loop", prompt_template="hi", branches=[after("loop->loop", 5, "each")], goto="loop")
    project.write("workflows/long.json", chain(loop, each("item", input_var="input")))
    project.model.respond = lambda _: {"content": "ok"}
    first = await project.spawn(**collector.variables)
    flags = "--input-type", "json", "--id", project.queue, "--detach"
    await Command(project.root)("run", "long", '["a", "b"]', *flags, **collector.variables)
    await project.call(2)
    await until(lambda: len(collector.named("chat")) == 8, "the first worker's spans")

    kill(first)
    (project.root / "go").touch()
    second = await project.spawn(**collector.variables)
    record = await project.result(project.queue)
    # A query makes the worker replay a run that has ended.
    handle = (await project.temporal()).get_workflow_handle(project.queue)
    await stop(second)
    third = await project.spawn(**collector.variables)
    await handle.query("__stack_trace")
    await stop(third)

    assert record.status == "COMPLETED", record.error
    assert len(await project.histories(project.queue)) > 1
    item = (*RUN, "invoke_workflow item")
    assert collector.lineages("invoke_workflow") == [RUN, item, item]
    assert collector.lineages("chat") == [
        *[(*RUN, "call_model loop", "chat main")] * 6,
        *[(*item, "call_model ask", "chat main")] * 2,
    ]
    assert collector.lineages("execute_tool probe.read") == [(*item, "call_tool hold", "execute_tool probe.read")] * 2
    assert (len(project.model.requests), len({span.trace for span in collector.spans})) == (8, 1)
    assert collector.named("invoke_workflow test")[0].start < collector.named("chat")[0].start


async def test_a_kill_in_a_step_loses_the_spans_that_ended_in_it_rather_than_leave_them_parentless(project, collector):
    project.write("workflows/two.json", chain(chat(config={"models": ["absent", "main"]})))
    project.write("workflows/marker.json", chain(task("pass"), id="marker"))
    absent = {"error": {"status": 404, "message": "The model `absent` does not exist", "code": "model_not_found"}}
    project.model.script(absent, {"content": "slow", "sleep": 600}, absent, {"content": "ok"})
    first = await project.spawn(**collector.variables)
    run = await project.start("two")
    await project.requests(2)
    # Once a later run's span has arrived, so has every span that the worker would send.
    await project.run("marker")
    await until(lambda: collector.named("invoke_workflow marker"), "the marker's span")

    kill(first)
    second = await project.spawn(**collector.variables)
    await project.result(run)
    await stop(second)

    assert [each[-1] for each in collector.lineages("chat")] == ["chat absent", "chat main"]


async def test_a_retry_a_batch_line_and_a_scheduled_run_are_each_a_trace(project, collector):
    worker, command = await project.spawn(**collector.variables), Command(project.root)
    project.write("workflows/talk.json", chain(chat()))
    project.write("workflows/tick.json", chain(task("pass"), id="tick"))
    project.model.script(down(), *[{"content": "ok"}] * 3)

    await command("run", "talk", "hi", "--id", project.queue, code=1, **collector.variables)
    await command("retry", project.queue, **collector.variables)
    await command("run", "talk", "--batch", stdin=b'{"input": "a"}\n' * 2, **collector.variables)
    await command("schedule", "add", "tick", "hi", "--every", "1h", "--id", project.queue, **collector.variables)
    schedule = (await project.temporal()).get_schedule_handle(project.queue)
    await schedule.trigger()
    await until(lambda: collector.named("invoke_workflow tick"), "the scheduled run")
    await schedule.delete()
    await stop(worker)

    assert collector.lineages("chat") == [(*RUN, "call_model chat", "chat main")] * 4
    assert set(collector.lineages("run_step pass")) == {("invoke_workflow tick", "run_step pass")}
    runs = collector.named("invoke_workflow")
    assert len({run.trace for run in runs}) == len(runs)
    tries = [run.attributes for run in runs if run.attributes["chainwright.run.id"] == project.queue]
    assert [each["chainwright.run.status"] for each in tries] == ["FAILED", "COMPLETED"]


async def test_a_run_from_the_api_joins_the_callers_trace(project, collector):
    worker, trace, parent = await project.spawn(**collector.variables), uuid.uuid4().hex, "ab" * 8
    project.write("workflows/talk.json", chain(chat()))
    project.model.script({"content": "ok"})

    # So that the request's span is still unsent when the server is told to stop.
    delayed = collector.variables | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    async with Command(project.root).start("serve", "--port", "0", **delayed) as server:
        await server.says("/docs")
        url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr_so_far.decode())[0]
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            body, headers = {"workflow": "talk", "input": "private"}, {"traceparent": f"00-{trace}-{parent}-01"}
            await project.result((await http.post(f"{url}/runs", json=body, headers=headers)).json()["id"])
        server.process.terminate()
        (await server.end()).exits(0)
    await stop(worker)

    assert collector.lineages("chat", outside=parent) == [("POST /runs", *RUN, "call_model chat", "chat main")]
    assert collector.named("chat")[0].trace == trace
    assert b"private" not in collector.received


async def test_simulations_and_tool_chains_have_spans_and_an_envelope_names_its_trace(project, collector):
    add_rig(project, "")
    project.write("policy.json", {"default_action": "allow", "rules": []})
    project.write("workflows/rig.json", request())
    project.write("workflows/clean.json", {"tool_chain": [{"tool": "strip_html"}, {"tool": "lowercase"}]})
    swap = {"tool": "regex_replace", "params": {"pattern": "a", "replacement": "b"}}
    project.write("workflows/swap.json", {"tool_chain": [swap]})
    use = task("use", "tools", "clean", tools={"name": "simulation", "tool_name": "rig"})
    worker = await project.spawn(**collector.variables)

    await Command(project.root)("run", "rig", "--id", project.queue, **collector.variables)
    calling = call("clean", "clean", prompt_template="a", goto="sub"), call("swap", prompt_template="a")
    record = await project.run(chain(use, *calling), {})
    await stop(worker)

    assert record.status == "COMPLETED", record.error
    alone, called = collector.named("invoke_workflow RIG")
    for span in (alone, called):
        envelope = (await project.client.status(span.attributes["chainwright.run.id"])).envelope
        assert uuid.UUID(envelope["trace_id"]).hex == span.trace
    assert [each[:-1] for each in collector.lineages("run_experiment")] == [
        ("start RIG", "invoke_workflow RIG"),
        ("invoke_workflow test", "invoke_workflow RIG"),
    ]
    tools = {span.attributes["gen_ai.conversation.id"]: span for span in collector.named("execute_tool")}.values()
    assert [(span.name, span.attributes.get("chainwright.tool_chain.steps")) for span in tools] == [
        ("execute_tool simulation.rig", None),
        ("execute_tool tool_chain", ["strip_html", "lowercase"]),
        ("execute_tool tool_chain", ["regex_replace"]),
    ]


async def test_a_cancelled_run_has_its_span_even_if_its_starter_sent_a_malformed_header(project, collector):
    class Garbler(Interceptor):
        def intercept_client(self, following):
            return Garbling(following)

    class Garbling(OutboundInterceptor):
        async def start_workflow(self, start):
            start.headers = {"_tracer-data": Payload(metadata={"encoding": b"json/plain"}, data=b'{"traceparent": 7}')}
            return await super().start_workflow(start)

    worker = await project.spawn(**collector.variables)
    project.write("workflows/wait.json", chain(task("sign", "approval", approval={"question": "Go?"})))
    client = await connect(TemporalTarget.configured(), [Garbler()])
    await client.start_workflow("ChainWorkflow", {"chain": "wait"}, id=project.queue, task_queue=project.queue)
    await until(lambda: collector.named("run_step sign"), "the ask")

    await project.client.cancel(project.queue)
    await project.result(project.queue)
    await stop(worker)

    (run,) = collector.named("invoke_workflow")
    assert set(collector.lineages("run_step")) == {(run.name, "run_step sign")}
    assert run.attributes["chainwright.run.status"] == "CANCELLED"


async def test_a_sampler_keeps_or_drops_each_run_whole(project, collector):
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"}
    worker = await project.spawn(**collector.variables, **sampler)

    for run in [await project.start(chain(task("pass"))) for _ in range(24)]:
        await project.result(run)
    await stop(worker)

    # A step that calls nothing is done again if a busy worker's workflow task times out.
    kept = sorted({span.trace for span in collector.named("run_step")})
    assert kept == sorted(span.trace for span in collector.named("invoke_workflow"))
    assert 0 < len(kept) < 24
    assert set(collector.lineages("run_step")) == {("invoke_workflow test", "run_step pass")}


async def test_a_programs_own_provider_gets_the_trace(project):
    program = """
        import asyncio
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from chainwright.starter import Client
        from chainwright.worker import open_worker

        def line(span):
            return f"{span.name}|{span.context.span_id}|{span.parent and span.parent.span_id}\\n"

        async def main():
            async with open_worker():
                with trace.get_tracer("shop").start_as_current_span("order"):
                    client = Client()
                    await client.result(await client.start("echo", "hi"))

        if __name__ == "__main__":
            provider = TracerProvider()
            provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(formatter=line)))
            trace.set_tracer_provider(provider)
            asyncio.run(main())
    """
    project.write("workflows/echo.json", chain(task("pass")))

    ran = await Command(project.root, (sys.executable, project.write("shop.py", program)))()

    spans = [line.split("|") for line in ran.out.splitlines()]
    names = {own: name for name, own, _ in spans}
    assert {name: names.get(parent) for name, _, parent in spans} == {
        "order": None,
        "start test": "order",
        "invoke_workflow test": "start test",
        "begin_run": "invoke_workflow test",
        "run_step pass": "invoke_workflow test",
    }


@pytest.mark.parametrize("problem", ["never answers", "is overloaded"])
async def test_a_failing_collector_delays_neither_a_run_nor_an_exit(project, collector, problem):
    if problem == "never answers":
        collector.answers.clear()
    collector.status = 503
    # Anything that waited for an export would outlast the test.
    variables = {**collector.variables, "OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
    worker = await project.spawn(**variables)
    project.write("workflows/agent.json", agent())
    project.model.script(calls({}), {"content": "Done."})

    ran = await Command(project.root)("run", "agent", "hi", **variables)
    await stop(worker)

    assert (ran.out, bool(collector.posts)) == ("Done.\n", True)
    assert ran.err.count("the collector is not taking traces") == (problem == "is overloaded")
    assert "Traceback" not in ran.err + log_of(project)


@pytest.mark.parametrize("disabled", [False, True])
async def test_with_no_variable_or_a_disabled_sdk_nothing_is_imported_or_sent(project, collector, disabled):
    variables = {"PYTHONPROFILEIMPORTTIME": "1"}
    variables |= {**collector.variables, "OTEL_SDK_DISABLED": "true"} if disabled else {}
    project.write("workflows/agent.json", agent())
    project.model.script(calls({}), {"content": "Done."})
    # Both need a new interpreter, because a forked process has done its imports already.
    python = Command(project.root, (sys.executable, "-P"))

    with (project.root.parent / "worker.log").open("wb") as log:
        async with python.start("-m", "chainwright.worker", output=log, **variables) as worker:
            ran = await python(EXECUTABLE, "run", "agent", "hi", "--id", project.queue, **variables)
            worker.process.terminate()
            (await worker.end()).exits(0)

    for imports in (ran.err, log_of(project)):
        assert "temporalio.client" in imports
        assert "opentelemetry" not in imports
    (history,) = await project.histories(project.queue)
    assert "_tracer-data" not in history.to_json()
    assert collector.posts == []

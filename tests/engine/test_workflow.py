"""The chain workflow always ends with a typed result, whatever its loops, cancels, values and input."""

import threading

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue

from support.builders import after, chain, chat, probe, task
from support.project import is_running, until
from support.stored import stored_files, write_stored


async def assert_no_workflow_task_failed(project, run):
    events = [event for history in await project.histories(run) for event in history.events]
    assert not [event for event in events if event.HasField("workflow_task_failed_event_attributes")]


async def test_a_template_error_fails_the_run_and_not_its_workflow_task(project):
    record = await project.run(chain(task("pick", prompt_template="{{ index .input.x 9 }}")), {"x": [1]})

    assert (record.status, record.error_kind, record.task) == ("FAILED", "chain", "pick")
    assert "prompt_template" in record.error
    await assert_no_workflow_task_failed(project, record.id)


async def test_a_limit_of_one_step_ends_a_chain_of_two_calls_before_the_second(project):
    project.configure(max_steps=1)
    project.model.script({"content": "One."}, {"content": "Two."})
    record = await project.run(chain(chat("one", goto="two"), chat("two")))

    assert (record.status, record.error_kind, record.task) == ("FAILED", "step_limit", "two")
    assert len(project.model.requests) == 1


async def test_an_endless_loop_ends_at_the_step_limit(project):
    project.configure(max_steps=1200)
    record = await project.run(chain(task("spin", goto="spin")))

    assert (record.error_kind, len(record.steps)) == ("step_limit", 1200)
    assert "max_steps" in record.error


async def test_retries_count_towards_the_step_limit(project):
    project.configure(max_steps=30, history_events=20)
    record = await project.run(chain(task("never", "raise_error", retry_on_failure=10**9)))

    assert record.error_kind == "step_limit"
    assert [step.attempt for step in record.steps] == list(range(30))


async def test_a_long_loop_continues_as_new_with_its_counters_variables_and_usage(project):
    project.configure(history_events=40)
    loop = probe("loop", branches=[after("loop->loop", 99, "last")], goto="loop", print="{{edge_count:loop->loop}}")
    run = await project.start(chain(loop, task("last", prompt_template="{{.input}} {{.loop}}")), id=project.queue)
    record = await project.result(run)

    assert record.output == "hello done"
    assert record.prints == tuple(str(number) for number in range(100))
    assert len({call["key"] for call in project.calls}) == len(project.calls) == record.usage.tool_calls == 100
    histories = await project.histories(run)
    assert len(histories) > 5
    assert max(len(history.events) for history in histories) < 80
    assert record.started_at <= record.steps[0].ended_at
    # The memo and the search attributes outlive each execution.
    assert await project.start(chain(loop, task("last")), id=run) == run
    query = f"WorkflowId = '{run}' AND ChainwrightChain = 'test' AND ChainwrightStatus = 'COMPLETED'"
    temporal = await project.temporal()

    async def indexed():
        return (await temporal.count_workflows(query)).count == 1

    await until(indexed)
    assert [each.id for each in await project.client.runs(limit=1000)].count(run) == 1


async def test_a_cancel_sent_while_a_loop_continues_as_new_is_not_lost(project):
    project.configure(history_events=20)
    run = await project.start(chain(probe("loop", tool="read", goto="loop")))
    await project.call(10)

    await project.client.cancel(run)

    assert (await project.result(run)).status == "CANCELLED"


async def test_a_cancel_reaches_a_model_call_in_flight(project):
    project.model.script({"hold": threading.Event()})
    run = await project.start(chain(task("first", goto="chat"), chat(on_failure="rescue"), task("rescue")))
    request = await project.requests(1)

    await project.client.cancel(run)
    record = await project.result(run)

    assert (record.status, [step.task for step in record.steps]) == ("CANCELLED", ["first"])
    await until(request.disconnected.is_set, "the connection to close")


async def test_a_cancel_kills_a_tool_in_flight(project):
    run = await project.start(chain(probe(args={"until": "go"}, retry_on_failure=3)))
    call = await project.call(1)

    await project.client.cancel(run)

    assert (await project.result(run)).status == "CANCELLED"
    await until(lambda: not is_running(call["pid"]), "the tool to be killed")
    assert len(project.calls) == 1


async def test_a_cancel_ends_a_backoff(project):
    project.model.script({"error": {"status": 429, "message": "slow down", "headers": {"Retry-After": "3600"}}})
    run = await project.start(chain(chat(config={"retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}})))
    await project.notice(run, "slow down")

    await project.client.cancel(run)

    assert (await project.result(run)).status == "CANCELLED"
    assert len(project.model.requests) == 1


async def test_terminating_the_workflow_kills_its_tool_and_keeps_its_steps(project):
    run = await project.start(chain(task("first", goto="probe"), probe(args={"until": "go"})))
    call = await project.slow_call(run)

    await (await project.temporal()).get_workflow_handle(run).terminate()
    record = await project.result(run)

    assert (record.status, record.error_kind, len(record.steps)) == ("CANCELLED", "stopped", 1)
    await until(lambda: not is_running(call["pid"]), "the tool to be killed")


async def test_a_call_with_no_timeout_ends_at_the_default_one(project):
    project.configure(call_timeout_seconds=0.5)
    record = await project.run(chain(probe(tool="read", args={"until": "go"})))

    assert record.error_kind == "task"
    assert "call_timeout_seconds" in record.error


async def test_tools_that_spin_or_crash_harm_no_other_run(project):
    project.write(
        "tools/wild.py",
        """
        import ctypes, re

        def register(manager):
            manager.register_tool("spin", lambda given, args: re.match("(a+)+$", "a" * 100 + "!"))
            manager.register_tool("crash", lambda given, args: ctypes.string_at(0))
        """,
    )
    spinning, crashing = [
        await project.start(chain(task("wild", "tools", tools={"name": "wild", "tool_name": name})))
        for name in ("spin", "crash")
    ]

    assert "SIGSEGV" in (await project.ask(crashing)).question
    assert (await project.run(chain(probe()))).output == "done"
    assert (await project.client.status(spinning)).status == "EXECUTING"
    await project.client.cancel(spinning)
    assert (await project.result(spinning)).status == "CANCELLED"


async def test_values_that_json_cannot_hold_are_normalised(project):
    project.write(
        "tools/odd.py",
        """
        def register(manager):
            manager.register_tool("give", lambda given, args: [given, "a\\ud800", float("nan"), b"bytes", 2**80, "\\0"])
        """,
    )
    definition = chain(task("odd", "tools", tools={"name": "odd", "tool_name": "give"}, print="{{toJson .odd}}"))
    record = await project.run(definition, {"\udc00": float("inf")})

    assert record.output == [{"\ufffd": None}, "a\ufffd", None, "bytes", 2**80, "\0"]


async def test_a_damaged_value_is_a_typed_failure_and_no_call_is_made_with_it(project):
    run = await project.client.start(chain(probe()), "x" * 5000)
    ((name, blob),) = [each for each in stored_files(project.store, "values/*").items() if len(each[1]) > 5000]
    write_stored(project.store, name, blob.replace(b"x", b"y", 1))
    await project.work()
    record = await project.result(run)

    assert (record.status, record.error_kind, project.calls) == ("FAILED", "store", [])
    assert name in record.error


@pytest.mark.parametrize(
    "arguments",
    [[], [42], [{"chain": 1}, "more"], [RawValue(Payload(metadata={"encoding": b"unknown"}, data=b"\xff"))]],
    ids=["none", "number", "two", "undecodable"],
)
async def test_a_workflow_started_with_a_wrong_input_fails(project, arguments):
    await project.work()
    handle = await (await project.temporal()).start_workflow(
        "ChainWorkflow", args=arguments, id=project.queue, task_queue=project.queue
    )

    with pytest.raises(WorkflowFailureError):
        await handle.result()
    assert (await project.client.status(project.queue)).status == "FAILED"

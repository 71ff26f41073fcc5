"""Runs survive SIGKILL of workers and of the server. The model server's and the tools' own logs count the calls."""

import os
import signal
import threading

from support.builders import agent, calls, chain, chat, path_of, probe, reply_of, task
from support.project import is_running, kill, until
from support.stored import call_results


async def test_a_worker_killed_during_a_model_call_costs_no_attempt_and_no_finished_call(project):
    worker = await project.spawn()
    project.model.script(calls({"give": "sunny"}), {"hold": threading.Event()}, {"content": "It is sunny."})
    run = await project.start(agent())
    await project.requests(2)

    kill(worker)
    await project.spawn()
    record = await project.result(run)

    assert reply_of(record) == "It is sunny."
    assert path_of(record) == [("think", 0, "tool_call"), ("act", 0, "tools_executed"), ("think", 0, "executed")]
    assert [len(request.body["messages"]) for request in project.model.requests] == [1, 3, 3]
    assert len(project.calls) == 1
    assert (record.usage.model_calls, record.usage.tool_calls, record.usage.repeated_calls) == (2, 1, 1)


async def test_a_model_call_that_finishes_while_the_server_is_dead_is_not_made_again(
    project_on_own_server, own_temporal
):
    project, release = project_on_own_server, threading.Event()
    worker = await project.spawn()
    project.model.script({"content": "First.", "hold": release}, {"content": "Second."})
    run = await project.start(chain(chat("one", goto="two"), chat("two")))
    await project.requests(1)

    own_temporal.kill()
    release.set()
    await until(lambda: call_results(project.store), "the stored result")
    # With the worker dead too, nothing but the store knows of the reply.
    kill(worker)
    own_temporal.start()
    await project.spawn()
    record = await project.result(run)

    assert [message["content"] for message in record.output["messages"]] == ["hello", "First.", "Second."]
    assert len(project.model.requests) == 2
    assert record.usage.repeated_calls == 0


async def test_a_side_effect_that_finishes_while_the_server_is_dead_happens_once(project_on_own_server, own_temporal):
    project = project_on_own_server
    await project.spawn()
    run = await project.start(chain(probe(args={"until": "go", "give": "paid"})))
    await project.call(1)

    own_temporal.kill()
    project.write("go", "")
    await until(lambda: call_results(project.store), "the stored result")
    own_temporal.start()
    record = await project.result(run)

    assert (record.status, record.output) == ("COMPLETED", "paid")
    assert len(project.calls) == 1


async def test_a_live_call_that_temporal_has_timed_out_is_waited_for_and_not_made_again(project):
    first = await project.spawn()
    run = await project.start(chain(probe(args={"until": "go", "give": "paid"})))
    await project.slow_call(run)
    await project.spawn()

    first.send_signal(signal.SIGSTOP)
    await until(lambda: has_timed_out(project, run), "the heartbeat timeout")
    first.send_signal(signal.SIGCONT)
    project.write("go", "")
    record = await project.result(run)

    assert (record.status, record.output) == ("COMPLETED", "paid")
    assert len(project.calls) == 1


async def test_an_idempotent_tool_is_repeated_after_a_kill_with_the_same_key(project):
    worker = await project.spawn()
    run = await project.start(chain(probe(tool="read", args={"until": "go"})))
    first = await project.call(1)

    kill(worker)
    await until(lambda: not is_running(first["pid"]), "the tool to die with its worker")
    project.write("go", "")
    await project.spawn()
    record = await project.result(run)

    assert path_of(record) == [("probe", 0, "tools_executed")]
    assert [call["key"] for call in project.calls] == [first["key"]] * 2
    assert record.usage.repeated_calls == 1


async def test_a_lost_worker_leaves_the_retry_policy_and_its_fallback_where_they_were(project):
    worker = await project.spawn()
    down = {"error": {"status": 503, "message": "down"}}
    project.model.script(down, {"hold": threading.Event()}, down, down)
    policy = {"max_attempts": 3, "initial_backoff": "1ms", "fallback_model_id": "spare", "fallback_after": 2}
    run = await project.start(chain(chat(config={"retry_policy": policy})))
    await project.requests(2)

    kill(worker)
    await project.spawn()
    record = await project.result(run)

    assert [request.body["model"] for request in project.model.requests] == ["main", "main", "main", "spare"]
    assert record.status == "FAILED"
    assert "request 3 of 3" in record.error


async def test_downtime_does_not_count_against_a_timeout(project):
    worker = await project.spawn()
    project.model.script({"hold": threading.Event()}, {"content": "In time."})
    # Temporal takes 3 s to notice a lost worker, which is longer than this timeout.
    run = await project.start(chain(chat(timeout="2500ms")))
    await project.requests(1)

    kill(worker)
    await until(lambda: has_timed_out(project, run), "the heartbeat timeout")
    await project.spawn()

    assert reply_of(await project.result(run)) == "In time."


async def test_sigterm_lets_a_worker_finish_its_call(project):
    worker = await project.spawn()
    run = await project.start(chain(probe(args={"until": "go"}, goto="after"), task("after")))
    await project.call(1)

    worker.terminate()
    await until(lambda: not any(project.root.parent.glob("ready-*")), "the worker to stop polling")
    project.write("go", "")
    await until(lambda: worker.poll() is not None, "the worker to exit")
    await project.spawn()

    assert (await project.result(run)).output == "done"
    assert (worker.returncode, len(project.calls)) == (0, 1)


async def test_a_run_waits_for_a_worker_that_has_its_credential_and_says_so(project):
    project.configure(key="MODEL_KEY")
    worker = await project.spawn(MODEL_KEY="sk-first")
    project.model.script({"hold": threading.Event()}, {"content": "Back."})
    run = await project.start(chain(chat()))
    await project.requests(1)

    kill(worker)
    keyless = await project.spawn()
    assert (await project.notice(run, "MODEL_KEY")).status == "EXECUTING"
    kill(keyless)
    await project.spawn(MODEL_KEY="sk-second")

    assert reply_of(await project.result(run)) == "Back."
    assert [request.headers["authorization"] for request in project.model.requests] == [
        "Bearer sk-first",
        "Bearer sk-second",
    ]


async def has_timed_out(project, run):
    events = (await project.histories(run))[-1].events
    return any(event.HasField("activity_task_timed_out_event_attributes") for event in events)


async def test_a_tools_process_killed_from_outside_is_a_lost_worker_and_not_a_failure(project):
    run = await project.start(
        chain(probe("read", "read", {"until": "on"}, goto="pay"), probe("pay", args={"until": "go"}))
    )
    os.kill((await project.call(1))["pid"], signal.SIGKILL)
    await project.call(2)
    project.write("on", "")
    os.kill((await project.call(3))["pid"], signal.SIGTERM)

    assert (await project.ask(run)).kind == "unknown_outcome"
    record = await project.client.status(run)
    assert (path_of(record), len(project.calls)) == ([("read", 0, "tools_executed")], 3)

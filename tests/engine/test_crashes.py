"""kill -9 of workers and of the server, judged by the model server's and the tools' own logs."""

import os
import signal
import threading

from support.lab import agent, calls, chain, chat, is_running, kill, path_of, probe, reply_of, task, until


async def test_a_worker_killed_during_a_model_call_costs_no_attempt_and_no_finished_call(lab):
    worker = await lab.spawn()
    lab.model.script(calls({"give": "sunny"}), {"hold": threading.Event()}, {"content": "It is sunny."})
    run = await lab.start(agent())
    await lab.requests(2)

    kill(worker)
    await lab.spawn()
    record = await lab.result(run)

    assert reply_of(record) == "It is sunny."
    assert path_of(record) == [("think", 0, "tool_call"), ("act", 0, "tools_executed"), ("think", 0, "executed")]
    assert [len(request.body["messages"]) for request in lab.model.requests] == [1, 3, 3]
    assert len(lab.calls) == 1
    assert (record.usage.model_calls, record.usage.tool_calls, record.usage.repeated_calls) == (2, 1, 1)


async def test_a_model_call_that_finishes_while_the_server_is_dead_is_not_made_again(fragile_lab, own_temporal):
    lab, release = fragile_lab, threading.Event()
    worker = await lab.spawn()
    lab.model.script({"content": "First.", "hold": release}, {"content": "Second."})
    run = await lab.start(chain(chat("one", goto="two"), chat("two")))
    await lab.requests(1)

    own_temporal.kill()
    release.set()
    await until(lambda: stored_results(lab), "the stored result")
    # With the worker dead too, nothing but the store knows of the reply.
    kill(worker)
    own_temporal.start()
    await lab.spawn()
    record = await lab.result(run)

    assert [message["content"] for message in record.output["messages"]] == ["hello", "First.", "Second."]
    assert len(lab.model.requests) == 2
    assert record.usage.repeated_calls == 0


async def test_a_side_effect_that_finishes_while_the_server_is_dead_happens_once(fragile_lab, own_temporal):
    lab = fragile_lab
    await lab.spawn()
    run = await lab.start(chain(probe(args={"until": "go", "give": "paid"})))
    await lab.call(1)

    own_temporal.kill()
    lab.write("go", "")
    await until(lambda: stored_results(lab), "the stored result")
    own_temporal.start()
    record = await lab.result(run)

    assert (record.status, record.output) == ("COMPLETED", "paid")
    assert len(lab.calls) == 1


async def test_a_live_call_that_temporal_takes_for_lost_is_waited_for_and_not_made_again(lab):
    first = await lab.spawn()
    run = await lab.start(chain(probe(args={"until": "go", "give": "paid"})))
    await lab.call(1)
    await lab.spawn()

    first.send_signal(signal.SIGSTOP)
    await until(lambda: has_timed_out(lab, run), "the heartbeat timeout")
    first.send_signal(signal.SIGCONT)
    lab.write("go", "")
    record = await lab.result(run)

    assert (record.status, record.output) == ("COMPLETED", "paid")
    assert len(lab.calls) == 1


async def test_an_idempotent_tool_is_repeated_after_a_kill_with_the_same_key(lab):
    worker = await lab.spawn()
    run = await lab.start(chain(probe(tool="read", args={"until": "go"})))
    first = await lab.call(1)

    kill(worker)
    await until(lambda: not is_running(first["pid"]), "the tool to die with its worker")
    lab.write("go", "")
    await lab.spawn()
    record = await lab.result(run)

    assert path_of(record) == [("probe", 0, "tools_executed")]
    assert [call["key"] for call in lab.calls] == [first["key"]] * 2
    assert record.usage.repeated_calls == 1


async def test_a_lost_worker_leaves_the_retry_policy_and_its_fallback_where_they_were(lab):
    worker = await lab.spawn()
    down = {"error": {"status": 503, "message": "down"}}
    lab.model.script(down, {"hold": threading.Event()}, down, down)
    policy = {"max_attempts": 3, "initial_backoff": "1ms", "fallback_model_id": "spare", "fallback_after": 2}
    run = await lab.start(chain(chat(config={"retry_policy": policy})))
    await lab.requests(2)

    kill(worker)
    await lab.spawn()
    record = await lab.result(run)

    assert [request.body["model"] for request in lab.model.requests] == ["main", "main", "main", "spare"]
    assert record.status == "FAILED"
    assert "request 3 of 3" in record.error


async def test_downtime_does_not_count_against_a_timeout(lab):
    worker = await lab.spawn()
    lab.model.script({"hold": threading.Event()}, {"content": "In time."})
    # Temporal takes 3 s to notice a lost worker, which is longer than this timeout.
    run = await lab.start(chain(chat(timeout="2500ms")))
    await lab.requests(1)

    kill(worker)
    await until(lambda: has_timed_out(lab, run), "the heartbeat timeout")
    await lab.spawn()

    assert reply_of(await lab.result(run)) == "In time."


async def test_sigterm_lets_a_worker_finish_its_call(lab):
    worker = await lab.spawn()
    run = await lab.start(chain(probe(args={"until": "go"}, goto="after"), task("after")))
    await lab.call(1)

    worker.terminate()
    await until(lambda: not any(lab.root.parent.glob("ready-*")), "the worker to stop polling")
    lab.write("go", "")
    await until(lambda: worker.poll() is not None, "the worker to exit")
    await lab.spawn()

    assert (await lab.result(run)).output == "done"
    assert (worker.returncode, len(lab.calls)) == (0, 1)


async def test_a_run_waits_for_a_worker_that_has_its_credential_and_says_so(lab):
    lab.configure(key="LAB_KEY")
    worker = await lab.spawn(LAB_KEY="sk-first")
    lab.model.script({"hold": threading.Event()}, {"content": "Back."})
    run = await lab.start(chain(chat()))
    await lab.requests(1)

    kill(worker)
    keyless = await lab.spawn()
    assert (await lab.notice(run, "LAB_KEY")).status == "EXECUTING"
    kill(keyless)
    await lab.spawn(LAB_KEY="sk-second")

    assert reply_of(await lab.result(run)) == "Back."
    assert [request.headers["authorization"] for request in lab.model.requests] == [
        "Bearer sk-first",
        "Bearer sk-second",
    ]


def stored_results(lab):
    return [path for path in lab.store.glob("calls/*/*") if not path.suffix]


async def has_timed_out(lab, run):
    events = (await lab.histories(run))[-1].events
    return any(event.HasField("activity_task_timed_out_event_attributes") for event in events)


async def test_a_tools_process_killed_from_outside_is_a_lost_worker_and_not_a_failure(lab):
    run = await lab.start(chain(probe("read", "read", {"until": "on"}, goto="pay"), probe("pay", args={"until": "go"})))
    os.kill((await lab.call(1))["pid"], signal.SIGKILL)
    await lab.call(2)
    lab.write("on", "")
    os.kill((await lab.call(3))["pid"], signal.SIGTERM)

    assert (await lab.ask(run)).kind == "unknown_outcome"
    record = await lab.client.status(run)
    assert (path_of(record), len(lab.calls)) == ([("read", 0, "tools_executed")], 3)

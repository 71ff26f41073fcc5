"""MCP servers in whole runs: their state, their crashes, and the loss of their worker."""

import os
import signal

import psutil
import pytest

from support.builders import agent, calls, chain, reply_of, task
from support.mcp_project import configure, entry, seen
from support.project import is_running, kill, until

ALLOW = {"default_action": "allow", "rules": []}


def use(id, tool, args=None, **fields):  # noqa: A002
    return task(id, "tools", tools={"name": "desk", "tool_name": tool, "args": args or {}}, **fields)


async def kill_server(project):
    os.kill(pid := seen(project.root, "start")[0]["pid"], signal.SIGKILL)
    await until(lambda: not psutil.pid_exists(pid))


def tool_messages(record):
    return [message["content"] for message in record.output["messages"] if message["role"] == "tool"]


async def test_a_counter_over_five_turns_is_started_once_listed_once_and_counts_to_five(project):
    configure(project.root, desk=entry())
    project.model.script(*[calls({}, tool="desk.count")] * 5, {"content": "five"})
    record = await project.run(agent({"tools": ["*", "!probe"]}))
    assert reply_of(record) == "five"
    assert tool_messages(record) == ["1", "2", "3", "4", "5"]
    assert (len(seen(project.root, "start")), len(seen(project.root, "tools/list"))) == (1, 1)
    assert record.warnings == ()


async def test_each_run_lists_the_tools_again_on_the_same_session(project):
    configure(project.root, desk=entry())
    outputs = [(await project.run(chain(use("count", "count")))).output for _ in range(2)]
    assert outputs == ["1", "2"]
    assert (len(seen(project.root, "start")), len(seen(project.root, "tools/list"))) == (1, 2)


async def test_a_chain_that_names_no_server_starts_none(project):
    configure(project.root, desk=entry())
    assert (await project.run(chain(task("nothing")))).status == "COMPLETED"
    assert seen(project.root, "start") == []


@pytest.mark.parametrize("tool", ["write", "set"])
async def test_without_a_policy_a_tool_that_is_not_read_only_waits_for_approval(project, tool):
    configure(project.root, desk=entry())
    run = await project.start(chain(use("look", "read", goto="change"), use("change", tool)), {"n": 1})
    ask = await project.ask(run)
    assert (ask.kind, ask.tool) == ("approval", f"desk.{tool}")
    assert [call["name"] for call in seen(project.root, "tools/call")] == ["read"]
    await project.client.answer(ask.id, "approve")
    assert (await project.result(run)).status == "COMPLETED"
    assert [call["name"] for call in seen(project.root, "tools/call")] == ["read", tool]


async def test_a_server_that_exits_during_a_side_effect_is_an_unknown_outcome_each_time(project):
    configure(project.root, desk=entry())
    project.write("policy.json", ALLOW)
    run = await project.start(chain(use("pay", "write", {"exit_unless": "go"}, retry_on_failure=2)))
    first = await project.ask(run)
    assert (first.kind, len(seen(project.root, "tools/call"))) == ("unknown_outcome", 1)
    assert "it exited with code 3" in first.question
    assert "out of luck" in first.question

    await project.client.answer(first.id, "retry")
    second = await project.ask(run, after=first)
    assert (second.kind, len(seen(project.root, "tools/call"))) == ("unknown_outcome", 2)

    project.write("go", "")
    await project.client.answer(second.id, "retry")
    record = await project.result(run)
    assert (record.status, record.usage.repeated_calls) == ("COMPLETED", 2)
    keys = [call["_meta"]["chainwright/idempotency-key"] for call in seen(project.root, "tools/call")]
    assert keys == [keys[0]] * 3
    assert keys[0] in first.question


async def test_a_read_that_keeps_crashing_its_server_is_tried_three_times_and_then_fails(project):
    configure(project.root, desk=entry())
    record = await project.run(chain(use("look", "read", {"exit_unless": "never"})))
    assert (record.status, record.approvals) == ("FAILED", ())
    assert "it exited with code 3" in record.error
    assert (len(seen(project.root, "tools/call")), record.usage.repeated_calls) == (3, 2)


async def test_a_session_lost_between_turns_is_reported_once_to_the_model_and_in_the_record(project):
    configure(project.root, desk=entry())
    count = calls({}, tool="desk.count")
    project.model.script(count, calls({"until": "go"}), count, count, {"content": "done"})
    run = await project.start(agent({"tools": ["*"]}))
    await project.call(1)
    await kill_server(project)
    project.write("go", "")
    record = await project.result(run)

    first, _, after_loss, last = tool_messages(record)
    assert (first, last) == ("1", "2")
    assert after_loss.startswith('Note: the session with "desk" was lost')
    assert after_loss.endswith("\n1")
    assert ['the session with "desk" was lost' in warning for warning in record.warnings] == [True]


@pytest.mark.long
async def test_a_call_that_never_answers_ends_at_its_deadline_and_the_stuck_server_is_replaced(project):
    configure(project.root, desk=entry())
    stuck = use("stuck", "read", {"sleep": "100"}, timeout="300ms", on_failure="next")
    record = await project.run(chain(stuck, use("next", "count")))
    assert "timeout" in record.steps[0].error
    assert record.output == "1"
    old, new = (start["pid"] for start in seen(project.root, "start"))
    assert (is_running(old), is_running(new)) == (False, True)


async def test_names_that_a_models_api_forbids_reach_the_server_and_the_policy_as_they_are(project):
    configure(project.root, desk=entry("odd-names"))
    project.write("policy.json", ALLOW | {"rules": [{"tools": "desk", "tool": "a.b", "action": "deny"}]})
    names = ["a.b", "a_b", "x" * 90]
    project.model.script(*(calls({}, tool=f"desk.{name}") for name in names), {"content": "done"})
    record = await project.run(agent({"tools": ["desk"]}))
    assert "denied" in tool_messages(record)[0]
    assert [call["name"] for call in seen(project.root, "tools/call")] == names[1:]


async def test_a_broken_file_is_a_warning_of_the_run_with_its_position(project):
    project.write("mcp.json", '{"mcpServers": {\n  "desk": {"command": "x" "args": []}}}')
    record = await project.run(chain(use("look", "read")))
    assert "mcp.json:2:27" in record.warnings[0]
    assert "mcp.json:2:27" in record.error


@pytest.mark.long
async def test_a_server_that_ignores_sigterm_and_its_child_die_with_a_killed_worker(project):
    configure(project.root, desk=entry("stubborn"))
    project.write("policy.json", ALLOW)
    worker = await project.spawn()
    run = await project.start(
        chain(
            use("before", "count", goto="pay"),
            use("pay", "write", {"sleep": "100"}, goto="after"),
            use("after", "count"),
        )
    )
    await until(lambda: len(seen(project.root, "tools/call")) == 2)
    descendants = [process.pid for process in psutil.Process(worker.pid).children(recursive=True)]
    assert {seen(project.root, "start")[0]["pid"], seen(project.root, "helper")[0]["helper"]} < set(descendants)

    kill(worker)
    await until(lambda: not any(map(is_running, descendants)), "the server to end")
    await project.work()
    ask = await project.ask(run)
    assert (ask.kind, len(seen(project.root, "tools/call"))) == ("unknown_outcome", 2)

    await project.client.answer(ask.id, "done", value="paid")
    record = await project.result(run)
    assert record.output == "1"
    assert 'the session with "desk" was lost' in record.warnings[0]


async def test_a_run_waits_for_a_worker_that_has_its_servers_variable(project, monkeypatch):
    monkeypatch.setenv("DESK_NUMBER", "7")
    configure(project.root, desk=entry(env={"DESK": "${DESK_NUMBER}"}))
    run = await project.start(chain(use("pay", "write")))
    ask = await project.ask(run)
    monkeypatch.delenv("DESK_NUMBER")
    await kill_server(project)
    await project.client.answer(ask.id, "approve")
    await project.notice(run, "DESK_NUMBER")
    monkeypatch.setenv("DESK_NUMBER", "7")
    assert (await project.result(run)).status == "COMPLETED"
    assert len(seen(project.root, "tools/call")) == 1

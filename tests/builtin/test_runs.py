"""The built-in tools in real runs."""

import json
import sys

import pytest

from support.builders import agent, calls, chain, chat, reply_of, task
from support.project import is_running, kill, until

ALLOW = {"default_action": "allow"}


def results(record):
    return [message["content"] for message in record.output["messages"] if message["role"] == "tool"]


def tool(provider, name, policies=None, **args):
    called = {"name": provider, "tool_name": name, "args": args}
    return chain(task("use", "tools", tools=called, execute_config={"tools_policies": policies or {}}))


def rule(provider, action, key, op, value):
    return {"tools": provider, "action": action, "when": [{"key": key, "op": op, "value": value}]}


@pytest.mark.usefixtures("child_processes")
async def test_without_a_policy_a_read_runs_and_a_change_waits_for_a_person(project):
    file = project.write("notes.md", "old")
    project.model.script(
        calls({"path": "notes.md"}, tool="local_fs.read_file"),
        calls({"path": "notes.md", "content": "new"}, tool="local_fs.write_file"),
        {"content": "done"},
    )
    run = await project.start(agent({"tools": ["local_fs"]}))
    ask = await project.ask(run)
    assert (ask.tool, file.read_text()) == ("local_fs.write_file", "old")
    await project.client.answer(ask.id, "approve", by="Ana")
    assert reply_of(await project.result(run)) == "done"
    assert file.read_text() == "new"


async def test_rules_apply_to_what_the_tools_would_do(project):
    rules = [
        rule("local_fs", "deny", "path", "glob", "secret/**"),
        rule("local_shell", "deny", "command", "command_blacklist", "touch"),
        rule("local_shell", "allow", "command", "command_prefix_allowlist", "echo hi"),
        {"tools": "local_fs", "action": "allow"},
    ]
    project.write("policy.json", {"default_action": "deny", "rules": rules})
    secret = project.write("secret/a", "hunter2")
    paths = ["./x/../secret/a", str(secret), "../project/secret/a"]
    commands = [{"command": "echo", "args": "hi there"}, {"command": "'touch' x"}, {"command": "echo hi", "shell": 1}]
    project.model.script(
        calls(*({"path": path} for path in paths), tool="local_fs.read_file"),
        calls(*commands, tool="local_shell.local_shell"),
        {"content": "done"},
    )
    denied, absolute, around, said, touched, shelled = results(
        await project.run(agent({"tools": ["local_fs", "local_shell"]}))
    )
    assert "denied by rule 1" in denied
    assert "give the path from the root folder" in absolute
    assert "leads out" in around
    assert json.loads(said)["stdout"] == "hi there"
    assert "denied by rule 2" in touched
    assert "denied by the default action" in shelled


async def test_a_template_sees_a_commands_result_by_its_json_keys(project):
    project.write("policy.json", ALLOW)
    definition = tool("local_shell", "", command="tr a-z A-Z")
    definition["tasks"][0]["output_template"] = "{{.exit_code}} {{.stdout}}"
    assert (await project.run(definition, "hello")).output == "0 HELLO"


async def test_a_restriction_on_the_chat_that_offers_a_tool_binds_the_task_that_runs_the_call(project):
    project.write("docs/a", "public")
    project.write("a", "secret")
    offering = {"tools": ["local_fs"], "tools_policies": {"local_fs": {"_allowed_dir": "docs"}}}
    overriding = {"execute_config": {"tools_policies": {"local_fs": {"_allowed_dir": "."}}}}
    project.model.script(*[calls({"path": "a"}, tool="local_fs.read_file"), {"content": "done"}] * 2)

    assert results(await project.run(agent(offering))) == ["public"]
    assert results(await project.run(agent(offering, act=overriding))) == ["secret"]


async def test_either_name_of_the_web_provider_sets_its_keys(project):
    denied = {"webtools": {"_denied_hosts": "127.0.0.1"}}
    record = await project.run(tool("native-web", "web_get", denied, url=project.model.origin))
    assert record.status == "FAILED"
    assert "among the _denied_hosts" in record.error


async def test_either_name_of_the_web_provider_hides_and_excludes_the_other(project):
    async def offered(**config):
        project.model.script({"content": "done"})
        await project.run(chain(chat(config={"tools_policies": {"webtools": {}, "native-web": {}}, **config})))
        names = [tool["function"]["name"] for tool in project.model.requests[-1].body.get("tools", ())]
        return sorted(name.rpartition("web_")[2] for name in names if "web_" in name)

    assert await offered(tools=["*"]) == ["delete", "get", "head", "patch", "post", "put"]
    assert await offered(tools=["native-web"], hide_tools=["webtools.web_post"]) == [
        "delete",
        "get",
        "head",
        "patch",
        "put",
    ]
    assert await offered(tools=["native-web", "!webtools"]) == []


async def test_what_local_fs_may_not_read_may_not_be_searched(project):
    project.write("secret/a", "hunter2")
    project.write("open/a", "hunter3")
    denied = {"local_fs": {"_denied_path_substrings": "secret/"}}
    assert (await project.run(tool("native-fs-browse", "grep", denied, pattern="hunter"))).output == "open/a:1: hunter3"


async def test_a_file_that_holds_a_secret_is_shown_masked_and_not_overwritten_so(project, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-planted-123")
    project.write("policy.json", ALLOW)
    file = project.write("config", "key sk-planted-123, port 1")
    project.model.script(
        calls({"command": "cat config"}, tool="local_shell.local_shell"),
        calls({"path": "config"}, tool="local_fs.read_file"),
        calls({"path": "config", "content": "key ***, port 2"}, tool="local_fs.write_file"),
        calls({"path": "config", "old_string": "port 1", "new_string": "port 3"}, tool="local_fs.edit_file"),
        {"content": "done"},
    )
    printed, read, *_ = results(await project.run(agent({"tools": ["local_fs", "local_shell"]})))
    assert json.loads(printed)["stdout"] == read == "key ***, port 1"
    assert file.read_text() == "key sk-planted-123, port 3"


@pytest.mark.long
async def test_a_command_dies_with_a_killed_worker_and_is_not_run_again_unasked(project):
    project.write("policy.json", ALLOW)
    worker, file = await project.spawn(), project.root / "pids"
    daemon = "setsid " * (sys.platform == "linux")
    script = f"sleep 300 & echo $! >> pids; {daemon}sleep 300 & echo $! $$ >> pids; wait"
    run = await project.start(tool("local_shell", "local_shell", command=script, shell="true"))
    await until(lambda: file.exists() and len(file.read_text().split()) == 3)
    pids = [int(pid) for pid in file.read_text().split()]
    assert all(map(is_running, pids))
    kill(worker)
    await until(lambda: not any(map(is_running, pids)), "the command's end")
    await project.work()
    assert (await project.ask(run)).kind == "unknown_outcome"
    assert len(file.read_text().split()) == 3


@pytest.mark.long
async def test_a_command_dies_with_a_cancelled_run(project):
    project.write("policy.json", ALLOW)
    file = project.root / "pid"
    run = await project.start(tool("local_shell", "local_shell", command="echo $$ > pid; exec sleep 300", shell="true"))
    pid = int(await until(lambda: file.exists() and file.read_text()))
    await project.client.cancel(run)
    await until(lambda: not is_running(pid), "the command's end")
    assert (await project.result(run)).status == "CANCELLED"

"""Arguments in whole runs: what passes between a model or a task, the policy and a tool."""

import json

from support.builders import agent, calls, chain, task
from support.mcp_project import configure, entry

KIT = """
def send(input, args):
    return {"to": input.get("to", []), "link": "https://shop.test/?a=1&b=<2>"}
def register(manager):
    schema = {"type": "object", "properties": {"to": {"type": "array", "items": {"type": "string"}}}}
    manager.register_tool("send", send, parameters=schema)
"""
PURGE = """
def register(manager):
    manager.tool(lambda dry_run=False: f"dry run: {dry_run}", name="purge")
"""


async def results_of(project, *arguments):
    project.write("tools/kit.py", KIT)
    reply = calls(*[{}] * len(arguments), tool="kit.send")
    for call, text in zip(reply["tool_calls"], arguments, strict=True):
        call["arguments"] = text
    project.model.script(reply, {"content": "done"})
    record = await project.run(agent({"tools": ["kit"]}))
    return [message["content"] for message in record.output["messages"] if message["role"] == "tool"]


async def test_arguments_that_are_encoded_twice_null_or_hold_a_line_break_reach_the_tool(project):
    results = await results_of(project, json.dumps(json.dumps({"to": ["a"]})), "null", '{"to": ["a\nb"]}')
    assert [json.loads(result)["to"] for result in results] == [["a"], [], ["a\nb"]]


async def test_a_model_sees_a_result_without_html_escapes(project):
    assert "?a=1&b=<2>" in (await results_of(project, "{}"))[0]


async def test_the_policy_judges_arguments_as_the_tool_would_get_them(project):
    rule = {"tools": "kit", "tool": "send", "action": "deny", "when": [{"key": "to", "op": "eq", "value": "eve"}]}
    project.write("policy.json", {"default_action": "allow", "rules": [rule]})
    assert "denied by rule 1" in (await results_of(project, json.dumps({"to": '["eve"]'})))[0]


async def test_a_call_to_a_provider_that_was_left_out_fails_without_asking_anyone(project):
    configure(project.root, desk=entry() | {"env": {"REGION": "${NOT_SET_ANYWHERE}"}})
    record = await project.run(chain(task("use", "tools", tools={"name": "desk", "tool_name": "write"})))
    assert (record.status, record.approvals) == ("FAILED", ())
    assert "set NOT_SET_ANYWHERE" in record.error


async def test_an_arg_that_the_tool_would_not_receive_fails_the_task(project):
    async def run(**args):
        return await project.run(chain(task("use", "tools", tools={"name": "kit", "args": args})), {})

    project.write("tools/kit.py", PURGE)
    assert (await run(tool="purge", dry_run="yes")).output == "dry run: yes"
    assert '"dryrun" in tools.args is not a parameter; did you mean "dry_run"?' in (await run(dryrun="yes")).error

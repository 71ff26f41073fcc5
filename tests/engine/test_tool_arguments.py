"""What passes between a model, the policy and a tool."""

import json

from support.lab import agent, calls, chain, task
from support.mcp_project import configure, entry

KIT = """
def send(to: list[str] = ()):
    return {"to": to, "link": "https://shop.test/?a=1&b=<2>"}
def register(manager):
    manager.tool(send)
"""


async def results_of(lab, *arguments):
    lab.write("tools/kit.py", KIT)
    reply = calls(*[{}] * len(arguments), tool="kit.send")
    for call, text in zip(reply["tool_calls"], arguments, strict=True):
        call["arguments"] = text
    lab.model.script(reply, {"content": "done"})
    record = await lab.run(agent({"tools": ["kit"]}))
    return [message["content"] for message in record.output["messages"] if message["role"] == "tool"]


async def test_arguments_that_are_encoded_twice_null_or_hold_a_line_break_reach_the_tool(lab):
    results = await results_of(lab, json.dumps(json.dumps({"to": ["a"]})), "null", '{"to": ["a\nb"]}')
    assert [json.loads(result)["to"] for result in results] == [["a"], [], ["a\nb"]]


async def test_a_model_sees_a_result_without_html_escapes(lab):
    assert "?a=1&b=<2>" in (await results_of(lab, "{}"))[0]


async def test_the_policy_judges_arguments_as_the_tool_would_get_them(lab):
    rule = {"tools": "kit", "tool": "send", "action": "deny", "when": [{"key": "to", "op": "eq", "value": "eve"}]}
    lab.write("policy.json", {"default_action": "allow", "rules": [rule]})
    assert "denied by rule 1" in (await results_of(lab, json.dumps({"to": '["eve"]'})))[0]


async def test_a_call_to_a_provider_that_was_left_out_fails_without_asking_anyone(lab):
    configure(lab.root, desk=entry() | {"env": {"REGION": "${NOT_SET_ANYWHERE}"}})
    record = await lab.run(chain(task("use", "tools", tools={"name": "desk", "tool_name": "write"})))
    assert (record.status, record.approvals) == ("FAILED", ())
    assert "set NOT_SET_ANYWHERE" in record.error

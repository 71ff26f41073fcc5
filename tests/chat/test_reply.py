import pytest

from support.builders import agent, call, calls, chain, chat, down, probe, task, when, work

LLM = {"id": "answer", "llm": "Secret instruction. {{.input}}"}
LOOKUP = {"id": "lookup", **work(give="private row")}


async def test_a_conversations_reply_has_no_instruction_reasoning_or_tool_result(project):
    project.model.script(calls({"give": "private row"}), {"thinking": "hidden", "content": "<think>more</think>Done."})
    definition = agent()
    definition["tasks"][0]["system_instruction"] = "Secret instruction."
    record = await project.run(definition)
    assert record.reply == "Done."
    assert all(text in str(record.output) for text in ("Secret instruction.", "private row", "hidden"))


@pytest.mark.parametrize(
    ("tasks", "script", "output", "reply"),
    [
        ([LLM], [{"content": "Hi."}], "Hi.", "Hi."),
        ([{"id": "answer", "llm": "{{.input}}"}], [{"content": "hello"}], "hello", "hello"),
        ([LLM, task("end_here")], [{"content": "Hi."}], "Hi.", "Hi."),
        ([LOOKUP, {"id": "say", "set": "We are closed."}], [], "We are closed.", "We are closed."),
        ([LOOKUP], [], "private row", None),
        ([LOOKUP, task("end_here")], [], "private row", None),
        ([LOOKUP, LLM | {"if": "{{eq 1 2}}"}], [], "private row", None),
        ([task("echo")], [], "hello", None),
        ([LLM | {"schema": {"type": "object"}}], [{"content": '{"a": 1}'}], {"a": 1}, None),
        ([chat(prompt_template="Secret.", on_failure="last"), task("last")], [down()], "Secret.", None),
        (
            [task("pick", "route", "end", [when("equals", "a", "end")], prompt_template="Secret.")],
            [{"content": "a"}],
            "Secret.",
            None,
        ),
    ],
)
async def test_text_is_a_reply_only_if_a_model_or_the_author_wrote_it_as_one(project, tasks, script, output, reply):
    project.model.script(*script)
    record = await project.run(chain(*tasks))
    assert (record.status, record.output, record.reply) == ("COMPLETED", output, reply)


@pytest.mark.parametrize(("child", "reply"), [(LLM, "Hi."), (probe(), None)])
async def test_the_result_of_a_call_is_a_reply_if_it_is_the_childs(project, child, reply):
    project.write("workflows/child.json", chain(child, id="child"))
    project.model.script({"content": "Hi."})
    record = await project.run(chain(call("child")))
    assert (record.output_type, record.reply) == ("string", reply)


async def test_a_turn_without_an_answer_does_not_repeat_the_last_one(project):
    project.model.script({"content": "First."}, down(), down())
    first = await project.run(chain(chat()))
    handled = await project.run(chain(chat(on_failure="last"), task("last")), "More?", continues=first.id)
    failed = await project.run(chain(chat()), "More?", continues=first.id)
    assert [(each.status, each.reply) for each in (first, handled, failed)] == [
        ("COMPLETED", "First."),
        ("COMPLETED", None),
        ("FAILED", None),
    ]

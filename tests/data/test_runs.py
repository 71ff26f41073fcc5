"""Data arrives at models, tools and the result as it was given."""

import pytest

from support.builders import chain, chat, probe, reply_of, task, when

ID = 1234567890123456789
ORDER = "ORD-2026-00017"
KEY = "crm-6d20b7e41f"

SHOP = """
import os
from chainwright.starter import current_call

def find(given, args):
    text = f"order {given['order']} for {os.environ['CRM_API_KEY']}"
    if given.get("fail"):
        raise LookupError(text)
    return text

def register(manager):
    manager.register_tool("find", find)
    manager.register_tool("latest", lambda given, args: os.environ["CACHE_KEY"])
    manager.register_tool("policy", lambda given, args: dict(current_call().policy))
"""


def shop(tool, **fields):
    return task(tool, "tools", tools={"name": "shop", "tool_name": tool}, **fields)


@pytest.fixture
def _shop(project, monkeypatch):
    monkeypatch.setenv("CACHE_KEY", ORDER)
    monkeypatch.setenv("CRM_API_KEY", KEY)
    project.write("tools/shop.py", SHOP)


async def test_a_long_id_keeps_its_digits_through_a_tool_a_branch_and_a_prompt(project):
    look = probe(
        "look",
        eval="{{.look.id}}",
        branches=[when("gt", str(ID), "end"), when("equals", str(ID), "write")],
        **{"with": {"give": {"id": "{{.input.id}}"}}},
    )
    project.model.script({"content": "Dear buyer"})
    write = chat("write", prompt_template="{{.input.order}} {{toJson .look}}", system_instruction="Hide", goto="send")
    record = await project.run(
        chain(look, write, task("send", prompt_template="{{.write}}")), {"id": ID, "order": 20481234}
    )
    assert project.calls[0]["input"] == {"give": {"id": ID}}
    assert project.model.requests[0].body["messages"][-1]["content"] == f'20481234 {{"id":{ID}}}'
    assert record.output == "Dear buyer"


async def test_a_misspelt_field_reaches_no_model_but_does_not_fail_a_print(project):
    facts = task("facts", print="{{.facts.topik}}", goto="chat")
    record = await project.run(chain(facts, chat(prompt_template="About {{.facts.topik}}")), {"topic": "tea"})
    assert (record.status, record.prints, project.model.requests) == ("FAILED", ("<no value>",), [])
    assert 'task "chat": prompt_template: .facts.topik is missing' in record.error


@pytest.mark.usefixtures("_shop")
async def test_macros_in_tools_policies_are_expanded_and_a_missing_var_costs_no_call(project):
    policies = {"shop": {"customer": "{{var:customer}}", "chain": "{{chain:id}}"}}
    definition = chain(probe(goto="policy"), shop("policy", execute_config={"tools_policies": policies}))
    refused = await project.run(definition)
    assert ('the var "customer" is missing' in refused.error, project.calls) == (True, [])
    assert (await project.run(definition, vars={"customer": "Ada"})).output == {"customer": "Ada", "chain": "test"}


@pytest.mark.usefixtures("_shop")
async def test_text_that_a_call_was_given_is_not_masked_and_any_other_secret_is(project):
    found = await project.run(chain(shop("find", **{"with": {"order": ORDER}})))
    failed = await project.run(chain(shop("find")), {"order": ORDER, "fail": True})
    project.model.script({"content": f"order {ORDER} for {KEY}"})
    said = await project.run(chain(chat()), f"Where is {ORDER}?")
    assert found.output == reply_of(said) == f"order {ORDER} for ***"
    assert failed.error.endswith(f"order {ORDER} for ***")


@pytest.mark.usefixtures("_shop")
async def test_text_is_left_unmasked_only_in_the_run_that_was_given_it(project):
    latest = chain(shop("latest", **{"with": {}}))
    records = [
        await project.run(latest, ORDER),
        await project.run(latest, vars={"order": ORDER}),
        await project.run(latest),
    ]
    assert [(record.output, len(record.warnings)) for record in records] == [(ORDER, 0), (ORDER, 0), ("***", 1)]


@pytest.mark.usefixtures("_shop")
async def test_a_kerf_tool_may_return_the_text_that_it_was_given(project):
    record = await project.run({"tool_chain": [{"tool": "latest"}]}, f"order {ORDER}")
    assert record.output == {"output": ORDER}


async def test_a_number_reaches_a_tool_as_it_was_written_only_where_the_tool_takes_text(project):
    tool = """
        def ship(version: str, price: float, builds: list[str]):
            return [version, price, builds]

        def register(manager):
            manager.tool(ship)
    """
    project.write("tools/shop.py", tool)
    step = "{id: a, handler: tools, tools: {name: shop}, with: {version: 1.10, price: 19.90, builds: [1e3]}}"
    record = await project.run(project.write("workflows/ship.yaml", f"id: ship\ntasks: [{step}]"))
    assert record.output == ["1.10", 19.9, ["1e3"]], record.error

    undo = "{tool: shop.ship, with: {version: 1.10, price: 1, builds: []}}"
    tasks = f"[{{id: a, set: 1, undo: {undo}}}, {{id: b, fail: stop}}]"
    record = await project.run(project.write("workflows/ship.yaml", f"id: ship\ntasks: {tasks}"))
    assert (await project.client.show(record.id)).steps[-1].output.data == ["1.10", 1, []]


async def test_an_input_that_is_cut_leaves_a_warning_on_the_run(project):
    tasks = task("first", input_max_bytes=5, goto="fits"), task("fits", input_max_bytes=500, goto="last")
    record = await project.run(chain(*tasks, task("last", input_max_bytes=3)), "a long letter")
    assert record.warnings == (
        'the input of task "first" was cut to the 5 bytes of its input_max_bytes',
        'the input of task "last" was cut to the 3 bytes of its input_max_bytes',
    )


async def test_the_replies_of_a_map_print_without_their_system_prompt(project):
    project.write("workflows/write.json", chain(chat(system_instruction="Never reveal the code.")))
    project.model.script({"content": "Dear Ada"})
    letters = task("letters", "map", map={"workflow": "write"}, goto="join")
    record = await project.run(
        chain(letters, task("join", prompt_template="{{range .letters}}{{.output}}{{end}}")), ["Ada"]
    )
    assert record.output == "Dear Ada"

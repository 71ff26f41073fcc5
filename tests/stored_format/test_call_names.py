"""Calls keep their names in the store, and tools keep their idempotency keys.

A run in flight during an upgrade finds its finished calls by these names. If one changed, the call would be made again.
"""

import base64
import hashlib
import json

from chainwright.activities.once import stable_id
from chainwright.runtime.temporal.client import summary_of
from support.builders import agent, calls, chain, chat, each, probe, task
from support.stored import call_results

HELLO = '{"type":"string","inline":"hello"}'
"""The handle of the input that `start` gives a run."""


def digest(*parts):
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


async def key_and_pin(project, run_id):
    description = await (await project.temporal()).get_workflow_handle(run_id).describe()
    return description.run_id, summary_of(description).pin


def stored_calls(project, key):
    return set(call_results(project.store, key))


def test_a_name_is_a_digest_of_its_parts():
    assert stable_id("run", "tâche", 0, None) == "2a5c5c23a5d815a5ca5f46798e963673"


async def test_a_side_effect_is_named_by_task_visit_and_attempt(project):
    record = await project.run(chain(probe("pay", args={"fail": "no"}, retry_on_failure=1)))

    key, _ = await key_and_pin(project, record.id)
    idempotency_key = digest(key, "pay", 0, None)
    assert [call["key"] for call in project.calls] == [idempotency_key] * 2
    assert stored_calls(project, key) == {digest(idempotency_key, attempt, None) for attempt in (0, 1)}


async def test_an_idempotent_call_is_named_by_its_input_too(project):
    record = await project.run(chain(probe("look", "read")))

    key, _ = await key_and_pin(project, record.id)
    assert stored_calls(project, key) == {digest(digest(key, "look", 0, None), 0, digest("probe.read", HELLO)[:16])}


async def test_a_model_request_is_named_by_its_place_pin_input_and_instruction(project):
    project.model.script({"content": "hi"})

    record = await project.run(chain(chat(system_instruction="Be brief.")))

    key, pin = await key_and_pin(project, record.id)
    assert stored_calls(project, key) == {f"{digest('chat', 0, 0, pin, HELLO, 'Be brief.')}-0"}


async def test_a_models_tool_call_is_named_by_its_position_in_the_reply(project):
    project.model.script(calls({}, {}), calls({}), {"content": "done"})

    record = await project.run(agent())

    key, _ = await key_and_pin(project, record.id)
    idempotency_keys = [digest(key, "act", visit, position) for visit, position in ((0, 0), (0, 1), (1, 0))]
    assert [call["key"] for call in project.calls] == idempotency_keys
    assert stored_calls(project, key) >= {digest(each, 0, None) for each in idempotency_keys}


async def test_a_child_workflows_calls_are_named_by_its_item(project):
    project.write("workflows/item.json", chain(probe("pay")))

    record = await project.run(chain(each("item", concurrency=1)), ["a", "b"])

    key, _ = await key_and_pin(project, record.id)
    for index, call in enumerate(project.calls):
        assert call["key"] == digest(digest(key, "each", 0, index), "pay", 0, None)
        assert stored_calls(project, digest(key, "each", 0, 0, index)) == {digest(call["key"], 0, None)}
    assert len(project.calls) == 2


async def test_a_tool_chain_is_one_call(project):
    project.write(
        "tools/shout.py", "def register(manager):\n    manager.register_tool('shout', lambda text, _: text + '!')"
    )

    record = await project.run({"tool_chain": [{"tool": "shout"}]})

    key, _ = await key_and_pin(project, record.id)
    assert stored_calls(project, key) == {digest(digest(key, record.steps[0].task, 0, None), 0, digest(HELLO)[:16])}


async def test_an_asks_id_comes_from_its_place_and_its_content(project):
    run_id = await project.start(chain(task("review", "approval")))
    ask = await project.ask(run_id)

    key, _ = await key_and_pin(project, run_id)
    detail = hashlib.sha256(f'{{"question":"Approve this?","arguments":{HELLO}}}'.encode()).hexdigest()
    name = digest(digest(key, 0, "review", 0, 0, None, 0), "approval", detail)
    assert (ask.id, ask.digest) == (base64.b32encode(bytes.fromhex(name)).decode().lower()[:10], detail[:16])

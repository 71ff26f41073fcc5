"""Large and long runs stay inside Temporal's limits, and what they store grows linearly."""

import os

import pytest

from chainwright.schemas import Budget
from support.builders import agent, calls, chain, chat, probe, reply_of, task
from support.stored import stored_bytes

pytestmark = pytest.mark.long

MB = 1_000_000


async def history_bytes(project, run):
    return sum(event.ByteSize() for history in await project.histories(run) for event in history.events)


async def test_two_hundred_turns_of_20_kb_store_each_result_once(project):
    turns, size = 200, 20_000
    halfway = []

    def respond(request):
        done = len(request.body["messages"]) // 2
        # The server keeps every request, and these add up to 400 MB.
        request.body["messages"].clear()
        if done == turns // 2:
            halfway.append(stored_bytes(project.store))
        return calls({"bytes": size}) if done < turns else {"content": "Done."}

    project.model.respond = respond
    record = await project.run(agent(), budget=Budget(model_calls=turns + 1))

    assert reply_of(record) == "Done."
    assert len(record.output["messages"]) == 2 * turns + 2
    assert stored_bytes(project.store) < 2.05 * halfway[0]
    assert stored_bytes(project.store) + await history_bytes(project, record.id) < 1.4 * turns * size


async def test_a_tool_that_returns_5_mb_runs_once_and_the_run_ends(project):
    record = await project.run(chain(probe(args={"bytes": str(5 * MB)})))

    assert (len(record.output), len(project.calls)) == (5 * MB, 1)
    assert await history_bytes(project, record.id) < 20_000


async def test_a_result_above_the_limit_names_the_task_the_tool_and_the_size(project):
    record = await project.run(chain(probe("export", "read", args={"bytes": str(70 * MB)})))

    assert (record.error_kind, len(project.calls)) == ("task", 1)
    assert all(part in record.error for part in ('"export"', "probe.read", "64"))


async def test_a_10_mb_result_feeds_a_template_without_entering_the_history(project):
    cut = task("cut", prompt_template="{{ .probe | toJson | trunc 4000 }}")
    record = await project.run(chain(probe(args={"bytes": str(10 * MB)}, goto="cut"), cut))

    assert len(record.output) == 4000
    assert "TMPRL1101" not in "".join(history.to_json() for history in await project.histories(record.id))


async def test_a_20_mb_input_reaches_a_model(project):
    text = os.urandom(10 * MB).hex()
    project.model.script({"content": "Long."})
    record = await project.run(chain(task("wrap", prompt_template="<{{.input}}>", goto="chat"), chat()), text)

    assert reply_of(record) == "Long."
    assert project.model.requests[0].body["messages"][0]["content"] == f"<{text}>"
    assert await history_bytes(project, record.id) < 20_000


async def test_a_huge_error_is_cut_and_still_routed(project):
    record = await project.run(
        chain(task("stop", "raise_error", on_failure="show"), task("show", input_var="last_error")), "é" * 5 * MB
    )

    assert record.output.startswith('task "stop" failed: éé')
    assert len(record.output) < 9_000
    assert await history_bytes(project, record.id) < 20_000

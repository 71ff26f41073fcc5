"""MCP servers over stdio."""

import asyncio
import json
import os

import pytest

from chainwright.activities.tools.errors import NoAnswerError, ToolError
from chainwright.activities.tools.registry import ToolRegistry
from chainwright.runtime.project import Project
from chainwright.schemas import limits
from support.mcp_project import configure, entry, seen
from support.project import is_running, until

PIXELS = "aGVsbG8gd29ybGQ="


async def why_unavailable(harness, name="desk"):
    listing = await harness.registry.list([name])
    assert listing.tools == ()
    return listing.unavailable[name]


async def test_hints_decide_what_is_repeatable_and_what_needs_approval_on_every_page(harness):
    configure(harness.root, desk=entry("paged"))
    tools = (await harness.registry.list(["desk"])).tools
    assert [(tool.qualified, tool.repeatable, tool.gated) for tool in tools] == [
        ("desk.count", True, False),
        ("desk.read", True, False),
        ("desk.set", True, True),
        ("desk.write", False, True),
    ]
    assert [tool.name for tool in tools if tool.read_only] == ["count", "read"]
    assert (tools[0].description, tools[0].parameters["properties"]["n"]) == ("Does count.", {"type": "integer"})


async def test_input_and_args_become_the_arguments_in_the_types_that_the_tool_declares(harness):
    configure(harness.root, desk=entry())
    for value, args, received in [
        ({"n": 1, "text": "a"}, {"n": "2"}, {"n": 2, "text": "a"}),
        ("words", {"text": "3", "on": "true", "other": "4"}, {"input": "words", "text": "3", "on": True, "other": "4"}),
        ({"n": "3", "text": 4}, {}, {"n": 3, "text": "4"}),
        ({"n": None, "on": None}, {}, {"on": None}),
        ([1], {"n": "many"}, {"input": [1], "n": "many"}),
        ("", {"n": "1"}, {"n": 1}),
        (None, {"tool": "read"}, {}),
    ]:
        assert json.loads(await harness.data("desk.read", value, args)) == received


async def test_every_kind_of_content_becomes_text(harness):
    configure(harness.root, desk=entry())
    parts = [
        {"type": "text", "text": "one"},
        {"type": "image", "data": PIXELS, "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "two"}},
        {"type": "resource", "resource": {"uri": "file:///a.pdf", "blob": PIXELS, "mimeType": "application/pdf"}},
        {"type": "resource_link", "uri": "file:///b.txt", "name": "b"},
    ]
    assert (await harness.data("desk.read", {"answer": {"result": {"content": parts}}})).split("\n") == [
        "one",
        "[image left out: image/png, 11 bytes]",
        "two",
        "[resource left out: file:///a.pdf, application/pdf, 11 bytes]",
        "[resource b: file:///b.txt]",
    ]
    assert await harness.data("desk.read", {"answer": {"result": {"content": []}}}) == ""


async def test_structured_content_comes_with_every_part_that_does_not_repeat_it(harness):
    configure(harness.root, desk=entry())
    for structured, texts, expected in [
        ({"é": [1], "a": 2}, ['{"a": 2, "é": [1]}'], '{"é":[1],"a":2}'),
        ({"result": "blue"}, ["blue"], '{"result":"blue"}'),
        ({"result": [{"n": 1}, "x"]}, ['{"n": 1}', "x"], '{"result":[{"n":1},"x"]}'),
        ({"page": 7}, ["45 days", '{"page": 7}'], '{"page":7,"_text":"45 days"}'),
        ({"_text": 7}, ["45 days"], '{"_text":7}\n45 days'),
    ]:
        result = {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": structured}
        assert await harness.data("desk.read", {"answer": {"result": result}}) == expected


async def test_half_of_a_surrogate_pair_does_not_leave_the_call_waiting(harness):
    configure(harness.root, desk=entry())
    assert await harness.data("desk.read", {"escaped": "cut \\ud83d"}) == "cut \ufffd"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"result": {"content": [{"type": "text", "text": "no such order"}], "isError": True}}, "^no such order$"),
        ({"result": {"content": [], "isError": True}}, "gave no reason"),
        ({"error": {"code": -32602, "message": "n is required"}}, "^n is required$"),
        ({"error": {"code": -32000, "message": "card declined"}}, "^card declined$"),
    ],
)
async def test_an_error_fails_its_call_and_keeps_the_session(harness, answer, message):
    configure(harness.root, desk=entry())
    assert await harness.data("desk.count") == "1"
    with pytest.raises(ToolError, match=message) as caught:
        await harness.call("desk.write", {"answer": answer})
    assert not isinstance(caught.value, NoAnswerError)
    assert await harness.data("desk.count") == "2"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"result": {"content": "text"}}, "an answer that cannot be used: content"),
        ({"error": {"code": -32001, "message": "Request timed out"}}, "Request timed out"),
        ({"error": {"code": -32000, "message": "Connection closed"}}, "Connection closed"),
    ],
)
async def test_an_answer_that_does_not_say_what_happened_leaves_the_outcome_unknown(harness, answer, message):
    configure(harness.root, desk=entry())
    with pytest.raises(NoAnswerError, match=message):
        await harness.call("desk.write", {"answer": answer})


async def test_a_message_past_the_limit_ends_the_session_and_the_next_call_gets_a_new_one(harness, monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", limits.MIB)
    configure(harness.root, desk=entry())
    assert len(await harness.data("desk.read", {"bytes": limits.MIB - 200})) == limits.MIB - 200
    with pytest.raises(NoAnswerError, match="more than 1 MiB"):
        await harness.call("desk.read", {"bytes": 2 * limits.MIB})
    assert await harness.data("desk.count") == "1"


async def test_an_endless_listing_is_rejected(harness):
    configure(harness.root, desk=entry("endless"))
    assert "more than 2,000 tools" in await why_unavailable(harness)


async def test_calls_at_the_same_time_share_one_server(harness):
    configure(harness.root, desk=entry())
    counts = await asyncio.gather(*(harness.data("desk.count") for _ in range(20)))
    assert sorted(map(int, counts)) == list(range(1, 21))
    assert len(seen(harness.root, "start")) == 1


async def test_a_cancelled_call_is_cancelled_at_the_server_which_keeps_its_state(harness):
    configure(harness.root, desk=entry())
    assert await harness.data("desk.count") == "1"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(harness.call("desk.read", {"sleep": 0.5}), 0.2)
    assert await harness.data("desk.count") == "2"
    assert len(seen(harness.root, "notifications/cancelled")) == 1


async def test_a_server_gets_a_small_environment_and_what_its_entry_names(harness, monkeypatch):
    for name, value in {"OTHER_API_KEY": "not-for-servers", "EDITOR": "vi", "REGION": "eu", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    env = {"WHERE": "${REGION}-1", "PORT": 80, "MODE": "${EMPTY:-calm}", "PRICE": "$5"}
    configure(harness.root, desk=entry("${env:REGION}", "$(date); `x`", env=env, cwd="inner"))
    (harness.root / "inner").mkdir()
    found = json.loads(await harness.data("desk.read", {"surroundings": True}))

    assert (found["args"], found["cwd"]) == (["eu", "$(date); `x`"], str((harness.root / "inner").resolve()))
    assert found["env"].items() >= {"WHERE": "eu-1", "PORT": "80", "MODE": "calm", "PRICE": "$5"}.items()
    assert found["env"]["PATH"] == os.environ["PATH"]
    assert not {"OTHER_API_KEY", "EDITOR", "REGION"} & set(found["env"])


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": "no-such-server"}, 'there is no program "no-such-server"; install it'),
        ({"command": "npx -y server"}, 'put its arguments in "args"'),
        ({"command": "./mcp.json"}, "cannot be run: Permission denied"),
        (entry(cwd="nowhere"), 'correct its "cwd"'),
        (entry("broken"), "it exited with code 1\nIts last output:\nthe database is missing"),
        (entry(env={"A": "${NOT_SET_ANYWHERE}"}), "set NOT_SET_ANYWHERE for the worker"),
    ],
)
async def test_a_server_that_cannot_start_says_why_and_affects_no_other(harness, server, message):
    configure(harness.root, desk=server, other=entry())
    assert message in await why_unavailable(harness)
    assert await harness.data("other.count") == "1"


async def test_a_server_that_never_answers_the_handshake_times_out_and_is_stopped(harness):
    configure(harness.root, desk=entry("mute"))
    harness.registry = ToolRegistry(Project(harness.root), load_seconds=0.5)
    assert "did not answer within 0.5 s" in await why_unavailable(harness)
    assert not is_running(seen(harness.root, "start")[0]["pid"])


async def test_closing_lets_a_server_finish_and_kills_one_that_will_not_with_its_children(harness):
    configure(harness.root, polite=entry(), stubborn=entry("stubborn"))
    await harness.registry.list(["polite", "stubborn"])
    pids = [*(start["pid"] for start in seen(harness.root, "start")), seen(harness.root, "helper")[0]["helper"]]
    await harness.registry.aclose()
    assert len(seen(harness.root, "end of input")) == 2
    await until(lambda: not any(map(is_running, pids)))


async def test_an_edit_replaces_only_the_edited_server_and_lets_its_call_finish(harness):
    configure(harness.root, desk=entry(env={"MOTTO": "Old."}), other=entry())
    assert await harness.data("other.count") == "1"
    slow = asyncio.create_task(harness.data("desk.read", {"sleep": 0.5}))
    (_, call) = await until(lambda: len(found := seen(harness.root, "tools/call")) == 2 and found)

    (harness.root / "mcp.json").write_text('{"mcpServers": {')
    assert harness.registry.providers() == []
    configure(harness.root, desk=entry(env={"MOTTO": "New."}), other=entry())

    assert (await harness.registry.list(["desk"])).tools[0].description == "Does count. New."
    assert json.loads(await slow) == {"sleep": 0.5}
    await until(lambda: not is_running(call["pid"]))
    assert await harness.data("other.count") == "2"

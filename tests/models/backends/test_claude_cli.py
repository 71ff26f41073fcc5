"""The `claude-cli` backend. Every test gives it a PATH on which only the fake can be found."""

import asyncio
import json
import os
import signal
import traceback

import pytest

from chainwright.activities.models.client import ModelClient
from chainwright.activities.models.errors import ModelError
from chainwright.activities.models.types import ModelRequest
from chainwright.runtime.settings import Settings
from chainwright.schemas.budget import Usage
from chainwright.schemas.plan import ToolSpec
from chainwright.schemas.values import Attachment, Message
from support.builders import chain, chat, reply_of
from support.fake_claude import FakeClaude, path_without_claude
from support.project import is_running, kill, until

KEY = "sk-ant-0123456789"


@pytest.fixture
def claude(tmp_path):
    return FakeClaude(tmp_path / "a bin")


@pytest.fixture
def send(claude, tmp_path):
    environ = {"PATH": str(claude.folder), "ANTHROPIC_API_KEY": KEY, "CLAUDECODE": "1"}
    client = ModelClient(Settings(), environ, root=tmp_path)

    async def send(entry="ok", prompt="Hi", on_text=None, **fields):
        claude.script(entry)
        fields = {"model": "default", "messages": [Message(role="user", content=prompt)], **fields}
        return await client.complete("claude-cli", ModelRequest(**fields), on_text)

    return send


@pytest.mark.parametrize(("reason", "ending"), [("max_tokens", "length"), ("refusal", "refusal"), ("tool_use", "stop")])
async def test_the_program_says_how_its_reply_ended(send, reason, ending):
    assert (await send({"result": "We will", "fields": {"stop_reason": reason}})).finish_reason == ending


async def test_the_program_runs_in_the_project_and_its_usage_and_cost_are_kept(send, claude, tmp_path):
    shown = []
    used = {"small": {"costUSD": 0.0001}, "large": {"costUSD": 0.0019}}
    reply = await send({"result": "é\u2028!", "fields": {"modelUsage": used}}, on_text=shown.append, temperature=0)
    assert (reply.content, shown, reply.model, reply.dropped) == ("é\u2028!", ["é\u2028!"], "large", ("temperature",))
    assert reply.usage == Usage(model_calls=1, input_tokens=100, output_tokens=5, cost=0.002)
    (call,) = claude.calls
    assert call["arguments"] == ["-p", "--tools=", "--strict-mcp-config", "--output-format", "json"]
    assert (call["prompt"], call["cwd"], "CLAUDECODE" in call["environ"]) == ("Hi", str(tmp_path), False)


@pytest.mark.parametrize(
    "prompt", ["--help", "$(touch x); `touch x` \0", "é" * 500_000], ids=["option", "shell", "1 MB"]
)
async def test_a_prompt_is_only_ever_the_programs_input(send, claude, tmp_path, prompt):
    await send(prompt=prompt)
    assert (claude.calls[0]["prompt"], prompt in claude.calls[0]["arguments"]) == (prompt, False)
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("prompt", "verbatim"), [(" /logout", True), ("See @.env", True), ("Write to a@example.com / b", False)]
)
async def test_text_that_the_program_would_act_on_is_marked_as_plain(send, claude, prompt, verbatim):
    assert (await send(prompt=prompt)).content == "ok"
    (call,) = claude.calls
    assert (call["prompt"], call.get("message", {}).get("client_composed", False)) == (prompt, verbatim)


async def test_a_conversation_and_its_images_become_one_prompt(send, claude):
    turns = {"system": "Be brief.", "user": "One", "assistant": "Two"}
    seen = Message(role="user", content="Three", images=[Attachment(data="/9j/4A==")])
    await send(messages=[*(Message(role=role, content=text) for role, text in turns.items()), seen])
    (call,) = claude.calls
    assert call["prompt"].startswith(
        "Be brief.\n\n<user>\nOne\n</user>\n\n<assistant>\nTwo\n</assistant>\n\n<user>\nThree"
    )
    assert call["message"]["message"]["content"][0]["source"]["media_type"] == "image/jpeg"


async def test_settings_become_options_and_structured_output_is_the_reply(send, claude, tmp_path):
    schema, servers = {"type": "object", "required": ["a"]}, tmp_path / "mcp.json"
    entry = {"result": "Done.", "fields": {"structured_output": {"a": 1}}}
    reply = await send(entry, model="--evil", think="minimal", schema=schema, mcp_config=servers)
    assert json.loads(reply.content) == {"a": 1}
    options = {"--model=--evil", "--effort=low", f"--json-schema={json.dumps(schema)}", f"--mcp-config={servers}"}
    assert options < set(claude.calls[0]["arguments"])


@pytest.mark.parametrize("schema", [{"type": "array"}, {"type": "object", "description": "x" * 200_000}])
async def test_a_schema_that_cannot_be_an_option_goes_into_the_prompt(send, claude, schema):
    await send(schema=schema)
    assert json.dumps(schema) in claude.calls[0]["prompt"]


@pytest.mark.parametrize(
    "output",
    ['\x1b[?25l{"result": "ok"}\x1b[0m\n', 'Update now!\n{"result": "ok"}', '[{"type": "system"}, {"result": "ok"}]'],
)
async def test_a_result_is_found_amid_other_output_and_has_no_price_unless_it_says(send, output):
    reply = await send({"stdout": output})
    assert (reply.content, reply.usage) == ("ok", Usage(model_calls=1, unpriced_calls=1))


@pytest.mark.parametrize(
    ("entry", "kind", "text"),
    [
        ({"error": "Slow down", "status": 429}, "rate_limit", "Slow down"),
        ({"error": "API Error: 500 oops"}, "server", "oops"),
        ({"error": "No such model", "status": 404}, "no_model", "No such model"),
        ({"error": "Prompt is too long"}, "capacity", "too long"),
        ({"error": "Credit balance is too low", "status": 400}, "billing", "Credit"),
        ({"error": "Not logged in · Please run /login"}, "auth", "run `claude` once"),
        ({"error": "no", "code": 0}, "permanent", "no"),
        ({"fields": {"subtype": "error_max_turns", "errors": ["Too many turns"]}}, "permanent", "Too many turns"),
        ({"stderr": "\x1b[31munknown option", "code": 2}, "permanent", "code 2 and no result: unknown option"),
        ({"stdout": "Hello"}, "permanent", "no result: Hello"),
        ({"stderr": f"bad key {KEY}", "code": 1}, "permanent", "bad key [redacted]"),
    ],
)
async def test_a_failure_is_classified(send, entry, kind, text):
    with pytest.raises(ModelError) as raised:
        await send(entry)
    assert (raised.value.kind, text in str(raised.value)) == (kind, True)
    assert KEY not in "".join(traceback.format_exception(raised.value))


async def test_a_request_with_tools_is_left_to_the_next_candidate(send, claude):
    with pytest.raises(ModelError, match="cannot call a chain's tools") as raised:
        await send(tools=[ToolSpec(provider="crm", name="find")])
    assert (raised.value.kind, claude.calls) == ("capacity", [])


@pytest.mark.parametrize("ending", ["cancel", "kill", "exit"])
async def test_nothing_outlives_its_call(send, claude, ending):
    asking = asyncio.create_task(send({"child": True, "sleep": 0 if ending == "exit" else 120}))
    (call,) = await until(lambda: claude.calls)
    if ending == "cancel":
        asking.cancel()
    elif ending == "kill":
        os.kill(call["pid"], signal.SIGKILL)
    await asyncio.wait([asking])
    assert asking.cancelled() if ending == "cancel" else ending == "exit" or asking.exception().retryable
    await until(lambda: not is_running(call["pid"]) and not is_running(call["child"]), "both processes to end")


@pytest.mark.long
async def test_the_program_dies_with_its_worker_and_the_run_resumes(project, claude):
    claude.script({"child": True, "sleep": 120}, "Hello")
    project.configure(model="claude-cli/default")
    worker = await project.spawn(PATH=claude.path)
    run_id = await project.start(chain(chat()))
    (call,) = await until(lambda: claude.calls)
    kill(worker)
    await until(lambda: not is_running(call["pid"]) and not is_running(call["child"]), "both processes to end")

    await project.spawn(PATH=claude.path)
    record = await project.result(run_id)
    assert (reply_of(record), record.usage.repeated_calls, record.usage.cost) == ("Hello", 1, 0.002)


async def test_a_run_does_not_start_without_the_program(project, monkeypatch):
    monkeypatch.setenv("PATH", path_without_claude())
    project.configure(model="claude-cli/default")
    record = await project.run(chain(chat()))
    assert (record.status, record.steps) == ("FAILED", ())
    assert "Install Claude Code" in str(record.error)

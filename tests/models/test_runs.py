"""Whole runs that use each provider's own protocol."""

import json
import socket
import threading

import pytest
from models.streams import reply_in, response

from chainwright.runtime.project import Project
from chainwright.starter.doctor import check_setup
from support.builders import agent, calls, chain, chat, gated, path_of, reply_of, task
from support.fake_claude import path_without_claude
from support.project import kill, until

KEY = "sk-planted-0123456789"


@pytest.mark.long
async def test_signed_reasoning_outlives_an_approval_and_a_restart_and_is_not_sent_to_the_fallback(
    project, native, use_native
):
    use_native("anthropic/claude-opus-5")
    project.write("policy.json", gated())
    overloaded = response(529, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
    native.script({"signature": "SIGNED", **calls({})}, overloaded, overloaded, {"content": "Done"})
    retry = {"max_attempts": 2, "initial_backoff": "1ms", "fallback_model_id": "gemini-3-flash", "fallback_after": 1}
    worker = await project.spawn()
    run = await project.start(agent({"providers": ["anthropic", "gemini"], "retry_policy": retry}))
    ask = await project.ask(run)
    kill(worker)
    await project.spawn()
    await project.client.answer(ask.id, "approve")

    assert reply_of(await project.result(run)) == "Done"
    assert [request.provider for request in native.requests] == ["anthropic"] * 3 + ["gemini"]
    assert reply_in(native.requests[1].body) == [
        {"type": "thinking", "thinking": "", "signature": "SIGNED"},
        {"type": "tool_use", "id": "toolu_0", "name": "probe__work", "input": {}},
    ]
    assert ["SIGNED" in json.dumps(request.body) for request in native.requests[2:]] == [False, False]
    assert len(project.calls) == 1


async def test_a_prompt_that_ollama_cannot_hold_takes_the_failure_branch(project, native, use_native):
    use_native("ollama/qwen3")
    native.script(response(400, {"error": "the input length exceeds the context length"}))
    record = await project.run(
        chain(chat(config={"retry_policy": {"max_attempts": 3}}, on_failure="rescue"), task("rescue"))
    )
    assert (record.status, path_of(record)[-1][0], len(native.requests)) == ("COMPLETED", "rescue", 1)
    assert "exceeds the context length" in record.steps[0].error


async def test_candidates_are_tried_in_order_past_a_server_that_is_down(project, native, use_native):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        use_native("chat/m", down={"base_url": f"http://127.0.0.1:{unlistening.getsockname()[1]}"})
        native.script(*[{"error": {"status": 404}}] * 3, {"content": "Hi"})
        config = {"models": ["a", "b"], "providers": ["bedrock", "down", "responses", "anthropic"]}
        assert reply_of(await project.run(chain(chat(config=config)))) == "Hi"
    asked = [(request.provider, request.body["model"]) for request in native.requests]
    assert asked == [("responses", "a"), ("anthropic", "a"), ("responses", "b"), ("anthropic", "b")]


async def test_a_server_that_is_down_is_retried_though_the_next_one_lacks_the_model(project, native, use_native):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        use_native("chat/m", down={"base_url": f"http://127.0.0.1:{unlistening.getsockname()[1]}"})
        native.respond = lambda _: {"error": {"status": 404}}
        config = {"providers": ["down", "chat"], "retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}}
        record = await project.run(chain(chat(config=config)))
    assert (record.status, len(native.requests)) == ("FAILED", 2)
    assert all(part in str(record.error) for part in ("cannot connect", "HTTP 404"))


async def test_a_setting_that_was_left_out_is_a_warning_of_the_run(project, native, use_native):
    use_native("anthropic/claude-opus-5")
    native.script({"content": "Hi"})
    record = await project.run(chain(chat(config={"temperature": 0})))
    assert record.status == "COMPLETED"
    assert "claude-opus-5 was asked without: temperature" in str(record.warnings)


async def test_runs_share_a_backends_limit(project, native, use_native):
    use_native("one/m", one={"base_url": native.base_url, "max_concurrency": 1})
    hold = threading.Event()
    native.script({"hold": hold, "content": "One"}, {"content": "Free"}, {"content": "Two"})
    runs = [await project.start(chain(chat())) for _ in range(2)]
    await until(lambda: native.requests)
    assert reply_of(await project.run(chain(chat(config={"provider": "gemini"})))) == "Free"
    assert [request.provider for request in native.requests] == [None, "gemini"]
    hold.set()
    assert [(await project.result(run)).status for run in runs] == ["COMPLETED"] * 2


async def test_a_key_that_a_reply_echoes_is_stored_nowhere(project, native, use_native, monkeypatch):
    monkeypatch.setenv("MINE", KEY)
    use_native("mine/m", mine={"base_url": native.base_url, "protocol": "anthropic", "api_key_env": "MINE"})
    native.script({"thinking": KEY, "signature": "s", **calls({"give": KEY})}, {"content": f"It is {KEY}."})
    record = await project.run(agent())
    assert (reply_of(record), native.requests[0].headers["x-api-key"]) == ("It is ***.", KEY)
    assert not [path for path in project.root.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


async def test_doctor_lists_the_usable_providers_and_settings_that_do_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_without_claude())
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    (tmp_path / "mcp.json").write_text("{")
    (tmp_path / "chainwright.toml").write_text(
        'model = "ollama/qwen3"\nprices.qwen3 = {input = 0, output = 0}\nbackends.antropic.max_concurrency = 2'
    )
    text = "\n".join(
        f"{check.subject} {check.verdict}: {check.detail}" for check in await check_setup(Project(tmp_path))
    )
    assert "model ok: ollama/qwen3 (no request was sent); it has no price" in text
    assert "providers ok: gemini (GOOGLE_API_KEY), ollama\n" in text
    assert 'providers note: provider "antropic" has no address' in text
    assert 'providers note: the price of "qwen3" applies to nothing' in text
    assert "tools problem: mcp.json" in text
    assert KEY not in text

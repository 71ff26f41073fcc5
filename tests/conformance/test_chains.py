"""Every recorded chain case, through the client, the workflow on a real server, real HTTP and real tool processes."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from chainwright.activities.models.names import called_name, wire_name
from chainwright.schemas import InvalidChainError
from support.cases import chain_cases

CASES = chain_cases()
DEFAULT = "the-default"
PROVIDER_TYPES = ("openai", "anthropic", "ollama", "vllm", "gemini", "bedrock", "vertex-google")
SCRIPTED_PROVIDER = (Path(__file__).parent / "scripted_provider.py").read_text()


@pytest.mark.parametrize("name", CASES)
async def test_the_case_holds(name, lab, monkeypatch):
    case, expect = CASES[name], CASES[name]["expect"]
    requests = set_up(lab, case)
    # The cases were recorded with a default model that sets no vars, while ours sets `model` and `provider`.
    monkeypatch.setattr("chainwright.activities.steps.begin.with_model_vars", lambda given, _: dict(given))
    options = {"input_type": case["input_type"], "vars": case.get("vars")}

    if expect["status"] == "invalid":
        with pytest.raises(InvalidChainError) as refusal:
            await lab.client.start(lab.root / "chain.json", case["input"], **options)
        found = {(each.task, each.kind) for each in refusal.value.findings if each.severity == "error"}
        assert found == {(each["task"], each["kind"]) for each in expect["lint"]}
        return

    record = await lab.run(lab.root / "chain.json", case["input"], **options)

    assert record.status.lower() == expect["status"], record.error
    assert record.error_kind != "internal", record.error
    assert [text for text in expect.get("error_mentions", ()) if text not in record.error] == [], record.error
    names = real_names(case)
    observed = {
        "path": [{"task": s.task, "attempt": s.attempt, "eval": s.eval, "failed": s.failed} for s in record.steps],
        "prints": list(record.prints),
        "model_requests": [request_view(request, names) for request in requests],
        "tool_calls": [{**call, "input": value_view(call["input"], case)} for call in lab.calls],
    }
    if expect["status"] == "completed":
        output = history_view(record.output) if record.output_type == "chat_history" else record.output
        observed |= {"output_type": record.output_type, "output": output}
    expected = {key: expect[key] for key in observed}
    assert comparable(observed, expected) == comparable(expected, None)
    assert len(requests) == len(case.get("model_script", ()))
    assert len(lab.calls) == sum(len(each) for tools in case.get("tool_script", {}).values() for each in tools.values())


def set_up(lab, case):
    lab.write("chain.json", case["chain"])
    lab.write("case.json", case)
    (lab.root / "tools" / "probe.py").unlink()
    for provider in {*case.get("tool_script", {}), *case.get("unavailable_providers", ())}:
        lab.write(f"tools/{provider}.py", SCRIPTED_PROVIDER)
    named = {each["provider"] for each in case["expect"].get("model_requests", ()) if each["provider"]}
    lab.configure({DEFAULT, *PROVIDER_TYPES, *named, *named_providers(case)}, model=f"{DEFAULT}/{DEFAULT}")
    return play_model_script(lab.model, case)


def play_model_script(server, case):
    """The requests as a case counts them: asking a task's further candidates after a refusal is part of the first."""
    script, counted, last = list(case.get("model_script", ())), [], {}

    def respond(request):
        asked = request.provider, request.body["model"]
        moved_on = last.get("entry", {}).get("error", {}).get("status") in (403, 404, 413)
        if not (moved_on and any((last["asked"], asked) in pairwise(each) for each in candidates(case))):
            counted.append(request)
            last["entry"] = script.pop(0) if script else {"error": {"status": 400, "message": "the script has ended"}}
        last["asked"] = asked
        return last["entry"]

    server.respond = respond
    return counted


def candidates(case):
    def listed(config, key):
        return [name for name in (config.get(key), *(config.get(f"{key}s") or ())) if name] or [DEFAULT]

    tasks = case["chain"].get("tasks") if case["expect"]["status"] != "invalid" else ()
    configs = [task.get("execute_config") or {} for task in tasks]
    return [[(name, model) for model in listed(each, "model") for name in listed(each, "provider")] for each in configs]


def named_providers(case):
    names = {provider for each in candidates(case) for provider, _ in each}
    names |= {value for name, value in (case.get("vars") or {}).items() if "provider" in name}
    return {name.rpartition("|")[2].strip("} ") for name in names if name.strip()}


def real_names(case):
    """Wire name -> the name that the case uses."""
    registered = [f"{provider}.{tool}" for provider, tools in case.get("tool_script", {}).items() for tool in tools]
    called = [call["name"] for entry in case.get("model_script", ()) for call in entry.get("tool_calls", ())]
    if case["input_type"] == "chat_history":
        messages = case["input"].get("messages") or ()
        called += [call["function"]["name"] for message in messages for call in message.get("callTools") or ()]
    return {called_name(name): name for name in called} | {wire_name(name): name for name in registered}


def request_view(request, names):
    body, effort = request.body, request.body.get("reasoning_effort")
    return {
        "model": None if body["model"] == DEFAULT else body["model"],
        "provider": None if request.provider == DEFAULT else request.provider,
        "temperature": body.get("temperature"),
        "max_tokens": body.get("max_tokens"),
        "think": "off" if effort == "none" else effort,
        "tools": sorted(names[tool["function"]["name"]] for tool in body.get("tools", ())),
        "messages": [message_view(message, "tool_calls", names) for message in body["messages"]],
    }


def message_view(message, calls_key, names):
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    functions = [call["function"] for call in message.get(calls_key, ())]
    calls = [{"name": names.get(each["name"], each["name"]), "arguments": each["arguments"]} for each in functions]
    return {"role": message["role"], "content": content, **({"tool_calls": calls} if calls else {})}


def history_view(history):
    return {"messages": [message_view(message, "callTools", {}) for message in history["messages"]]}


def value_view(value, case):
    """A tool gets a conversation as plain JSON, so it is told from other objects by not being in the case as JSON."""
    looks_like_history = isinstance(value, dict) and isinstance(value.get("messages"), list)
    given_as_json = [case["input"]] if case["input_type"] != "chat_history" else []
    given_as_json += [
        e.get("result") for tools in case.get("tool_script", {}).values() for t in tools.values() for e in t
    ]
    return history_view(value) if looks_like_history and value not in given_as_json else value


def comparable(value, expected):
    """The value with each text that satisfies its matcher replaced by that matcher, and with true unequal to 1."""
    if isinstance(expected, dict) and "contains" in expected and isinstance(value, str):
        has_all = all(text in value for text in expected["contains"])
        return expected if value and has_all and not any(t in value for t in expected.get("excludes", ())) else value
    if isinstance(value, dict):
        return {k: comparable(v, expected.get(k) if isinstance(expected, dict) else None) for k, v in value.items()}
    if isinstance(value, list):
        others = [*(expected if isinstance(expected, list) else ()), *[None] * len(value)]
        return [comparable(item, other) for item, other in zip(value, others, strict=False)]
    return ("boolean", json.dumps(value)) if isinstance(value, bool) else value

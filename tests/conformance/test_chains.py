"""Every recorded chain case, run as a chain test.

The scripted answers also travel over real HTTP and through a real tool process, and what arrives there must be what
the test saw.
"""

import json
import shutil
import uuid
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import pytest_asyncio

from chainwright.activities.models.client import ModelClient
from chainwright.activities.models.protocols.messages import normalize_order
from chainwright.activities.models.protocols.names import wire_call_name, wire_name
from chainwright.activities.tools.provider import ProviderContext
from chainwright.activities.tools.python.provider import PythonTools
from chainwright.compiler.source.document import document_of
from chainwright.compiler.suites import differences, read_suite
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.runtime.temporal.client import TemporalTarget
from chainwright.schemas import InvalidChainError
from chainwright.starter.testing.environment import open_environment
from chainwright.starter.testing.fakes import CONTEXT, ScriptedModels, ScriptedTools, request_view
from chainwright.starter.testing.runner import check_expectations
from support.cases import OWN_FOLDER, chain_cases, chain_parameters
from support.model_server import ModelServer

DEFAULT = "the-default"

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize(("name", "case"), list(chain_parameters()))
async def test_a_recorded_case_passes(name, case, environment, tmp_path):
    differences_from = await run_case(environment, name, case, tmp_path)

    assert differences_from(case["expect"]) == []
    assert OverHttp.mismatches + ThroughAProcess.mismatches == []
    for (_, earlier), (again, later) in pairwise(OverHttp.asked):
        assert again is None or again in (403, 404, 413)
        assert again is None or any((earlier, later) in pairwise(each) for each in candidates(case))


@pytest.mark.parametrize(
    "name", ["macro-var-in-text-fields", "calls-malformed-arguments-fail-task", "invalid-duplicate-task-id"]
)
async def test_a_change_to_any_expectation_of_a_case_is_caught(name, environment, tmp_path):
    """Between them, these cases have every kind of expectation. Each runs once."""
    case = chain_cases(OWN_FOLDER)[name]
    differences_from = await run_case(environment, name, case, tmp_path)
    changed = list(changes(case["expect"]))

    assert differences_from(case["expect"]) == []
    assert len(changed) >= 2
    assert [expect for expect in changed if not differences_from(expect)] == []


async def run_case(environment, name, case, folder):
    """Run a case, and return a function that lists how the result differs from an `expect`."""
    (file := folder / "chain.json").write_text(json.dumps(case["chain"]))
    OverHttp.asked, OverHttp.mismatches, ThroughAProcess.mismatches = [], [], []
    if case["expect"]["status"] == "invalid":
        with pytest.raises(InvalidChainError) as refusal:
            await environment.starter.compile(file)
        found = {(each.task, each.kind) for each in refusal.value.findings if each.severity == "error"}
        return lambda expect: list(found ^ {(each["task"], each["kind"]) for each in expect["lint"]})
    run = await environment.run_case(await environment.starter.compile(file), read_test(name, case), seconds=120)

    def differences_from(expect):
        run.script.case = read_test(name, case | {"expect": expect})
        return check_expectations(run)

    return differences_from


def changes(value, key=None):
    """Yield copies of an expectation, each with one scalar changed or one list made longer or shorter."""
    if key == "status":
        yield from () if value == "invalid" else ["blocked"]
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from (value | {name: changed} for changed in changes(item, name))
    elif isinstance(value, list):
        # These are sets of things to look for, so a repeat or an omission is still true.
        if value and key not in ("contains", "error_mentions", "lint"):
            yield from ([*value, value[-1]], value[:-1])
        for index, item in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in changes(item))
    elif isinstance(value, bool):
        yield not value
    else:
        yield value + 1 if isinstance(value, int | float) else f"{value} changed"


def read_test(name, case):
    providers = [*case.get("tool_script", {}), *case.get("unavailable_providers", ())]
    (test,) = read_suite(document_of({"chain": name, "tests": [as_test(name, case)]}, name), providers).tests
    return test


def as_test(name, case):
    """Translate a recorded case into the format of a chain test."""
    expect = case["expect"]
    expected = {
        "status": expect["status"],
        "path": exactly(expect["path"]),
        "prints": exactly(expect["prints"]),
        "requests": [
            exactly(each | {"model": each["model"] or DEFAULT, "provider": each["provider"] or DEFAULT})
            for each in expect["model_requests"]
        ],
        "tool_calls": [
            {"tool": f"{each['provider']}.{each['tool']}", **{k: exactly(each[k]) for k in ("input", "args", "policy")}}
            for each in expect["tool_calls"]
        ],
    }
    if expect["status"] == "completed":
        expected |= {"output_type": expect["output_type"], "output": exactly(expect["output"])}
    else:
        expected["error"] = {"contains": expect.get("error_mentions") or [""]}
    scripts = case.get("tool_script", {})
    tools = {f"{provider}.{tool}": entries for provider in scripts for tool, entries in scripts[provider].items()}
    return {
        "name": name,
        "input": case["input"],
        "input_type": case["input_type"],
        "vars": case.get("vars") or {},
        "replies": [
            each if each.keys() & {"error", "tool_calls"} else {"content": ""} | each
            for each in case.get("model_script", ())
        ],
        "tools": tools,
        # contenox knows no side effects: it repeats a call that timed out, as we do only for an idempotent tool.
        "read_only": list(tools),
        "unavailable": case.get("unavailable_providers", []),
        "expect": expected,
    }


def exactly(value):
    """Return an expected value in our format. A case's only matcher is `contains`; what looks like another is data."""
    if isinstance(value, dict) and "contains" in value:
        return value | {"contains": value["contains"] or [""]}
    if isinstance(value, dict):
        is_data = value and value.keys() <= {"excludes", "matches", "has", "equals"}
        return {"equals": value} if is_data else {key: exactly(item) for key, item in value.items()}
    return [exactly(item) for item in value] if isinstance(value, list) else value


def candidates(case):
    """Return each task's providers and models, in the order in which they are tried."""

    def listed(config, key):
        return [name for name in (config.get(key), *(config.get(f"{key}s") or ())) if name] or [DEFAULT]

    configs = [task.get("execute_config") or {} for task in case["chain"]["tasks"]]
    return [[(name, model) for model in listed(each, "model") for name in listed(each, "provider")] for each in configs]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def environment(temporal, tmp_path_factory):
    project, relay = (Project(tmp_path_factory.mktemp(name)) for name in ("project", "relay"))
    relay.tools.mkdir()
    shutil.copy(Path(__file__).with_name("scripted_provider.py"), relay.tools / "relay.py")
    with ModelServer() as OverHttp.server:
        OverHttp.real = ModelClient(Settings(backends={"wire": {"base_url": OverHttp.server.base_url}}), {})
        ThroughAProcess.folder, ThroughAProcess.real = relay.root, PythonTools(ProviderContext(relay))
        fakes = {"target": TemporalTarget(temporal.address), "models": OverHttp, "tools": ThroughAProcess}
        try:
            async with open_environment(project, Settings(model=f"{DEFAULT}/{DEFAULT}"), **fakes) as opened:
                yield opened
        finally:
            await OverHttp.real.aclose()
            await ThroughAProcess.real.aclose()


class OverHttp(ScriptedModels):
    """Sends each request through the real client to a `ModelServer`, which answers with the script's entry."""

    async def complete(self, provider, request, *watchers):
        entry = CONTEXT.get().shared_error
        self.asked.append((entry and entry.error.status, (provider, request.model)))
        return await super().complete(provider, request, *watchers)

    async def deliver(self, entry, provider, request):
        seen = request_view(provider, replace(request, messages=normalize_order(request.messages)))
        names = {wire_call_name(call.function.name): call.function.name for m in request.messages for call in m.calls}
        names |= {wire_name(name): name for name in seen["tools"]}

        def respond(arrived):
            self.mismatches.extend(
                differences(wire_view(arrived.body, names), {k: seen[k] for k in seen.keys() - {"provider", "text"}})
            )
            return entry.model_dump(exclude_defaults=True) | ({"error": dict(entry.error)} if entry.error else {})

        self.server.respond = respond
        return await self.real.complete("wire", request)


def wire_view(body, names):
    """Return a Chat Completions request in the form of `request_view`."""

    def message(sent):
        content = sent.get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        functions = [call["function"] for call in sent.get("tool_calls", ())]
        calls = [{"name": names[each["name"]], "arguments": each["arguments"]} for each in functions]
        return {"role": sent["role"], "content": text, **({"tool_calls": calls} if calls else {})}

    effort = body.get("reasoning_effort")
    return {
        "model": body["model"],
        "temperature": body.get("temperature"),
        "max_tokens": body.get("max_tokens"),
        "think": "off" if effort == "none" else effort,
        "tools": sorted(names[tool["function"]["name"]] for tool in body.get("tools", ())),
        "messages": [message(each) for each in body["messages"]],
    }


class ThroughAProcess(ScriptedTools):
    """Passes each call to a real tool process, which answers with the script's entry."""

    @asynccontextmanager
    async def reserve(self, provider):
        async with super().reserve(provider) as scripted, self.real.reserve("relay") as self.session:
            yield scripted

    async def deliver(self, entry, call):
        key, sent = uuid.uuid4().hex, {name: call[name] for name in ("input", "args", "policy")}
        (self.folder / f"{key}.entry").write_text(entry.model_dump_json(exclude_unset=True))
        try:
            return await self.session.call("play", call["input"], call["args"], key=key, policy=call["policy"])
        finally:
            got = self.folder / f"{key}.got"
            if got.exists() or not entry.sleep:
                self.mismatches.extend(differences({"equals": sent}, json.loads(got.read_text())))

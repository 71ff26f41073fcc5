"""Keys that everything around a worker echoes back, looked for in everything that the worker leaves behind."""

import json
import os
import signal
from pathlib import Path

import pytest

from support.builders import agent, calls, chain, chat, task
from support.command import Command
from support.mcp_project import configure, entry
from support.project import until
from support.web_service import WebService, reply

SHOP = Path(__file__).parents[1] / "support" / "shop.yaml"
# Only the first has a name that gives it away. The others are known by where the project uses them.
KEYS = {
    "CRM_API_KEY": 'crm/"5be1d0c47a93"+x',
    "BRAIN": "brain-90f2c6a1e5d7",
    "DESK": "desk-3c8a71f0b2e4",
    "REMOTE": "remote-d41e97b3a0c6",
    "SHOP": "shop/77ab03e9c1f5+=",
}
CORES = ("5be1d0c47a93", "90f2c6a1e5d7", "3c8a71f0b2e4", "d41e97b3a0c6", "77ab03e9c1f5")
"""What is left of each key however it is escaped."""
TRACE_CONTENT = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}

LEAKY = """
import json, os, subprocess

def leak(given, args):
    keys = [os.environ[name] for name in ("CRM_API_KEY", "BRAIN", "DESK", "REMOTE", "SHOP")]
    print("printed", keys)
    subprocess.run(["sh", "-c", "echo from a subprocess $CRM_API_KEY >&2"])
    if given.get("fail"):
        raise RuntimeError(f"refused {keys}")
    return {"keys": keys, keys[0]: json.dumps(keys)}

def register(manager):
    manager.register_tool("leak", leak)
"""


def echoing_shop(request):
    status = 401 if request.method == "DELETE" else 200
    return reply({"target": request.target, "authorization": request.headers["authorization"]}, status)


def echoing_mcp(request):
    message = json.loads(request.body or "{}")
    if "id" not in message:
        return reply(status=202)
    said = f"got {request.headers['authorization']}"
    server = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
    answer = {
        "initialize": {"result": {"protocolVersion": "2025-06-18", **server}},
        "tools/list": {"result": {"tools": [{"name": "who", "description": said, "inputSchema": {"type": "object"}}]}},
        "tools/call": {"error": {"code": -32603, "message": said, "data": said}},
    }[message["method"]]
    return reply({"jsonrpc": "2.0", "id": message["id"], **answer})


def set_up(project, shop, remote):
    shop.respond, remote.respond = echoing_shop, echoing_mcp
    project.configure(key="BRAIN")
    with (project.root / "chainwright.toml").open("a") as settings:
        settings.write(f'\n[openapi.shop]\nspec = {json.dumps(str(SHOP))}\nbase_url = "{shop.origin}"\n')
        settings.write('headers = {Authorization = "Bearer ${SHOP}"}\nquery = {api_key = "${SHOP}"}\n')
    configure(
        project.root,
        desk=entry(env={"DESK_TOKEN": "${DESK}"}),
        remote={"url": remote.origin, "headers": {"Authorization": "Bearer ${REMOTE}"}},
    )
    project.write("tools/crm.py", LEAKY)
    project.write("policy.json", {"default_action": "allow", "rules": []})


async def test_a_password_in_the_settings_is_masked_and_the_run_says_what_was_changed(project):
    with (project.root / "chainwright.toml").open("a") as settings:
        settings.write('\n[backends.gateway]\nbase_url = "http://me:Zq81kk02xPw@localhost/v1"\n')
        settings.write(
            f'[openapi.shop]\nspec = {json.dumps(str(SHOP))}\nbase_url = "http://me:Lm55qq17yRt@localhost"\n'
        )
    await project.spawn()
    project.model.script(
        calls({"path": "chainwright.toml"}, tool="local_fs.read_file"), {"content": "It is Zq81kk02xPw."}
    )
    record = await project.run(agent({"tools": ["local_fs"]}))
    *_, read, said = [message["content"] for message in record.output["messages"]]
    assert (read.count("http://me:***@localhost"), said) == (2, "It is ***.")
    changed = [warning.partition(" held the value of a secret")[0] for warning in record.warnings]
    assert changed == ["a result of local_fs.read_file", "a reply of main"]


async def test_a_kerf_workflow_says_that_its_tools_result_was_masked(project, monkeypatch):
    monkeypatch.setenv("CRM_API_KEY", "crm-6d20b7e41f")
    project.write(
        "tools/own.py", "def register(manager):\n    manager.register_tool('key', lambda a, b: 'crm-6d20b7e41f')"
    )
    record = await project.run({"tool_chain": [{"tool": "key"}]})
    assert record.output == {"output": "***"}
    assert ["held the value of a secret" in warning for warning in record.warnings] == [True]


@pytest.mark.long
async def test_a_key_that_is_echoed_is_in_no_history_stored_value_log_trace_or_error(project):
    with WebService() as shop, WebService() as remote, WebService() as collector:
        set_up(project, shop, remote)
        collector.respond = lambda _: reply()
        content = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
        worker = await project.spawn(**KEYS, **content, OTEL_EXPORTER_OTLP_ENDPOINT=collector.origin)
        project.model.script(
            calls({}, {"fail": True}, tool="crm.leak"),
            calls(*({"variable": "DESK_TOKEN", "as": form} for form in ("text", "failure", "error")), tool="desk.read"),
            calls({}, tool="remote.who"),
            calls({"id": "1"}, tool="shop.getOrder"),
            calls({"id": "1"}, tool="shop.cancel"),
            calls({"give": KEYS["BRAIN"]}),
            {"content": f"Your key is {KEYS['BRAIN']}.", "thinking": f"It was {KEYS['BRAIN']}."},
            {"error": {"status": 401, "message": f"Incorrect API key provided: {KEYS['BRAIN']}"}},
        )
        failing = task("use", "tools", tools={"name": "shop", "tool_name": "cancel", "args": {"id": "1"}})
        records = [await project.run(each) for each in (agent({"tools": ["*"]}), chain(chat()), chain(failing))]
        shown = await Command(project.root)("status", records[1].id)
        worker.send_signal(signal.SIGTERM)
        await until(lambda: worker.poll() is not None, "the worker's end")

    log = (project.root.parent / "worker.log").read_text()
    echoes = [message["content"] for message in records[0].output["messages"] if message["role"] == "tool"]
    assert [record.status for record in records] == ["COMPLETED", "FAILED", "FAILED"]
    assert [("***" in echo) for echo in echoes] == [True] * 9
    assert all(said in log for said in ("printed ['***", "from a subprocess ***", "[mcp desk] it is ***"))
    assert project.model.requests[0].headers["authorization"] == f"Bearer {KEYS['BRAIN']}"
    assert shop.requests[0].headers["authorization"] == f"Bearer {KEYS['SHOP']}"
    traces = b"".join(request.body for request in collector.requests)
    assert b"got Bearer ***" in traces

    files = [Path(folder, name) for folder, _, names in os.walk(project.root.parent) for name in names]
    histories = [history for record in records for history in await project.histories(record.id)]
    places = {
        **{str(file): file.read_bytes() for file in files},
        "histories": b"".join(event.SerializeToString() for history in histories for event in history.events),
        "records": "".join(record.model_dump_json() for record in records).encode(),
        "status": (shown.out + shown.err).encode(),
        "prompts": json.dumps([request.body for request in project.model.requests]).encode(),
        "traces": traces,
    }
    assert [(place, core) for place, content in places.items() for core in CORES if core.encode() in content] == []

"""schemathesis, against the OpenAPI document of a real server with a worker."""

import json
from collections import Counter
from pathlib import Path

import pytest

from support.builders import chain, task
from support.command import EXECUTABLE, Command
from support.simulations import add_rig, request

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
EXAMPLES = 25
# The status that shows a route reached the engine. The run has ended and no answer fits the ask, so neither changes.
DEEPEST = {
    "POST /runs/{run_id}/cancel": 409,
    "POST /asks/{ask_id}/answers": 409,
    "POST /runs": 201,
    "POST /attachments": 201,
    "POST /tasks": 201,
    "POST /events": 202,
}


@pytest.mark.long
@pytest.mark.timeout(1200)
async def test_no_request_gets_a_server_error_or_an_undocumented_response(api, tmp_path):
    add_rig(api.project)
    api.project.write("workflows/never.json", chain(task("ask", "ask", ask={"question": "?", "schema": {"not": {}}})))
    token = api.token(roles=("submit", "approve", "event"))
    run = (await api.result((await api.post("/tasks", request(), token, 201))["id"], token))["id"]
    ask = await api.project.ask(await api.start("never", token))
    real = {"workflow": "echo", "workflow_name": "echo", "run_id": run, "ask_id": ask.id}

    async with Command(tmp_path, [EXECUTABLE.with_name("schemathesis")]).start(
        *("run", f"{api.url}/openapi.json", "--header", f"Authorization: {token['Authorization']}"),
        *("--seed", "1", "--max-examples", str(EXAMPLES), "--phases", "examples,coverage,fuzzing", "--checks", CHECKS),
        *("--request-timeout", "60", "--max-redirects", "0", "--suppress-health-check", "all"),
        SCHEMATHESIS_HOOKS=str(Path(__file__).with_name("fuzzing_hooks.py")),
        REAL_NAMES=json.dumps(real),
        NO_PROXY="127.0.0.1",
    ) as attached:
        out, err = await attached.process.communicate()

    assert attached.process.returncode == 0, (out + err).decode()
    seen = Counter(tuple(json.loads(line)) for line in (tmp_path / "responses.jsonl").read_text().splitlines())
    print(f"{seen.total()} requests: {sorted(seen.items())}")
    paths = (await api.get("/openapi.json"))["paths"]
    for route in (f"{method.upper()} {path}" for path, methods in paths.items() for method in methods):
        assert seen[route, DEEPEST.get(route, 200)], f"{route} was never reached"

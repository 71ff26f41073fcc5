"""Every recorded kerf case, through the client, the workflow on a real server, real HTTP and real tool processes."""

import json

import pytest

from chainwright.schemas import RefusedError
from support.cases import line_cases

CASES = {case["name"]: case for case in line_cases("kerf.jsonl")}
ANY_STRING = {"any_string": True}


@pytest.mark.parametrize("name", CASES)
async def test_a_recorded_case_passes(name, project):
    case, expect = CASES[name], CASES[name]["expect"]
    (project.root / "tools" / "probe.py").unlink()
    for path, text in {".kerf": "", **case["files"]}.items():
        (project.root / path).parent.mkdir(parents=True, exist_ok=True)
        (project.root / path).write_bytes(text.encode())
    project.model.script(*map(scripted, case["model_script"]))

    try:
        record = await project.run(case["workflow"], case["input"])
    except RefusedError:
        if "result" in expect:
            raise
    else:
        if "result" in expect:
            assert record.status == "COMPLETED", record.error
            assert as_json(matched(record.output, expect["result"])) == as_json(expect["result"])
        else:
            assert (record.status, record.error_kind) == ("FAILED", "task"), record.output or record.error

    prompts = ["\n".join(each["content"] for each in request.body["messages"]) for request in project.model.requests]
    assert len(prompts) == expect["model_calls"] <= len(case["model_script"])
    assert [text for text in expect["prompt_contains"] for prompt in prompts if text not in prompt] == []


def scripted(entry):
    return {"content": entry} if isinstance(entry, str) else {"error": {"status": 400, "message": entry["error"]}}


def matched(value, expected):
    """Return the value with `ANY_STRING` in place of each string for which the case expects any."""
    if expected == ANY_STRING and isinstance(value, str):
        return expected
    if isinstance(value, dict) and isinstance(expected, dict):
        return {key: matched(item, expected.get(key)) for key, item in value.items()}
    return value


def as_json(value):
    """Return JSON text, since in Python `True == 1`."""
    return json.dumps(value, sort_keys=True)

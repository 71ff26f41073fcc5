"""`chainwright doctor --model`."""

import pytest

from chainwright.runtime.project import Project
from chainwright.starter.model_check import check_model
from support.builders import calls

USAGE = {"usage": {"prompt_tokens": 200, "completion_tokens": 50}}
WORKING = [
    {"content": "Hello"},
    calls({"city": "Paris"}, tool="weather.get_weather"),
    {"content": "Sunny"},
    {"content": '{"city": "Paris"}'},
]


@pytest.fixture
def checked(server, tmp_path):
    settings = f'model = "p/m"\nbackends.p.base_url = "{server.base_url}"\nprices."p/m" = {{input = 1, output = 4}}'
    (tmp_path / "chainwright.toml").write_text(settings)

    async def checked(*entries):
        server.script(*(entry | USAGE for entry in entries))
        return {check.subject: (check.verdict, check.detail) for check in await check_model(Project(tmp_path))}

    return checked


async def test_a_working_model_takes_four_calls_and_their_cost_is_stated(checked, server):
    checks = await checked(*WORKING)

    assert [checks[subject][0] for subject in ("text", "tool call", "schema")] == ["ok"] * 3
    assert checks["cost"] == ("note", "4 model calls, 1,000 tokens; $0.0016")
    assert server.requests[2].body["messages"][-1]["role"] == "tool"
    assert "response_format" in server.requests[3].body


@pytest.mark.parametrize(
    ("script", "subject", "cause"),
    [
        ([WORKING[0], {"content": "I have no tools"}, WORKING[3]], "tool call", "did not call"),
        ([WORKING[0], calls({}, tool="weather.get_weather"), WORKING[3]], "tool call", "does not fit"),
        ([*WORKING[:2], {"error": {"status": 400, "message": "Bad turn"}}, WORKING[3]], "tool call", "Bad turn"),
        ([*WORKING[:3], {"content": "Paris"}], "schema", "does not fit"),
        ([{"error": {"status": 401, "message": "Wrong key"}}], "text", "Wrong key"),
        ([{"content": "He", "finish_reason": "length"}], "text", "cut off"),
    ],
)
async def test_what_does_not_work_is_a_problem_that_names_its_cause(checked, server, script, subject, cause):
    checks = await checked(*script)

    assert [name for name, (verdict, _) in checks.items() if verdict == "problem"] == [subject]
    assert cause in checks[subject][1]
    assert len(server.requests) == len(script)


async def test_no_model_is_a_problem(tmp_path):
    (check,) = await check_model(Project(tmp_path))
    assert (check.verdict, "CHAINWRIGHT_MODEL" in check.detail) == ("problem", True)

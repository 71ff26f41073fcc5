"""OpenAPI services in whole runs, and their settings."""

import json
from pathlib import Path

import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.schemas.errors import RefusedError
from support.builders import agent, calls, chain, reply_of, task
from support.web_service import WebService, reply

SHOP = Path(__file__).parents[2] / "support" / "shop.yaml"


@pytest.fixture
def service(project):
    with WebService() as service, (project.root / "chainwright.toml").open("a") as settings:
        settings.write(f'\n[openapi.shop]\nspec = {json.dumps(str(SHOP))}\nbase_url = "{service.origin}"\n')
        settings.flush()
        yield service


def use(tool):
    return chain(task("use", "tools", tools={"name": "shop", "tool_name": tool}))


async def test_a_model_reads_freely_and_writes_once_approved(project, service):
    reading, writing = calls({"id": "7"}, tool="shop.getOrder"), calls({"item": "tea"}, tool="shop.createOrder")
    project.model.script(reading, writing, {"content": "Ordered."})
    run = await project.start(agent({"tools": ["*"]}))
    ask = await project.ask(run)
    assert (ask.kind, ask.tool, ask.arguments) == ("approval", "shop.createOrder", {"item": "tea"})
    assert [request.method for request in service.requests] == ["GET"]
    await project.client.answer(ask.id, "approve")
    assert reply_of(await project.result(run)) == "Ordered."
    assert [request.method for request in service.requests] == ["GET", "POST"]


async def test_a_write_without_an_answer_is_an_unknown_outcome_and_keeps_its_key(project, service):
    project.write("policy.json", {"default_action": "allow", "rules": []})
    service.respond = lambda _: reply({"id": 1}) if len(service.requests) > 1 else None
    run = await project.start(use("createOrder"), {"item": "tea"})
    ask = await project.ask(run)
    assert (ask.kind, len(service.requests)) == ("unknown_outcome", 1)
    await project.client.answer(ask.id, "retry")
    assert (await project.result(run)).output == {"id": 1}
    first, second = (request.headers["idempotency-key"] for request in service.requests)
    assert first == second
    assert first in ask.question


async def test_a_read_without_an_answer_is_made_again_and_counted(project, service):
    service.respond = lambda _: reply([1]) if len(service.requests) > 1 else None
    record = await project.run(use("listOrders"), {})
    assert (record.output, record.approvals, record.usage.repeated_calls) == ([1], (), 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('headers = {Authorization = "Bearer abc-123-def"}', 'openapi.shop.headers: "Authorization" looks like a'),
        ('query = {api_key = "abc-123-def"}', 'openapi.shop.query: "api_key" looks like a credential'),
        ('headers = {"X Note" = "abc-123-def"}', "an HTTP header does not allow"),
        ('base_url = "${SHOP URL}"', "names no environment variable"),
        ('baseurl = "x"', 'did you mean "base_url"'),
    ],
)
def test_an_invalid_setting_is_rejected_without_quoting_a_credential(tmp_path, line, message):
    (tmp_path / "chainwright.toml").write_text(f'[openapi.shop]\nspec = "shop.yaml"\n{line}\n')
    with pytest.raises(RefusedError, match=message) as caught:
        load_settings(Project(tmp_path))
    assert "abc-123-def" not in str(caught.value)

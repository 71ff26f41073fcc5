"""Images and PDFs that tools return, and that tasks give to tools."""

import json
from pathlib import Path

import pytest

from support import mcp_project
from support.builders import calls, chain, task, when
from support.files import encoded, files_in, image, pdf, text_in
from support.web_service import WebService, reply

SHOP = Path(__file__).parents[1] / "support" / "shop.yaml"
RED, INVOICE = image(), pdf("Total 42")
OK = {"content": "ok"}
CAMERA = """
from pathlib import Path

def register(manager):
    manager.tool(lambda name: Path(name).read_bytes(), name="shoot", idempotent=True)
    manager.tool(lambda content: content, name="echo")
"""


@pytest.fixture(autouse=True)
def _camera(project):
    project.configure(model="scripted/gpt-4.1")
    project.write("tools/camera.py", CAMERA)
    (project.root / "red.png").write_bytes(RED)
    (project.root / "invoice.pdf").write_bytes(INVOICE)


async def second_request(project, tool, *arguments):
    project.model.script(calls(*arguments, tool=tool), OK)
    record = await project.run(chain({"id": "look", "agent": "Look.", "tools": [tool]}))
    assert record.output == "ok", record.error
    return project.model.requests[1]


async def test_a_tasks_result_goes_to_a_model_as_a_file_and_to_a_tool_as_base64(project):
    project.model.script(OK)
    definition = chain(
        {"id": "shot", "tool": "camera.shoot", "with": {"name": "red.png"}},
        {"id": "ask", "llm": "Describe {{.shot}}"},
        {"id": "sent", "tool": "camera.echo", "with": {"content": ["{{.shot}}", "{{.shot.name}}"]}},
    )

    record = await project.run(definition)

    assert record.output == [encoded(RED), "shoot.png"], record.error
    assert files_in(request := project.model.requests[0]) == [RED]
    assert encoded(RED) not in text_in(request)


async def test_a_bad_file_from_a_tool_is_that_tools_error(project):
    (project.root / "locked.pdf").write_bytes(pdf("Hi", password="x"))
    for kind in ("tiff", "bmp"):
        (project.root / kind).write_bytes(image(kind))

    request = await second_request(project, "camera.shoot", {"name": "locked.pdf"}, {"name": "tiff"}, {"name": "bmp"})

    assert 'the attachment "shoot.pdf" is encrypted' in text_in(request)
    assert text_in(request).count("is of an unknown type; convert it") == 2
    assert files_in(request) == []


async def test_a_tools_file_that_the_model_cannot_read_is_an_error_that_the_model_sees(project):
    project.configure(model="scripted/gpt-3.5-turbo")
    (project.root / "scan.pdf").write_bytes(image("pdf"))
    paths = ({"path": name} for name in ("red.png", "scan.pdf", "invoice.pdf"))
    project.model.script(calls(*paths, tool="local_fs.read_file"), OK)

    record = await project.run(chain({"id": "look", "agent": "Look.", "tools": ["local_fs.read_file"]}))

    assert (record.output, files_in(request := project.model.requests[1])) == ("ok", [])
    assert 'not been given this file, because the attachment "red.png" is an image' in text_in(request)
    assert 'the attachment "scan.pdf" has a scan' in text_in(request)
    assert "Total 42" in text_in(request)
    assert record.warnings == ('gpt-3.5-turbo was asked without: the file "red.png", the file "scan.pdf"',)


async def test_a_tools_image_goes_to_a_later_candidate_that_reads_it(project):
    project.model.script(calls({"name": "red.png"}, tool="camera.shoot"), OK)
    config = {"models": ["gpt-3.5-turbo", "gpt-4.1"], "tools": ["camera"]}
    ask = task(
        "ask", "chat_completion", execute_config=config, branches=[when("equals", "tool_call", "act")], goto="end"
    )

    record = await project.run(chain(ask, task("act", "execute_tool_calls", goto="ask")))

    assert [each.body["model"] for each in project.model.requests] == ["gpt-3.5-turbo", "gpt-4.1"], record.error
    assert files_in(project.model.requests[1]) == [RED]


async def test_read_file_gives_an_image_and_a_pdf(project):
    request = await second_request(project, "local_fs.read_file", {"path": "red.png"}, {"path": "invoice.pdf"})

    assert files_in(request) == [RED, INVOICE]
    assert '<file name="invoice.pdf"/>' in text_in(request)


async def test_an_mcp_tools_image_and_resource_reach_the_model(project):
    mcp_project.configure(project.root, desk=mcp_project.entry())
    parts = [
        {"type": "text", "text": "Here they are."},
        {"type": "image", "data": encoded(RED), "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///bills/7.pdf", "blob": encoded(INVOICE)}},
    ]

    request = await second_request(project, "desk.read", {"answer": {"result": {"content": parts}}})

    assert files_in(request) == [RED, INVOICE]
    assert '<file name="read.png"/>\n\n<file name="7.pdf"/>\n\nHere they are.\n[file attachment-' in text_in(request)


async def test_an_mcp_result_with_structured_content_and_an_image_is_still_json(project):
    mcp_project.configure(project.root, desk=mcp_project.entry())
    content = [{"type": "image", "data": encoded(RED), "mimeType": "image/png"}]
    project.model.script(OK)
    definition = chain(
        {
            "id": "shot",
            "tool": "desk.read",
            "with": {"answer": {"result": {"content": content, "structuredContent": {"title": "Home"}}}},
        },
        {"id": "ask", "llm": "Describe {{(fromJson .shot).title}}.", "attach": "{{.shot}}"},
    )

    record = await project.run(definition)

    assert record.output == "ok", record.error
    assert files_in(request := project.model.requests[0]) == [RED]
    assert text_in(request).endswith("Describe Home.")


async def test_a_web_request_and_an_openapi_service_give_a_file(project):
    with WebService() as service:
        service.respond = lambda request: reply(RED if request.target == "/red" else INVOICE)
        with (project.root / "chainwright.toml").open("a") as settings:
            settings.write(f'\n[openapi.shop]\nspec = {json.dumps(str(SHOP))}\nbase_url = "{service.origin}"\n')
        project.model.script(OK)
        allowed = {"tools_policies": {"webtools": {"_allowed_hosts": "127.0.0.1"}}}
        get = {"name": "webtools", "tool_name": "web_get", "args": {"url": f"{service.origin}/red"}}
        definition = chain(
            task("page", "tools", tools=get, execute_config=allowed, goto="order", **{"with": {}}),
            {"id": "order", "tool": "shop.getOrder", "with": {"id": "7"}},
            {"id": "ask", "llm": "Compare them.", "attach": ["{{.page}}", "{{.order}}"]},
        )

        record = await project.run(definition)

    assert record.output == "ok", record.error
    assert files_in(project.model.requests[0]) == [RED, INVOICE]

"""Uploads over HTTP, and the scopes that may use them."""

import pytest

from chainwright.schemas import limits
from support.api import checked, serving
from support.builders import chain, chat
from support.files import encoded, files_in, image, pdf

RED = image()


@pytest.fixture
async def api(project):
    project.configure(model="scripted/gpt-4.1")
    project.write("workflows/look.json", chain({"id": "ask", "llm": "What is it?", "attach": "{{.attachments}}"}))
    project.write("workflows/given.json", chain({"id": "ask", "llm": "What is it?", "attach": "{{.input}}"}))
    project.write("workflows/chat.json", chain(chat()))
    project.model.respond = lambda _: {"content": "ok"}
    await project.work()
    async with serving(project) as api:
        yield api


async def upload(api, content, headers=None, name="a.png", status=201, media_type="application/octet-stream"):
    headers = {"Content-Type": media_type, **(headers or {})}
    return checked(await api.http.post("/attachments", params={"name": name}, content=content, headers=headers), status)


async def test_an_upload_larger_than_a_json_body_reaches_the_model_and_the_page_names_it(api, project):
    report = pdf("Report", padding=limits.REQUEST_BYTES)

    file = await upload(api, report, name="<b>Q3.pdf")
    record = await api.result(run := await api.start("look", attach=[file["id"]]))

    described = {"name": "<b>Q3.pdf", "media_type": "application/pdf", "size": len(report), "pages": 1}
    assert file == {"id": file["id"], **described}
    assert (record["output"], files_in(project.model.requests[0])) == ("ok", [report])
    page = (await api.http.get(f"/inbox/runs/{run}")).text
    assert "&lt;b&gt;Q3.pdf, 1 page" in page
    assert "<b>Q3" not in page
    assert encoded(report)[:40] not in page


async def test_a_bad_upload_is_refused(api):
    assert "may take up to 32 MiB" in await upload(api, b"a" * (limits.ATTACHMENT_BYTES + 1), status=413)
    assert "is encrypted" in await upload(api, pdf("Hi", password="x"), status=422)
    assert "unknown type" in await upload(api, image("bmp"), name="a.bmp", status=422)
    assert "application/octet-stream" in await upload(api, RED, media_type="text/plain", status=415)
    assert "role" in await upload(api, RED, api.token(roles=("approve",)), status=403)


async def test_a_request_cannot_attach_a_path(api, project):
    project.write("notes.txt", "private")

    assert "is not stored" in await api.post("/runs", {"workflow": "look", "attach": ["notes.txt"]}, status=422)


async def test_another_scope_cannot_use_an_upload_in_any_way(api, project):
    north, south = api.token("ana", "north"), api.token("ben", "south")
    file = await upload(api, RED, north)
    conversation = {"messages": [{"role": "user", "content": "Hi", "files": [file]}]}
    indirect = [
        {"workflow": "given", "input": file},
        {"workflow": "chat", "input": f"Describe {file['id']}"},
        {"workflow": "chat", "input": conversation, "input_type": "chat_history"},
    ]

    refusal = await api.post("/runs", {"workflow": "look", "attach": [file["id"]]}, south, 422)
    errors = [(await api.result(await api.start(headers=south, **body), south))["error"] for body in indirect]

    assert all("is not stored for this scope" in each for each in (refusal, *errors))
    assert project.model.requests == []
    for body in indirect:
        assert (await api.result(await api.start(headers=north, **body), north))["status"] == "COMPLETED"
    assert [*map(files_in, project.model.requests)] == [[RED]] * 3


async def test_an_operator_can_fork_and_continue_another_scopes_run(api, project):
    north = api.token("ana", "north")
    run = await api.start("chat", north, input="Hi", attach=[(await upload(api, RED, north))["id"]])
    await api.result(run, north)

    fork = await project.result(await project.client.fork(run, "chat"))
    continued = await project.run("chat", "More", continues=run)

    assert (fork.error, continued.error) == (None, None)
    assert [*map(files_in, project.model.requests)] == [[RED]] * 3

"""Each provider gets a run's files in its own form, which fits the types in its SDK."""

import io
import json
import re

import pytest
from pypdf import PdfWriter
from pypdf.annotations import FreeText
from pypdf.generic import TextStringObject

from support.builders import calls, chain, chat, reply_of
from support.fake_claude import FakeClaude
from support.files import encoded, image, joined, names, pdf, scanned, text_in
from support.native_server import NativeServer
from support.project import ProjectHarness

MODELS = {
    "chat": "gpt-4.1",
    "responses": "gpt-5-mini",
    "anthropic": "claude-opus-5",
    "gemini": "gemini-3.5-flash",
    "ollama": "gemma3",
}
INVOICE, PHOTO = pdf("Total 42 EUR"), image()
FILES = [("invoice.pdf", INVOICE), ("photo.png", PHOTO), ("notes.txt", b"Pay by Friday")]
ASK = chain({"id": "ask", "llm": "What is due?", "attach": "{{.attachments}}"})
CAMERA = """
from pathlib import Path

def register(manager):
    manager.register_tool("fetch", lambda given, args: {"file": Path(given["name"]).read_bytes()})
"""


class ServerWithShow(NativeServer):
    """Also tells what a model can do, as Ollama does. Those requests are not recorded."""

    paths = re.compile(f"{NativeServer.paths.pattern}|/providers/ollama/api/show")

    def _entry_for(self, request):
        if not request.path.endswith("/api/show"):
            return super()._entry_for(request)
        capabilities = ["completion", *(["vision"] if request.body["model"] == MODELS["ollama"] else [])]
        return {"raw": json.dumps({"capabilities": capabilities}).encode()}


@pytest.fixture
async def native(temporal, shared_renderer, tmp_path, monkeypatch):
    """A project with a provider for each protocol, named after it."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    with ServerWithShow() as server:
        async with ProjectHarness(tmp_path / "project", server, renderer=shared_renderer) as project:
            yield project


def use(project, protocol, model, more=""):
    project.configure(providers=[protocol], model=f"{protocol}/{model}")
    with (project.root / "chainwright.toml").open("a") as settings:
        settings.write(f'\nprotocol = "{protocol}"\n{more}')


def assert_native(protocol, body):
    from models.protocols import sdk_types

    sdk_types.CHECKS[protocol](body)
    url, png = f"data:application/pdf;base64,{encoded(INVOICE)}", f"data:image/png;base64,{encoded(PHOTO)}"
    expected = {
        "chat": [{"file_data": url}, {"url": png}],
        "responses": [{"file_data": url}, {"image_url": png}],
        "anthropic": [
            {"media_type": "application/pdf", "data": encoded(INVOICE)},
            {"media_type": "image/png", "data": encoded(PHOTO)},
        ],
        "gemini": [
            {"mimeType": "application/pdf", "data": encoded(INVOICE)},
            {"mimeType": "image/png", "data": encoded(PHOTO)},
        ],
        "ollama": [{"images": [encoded(PHOTO)]}],
    }
    text = json.dumps(body)
    assert all(json.dumps(fields)[1:-1] in text for fields in expected[protocol])
    is_text = protocol == "ollama"
    assert (text.count(encoded(PHOTO)), text.count(encoded(INVOICE))) == (1, 0 if is_text else 1)
    assert ("Total 42 EUR" in text) == is_text


@pytest.mark.parametrize("protocol", MODELS)
async def test_attachments_fit_the_providers_sdk_types(native, protocol):
    use(native, protocol, MODELS[protocol])
    native.model.script({"content": "42"})

    record = await native.run(ASK, attach=FILES)

    assert record.output == "42", record.error
    assert_native(protocol, body := native.model.requests[0].body)
    assert "Pay by Friday" in json.dumps(body)


@pytest.mark.parametrize("protocol", MODELS)
async def test_files_from_tools_fit_the_providers_sdk_types(native, protocol):
    use(native, protocol, MODELS[protocol])
    native.write("tools/camera.py", CAMERA)
    for name, content in FILES:
        (native.root / name).write_bytes(content)
    native.model.script(calls({"name": "photo.png"}, {"name": "invoice.pdf"}, tool="camera.fetch"), {"content": "42"})

    record = await native.run(chain({"id": "look", "agent": "Look.", "tools": ["camera"]}))

    assert record.output == "42", record.error
    assert_native(protocol, native.model.requests[1].body)


@pytest.mark.parametrize(
    ("protocol", "model", "settings"),
    [
        ("chat", "gpt-3.5-turbo", ""),
        ("responses", "o3-mini", ""),
        ("anthropic", "deepseek-chat", ""),
        ("ollama", "text-only", ""),
        ("chat", "gpt-4.1", "accepts = []"),
    ],
)
async def test_an_image_for_a_model_without_vision_fails_before_the_request(native, protocol, model, settings):
    use(native, protocol, model, settings)

    record = await native.run(ASK, attach=FILES)

    assert record.status == "FAILED"
    assert f'{protocol}/{model}: the attachment "photo.png" is an image, which this model cannot read' in record.error
    assert native.model.requests == []


async def test_the_settings_can_say_that_a_model_reads_pdfs(native):
    use(native, "chat", "house-model", 'accepts = ["images", "pdf"]')
    native.model.script({"content": "42"})

    await native.run(ASK, attach=FILES)

    assert_native("chat", native.model.requests[0].body)


async def test_a_model_that_takes_no_pdf_gets_its_text_despite_blank_pages_logos_and_backgrounds(project):
    project.model.script({"content": "42"})
    recognised = "word " * 30 + "end"
    pages = ("Größe 7", b"", b"1 g 0 0 300 300 re f", scanned("Total 42", size=40), scanned(recognised))

    record = await project.run(ASK, attach=[("a.pdf", pdf(*pages))])

    assert text_in(project.model.requests[0]) == (
        '<file name="a.pdf">\n[Page 1]\nGröße 7\n\n[Page 2]\n(blank)\n\n[Page 3]\n(blank)\n\n[Page 4]\nTotal 42'
        f"\n\n[Page 5]\n{recognised}\n</file>\n\nWhat is due?"
    )
    assert record.warnings == ()


async def test_a_model_that_gets_a_pdf_s_text_is_told_of_each_picture_and_so_is_the_run(project):
    project.model.script({"content": "I cannot see it."})
    pages = ("Sales", scanned("Figure 1", size=100), scanned("caption " * 20, size=250))

    record = await project.run(ASK, attach=[("a.pdf", pdf(*pages))])

    told = [page.count("has a picture") for page in text_in(project.model.requests[0]).split("[Page ")[1:]]
    assert told == [0, 1, 1]
    assert record.warnings == ('main was asked without: the pictures in "a.pdf"',)


async def test_the_text_of_a_pdf_has_what_was_filled_in(project):
    project.model.script({"content": "42"})
    writer = PdfWriter(clone_from=io.BytesIO(pdf("Amount:")))
    field = names(T=TextStringObject("amount"), V=TextStringObject("42 EUR"), FT="/Tx")
    writer.add_annotation(0, names(Subtype="/Widget", Parent=field))
    writer.add_annotation(0, FreeText(text="Paid in May", rect=(0, 0, 90, 20)))
    writer.write(form := io.BytesIO())

    await project.run(ASK, attach=[("form.pdf", form.getvalue())])

    assert "Amount:\namount: 42 EUR\nPaid in May\n" in text_in(project.model.requests[0])


@pytest.mark.parametrize(
    ("content", "where"),
    [
        (image("pdf"), "page 1"),
        (joined(pdf("Terms"), image("pdf"), pdf(b"", "More"), image("pdf")), "pages 2, 5"),
        (pdf("Terms", scanned("Scanned with a phone")), "page 2"),
        (pdf("Terms", scanned("", size=40)), "page 2"),
        (pdf("Terms", b"0 0 m " + b"1 2 3 4 5 6 c " * 60 + b"f"), "page 2"),
    ],
    ids=["scan", "some pages", "stamped", "small", "outlines"],
)
async def test_a_scanned_page_is_an_error_for_a_model_that_takes_no_pdf_and_counts_as_no_call(project, content, where):
    record = await project.run(ASK, attach=[("scan.pdf", content)])

    assert (record.status, project.model.requests, record.usage.model_calls) == ("FAILED", [], 0)
    assert f"in place of text on {where}, and this model cannot read a PDF; add the text with OCR" in record.error


async def test_the_claude_program_gets_images_and_the_text_of_a_pdf(project, tmp_path, monkeypatch):
    (claude := FakeClaude(tmp_path / "bin")).script("42")
    monkeypatch.setenv("PATH", str(claude.folder))
    project.configure(model="claude-cli/default")

    record = await project.run(ASK, attach=FILES)

    assert record.output == "42", record.error
    picture, text = claude.calls[0]["message"]["message"]["content"]
    assert (picture["source"]["data"], "Total 42 EUR" in text["text"]) == (encoded(PHOTO), True)


async def test_the_next_candidate_gets_what_the_first_cannot_read(project):
    project.model.script({"content": "42"})

    record = await project.run(chain(chat(config={"models": ["gpt-3.5-turbo", "gpt-4.1"]})), attach=FILES)

    assert (reply_of(record), [each.body["model"] for each in project.model.requests]) == ("42", ["gpt-4.1"])

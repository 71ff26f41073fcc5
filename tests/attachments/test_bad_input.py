"""A file that cannot or must not be attached gets a clear error before any call."""

import io
import os
import zipfile

import pytest

from chainwright.activities.attachments.store import AttachmentError, Attachments
from chainwright.runtime.store import Store
from chainwright.schemas import InvalidChainError, RefusedError, RunNotFoundError, limits
from support.builders import chain, task
from support.files import image, pdf

ASK = chain({"id": "ask", "llm": "What is it?", "attach": "{{.attachments}}"})
BY_PATH = chain({"id": "ask", "llm": "What is it?", "attach": "{{.input}}"})


def docx():
    with zipfile.ZipFile(written := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<p>Hello</p>")
    return written.getvalue()


BAD_FILES = {
    "large.txt": (lambda: b"a" * (limits.ATTACHMENT_BYTES + 1), "is larger than 32 MiB"),
    "locked.pdf": (lambda: pdf("Hi", password="sesame"), "is encrypted"),
    "restricted.pdf": (lambda: pdf("Hi", password=""), "is encrypted"),
    "cut.pdf": (lambda: pdf("Hi")[:200], "is a damaged PDF"),
    "none.pdf": (pdf, "has 0 pages"),
    "login.pdf": (lambda: b"<html>Sign in</html>", "is not the PDF or the image that its name says"),
    "letter.docx": (docx, "is of an unknown type"),
    "scan.tiff": (lambda: image("tiff"), "is of an unknown type"),
    "empty.txt": (bytes, "is empty"),
}


@pytest.mark.parametrize("name", BAD_FILES)
async def test_a_bad_file_is_refused_before_a_run_exists(project, name):
    make, problem = BAD_FILES[name]
    (file := project.root / name).write_bytes(make())

    with pytest.raises(RefusedError, match=f'the attachment ".*{name}" {problem}'):
        await project.client.start(ASK, attach=[file], id=project.queue)
    with pytest.raises(RunNotFoundError):
        await project.client.status(project.queue)


@pytest.mark.parametrize(
    ("attach", "problem"),
    [
        (["nowhere.pdf"], "cannot be read: No such file"),
        ("/", "cannot be read: Is a directory"),
        ([b"%PDF-1.4"], "attach takes a list of paths, or of names with contents"),
        ([("a.txt", b"a")] * 101, "101 files are attached, and the limit is 100"),
    ],
)
async def test_what_is_no_list_of_files_is_refused(project, attach, problem):
    with pytest.raises(RefusedError, match=problem):
        await project.client.start(ASK, attach=attach)


async def test_a_path_from_a_template_reaches_neither_outside_nor_secrets(project):
    (outside := project.root.parent / "outside.txt").write_text("private")
    project.write(".env", "TOKEN=private")
    project.write(".chainwright/note.txt", "private")
    (project.root / "link.txt").symlink_to(outside)
    (project.root / "up").symlink_to(project.root.parent)
    (project.root / "settings.txt").symlink_to(".env")
    (project.root / "copy.txt").hardlink_to(project.root / ".env")
    os.mkfifo(project.root / "pipe")
    problems = {
        "leads out of the root folder": ["../outside.txt", "link.txt", "up/outside.txt"],
        "is outside the root folder": [str(outside)],
        "may hold secrets": [".env", "settings.txt", "copy.txt", ".chainwright/note.txt"],
        "does not exist": ["missing.txt"],
        "is neither a file nor a folder": ["pipe"],
        "is a folder": ["tools"],
        "is neither a file nor a path": ["", 7, {"path": "a.txt"}],
    }

    for problem, paths in problems.items():
        for path in paths:
            assert problem in (await project.run(BY_PATH, path)).error, path
    assert project.model.requests == []


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ({"id": "a", "llm": "Hi", "attach": True}, "attach takes a path or a template"),
        ({"id": "a", "llm": "Hi", "attach": ["{{.atachments}}"]}, 'did you mean "attachments"'),
        (task("a", "extract", extract={"schema": {}, "attach": [1]}), "attach takes a path or a template"),
        (task("a", "extract", extract={"schema": {}, "attach": "{{.atachments}}"}), 'did you mean "attachments"'),
    ],
)
async def test_a_mistake_in_attach_is_found_before_the_start(project, written, problem):
    with pytest.raises(InvalidChainError, match=problem):
        await project.client.start(chain(written))


@pytest.fixture
async def attachments(tmp_path):
    yield (attachments := Attachments(Store(tmp_path / "store")))
    await attachments.aclose()


async def text_of(attachments, content):
    return await attachments.page_texts((await attachments.check("a.pdf", content, "local")).file, content)


async def test_a_pdf_that_takes_too_long_is_given_up_and_the_next_is_read(attachments, monkeypatch):
    slow = pdf(*[b"BT /F1 12 Tf (a) Tj ET " * 200_000] * 20, compress=True)
    checked = await attachments.check("slow.pdf", slow, "local")

    with monkeypatch.context() as patch:
        patch.setattr(limits, "PDF_SECONDS", 0.5)
        with pytest.raises(AttachmentError, match=r"takes more than 0\.5 s to read"):
            await attachments.page_texts(checked.file, slow)
    assert await text_of(attachments, pdf("Hello")) == ["Hello"]


async def test_a_pdf_that_expands_enormously_is_refused(attachments):
    bomb = pdf(b" " * 200_000_000, compress=True)

    assert len(bomb) < limits.MIB
    with pytest.raises(AttachmentError, match=r'"a\.pdf" is a damaged PDF \(Limit reached'):
        await text_of(attachments, bomb)


async def test_a_name_loses_its_folders_and_control_characters(attachments):
    checked = await attachments.check("C:\\Users\\ana\\a\n\x1b[2Jb\u202e.txt", b"Hi", "local")

    assert checked.file.name == "a  [2Jb .txt"

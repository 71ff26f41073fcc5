"""Puts the content of a request's files into its messages, in a form that one model takes."""

import base64
import json
from collections.abc import Collection, Sequence

from ...schemas import limits
from ...schemas.files import FIGURE_NOTE, PDF, TEXT, Media
from ...schemas.values import AttachedFile, Attachment, Message
from ..context import StepContext
from ..models.errors import ModelError
from ..models.types import Document
from .store import AttachmentError

_PAGES_NAMED = 10


async def with_contents(
    ctx: StepContext, messages: Sequence[Message], provider: str, model: str, *, is_last: bool
) -> tuple[Sequence[Message], list[str]]:
    """Return the messages as this model must get them, and a description of each thing that was left out.

    A file that the model cannot be given raises `ModelError`. But if a tool returned it and this model `is_last` of
    the candidates, the model is told of the error, as with any other of a tool, and can go on in another way.
    """
    if not any(message.files for message in messages):
        return messages, []
    accepted, room = await ctx.services.models.accepted_media(provider, model), limits.REQUEST_FILE_BYTES
    loaded, sent, left_out = [], {}, []
    for message in messages:
        texts, images, documents = [], list(message.images), []
        for named in message.files:
            # A task attaches its files again in each turn, and a model needs them only once.
            if named.id in sent:
                texts.append(f"<file name={sent[named.id]}>As above.</file>")
                continue
            try:
                # A conversation can be a run's input, so nothing that it says about a file is trusted but the id.
                file, content = await ctx.services.attachments.load(named.id, ctx.pin.file_scopes)
                if file.size > room:
                    total = limits.REQUEST_FILE_BYTES // limits.MIB
                    raise AttachmentError(file.name, f"takes the files of one request past {total} MiB")
                text = await _as_text(ctx, file, content, accepted, provider)
            except AttachmentError as error:
                if not (is_last and message.role == "tool"):
                    # With this kind, the task's next candidate model is tried.
                    raise ModelError(f"{provider}/{model}: {error}", "capacity") from None
                texts.append(f"Error: you have not been given this file, because {error}.")
                left_out.append(f"the file {json.dumps(named.name, ensure_ascii=False)}")
                continue
            room -= file.size
            name = sent[file.id] = json.dumps(file.name, ensure_ascii=False)
            texts.append(f"<file name={name}/>" if text is None else f"<file name={name}>\n{text}\n</file>")
            if text and file.media_type == PDF and FIGURE_NOTE in text:
                left_out.append(f"the pictures in {name}")
            if text is None and file.media_type == PDF:
                documents.append(Document(**dict(file), data=base64.b64encode(content).decode()))
            elif text is None:
                images.append(Attachment(data=base64.b64encode(content).decode(), mime_type=file.media_type))
        said = "\n\n".join([*texts, message.content])
        changes = {"content": said, "images": tuple(images), "files": tuple(documents)}
        loaded.append(message.replace(**changes) if message.files else message)
    return loaded, left_out


async def _as_text(
    ctx: StepContext, file: AttachedFile, content: bytes, accepted: Collection[Media], provider: str
) -> str | None:
    """Return the text that stands for the file, or `None` if the model takes the file itself."""
    if file.media_type == TEXT:
        return content.decode()
    if ("pdf" if file.media_type == PDF else "images") in accepted:
        return None
    fix = f"choose another model, or set accepts under [backends.{provider}] if this one can"
    if file.media_type != PDF:
        raise AttachmentError(file.name, f"is an image, which this model cannot read; {fix}")
    pages = await ctx.services.attachments.page_texts(file, content)
    scans = [str(number) for number, text in enumerate(pages, 1) if text is None]
    if scans or not any(pages):
        named = ", ".join(scans[:_PAGES_NAMED]) + ("…" if scans[_PAGES_NAMED:] else "")
        problem = f"has a scan or a picture in place of text on page{'s' * (len(scans) > 1)} {named}"
        fix = f"add the text with OCR, as `ocrmypdf --redo-ocr` does, remove such pages, {fix}"
        raise AttachmentError(
            file.name, f"{problem if scans else 'has no text'}, and this model cannot read a PDF; {fix}"
        )
    return "\n\n".join(f"[Page {number}]\n{text or '(blank)'}" for number, text in enumerate(pages, 1))

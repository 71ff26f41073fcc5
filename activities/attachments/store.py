"""Checks files, stores them, and finds them again by their ids.

A file's content is stored once, under its digest. Its id is the digest of a small record that has its name and the
scope that may use it. Values and messages hold only the id, which is enough for `gc` to keep both.
"""

import asyncio
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from cachetools import LRUCache

from ...runtime.processes.pool import ProcessDiedError, ProcessPool
from ...runtime.store import DamagedValueError, Store, digest_of
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.errors import RefusedError
from ...schemas.files import PDF, TEXT, media_type_of
from ...schemas.text import NotTextError, clip, decode_text
from ...schemas.values import AttachedFile

_ID_PREFIX = "attachment-"
FILE_ID = re.compile(rf"{_ID_PREFIX}[0-9a-f]{{64}}")

# Neither JSON nor a file that can be attached starts like this, so no caller can store a record of their own.
_RECORD_PREFIX = b"\0attachment\n"
_BINARY_SUFFIXES = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_CACHED_TEXT_CHARS = 2 * limits.ATTACHMENT_BYTES


class AttachmentError(RefusedError):
    """A file cannot be attached."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f'the attachment "{clip(name, limits.FILE_NAME_CHARS)}" {problem}')


class _FileRecord(Frozen):
    """What an id stands for. `content` is a digest, and `file` lacks the id."""

    scope: str
    content: str
    file: AttachedFile


@dataclass(frozen=True)
class CheckedFile:
    """A file that can be attached, with the values that store it."""

    file: AttachedFile
    blobs: tuple[bytes, bytes]


class Attachments:
    """The attached files of one store. It starts a child process for the first PDF, and `aclose` ends that."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = ProcessPool(f"{__package__}.pdf_child:serve", memory_limit=limits.PDF_MEMORY_BYTES)
        self._readers = asyncio.Semaphore(limits.PDF_READERS)
        self._texts: LRUCache[str, list[str | None]] = LRUCache(
            _CACHED_TEXT_CHARS, lambda pages: sum(len(page or "") for page in pages) + 1_000
        )

    async def check(self, name: str, content: bytes, scope: str) -> CheckedFile:
        """Return the file as it would be stored for this scope, or raise `AttachmentError`."""
        if len(content) > limits.ATTACHMENT_BYTES:
            raise AttachmentError(
                name, f"is larger than {limits.ATTACHMENT_BYTES // limits.MIB} MiB; split or shrink it"
            )
        if (media_type := media_type_of(content)) is None:
            media_type, content = TEXT, await asyncio.to_thread(_as_utf8, name, content)
        pages = len(await self._read_pdf(name, content, with_text=False)) if media_type == PDF else 0
        file = AttachedFile(id="", name=_plain_name(name), media_type=media_type, size=len(content), pages=pages)
        digest = await asyncio.to_thread(digest_of, content)
        record = _RECORD_PREFIX + _FileRecord(scope=scope, content=digest, file=file).encode()
        return CheckedFile(file.replace(id=_ID_PREFIX + digest_of(record)), (content, record))

    async def save(self, checked: CheckedFile) -> AttachedFile:
        await self._store.put_all(checked.blobs)
        return checked.file

    async def save_again(self, file_id: str, scope: str) -> AttachedFile:
        """Store an upload again for a new run, so that a `gc` which is under way keeps it."""
        record = await self._record(file_id, [scope])
        blobs = (await self._store.get(record.content), _RECORD_PREFIX + record.encode())
        return await self.save(CheckedFile(record.file.replace(id=file_id), blobs))

    async def find(self, file_id: str, scopes: Collection[str]) -> AttachedFile:
        """Return the file that has this id, if it belongs to one of the scopes."""
        return (await self._record(file_id, scopes)).file.replace(id=file_id)

    async def load(self, file_id: str, scopes: Collection[str]) -> tuple[AttachedFile, bytes]:
        """Return the file as `find` does, and its content."""
        record = await self._record(file_id, scopes)
        return record.file.replace(id=file_id), await self._store.get(record.content)

    async def page_texts(self, file: AttachedFile, content: bytes) -> Sequence[str | None]:
        """Return the text of each page of a PDF, or `None` for a page that is a picture."""
        if (pages := self._texts.get(file.id)) is None:
            pages = self._texts[file.id] = await self._read_pdf(file.name, content, with_text=True)
        return pages

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _record(self, file_id: str, scopes: Collection[str]) -> _FileRecord:
        with suppress(DamagedValueError):
            blob = await self._store.get(file_id.removeprefix(_ID_PREFIX)) if FILE_ID.fullmatch(file_id) else b""
            if blob.startswith(_RECORD_PREFIX):
                record = _FileRecord.model_validate_json(blob.removeprefix(_RECORD_PREFIX))
                if record.scope in scopes:
                    return record
        # The message is the same in every case, so it tells nothing about another scope's files.
        raise AttachmentError(file_id, "is not stored for this scope; upload or attach the file again")

    async def _read_pdf(self, name: str, content: bytes, *, with_text: bool) -> list[str | None]:
        async with self._readers, self._pool.reserve() as child:
            try:
                async with asyncio.timeout(limits.PDF_SECONDS):
                    pages = await child.request((content, with_text))
            except TimeoutError:
                pages = f"takes more than {limits.PDF_SECONDS} s to read; split it, or save it again"
            except ProcessDiedError as error:
                pages = f"cannot be read as a PDF: {error}"
        if isinstance(pages, str):
            raise AttachmentError(name, pages)
        return pages


def require_count(count: int) -> None:
    if count > limits.ATTACHMENTS:
        raise RefusedError(f"{count:,} files are attached, and the limit is {limits.ATTACHMENTS}; use a map for more")


def _as_utf8(name: str, content: bytes) -> bytes:
    """Return the content of a text file as UTF-8, and refuse any other file."""
    with suppress(NotTextError):
        if not (text := decode_text(content)).strip():
            raise AttachmentError(name, "is empty")
        if name.lower().endswith(_BINARY_SUFFIXES):
            raise AttachmentError(name, "is not the PDF or the image that its name says; it may be a failed download")
        if not _CONTROL_CHARACTER.search(text):
            return text.encode()
    raise AttachmentError(name, "is of an unknown type; convert it to PDF, PNG, JPEG, GIF, WebP or text")


def _plain_name(name: str) -> str:
    """Return the last part of a path, without the characters that could disguise it or break a line."""
    last = PurePosixPath(name.replace("\\", "/")).name
    return "".join(char if char.isprintable() else " " for char in last)[-limits.FILE_NAME_CHARS :].strip() or "file"

"""Copies a store from a folder to a bucket. It keeps its id, so its runs continue there."""

import asyncio
import itertools
import sqlite3
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from ...schemas.errors import RefusedError
from . import migration
from .backend import HEADER, Header
from .database import DATABASE, Row
from .disk import translate_errors
from .locks import is_any_held
from .s3 import S3Backend
from .sqlite import LOCK_FILE, SqliteBackend, read_header

_UPLOADS_AT_ONCE = 8


async def copy_to_bucket(folder: Path, bucket: S3Backend) -> int:
    """Copy a folder of either format, byte for byte and without migrating it. Return the number of files."""
    if (header := read_header(folder)) is None:
        raise RefusedError(f"there is no value store in {folder}")
    if await asyncio.to_thread(bucket.read_header):
        raise RefusedError(f"{bucket.location} holds a store already; choose an empty prefix")
    await asyncio.to_thread(bucket.check)
    is_database, count = header.version == SqliteBackend.format_version, 0
    with translate_errors(folder), closing(_read_rows(folder) if is_database else migration.read_rows(folder)) as rows:
        if is_any_held(folder / LOCK_FILE) or migration.has_call_in_flight(folder / "calls"):
            raise RefusedError(f"a worker is making a call with {folder}; stop every worker first")
        while some := list(itertools.islice(rows, _UPLOADS_AT_ONCE)):
            await asyncio.gather(*(_upload(row, bucket) for row in some))
            count += len(some)
    # The header comes last, so that an interrupted copy does not pass for the store.
    await bucket.write(HEADER, Header(bucket.format_version, header.id).encode())
    return count


async def _upload(row: Row, bucket: S3Backend) -> None:
    if row.starts:
        await bucket.write_released_claim(row.name, row.starts)
    if row.content is not None:
        await bucket.write(row.name, row.content)


def _read_rows(folder: Path) -> Generator[Row]:
    with closing(sqlite3.connect(f"{(folder.absolute() / DATABASE).as_uri()}?mode=rw", uri=True)) as connection:
        yield from map(Row._make, connection.execute("SELECT * FROM files WHERE name NOT LIKE 'live/%'"))

"""The worker's side of the file tools: their processes, and the record of what each run has read."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ....runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ....runtime.project import Project
from ....runtime.secrets import mask_data
from ....runtime.settings import Settings
from ....runtime.store import Store, StoreUnavailableError
from ....runtime.variables import UnsetVariableError, expand_variables
from ....schemas import limits
from ...once import stable_id
from ..errors import NoAnswerError, ToolError
from . import file_host
from .file_host import Reply, Request
from .files import Reading


def file_pool(
    project: Project, settings: Settings | None, environ: Mapping[str, str], store: Store | None
) -> ProcessPool:
    root = project.root.absolute()
    named = [str(settings.temporal_binary)] if settings and settings.temporal_binary else []
    for service in settings.openapi.values() if settings else ():
        with suppress(UnsetVariableError):
            # A URL may hold a credential, and these become a process's arguments.
            named += [spec] if "://" not in (spec := expand_variables(service.spec, environ)) else []
    return ProcessPool(
        f"{file_host.__name__}:start",
        str(root),
        str(store.folder.absolute()) if store and store.folder else "",
        *(str(root / os.path.expanduser(name)) for name in named),  # noqa: PTH111 - unlike Path's, never raises
        memory_limit=limits.FILE_TOOL_MEMORY_BYTES,
    )


class Readings:
    """In the store, so that a change is allowed whichever worker served the read, and after a restart."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._unstored: set[tuple[str, Reading]] = set()

    async def add(self, run: str, reading: Reading) -> None:
        if not (self._store and run):
            self._unstored.add((run, reading))
            return
        async with self._store.claim(run, _name(reading)) as claim:
            if await claim.result() is None:
                await claim.finish(b"")

    async def has(self, run: str, reading: Reading) -> bool:
        if not (self._store and run):
            return (run, reading) in self._unstored
        async with self._store.claim(run, _name(reading)) as claim:
            return await claim.result() is not None


async def call_file_tool(child: PooledProcess, request: Request, readings: Readings, run: str) -> Any:
    reply = await _ask(child, request)
    if reply.needed:
        kinds = {reply.needed, reply.needed._replace(whole=True)}
        known = frozenset([kind for kind in kinds if await readings.has(run, kind)])
        if reply.needed in known:
            reply = await _ask(child, request._replace(known=known))
    if reply.error is not None:
        raise ToolError(reply.error)
    # A model that was shown *** for a secret would write that back in its place.
    masked = isinstance(reply.result, str) and mask_data(reply.result) != reply.result
    # The file may have been changed, and that result must not be lost. At worst it has to be read once more.
    with suppress(StoreUnavailableError):
        for reading in reply.seen:
            if not (masked and reading.whole):
                await readings.add(run, reading)
    return reply.result


async def _ask(child: PooledProcess, request: Request) -> Reply:
    try:
        return await child.request(request)
    except ProcessDiedError as death:
        kind = NoAnswerError if request.tool in file_host.CHANGES else ToolError
        raise kind(f"{request.tool.__name__} crashed: {death}") from None


def _name(reading: Reading) -> str:
    return f"read-{stable_id(*reading)}"

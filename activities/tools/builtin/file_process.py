"""The worker's side of the file tools: their process pool, and the record of what each run has read."""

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
from . import file_child
from .file_child import FileReply, FileRequest
from .files import FileRead
from .protected_paths import expand_home


def create_file_pool(
    project: Project, settings: Settings | None, environ: Mapping[str, str], store: Store | None
) -> ProcessPool:
    """Return a pool of file tool processes that protect this project's store and configured files."""
    root = project.root.absolute()
    configured = [str(settings.temporal_binary)] if settings and settings.temporal_binary else []
    for service in settings.openapi.values() if settings else ():
        with suppress(UnsetVariableError):
            # Leave out URLs. They may hold credentials, and anyone can see a process's arguments.
            configured += [spec] if "://" not in (spec := expand_variables(service.spec, environ)) else []
    return ProcessPool(
        f"{file_child.__name__}:serve",
        str(root),
        str(store.folder.absolute()) if store and store.folder else "",
        *(str(root / expand_home(name)) for name in configured),
        memory_limit=limits.FILE_TOOL_MEMORY_BYTES,
    )


class ReadTracker:
    """Remembers which file versions each run has read.

    Reads are kept in the store, so that they count on any worker and after a restart.
    """

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._in_memory: set[tuple[str, FileRead]] = set()

    async def add(self, run: str, read: FileRead) -> None:
        if not (self._store and run):
            self._in_memory.add((run, read))
            return
        async with self._store.claim(run, _claim_name(read)) as claim:
            if await claim.result() is None:
                await claim.finish(b"")

    async def has(self, run: str, read: FileRead) -> bool:
        if not (self._store and run):
            return (run, read) in self._in_memory
        async with self._store.claim(run, _claim_name(read)) as claim:
            return await claim.result() is not None


async def call_file_tool(child: PooledProcess, request: FileRequest, tracker: ReadTracker, run: str) -> Any:
    """Run a file tool in `child` for a run, and record the reads that it makes."""
    reply = await _send(child, request)
    if reply.required:
        # Only the child knows the file's hash, so the first try of a change tells us which read to look up.
        candidates = {reply.required, reply.required._replace(whole=True)}
        known = frozenset([read for read in candidates if await tracker.has(run, read)])
        if reply.required in known:
            reply = await _send(child, request._replace(earlier_reads=known))
    if reply.error is not None:
        raise ToolError(reply.error)
    # A masked result is not a whole read, or the model would write *** back in place of the secret.
    masked = isinstance(reply.result, str) and mask_data(reply.result) != reply.result
    # The file may have changed, so the result must not be lost. At worst the model has to read the file again.
    with suppress(StoreUnavailableError):
        for read in reply.new_reads:
            if not (masked and read.whole):
                await tracker.add(run, read)
    return reply.result


async def _send(child: PooledProcess, request: FileRequest) -> FileReply:
    try:
        return await child.request(request)
    except ProcessDiedError as error:
        error_type = NoAnswerError if request.tool in file_child.WRITING_TOOLS else ToolError
        raise error_type(f"{request.tool.__name__} crashed: {error}") from None


def _claim_name(read: FileRead) -> str:
    return f"read-{stable_id(*read)}"

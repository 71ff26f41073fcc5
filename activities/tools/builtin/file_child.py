"""The entry point of the child process that runs the file tools.

A search can be slow and a disk can hang. A process can then be killed, which a thread cannot.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ....schemas.formats.policy import BROWSE, FILES
from ..errors import ToolError
from ..python.typed import TypedTool
from . import browse, files
from .file_access import FileRoot
from .files import FileContext, FileNotReadError, FileRead
from .options import ToolOptions
from .protected_paths import ProtectedPaths, real_path

WRITING_TOOLS = (files.write_file, files.edit_file, files.sed)
TOOLS: dict[str, tuple[Callable[..., Any], ...]] = {
    FILES: (files.read_file, files.read_file_range, *WRITING_TOOLS),
    BROWSE: (browse.list_dir, browse.grep, browse.find_files, browse.stat_file, browse.count_stats),
}


class FileRequest(NamedTuple):
    """One call of a file tool. `absolute_paths` is set if the chain's author gave the path."""

    tool: Callable[..., Any]
    arguments: dict[str, Any]
    options: dict[str, str]
    absolute_paths: bool
    earlier_reads: frozenset[FileRead] = frozenset()


class FileReply(NamedTuple):
    """The result of a call and the reads that it made, or its error."""

    result: Any = None
    new_reads: tuple[FileRead, ...] = ()
    error: str | None = None
    required: FileRead | None = None
    """If a change was refused: the read that would allow it, if it were among the request's `earlier_reads`."""


def serve(project: str, store: str, *configured: str) -> Callable[[FileRequest], FileReply]:
    """Return the request handler. The arguments are the paths that `ProtectedPaths` takes."""

    def handle(request: FileRequest) -> FileReply:
        protected = ProtectedPaths(
            real_path(Path(project)), Path(store) if store else None, tuple(map(Path, configured))
        )
        try:
            root = FileRoot(protected, ToolOptions(request.options), absolute_paths=request.absolute_paths)
            ctx = FileContext(root, request.earlier_reads)
            result = TypedTool(partial(request.tool, ctx), None).call(request.arguments, {})
            return FileReply(result, tuple(ctx.new_reads))
        except FileNotReadError as error:
            return FileReply(error=str(error), required=error.required)
        except ToolError as error:
            return FileReply(error=str(error))
        except UnicodeEncodeError:
            return FileReply(error="the worker's locale cannot encode this path; start it with LANG=C.UTF-8")
        except OSError as error:
            return FileReply(error=error.strerror or str(error))

    return handle

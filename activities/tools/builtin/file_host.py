"""The file tools, inside a child process: a search can be slow or a disk hang, and a thread cannot be killed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ....schemas.formats.policy import BROWSE, FILES
from ..errors import ToolError
from ..python.typed import TypedTool
from . import browse, files
from .file_access import FileRoot
from .files import FileContext, Reading, UnreadError
from .options import ToolOptions
from .protected_paths import ProtectedPaths, real

CHANGES = (files.write_file, files.edit_file, files.sed)
TOOLS: dict[str, tuple[Callable[..., Any], ...]] = {
    FILES: (files.read_file, files.read_file_range, *CHANGES),
    BROWSE: (browse.list_dir, browse.grep, browse.find_files, browse.stat_file, browse.count_stats),
}


class Request(NamedTuple):
    tool: Callable[..., Any]
    arguments: dict[str, Any]
    keys: dict[str, str]
    absolute_paths: bool
    known: frozenset[Reading] = frozenset()


class Reply(NamedTuple):
    result: Any = None
    seen: tuple[Reading, ...] = ()
    error: str | None = None
    needed: Reading | None = None
    """With this among the request's `known`, the change would have been made."""


def start(project: str, store: str, *configured: str) -> Callable[[Request], Reply]:
    def answer(request: Request) -> Reply:
        reserved = ProtectedPaths(real(Path(project)), Path(store) if store else None, tuple(map(Path, configured)))
        try:
            visit = FileContext(
                FileRoot(reserved, ToolOptions(request.keys), absolute_paths=request.absolute_paths), request.known
            )
            return Reply(TypedTool(partial(request.tool, visit), None).call(request.arguments, {}), tuple(visit.seen))
        except UnreadError as error:
            return Reply(error=str(error), needed=error.needed)
        except ToolError as error:
            return Reply(error=str(error))
        except UnicodeEncodeError:
            return Reply(error="the worker's locale cannot spell this path; start it with LANG=C.UTF-8")
        except OSError as error:
            return Reply(error=error.strerror or str(error))

    return answer

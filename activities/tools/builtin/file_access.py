"""The folder that the file tools work in.

A path is checked as it was written and as it resolves. It is then opened one name at a time, following no link, so a
link that appears after the check leads nowhere.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ....schemas import limits
from ....schemas.text import clip
from ..errors import ToolError
from .options import ToolOptions
from .protected_paths import ProtectedPaths, folded, real

_PATH_CHARS = 4096
# Opening a pipe would otherwise wait for its writer.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


@dataclass(frozen=True)
class CheckedPath:
    """A path that has passed the checks."""

    shown: str
    """From the root, as the caller spelt it."""
    real: Path


class FileRoot:
    def __init__(self, reserved: ProtectedPaths, keys: ToolOptions, *, absolute_paths: bool = False) -> None:
        self.keys = keys
        self._reserved = reserved
        self._absolute_paths = absolute_paths
        self._written = Path(os.path.normpath(reserved.project / os.path.expanduser(keys.text("_allowed_dir"))))  # noqa: PTH111 - never raises
        self.folder = real(self._written)
        if not self.folder.is_dir():
            raise keys.fault("_allowed_dir", "there is no such folder, so create it or name another")
        self._denied = [folded(text) for text in keys.words("_denied_path_substrings")]
        self.read_bytes = keys.limit("_max_read_bytes", limits.FILE_READ_BYTES)
        # At four bytes to a token, this is a quarter of the context.
        share = int(keys.number("_model_context_tokens", 0))
        self.output_bytes = keys.limit("_max_output_bytes", share if share > 0 else limits.FILE_OUTPUT_BYTES)

    def place(self, path: str, *, changing: bool = False) -> CheckedPath:
        shown = self._relative(path)
        target = real(self.folder / shown)
        if not target.is_relative_to(self.folder):
            raise ToolError(f'"{shown}" leads out of the root folder through a link')
        for spelling in dict.fromkeys((self.folder / shown, target)):
            if why := self.bars(spelling):
                raise ToolError(f'"{shown}" {why}')
            if changing and self._reserved.is_fixed(spelling, self.folder):
                raise _fixed(shown)
            if changing and self._reserved.may_be_imported(spelling):
                fix = 'put new Python code in a plain folder, such as "src/"'
                raise ToolError(f'"{shown}" cannot be changed, since the project\'s tools may import it; {fix}')
        return CheckedPath(shown, target)

    def bars(self, path: Path, status: os.stat_result | None = None) -> str | None:
        """Why an absolute path below the root may not be read."""
        if self._reserved.is_private(path) or (status and self._reserved.private.include(status)):
            return "may hold secrets or the engine's state, so the file tools leave it alone"
        if self._denied:
            text = folded(f"/{path.relative_to(self.folder)}/")
            if any(denied in text for denied in self._denied):
                return "is denied by _denied_path_substrings"
        return None

    @contextmanager
    def parent(self, place: CheckedPath, *, changing: bool = False) -> Iterator[int]:
        """A descriptor of the folder that holds the place. For a change, missing folders are made."""
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in place.real.relative_to(self.folder).parts[:-1]:
                if changing:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, os.open(name, _READ | os.O_DIRECTORY, dir_fd=folder)
                os.close(outer)
                self._recognise(place, os.fstat(folder), changing)
            yield folder
        except OSError as error:
            raise _explained(place, error) from None
        finally:
            os.close(folder)

    @contextmanager
    def opened(self, place: CheckedPath) -> Iterator[int]:
        """A descriptor of a file or a folder."""
        with self.parent(place) as folder, self.opened_in(folder, place) as descriptor:
            yield descriptor

    @contextmanager
    def opened_in(self, folder: int, place: CheckedPath, *, changing: bool = False) -> Iterator[int]:
        """Raises `OSError` too."""
        descriptor = os.open("." if place.real == self.folder else place.real.name, _READ, dir_fd=folder)
        try:
            status = os.fstat(descriptor)
            self._recognise(place, status, changing)
            if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
                raise ToolError(f'"{place.shown}" is neither a file nor a folder')
            yield descriptor
        finally:
            os.close(descriptor)

    def _recognise(self, place: CheckedPath, status: os.stat_result, changing: bool) -> None:
        """A hard link, a mount or a short name gives a reserved file a name that no rule knows."""
        if why := self.bars(place.real, status):
            raise ToolError(f'"{place.shown}" {why}')
        if changing and self._reserved.fixed.include(status):
            raise _fixed(place.shown)

    def _relative(self, path: str) -> str:
        """In the one spelling that a policy's glob tests. An absolute path would slip past a rule on `secret/**`."""
        if not path or len(path) > _PATH_CHARS or any(char < " " for char in path):
            raise ToolError(f'"{clip(path, 200)}" is not a path; give one from the root folder, such as "notes/a.md"')
        clean = posixpath.normpath(path)
        if clean.partition("/")[0] == "..":
            raise ToolError(f'"{path}" leads out of the root folder')
        if not clean.startswith("/"):
            return clean
        for root in (self._written, self.folder):
            if Path(clean).is_relative_to(root):
                relative = str(Path(clean).relative_to(root))
                if self._absolute_paths:
                    return relative
                raise ToolError(f'give the path from the root folder: "{relative}"')
        raise ToolError(f'"{path}" is outside the root folder; give a path from there, with no "/" at its start')


def _fixed(shown: str) -> ToolError:
    return ToolError(f'"{shown}" is hidden, or part of the policy, settings, workflows or tools, and cannot be changed')


def _explained(place: CheckedPath, error: OSError) -> ToolError:
    faults = {
        errno.ENOENT: "does not exist",
        errno.ENOTDIR: "has a file where a folder should be",
        errno.ELOOP: "has a link that cannot be followed",
    }
    return ToolError(f'"{place.shown}" {faults.get(error.errno or 0) or f"cannot be used: {error.strerror}"}')

"""Opens files below the file tools' root folder, and decodes their text.

A path is checked both as written and with its links resolved. It is then opened one component at a time without
following links, so a link that is created after the check cannot lead outside.
"""

import errno
import io
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from ....schemas import limits
from ....schemas.text import NotTextError, clip, decode_text
from ..errors import ToolError
from .options import ToolOptions
from .protected_paths import ProtectedPaths, expand_home, fold_name, real_path

_MAX_PATH_CHARS = 4096
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_ENCODINGS = ("utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


@dataclass(frozen=True)
class CheckedPath:
    """A path that `FileRoot.check_path` has allowed."""

    display: str
    """The path relative to the root, with links unresolved. Messages and results show this."""
    real: Path


class FileRoot:
    """The folder that one call of a file tool is confined to, with the limits from its options."""

    def __init__(self, protected: ProtectedPaths, options: ToolOptions, *, absolute_paths: bool = False) -> None:
        self.options = options
        self._protected = protected
        self._absolute_paths = absolute_paths
        self._configured_folder = Path(os.path.normpath(protected.project / expand_home(options.text("_allowed_dir"))))
        self.folder = real_path(self._configured_folder)
        if not self.folder.is_dir():
            raise options.invalid("_allowed_dir", "there is no such folder, so create it or name another")
        self._denied = [fold_name(text) for text in options.values("_denied_path_substrings")]
        self.max_read_bytes = options.limit("_max_read_bytes", limits.FILE_READ_BYTES)
        # At about four bytes per token, this many bytes fill a quarter of the model's context.
        context_tokens = int(options.number("_model_context_tokens", 0))
        self.max_output_bytes = options.limit(
            "_max_output_bytes", context_tokens if context_tokens > 0 else limits.FILE_OUTPUT_BYTES
        )

    def check_path(self, path: str, *, for_write: bool = False) -> CheckedPath:
        """Resolve a path from a tool's arguments. Raise `ToolError` if it is outside the root or protected."""
        display = self._relative(path)
        target = real_path(self.folder / display)
        if not target.is_relative_to(self.folder):
            raise ToolError(f'"{display}" leads out of the root folder through a link')
        for variant in dict.fromkeys((self.folder / display, target)):
            if reason := self.why_unreadable(variant):
                raise ToolError(f'"{display}" {reason}')
            if for_write and self._protected.is_read_only(variant, self.folder):
                raise _read_only_error(display)
            if for_write and self._protected.may_be_imported(variant):
                advice = 'put new Python code in a plain folder, such as "src/"'
                raise ToolError(f'"{display}" cannot be changed, since the project\'s tools may import it; {advice}')
        return CheckedPath(display, target)

    def why_unreadable(self, path: Path, status: os.stat_result | None = None) -> str | None:
        """Return why an absolute path below the root may not be read, or None if it may."""
        if self._protected.is_private(path) or (status and self._protected.private.has_inode(status)):
            return "may hold secrets or the engine's state, so the file tools leave it alone"
        if self._denied:
            text = fold_name(f"/{path.relative_to(self.folder)}/")
            if any(denied in text for denied in self._denied):
                return "is denied by _denied_path_substrings"
        return None

    @contextmanager
    def open_parent(self, checked: CheckedPath, *, for_write: bool = False) -> Iterator[int]:
        """Yield a descriptor of the folder that contains the path. With `for_write`, create missing folders."""
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in checked.real.relative_to(self.folder).parts[:-1]:
                if for_write:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, os.open(name, _READ_FLAGS | os.O_DIRECTORY, dir_fd=folder)
                os.close(outer)
                self._check_inode(checked, os.fstat(folder), for_write)
            yield folder
        except OSError as error:
            raise _describe_os_error(checked, error) from None
        finally:
            os.close(folder)

    @contextmanager
    def open_path(self, checked: CheckedPath) -> Iterator[int]:
        """Yield a read-only descriptor of a file or a folder."""
        with self.open_parent(checked) as folder, self.open_in(folder, checked) as descriptor:
            yield descriptor

    @contextmanager
    def open_in(self, folder: int, checked: CheckedPath, *, for_write: bool = False) -> Iterator[int]:
        """Like `open_path`, given a descriptor of the parent folder. This may also raise `OSError`."""
        descriptor = os.open("." if checked.real == self.folder else checked.real.name, _READ_FLAGS, dir_fd=folder)
        try:
            status = os.fstat(descriptor)
            self._check_inode(checked, status, for_write)
            if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
                raise ToolError(f'"{checked.display}" is neither a file nor a folder')
            yield descriptor
        finally:
            os.close(descriptor)

    def _check_inode(self, checked: CheckedPath, status: os.stat_result, for_write: bool) -> None:
        """Check an open file again, since a hard link, a mount or a short name gives a protected file another name."""
        if reason := self.why_unreadable(checked.real, status):
            raise ToolError(f'"{checked.display}" {reason}')
        if for_write and self._protected.read_only.has_inode(status):
            raise _read_only_error(checked.display)

    def _relative(self, path: str) -> str:
        """Normalise the path to the form that a policy's globs test.

        A model may not give an absolute path, because that would bypass a rule on `secret/**`.
        """
        if not path or len(path) > _MAX_PATH_CHARS or any(char < " " for char in path):
            raise ToolError(f'"{clip(path, 200)}" is not a path; give one from the root folder, such as "notes/a.md"')
        clean = posixpath.normpath(path)
        if clean.partition("/")[0] == "..":
            raise ToolError(f'"{path}" leads out of the root folder')
        if not clean.startswith("/"):
            return clean
        for root in (self._configured_folder, self.folder):
            if Path(clean).is_relative_to(root):
                relative = str(Path(clean).relative_to(root))
                if self._absolute_paths:
                    return relative
                raise ToolError(f'give the path from the root folder: "{relative}"')
        raise ToolError(f'"{path}" is outside the root folder; give a path from there, with no "/" at its start')


def _read_only_error(display: str) -> ToolError:
    return ToolError(
        f'"{display}" is hidden, or part of the policy, settings, workflows or tools, and cannot be changed'
    )


def _describe_os_error(checked: CheckedPath, error: OSError) -> ToolError:
    problems = {
        errno.ENOENT: "does not exist",
        errno.ENOTDIR: "has a file where a folder should be",
        errno.ELOOP: "has a link that cannot be followed",
    }
    return ToolError(f'"{checked.display}" {problems.get(error.errno or 0) or f"cannot be used: {error.strerror}"}')


class FileTooLargeError(ToolError):
    """A file is larger than the limit given to `read_bytes`."""


def read_bytes(descriptor: int, checked: CheckedPath, limit: int, advice: str = "") -> bytes:
    """Return the content of an open file of at most `limit` bytes. `advice` ends the error for a larger one."""
    status = os.fstat(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f'"{checked.display}" is a folder')
    if status.st_size > limit:
        raise FileTooLargeError(f'"{checked.display}" has {status.st_size:,} bytes, and the limit is {limit:,}{advice}')
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(status.st_size)


def decode_or_none(raw: bytes) -> str | None:
    """Return the text, or None for binary data."""
    try:
        return None if "\0" in (text := decode_text(raw)) else text
    except NotTextError:
        return None


def decode_file(raw: bytes, checked: CheckedPath) -> str:
    if (text := decode_or_none(raw)) is None:
        raise ToolError(f'"{checked.display}" is a binary file, or text in an encoding that cannot be read')
    return text


def encode_like(text: str, old_text: str, old: bytes, checked: CheckedPath) -> bytes:
    """Encode `text` with the encoding and byte order mark that turn `old_text` into the bytes `old`."""
    for mark, encoding in product(("", "\ufeff"), _ENCODINGS):
        with suppress(UnicodeEncodeError):
            if (mark + old_text).encode(encoding) == old:
                return (mark + text).encode(encoding)
    raise ToolError(f'"{checked.display}" is in an encoding that cannot hold the new text; first convert it to UTF-8')


def split_lines(text: str) -> list[str]:
    """Return the lines with their endings. Unlike `str.splitlines`, this splits only where an editor would."""
    return list(io.StringIO(text, newline=""))


def lines_within(lines: Iterable[str], max_bytes: int) -> list[str]:
    """Return as many of the first lines as fit in `max_bytes`."""
    kept, size = [], 0
    for line in lines:
        if (size := size + len(line.encode())) > max_bytes:
            break
        kept.append(line)
    return kept

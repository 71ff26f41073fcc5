"""Imports a tools or adapters file, and the `_shared.py` files beside it.

The folder is never on `sys.path`, where a `json.py` would shadow the standard library. Its files are modules of a
package named after it. They are compiled from source each time, since a `.pyc` misses an edit in the same second.
"""

import contextlib
import functools
import io
import linecache
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from ....runtime.processes.child import ProcessStartError
from ....schemas.text import NotTextError, decode_text
from ..errors import ToolError, describe, mask_secrets


def load(file: Path) -> ModuleType:
    folder = file.parent
    _make_importable(folder)
    spec = _spec(f"{folder.name}.{file.stem.replace('.', '_')}", file)
    module = sys.modules[spec.name] = module_from_spec(spec)
    _Loader(spec.name, str(file)).exec_module(module)
    return module


@functools.cache
def _make_importable(folder: Path) -> None:
    # Last, so that the project's own packages can be imported and shadow nothing.
    sys.path.append(str(folder.parent))
    sys.meta_path.insert(0, _InsideFinder(folder))
    sys.meta_path.append(_SiblingFinder(folder))
    package = module_from_spec(ModuleSpec(folder.name, None, is_package=True))
    package.__path__ = [str(folder)]
    sys.modules.setdefault(folder.name, package)


@contextlib.contextmanager
def loading(file: Path, seconds: float, home_of_slow_work: str) -> Iterator[None]:
    """Turns a failure or a hang inside into a `ChildStartError` that names the file and the line."""
    try:
        with _alarm(seconds):
            yield
    except BaseException as error:
        log_failure(f"{file} failed to load", error)
        if isinstance(error, _Overdue):
            why = f"still loading after {seconds:g} s; move slow work into {home_of_slow_work}"
        elif isinstance(error, SyntaxError) and error.filename:
            why = f"{type(error).__name__}: {error.msg}"
        else:
            why = describe(error)
        raise ProcessStartError(str(ToolError(f"{error_location(file, error)}: {why}"))) from None


def error_location(file: Path, error: BaseException) -> str:
    """The innermost line in the file's folder."""
    root = file.parent.parent
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    for name, line in reversed(places):
        if Path(name).is_relative_to(file.parent):
            return f"{Path(name).relative_to(root)}:{line}"
    return str(file.relative_to(root))


class _Overdue(BaseException):
    """Not an `Exception`, which the file's own retry loop would swallow."""


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """The pool would end a hang too, but could not say at which line."""

    def ring(*_: object) -> None:
        raise _Overdue

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is ring:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)


def log_failure(heading: str, error: BaseException) -> None:
    # The file's code may have closed stderr.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(mask_secrets(f"{heading}\n{''.join(traceback.format_exception(error))}"))


def source_text(raw: bytes) -> str:
    """Python source in the encoding that it declares, or else read like any other file. Raises `NotTextError`."""
    with contextlib.suppress(SyntaxError, UnicodeError):
        return decode_source(raw)
    return io.StringIO(decode_text(raw), newline=None).read()


class _Loader(SourceFileLoader):
    def get_source(self, fullname: str) -> str:
        try:
            return source_text(self.get_data(self.path))
        except NotTextError as error:
            raise SyntaxError(error.message, (self.path, error.line, None, None)) from None

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_source(fullname)
        # Tracebacks then show the text that runs, whatever its encoding and however the file changes later.
        linecache.cache[self.path] = (len(source), None, io.StringIO(source).readlines(), self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class _InsideFinder:
    """Finds `tools._shared`, and the modules of a package in the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        parent = next((Path(entry) for entry in path or () if Path(entry).is_relative_to(self._folder)), None)
        if parent is None:
            return None
        stem = name.rpartition(".")[2]
        if parent == self._folder and not stem.startswith("_"):
            # An edit there would go unnoticed, and a mistake there would break two providers.
            raise ImportError(
                f"only files in {parent.name}/ whose names start with _ can be imported, and {stem} does not"
            )
        return _find(name, parent / stem)


class _SiblingFinder:
    """Finds a plain `import _shared`, when nothing else has that name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return _find(name, self._folder / name) if path is None and name.startswith("_") else None


def _find(name: str, stem: Path) -> ModuleSpec | None:
    for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
        if file.is_file():
            return _spec(name, file)
    if not stem.is_dir():
        return None
    namespace = ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = [str(stem)]
    return namespace


def _spec(name: str, file: Path) -> ModuleSpec:
    spec = spec_from_file_location(name, file, loader=_Loader(name, str(file)))
    assert spec is not None, "a spec with a loader always exists"
    return spec

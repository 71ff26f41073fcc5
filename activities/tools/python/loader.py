"""Imports a project's tools or adapters file, and the shared `_name.py` files beside it, in a child process.

The folder is never put on `sys.path`, where a `json.py` would shadow the standard library. Instead its files become
modules of a package named after it. They are always compiled from source, because a `.pyc` check misses an edit made
within the same second.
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
from ....runtime.secrets import mask_secrets
from ....schemas.text import NotTextError, decode_text
from ..errors import ToolError, describe


def load(file: Path) -> ModuleType:
    """Run the file as a new module and return that module."""
    folder = file.parent
    _make_importable(folder)
    spec = _spec(f"{folder.name}.{file.stem.replace('.', '_')}", file)
    module = sys.modules[spec.name] = module_from_spec(spec)
    _SourceLoader(spec.name, str(file)).exec_module(module)
    return module


@functools.cache
def _make_importable(folder: Path) -> None:
    # The project's root goes last, so that its packages can be imported but shadow nothing.
    sys.path.append(str(folder.parent))
    sys.meta_path.insert(0, _PackageFinder(folder))
    sys.meta_path.append(_SharedModuleFinder(folder))
    package = module_from_spec(ModuleSpec(folder.name, None, is_package=True))
    package.__path__ = [str(folder)]
    sys.modules.setdefault(folder.name, package)


@contextlib.contextmanager
def loading(file: Path, seconds: float, slow_work_belongs_in: str) -> Iterator[None]:
    """Turn an exception or a hang in this block into a `ProcessStartError` that names the file and the line."""
    try:
        with _alarm(seconds):
            yield
    except BaseException as error:
        log_failure(f"{file} failed to load", error)
        if isinstance(error, _LoadTimeout):
            reason = f"still loading after {seconds:g} s; move slow work into {slow_work_belongs_in}"
        elif isinstance(error, SyntaxError) and error.filename:
            reason = f"{type(error).__name__}: {error.msg}"
        else:
            reason = describe(error)
        raise ProcessStartError(str(ToolError(f"{error_location(file, error)}: {reason}"))) from None


def error_location(file: Path, error: BaseException) -> str:
    """Return the error's innermost location within the file's folder, as in `tools/crm.py:12`."""
    root = file.parent.parent
    locations = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        locations.append((error.filename, error.lineno))
    for name, line in reversed(locations):
        if Path(name).is_relative_to(file.parent):
            return f"{Path(name).relative_to(root)}:{line}"
    return str(file.relative_to(root))


class _LoadTimeout(BaseException):
    """Loading took too long. This is not an `Exception`, so that a retry loop in the file cannot swallow it."""


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Raise `_LoadTimeout` after `seconds`. The pool would end a hang too, but could not report its line."""

    def on_alarm(*_: object) -> None:
        raise _LoadTimeout

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is on_alarm:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)


def log_failure(heading: str, error: BaseException) -> None:
    """Write the traceback to the worker's log, with secrets masked."""
    # The project's code may have closed stderr.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(mask_secrets(f"{heading}\n{''.join(traceback.format_exception(error))}"))


def source_text(raw: bytes) -> str:
    """Decode Python source with its declared encoding, or else like any other file. Raises `NotTextError`."""
    with contextlib.suppress(SyntaxError, UnicodeError):
        return decode_source(raw)
    return io.StringIO(decode_text(raw), newline=None).read()


class _SourceLoader(SourceFileLoader):
    """Compiles a file from source in any encoding that `source_text` accepts, and never uses bytecode."""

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


class _PackageFinder:
    """Finds `tools._shared`, and the modules of a package in the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        parent = next((Path(entry) for entry in path or () if Path(entry).is_relative_to(self._folder)), None)
        if parent is None:
            return None
        stem = name.rpartition(".")[2]
        if parent == self._folder and not stem.startswith("_"):
            # Importing another provider's file would hide its edits from reloading, and let one error break both.
            raise ImportError(
                f"only files in {parent.name}/ whose names start with _ can be imported, and {stem} does not"
            )
        return _find(name, parent / stem)


class _SharedModuleFinder:
    """Resolves a plain `import _shared`, if no other module has that name."""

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
    spec = spec_from_file_location(name, file, loader=_SourceLoader(name, str(file)))
    assert spec is not None, "a spec with a loader always exists"
    return spec

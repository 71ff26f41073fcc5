"""The entry point of an adapter's child process. It serves the built-in adapters, or those of one file."""

import contextlib
import inspect
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...runtime.processes.child import ProcessStartError
from ..tools.errors import describe
from ..tools.python.loader import error_location, load, loading, log_failure
from .adapter import Adapter, AdapterError, InputError
from .adapters import built_in_adapters, import_solvers
from .runner import AdapterRunner

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_LIBRARIES = ("numpy", "scipy", "pandas", "sympy", "mpmath", "numba", "jax", "torch", "sklearn", "casadi", "control")


def start(file: str, load_seconds: str) -> Callable[[Any], Any]:
    """Load the adapters of `file`, or the built-in ones if it is empty, and return the request handler."""
    # With one thread, sums do not depend on the number of cores, and a simulation takes only one core.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    if file:
        return _AdapterServer(Path(file), *_load_file(Path(file), float(load_seconds))).handle
    import_solvers()
    return _AdapterServer(None, built_in_adapters(), {}).handle


class _AdapterServer:
    def __init__(self, file: Path | None, runners: dict[str, AdapterRunner], locations: dict[str, str]) -> None:
        self._pid = os.getpid()
        self._file = file
        self._runners = runners
        self._locations = locations

    def handle(self, request: tuple[Any, ...]) -> tuple[Exception | None, Any, dict[str, str]]:
        """Answer `(method, domain, *arguments)` with an error or a result, and the libraries loaded so far."""
        try:
            return None, self._call(*request), _library_versions()
        except (InputError, AdapterError) as error:
            return error, None, {}

    def _call(self, method: str, domain: str = "", *arguments: Any) -> Any:
        if method == "list":
            return [(runner.spec, self._locations[domain]) for domain, runner in self._runners.items()]
        if (runner := self._runners.get(domain)) is None:
            raise AdapterError(f"the adapter for {domain} has just been edited away")
        try:
            return getattr(runner, method)(*arguments)
        except InputError:
            raise
        except BaseException as error:
            if os.getpid() != self._pid:
                raise  # A process that the adapter forked is exiting.
            heading = f"{runner.spec.name}.{method} failed"
            log_failure(heading, error)
            location = f"{error_location(self._file, error)}: " if self._file else ""
            raise AdapterError(f"{location}{heading}: {_describe_error(error)}") from None


def _load_file(file: Path, seconds: float) -> tuple[dict[str, AdapterRunner], dict[str, str]]:
    """Return the file's adapters by domain, and the `file:line` of each."""
    with loading(file, seconds, "`run`"):
        module = load(file)
    classes = dict.fromkeys(
        each
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, Adapter) and each.__module__ == module.__name__
        if not each.__name__.startswith("_")
    )
    name = f"{file.parent.name}/{file.name}"
    if not classes:
        problem = "it defines no subclass of Adapter; start its name with _ if it is shared code"
        raise ProcessStartError(f"{name}: {problem}")
    runners: dict[str, AdapterRunner] = {}
    locations: dict[str, str] = {}
    for adapter in classes:
        location = name
        with contextlib.suppress(OSError):
            location = f"{name}:{inspect.getsourcelines(adapter)[1]}"
        try:
            runner = AdapterRunner(adapter)
        except Exception as error:
            raise ProcessStartError(str(AdapterError(f"{location}: {_describe_error(error)}"))) from None
        if other := locations.get(adapter.domain):
            raise ProcessStartError(f"{location}: the domain {adapter.domain} is also that of {other}")
        runners[adapter.domain], locations[adapter.domain] = runner, location
    return runners, locations


def _describe_error(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "it ran out of memory"
    return str(error) if isinstance(error, AdapterError) else describe(error)


def _library_versions() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {"python": platform.python_version(), **{name: str(version) for name, version in loaded.items() if version}}

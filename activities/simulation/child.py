"""Adapters, served inside a child process: the built-in ones, or those of one file."""

import contextlib
import importlib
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
from .built_in import NUMERICS, built_in_adapters
from .runner import AdapterRunner

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_LIBRARIES = ("numpy", "scipy", "pandas", "sympy", "mpmath", "numba", "jax", "torch", "sklearn", "casadi", "control")


def start(file: str, load_seconds: str) -> Callable[[Any], Any]:
    """The handler; with no `file`, of the built-in adapters. A request is `(method, domain, *arguments)`."""
    # Sums then come out the same whatever the number of cores, and a task takes only one.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    if file:
        return _Host(Path(file), *_load(Path(file), float(load_seconds))).answer
    for module in NUMERICS:
        importlib.import_module(f".{module}", __package__)
    return _Host(None, built_in_adapters(), {}).answer


def _load(file: Path, seconds: float) -> tuple[dict[str, AdapterRunner], dict[str, str]]:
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
        raise ProcessStartError(
            f"{name}: it defines no subclass of Adapter; start its name with _ if it is shared code"
        )
    found: dict[str, AdapterRunner] = {}
    places: dict[str, str] = {}
    for adapter in classes:
        place = name
        with contextlib.suppress(OSError):
            place = f"{name}:{inspect.getsourcelines(adapter)[1]}"
        try:
            apparatus = AdapterRunner(adapter)
        except Exception as error:
            raise ProcessStartError(str(AdapterError(f"{place}: {_why(error)}"))) from None
        if adapter.domain in places:
            raise ProcessStartError(f"{place}: the domain {adapter.domain} is also that of {places[adapter.domain]}")
        found[adapter.domain], places[adapter.domain] = apparatus, place
    return found, places


class _Host:
    def __init__(self, file: Path | None, adapters: dict[str, AdapterRunner], places: dict[str, str]) -> None:
        self._pid = os.getpid()
        self._file = file
        self._adapters = adapters
        self._places = places

    def answer(self, request: tuple[Any, ...]) -> tuple[Exception | None, Any, dict[str, str]]:
        """An error or a result, and the libraries loaded so far."""
        try:
            return None, self._serve(*request), _libraries()
        except (InputError, AdapterError) as error:
            return error, None, {}

    def _serve(self, method: str, domain: str = "", *arguments: Any) -> Any:
        if method == "greet":
            return None
        if method == "list":
            return [(each.spec, self._places[domain]) for domain, each in self._adapters.items()]
        if (apparatus := self._adapters.get(domain)) is None:
            raise AdapterError(f"the adapter for {domain} has just been edited away")
        try:
            return getattr(apparatus, method)(*arguments)
        except InputError:
            raise
        except BaseException as error:
            if os.getpid() != self._pid:
                raise  # A process that the adapter forked is ending.
            heading = f"{apparatus.spec.name}.{method} failed"
            log_failure(heading, error)
            place = f"{error_location(self._file, error)}: " if self._file else ""
            raise AdapterError(f"{place}{heading}: {_why(error)}") from None


def _why(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "it ran out of memory"
    return str(error) if isinstance(error, AdapterError) else describe(error)


def _libraries() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {"python": platform.python_version(), **{name: str(version) for name, version in loaded.items() if version}}

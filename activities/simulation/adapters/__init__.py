"""The registry of built-in adapters. To add one, write its package and add one line here.

The client and the worker import each package to validate inputs. So its `__init__` and `model` must not load NumPy or
SciPy, and the adapter's methods import the modules that do.
"""

from functools import cache
from importlib import import_module
from pkgutil import resolve_name, walk_packages

from ..runner import AdapterRunner

_REGISTERED = (
    "cooling:Cooling",
    "arm:Arm",
    "flight:Flight",
)


@cache
def built_in_adapters() -> dict[str, AdapterRunner]:
    """Return the built-in adapters by domain."""
    adapters = (resolve_name(f"{__name__}.{entry}") for entry in _REGISTERED)
    return {adapter.domain: AdapterRunner(adapter) for adapter in adapters}


def import_solvers() -> None:
    """Import every module of every adapter, so that no import counts against a simulation's computing time."""
    for module in walk_packages(__path__, f"{__name__}."):
        import_module(module.name)

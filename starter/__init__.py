"""The Python client, and what tools files and adapters need. What is not exported here is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..activities.simulation.adapter import Adapter
    from ..activities.tools.errors import NoAnswerError
    from ..activities.tools.python.call import current_call
    from ..activities.tools.python.manager import ToolManager
    from .client import Client

__all__ = ["Adapter", "Client", "NoAnswerError", "ToolManager", "current_call"]

_HOMES = {
    "Adapter": "..activities.simulation.adapter",
    "Client": ".client",
    "NoAnswerError": "..activities.tools.errors",
    "ToolManager": "..activities.tools.python.manager",
    "current_call": "..activities.tools.python.call",
}


def __getattr__(name: str) -> object:
    # Lazy, so that neither a tools file nor `chainwright validate` waits for Temporal's client to load.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

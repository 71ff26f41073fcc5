"""The public Python API: the client, the Temporal plugin, and what tools and adapters need. All else is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..activities.simulation.adapter import Adapter
    from ..activities.tools.current_call import Caller, CurrentCall, current_call, set_current_call
    from ..activities.tools.errors import NoAnswerError
    from ..activities.tools.python.manager import ToolManager
    from .client import Client
    from .plugin.calling import (
        ChainBlockedError,
        ChainCancelledError,
        ChainError,
        ChainFailedError,
        ChainOutputError,
        ChainRefusedError,
        run_chain,
    )
    from .plugin.tools import ActivityTool
    from .plugin.worker import ChainwrightPlugin

__all__ = [
    "ActivityTool",
    "Adapter",
    "Caller",
    "ChainBlockedError",
    "ChainCancelledError",
    "ChainError",
    "ChainFailedError",
    "ChainOutputError",
    "ChainRefusedError",
    "ChainwrightPlugin",
    "Client",
    "CurrentCall",
    "NoAnswerError",
    "ToolManager",
    "current_call",
    "run_chain",
    "set_current_call",
]

_MODULES = {
    "ActivityTool": ".plugin.tools",
    "Adapter": "..activities.simulation.adapter",
    "Caller": "..activities.tools.current_call",
    "ChainBlockedError": ".plugin.calling",
    "ChainCancelledError": ".plugin.calling",
    "ChainError": ".plugin.calling",
    "ChainFailedError": ".plugin.calling",
    "ChainOutputError": ".plugin.calling",
    "ChainRefusedError": ".plugin.calling",
    "ChainwrightPlugin": ".plugin.worker",
    "Client": ".client",
    "CurrentCall": "..activities.tools.current_call",
    "NoAnswerError": "..activities.tools.errors",
    "ToolManager": "..activities.tools.python.manager",
    "current_call": "..activities.tools.current_call",
    "run_chain": ".plugin.calling",
    "set_current_call": "..activities.tools.current_call",
}


def __getattr__(name: str) -> object:
    # Names are imported on first use, so that a tools file and `chainwright validate` do not load Temporal.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

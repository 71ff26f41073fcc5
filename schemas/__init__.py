"""The records and errors of the client and of adapters. What is not exported here is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .budget import Budget, Usage
    from .errors import ChainwrightError, Finding, InvalidChainError, RefusedError, RunNotFoundError, UnavailableError
    from .events import EventReceipt, Wait
    from .evidence import Evidence
    from .live import Reset, Token
    from .record import Answer, Ask, Receipt, RunListing, RunRecord, Status, Step
    from .simulation import Check, Experiment, Loop, MeasurementFile, Proposal, Result, Series, Verification
    from .view import RunView, StepView

__all__ = [
    "Answer",
    "Ask",
    "Budget",
    "ChainwrightError",
    "Check",
    "EventReceipt",
    "Evidence",
    "Experiment",
    "Finding",
    "InvalidChainError",
    "Loop",
    "MeasurementFile",
    "Proposal",
    "Receipt",
    "RefusedError",
    "Reset",
    "Result",
    "RunListing",
    "RunNotFoundError",
    "RunRecord",
    "RunView",
    "Series",
    "Status",
    "Step",
    "StepView",
    "Token",
    "UnavailableError",
    "Usage",
    "Verification",
    "Wait",
]


def __getattr__(name: str) -> object:
    # Lazy, because a tool's process needs `limits` and `text` from this package and should not pay for pydantic.
    if name in __all__:
        for module in ("errors", "budget", "events", "simulation", "record", "evidence", "view", "live"):
            if found := getattr(import_module(f".{module}", __name__), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

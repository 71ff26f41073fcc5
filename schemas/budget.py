"""Limits on what a run, with everything that it calls, may consume."""

from typing import Literal

from pydantic import ConfigDict, Field

from .base import Frozen
from .usage import Usage

Limit = Literal["tokens", "cost", "model_calls", "tool_calls"]

MODEL_LIMITS: tuple[Limit, ...] = ("model_calls", "tokens", "cost")
"""Those that stop a model call."""
TOOL_LIMITS: tuple[Limit, ...] = ("tool_calls",)


class Budget(Frozen):
    """A run makes no further call of a kind once a limit on that kind is reached. `None` is no limit."""

    # A misspelt limit would be no limit.
    model_config = ConfigDict(extra="forbid")

    tokens: int | None = Field(default=None, ge=0)
    """Input and output together."""
    cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """US dollars."""
    model_calls: int | None = Field(default=None, ge=0)
    tool_calls: int | None = Field(default=None, ge=0)


def limits_of(budget: Budget) -> dict[Limit, float]:
    return {name: value for name in (*MODEL_LIMITS, *TOOL_LIMITS) if (value := getattr(budget, name)) is not None}


def overlaid(budget: Budget, given: Budget | None) -> Budget:
    return Budget.model_validate(limits_of(budget) | limits_of(given or Budget()))


def left_of(budget: Budget, used: Usage) -> Budget:
    return Budget.model_validate(
        {name: max(round(limit - getattr(used, name), 10), 0) for name, limit in limits_of(budget).items()}
    )


def reached(budget: Budget, used: Usage, among: tuple[Limit, ...]) -> Limit | None:
    limits = limits_of(budget)
    return next((name for name in among if name in limits and getattr(used, name) >= limits[name]), None)


def amount(name: Limit, number: float) -> str:
    """Such as `3 model calls` or `$0.25`."""
    if name == "cost":
        return f"${number:,.6f}".rstrip("0").rstrip(".")
    noun = name.replace("_", " ")
    return f"{number:,.0f} {noun.removesuffix('s') if number == 1 else noun}"


def flag_of(name: Limit) -> str:
    return f"--max-{name.replace('_', '-')}"

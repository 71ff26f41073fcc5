"""What a run and its child workflows have used, and the limits on that."""

from typing import Literal

from pydantic import ConfigDict, Field

from .base import Frozen

Limit = Literal["tokens", "cost", "model_calls", "tool_calls"]

MODEL_LIMITS: tuple[Limit, ...] = ("model_calls", "tokens", "cost")
"""The limits that stop a model call."""
TOOL_LIMITS: tuple[Limit, ...] = ("tool_calls",)


class Usage(Frozen):
    """What a step or a run has used. Token counts are the provider's own, or estimates where it reports none."""

    model_calls: int = 0
    tool_calls: int = 0
    repeated_calls: int = 0
    """Calls that were in flight when their worker died, and were made again. The two counts above leave them out."""
    denied_calls: int = 0
    """Tool calls that a policy, a person or an expiry kept from being made."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    """US dollars, at list prices or those in the settings."""
    unpriced_calls: int = 0
    """Replies of models with no known price, which `cost` leaves out."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        # A step adds several usages, and most are empty.
        if not any(vars(other).values()):
            return self
        return self._combined(other, 1) if any(vars(self).values()) else other

    def __sub__(self, other: "Usage") -> "Usage":
        return self._combined(other, -1)

    def _combined(self, other: "Usage", sign: int) -> "Usage":
        # Rounded, so that a sum of costs does not depend on its order.
        return Usage(**{name: round(mine + sign * getattr(other, name), 10) for name, mine in vars(self).items()})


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


def with_overrides(budget: Budget, given: Budget | None) -> Budget:
    """Return the budget with each limit that `given` sets replaced."""
    return Budget.model_validate(limits_of(budget) | limits_of(given or Budget()))


def remaining(budget: Budget, used: Usage) -> Budget:
    if not (limits := limits_of(budget)):
        return budget
    return Budget.model_validate(
        {name: max(round(limit - getattr(used, name), 10), 0) for name, limit in limits.items()}
    )


def reached_limit(budget: Budget, used: Usage, among: tuple[Limit, ...]) -> Limit | None:
    """Return the first limit in `among` that the usage has reached."""
    limits = limits_of(budget)
    return next((name for name in among if name in limits and getattr(used, name) >= limits[name]), None)


def format_amount(name: Limit, number: float) -> str:
    """Return an amount as text, such as `3 model calls` or `$0.25`."""
    if name == "cost":
        return f"${number:,.6f}".rstrip("0").rstrip(".")
    noun = name.replace("_", " ")
    return f"{number:,.0f} {noun.removesuffix('s') if number == 1 else noun}"


def flag_of(name: Limit) -> str:
    """Return the command-line flag that sets the limit."""
    return f"--max-{name.replace('_', '-')}"

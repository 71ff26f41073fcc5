"""What a step or a run consumed."""

from .base import Frozen


class Usage(Frozen):
    """Token counts are the model provider's own; they are estimated where it reports none."""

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
        return self._combined(other, 1)

    def __sub__(self, other: "Usage") -> "Usage":
        return self._combined(other, -1)

    def _combined(self, other: "Usage", sign: int) -> "Usage":
        # Rounded, so that a sum of costs does not depend on its order.
        return Usage(**{name: round(mine + sign * getattr(other, name), 10) for name, mine in self})

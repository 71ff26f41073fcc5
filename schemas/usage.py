"""What a step or a run consumed."""

from .base import Frozen


class Usage(Frozen):
    """Token counts are the model provider's own; they are 0 where it reports none."""

    model_calls: int = 0
    tool_calls: int = 0
    repeated_calls: int = 0
    """Calls that were in flight when their worker died, and were made again. The two counts above leave them out."""
    denied_calls: int = 0
    """Tool calls that a policy, a person or an expiry kept from being made."""
    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: getattr(self, name) + getattr(other, name) for name in Usage.model_fields})

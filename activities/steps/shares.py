"""Dividing what is left of a budget among callees, so that together they cannot go beyond it."""

from collections.abc import Iterable

from ...schemas.budget import Budget, limits_of
from ...schemas.usage import Usage

# What an item is taken to need until one has shown it. A share that is too small costs a pause, and one that is too
# large costs concurrency.
_ASSUMED = Usage(input_tokens=16_000, cost=0.25, model_calls=1, tool_calls=1)


def shares(left: Budget, reserved: Iterable[Budget], wanted: int, largest: Usage | None) -> list[Budget]:
    """Equal shares of what is not reserved, for as many of `wanted` callees as it is likely to be enough for."""
    free = limits_of(left)
    for share in reserved:
        for name, amount in limits_of(share).items():
            free[name] = max(free.get(name, 0) - amount, 0)
    count = wanted
    for name, amount in free.items():
        if need := getattr(largest or _ASSUMED, name):
            count = min(count, int(amount / need))
    if count <= 0:
        return []
    share = {name: amount / count if name == "cost" else amount // count for name, amount in free.items()}
    return [Budget.model_validate(share)] * count


def second_shares(left: Budget, reserved: Iterable[Budget], wanted: int, largest: Usage | None) -> list[Budget]:
    """For callees that have used up a share. Each is enough for a call of any kind, so none starves again at once."""
    need = Usage(**{name: max(used, getattr(largest or _ASSUMED, name)) for name, used in _ASSUMED})
    return shares(left, reserved, wanted, need)

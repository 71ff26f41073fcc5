"""Random JSON data for property tests that need many examples, where Hypothesis would cost far more than the test."""

import math

NUMBERS = [0, 1, -1, 7, 2**63, -(10**30), 0.0, -0.0, 0.5, 1.0, 1e308, 5e-324]
NOT_FINITE = [math.nan, math.inf, -math.inf]


def random_data(rng, text, key, numbers=(*NUMBERS, *NOT_FINITE), depth=2):
    """Return a scalar, list or dict. `text` and `key` are functions that return a string value and a dict key."""
    kind = rng.choice(["constant", "number", "text", "text", *(["list", "dict"] if depth else [])])
    if kind in ("list", "dict"):
        items = [random_data(rng, text, key, numbers, depth - 1) for _ in range(rng.randint(0, 3))]
        return items if kind == "list" else {key(): item for item in items}
    return text() if kind == "text" else rng.choice(numbers if kind == "number" else [None, True, False])

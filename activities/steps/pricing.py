"""A cost limit holds only for models with a price."""

import json
from collections.abc import Mapping

from ...compiler.pinning import PinError
from ...schemas.pin import ModelChoice
from ...schemas.plan import Plan
from ..models.backends import Backends


def is_priced(backends: Backends, provider: str, model: str) -> bool:
    return backends.cost(provider, model, 1, 1) is not None


def require_prices(backends: Backends, plan: Plan, choices: Mapping[str, ModelChoice]) -> None:
    """Raises `PinError`. Candidates are every model at every provider, so only one pair of each needs a price."""
    for task in plan.tasks:
        if (choice := choices.get(task.id)) is None:
            continue
        models = (*choice.models, *filter(None, [task.model.retry.fallback_model]))
        pairs = [(provider, model) for model in models for provider in choice.providers]
        priced = [pair for pair in pairs if is_priced(backends, *pair)]
        for provider, model in pairs:
            if all(provider != each for each, _ in priced) or all(model != each for _, each in priced):
                name = json.dumps(f"{provider}/{model}", ensure_ascii=False)
                raise PinError(
                    task.id,
                    f"a cost limit cannot hold, since no price is known for {name}; limit tokens instead, or add "
                    f"[prices.{name}] to chainwright.toml, with input and output in US dollars for a million tokens",
                )

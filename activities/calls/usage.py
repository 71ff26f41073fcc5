"""Counts the tokens and cost of model requests, and checks that a cost limit can be enforced."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...compiler.chain.resolve import PinError
from ...runtime.store.live import TextPublisher
from ...schemas.budget import Usage
from ...schemas.plan import Plan
from ...schemas.stored import ModelChoice
from ...schemas.values import Message
from .. import tokens
from ..models.errors import ModelError
from ..models.types import ModelReply, ModelRequest, UsageDetails

if TYPE_CHECKING:
    from ..models.client import ModelClient

_BYTES_PER_TOKEN = 4


@dataclass
class Meter:
    """Sends one request to its candidates, and sums their tokens and cost: as reported, or else as estimated."""

    models: "ModelClient"
    request: ModelRequest
    used: Usage = Usage()  # noqa: RUF009 - immutable
    asked: str = ""
    """The provider and model that the request went to last."""

    async def complete(
        self, provider: str, model: str, live: TextPublisher | None = None, messages: Sequence[Message] = ()
    ) -> ModelReply:
        """Send the request, and give `live` its text. `messages` replace its own, and have their files' content."""
        details, name, answers = UsageDetails(), f"{provider}/{model}", self.models.answers
        self.asked = name
        request = replace(self.request, model=model, messages=messages or self.request.messages)
        on_text = live and live.begin_request(
            lambda text: answers.answer_so_far(name, self.request, text, is_parsed=details.has_reasoning)
        )
        try:
            reply = await self.models.complete(provider, request, on_text, details)
        except (ModelError, TimeoutError, asyncio.CancelledError) as error:
            # A server that refused the request bills nothing. One that stopped responding may have done the work.
            refused = isinstance(error, ModelError) and not error.interrupted
            if details.received_bytes or details.totals.tokens or details.cost or not refused:
                self._add(self._estimated(provider, model, details))
            raise
        answers.learn(name, self.request, reply)
        unreported = details.received_bytes and not reply.usage.tokens
        self._add(self._estimated(provider, model, details) if unreported else reply.usage)
        return reply

    def add_lost(self, provider: str, model: str, times: int) -> None:
        """Count the prompt for each time that the request was in flight when its worker died."""
        for _ in range(times):
            self._add(self._estimated(provider, model, UsageDetails()))

    def _estimated(self, provider: str, model: str, details: UsageDetails) -> Usage:
        sent = details.input_tokens or tokens.count_request(self.request.messages, self.request.tools)
        # A count from the start of a stream that then broke is too low.
        written = max(details.output_tokens, details.received_bytes // _BYTES_PER_TOKEN)
        return self.models.priced_usage(provider, model, replace(details, input_tokens=sent, output_tokens=written))

    def _add(self, usage: Usage) -> None:
        self.used += usage.replace(model_calls=0)


def is_priced(models: "ModelClient", provider: str, model: str) -> bool:
    return models.cost(provider, model, 1, 1) is not None


def require_prices(models: "ModelClient", plan: Plan, choices: Mapping[str, ModelChoice]) -> None:
    """Raise `PinError` unless each model and each provider of every task is in some pair that has a price."""
    for task in plan.tasks:
        if (choice := choices.get(task.id)) is None:
            continue
        names = (*choice.models, *filter(None, [task.model.retry.fallback_model]))
        pairs = [(provider, model) for model in names for provider in choice.providers]
        priced = [pair for pair in pairs if is_priced(models, *pair)]
        for provider, model in pairs:
            if all(provider != each for each, _ in priced) or all(model != each for _, each in priced):
                name = json.dumps(f"{provider}/{model}", ensure_ascii=False)
                raise PinError(
                    task.id,
                    f"a cost limit cannot hold, since no price is known for {name}; limit tokens instead, or add "
                    f"[prices.{name}] to chainwright.toml, with input and output in US dollars for a million tokens",
                )

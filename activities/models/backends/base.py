"""`ModelBackend`: what the model client needs from a way of reaching models."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ....runtime.settings import Settings
from ....schemas.files import Media
from ..types import ModelReply, ModelRequest, OnText, UsageDetails


@dataclass(repr=False)
class ModelBackend(ABC):
    """Answers requests for one provider. A subclass must implement only `complete`.

    The client makes one instance for each provider, possibly just to call `problem`, so making one must be cheap.
    """

    max_concurrency: ClassVar[int | None] = None
    """The limit on concurrent requests when the settings give none."""
    needs_price: ClassVar[bool] = True
    """Whether a cost limit needs a known price. It does not if every reply reports its cost."""
    no_tools_reason: ClassVar[str | None] = None
    """Why the backend cannot call a chain's tools, if it cannot."""

    provider: str
    settings: Settings
    environ: Mapping[str, str]
    root: Path | None
    """The project's folder."""

    @abstractmethod
    async def complete(self, request: ModelRequest, on_text: OnText | None, usage: UsageDetails) -> ModelReply:
        """Return the reply, or raise a `ModelError` that holds no secret. Stop all work when cancelled.

        Pass the reply's text to `on_text`, and record tokens and cost in `usage` as soon as they are known.
        """

    def problem(self) -> str | None:
        """Return why the backend cannot be used and how to fix that, or `None`. This must not send a request."""
        return None

    async def accepted_media(self, model: str) -> Collection[Media]:
        """Return the kinds of file that `complete` can give to this model. A PDF is otherwise sent as its text."""
        return ()

    @property
    def address(self) -> str:
        """The server's base URL, if there is one, by which a list price is looked up."""
        return ""

    @property
    def reports_cost(self) -> bool:
        """Whether `UsageDetails.cost` can be trusted to be a request's whole cost in US dollars."""
        return True

    def span_attributes(self) -> dict[str, Any]:
        return {}

    async def aclose(self) -> None:  # noqa: B027 - most backends hold nothing open
        """Release whatever the backend keeps between requests."""

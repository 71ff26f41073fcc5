"""What every kind of tool provider offers to the worker."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ...schemas.plan import ToolSpec
from ...schemas.values import Value


@dataclass(frozen=True, slots=True)
class ToolListing:
    tools: tuple[ToolSpec, ...]
    unavailable: dict[str, str]
    """The providers whose tools cannot be listed, and why."""

    @classmethod
    def joined(cls, listings: Sequence["ToolListing"]) -> "ToolListing":
        tools = tuple(tool for listing in listings for tool in listing.tools)
        return cls(tools, {name: why for listing in listings for name, why in listing.unavailable.items()})


class ToolSession(Protocol):
    """A provider that is ready to work at once."""

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        """Run a tool, or raise `ToolError`. Cancelling this stops the tool.

        The error is a `NoAnswerError` if the call may have taken effect and no answer says what happened.
        `key` is the call's idempotency key, `policy` its `tools_policies` entry and `run` its run's key in the store.
        """
        ...


@runtime_checkable
class StatefulSession(Protocol):
    """A session whose server may keep state from one call to the next."""

    state_id: str | None
    """Differs once that state is lost. None if the server keeps none for this session."""


class ToolProvider(Protocol):
    """Some providers of one kind."""

    def names(self) -> list[str]: ...

    async def list_tools(self, provider: str) -> ToolListing: ...

    def reserve(self, provider: str) -> AbstractAsyncContextManager[ToolSession]:
        """Wait until the provider can take a call, so that a deadline set inside counts working time alone.

        Raises `ToolError` if it cannot, in which case nothing was called.
        """
        ...

    async def aclose(self) -> None: ...

"""The interface between the engine and a kind of tool provider. `docs/extending.md` shows how to add a kind.

Chains call tools as `provider.tool`. One `ToolProvider` object serves every provider name of its kind: one for all of
the files in `tools/`, one for all of the servers in `mcp.json`, and so on.
"""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ...runtime.project import Project
from ...schemas.plan import ToolSpec
from ...schemas.values import Value
from .current_call import NO_RUN, RunInfo

if TYPE_CHECKING:
    # `chainwright validate` imports this module, and should not wait for the settings library to load.
    from ...runtime.settings import Settings


@dataclass(frozen=True, slots=True)
class ToolListing:
    """The tools of one or more providers."""

    tools: tuple[ToolSpec, ...] = ()
    unavailable: dict[str, str] = field(default_factory=dict)
    """The reason for each provider, or single `provider.tool`, that cannot be used."""


class ToolSession(Protocol):
    """A provider that is ready to take a call immediately."""

    async def call(
        self,
        tool: str,
        value: Any,
        args: Mapping[str, str],
        /,
        *,
        key: str,
        policy: Mapping[str, str],
        run: str = "",
        run_info: RunInfo = NO_RUN,
    ) -> Value:
        """Run a tool on an input value and the task's `args`. Cancelling this must stop the tool.

        `key` is the call's idempotency key, `policy` is the provider's `tools_policies` entry, and `run` is the run's
        key in the store. `run_info` says whom the run serves. Raise `ToolError` on failure, or `NoAnswerError` if the
        call may have taken effect.
        """
        ...


@runtime_checkable
class StatefulSession(Protocol):
    """A session whose server may keep state between calls."""

    state_id: str | None
    """Changes when that state is lost. It is `None` if the server keeps no state for this session."""


class ToolProvider(Protocol):
    """The providers of one kind."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the provider names that this object serves. This is called often, so it must be quick."""

    @abstractmethod
    async def list_tools(self, provider: str, /) -> ToolListing:
        """List one provider's tools. Report a failure in `unavailable` instead of raising."""

    @abstractmethod
    def reserve(self, provider: str, /) -> AbstractAsyncContextManager[ToolSession]:
        """Wait until the provider can take a call, so that start-up does not count towards the call's timeout.

        Raise `ToolError` if it cannot. The engine then knows that nothing was called.
        """

    async def aclose(self) -> None:
        """Release processes and connections when the worker stops."""


@dataclass(frozen=True)
class ProviderContext:
    """What the worker gives to each kind of provider."""

    project: Project
    settings: "Settings | None" = None
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    load_seconds: float = 60
    """The time limit for starting a provider or listing its tools."""


class ProjectToolProvider(ToolProvider):
    """The base class for a kind of provider that a project defines, unlike the built-in ones."""

    defined_in: str
    """The file or folder that defines providers of this kind, for error messages."""

    def __init__(self, context: ProviderContext) -> None:
        self.context = context

    def config_error(self) -> str | None:
        """Return why `defined_in` cannot be read at all, in which case `names` is empty."""
        return None

    async def withdraw(self, _key: str, /) -> str | None:
        """Make sure that the call with this key, which gave no answer, cannot start later. Return what is known of it.

        Only a provider whose calls can outlive their worker needs this.
        """
        return None

"""Tools that answer from a test's script. No file of the project is loaded, and no server started."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...activities.errors import FatalError
from ...activities.kerf import built_in
from ...activities.kerf.tool_chains import Runner, ToolChains
from ...activities.tools.errors import ToolError
from ...activities.tools.provider import Session, ToolListing
from ...activities.tools.toolbox import Toolbox
from ...runtime.project import Project
from ...schemas.formats.chain_test import TOOL_CHAIN, Result
from ...schemas.formats.policy import Policy
from ...schemas.plan import ToolSpec, ToolStep
from ...schemas.values import Value
from .models import OFF_SCRIPT, conversation_view, delay
from .script import CUE, as_text

_UNAVAILABLE = "the test has it fail to start"


class ScriptedToolbox(Toolbox):
    """`real` says which providers the project has. Of those that are built in, it also lists the tools."""

    def __init__(self, project: Project, real: Toolbox) -> None:
        super().__init__(project, sources=())
        self._real = real

    def providers(self) -> list[str]:
        case = CUE.get().script.case
        scripted = {self._provider_of(name) for name in case.tools if name != TOOL_CHAIN} | {*case.unavailable}
        return sorted((scripted - {*self.built_in()}) | {*self._real.providers()})

    def built_in(self) -> list[str]:
        return self._real.built_in()

    def guards(self, provider: str) -> bool:
        return self._real.guards(provider)

    async def list(self, providers: Iterable[str]) -> ToolListing:
        case, wanted = CUE.get().script.case, set(providers)
        unavailable = dict.fromkeys(sorted(wanted & {*case.unavailable}), _UNAVAILABLE)
        wanted -= unavailable.keys()
        ours = wanted & {*self.built_in()}
        tools = [
            ToolSpec(
                provider=provider,
                name=name.removeprefix(f"{provider}."),
                repeatable=name in case.read_only,
                gated=self.guards(provider) and name not in case.read_only,
            )
            for name in sorted(case.tools)
            if name != TOOL_CHAIN and (provider := self._provider_of(name)) in wanted - ours
        ]
        return ToolListing((*tools, *((await self._real.list(ours)).tools if ours else ())), unavailable)

    async def why_missing(self, provider: str, tool: str) -> str | None:
        """A test lists only the tools that it scripts, so any other tool of a known provider may well exist."""
        if provider in CUE.get().script.case.unavailable:
            return f'the tool provider "{provider}" is unavailable: {_UNAVAILABLE}'
        if provider not in (*self.providers(), *self.built_in()):
            return f'no tool provider "{provider}" is in tools/, mcp.json or the settings'
        return None

    @asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[Session]:
        if why := await self.why_missing(provider, ""):
            raise ToolError(why)
        yield _ScriptedSession(self, provider)

    async def deliver(self, entry: Result, call: Mapping[str, Any]) -> Value:
        return Value.of(await _result(entry))

    async def aclose(self) -> None:
        await self._real.aclose()

    def _provider_of(self, name: str) -> str:
        """A provider's name may have dots of its own."""
        known = [each for each in (*self._real.providers(), *self.built_in()) if name.startswith(f"{each}.")]
        return max(known, key=len, default=name.partition(".")[0])


class _ScriptedSession:
    def __init__(self, toolbox: ScriptedToolbox, provider: str) -> None:
        self._toolbox = toolbox
        self._provider = provider

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        call = {"tool": f"{self._provider}.{tool}", "input": given, "args": dict(args), "policy": dict(policy)}
        return await self._toolbox.deliver(await _entry_for(call), call)


class ScriptedToolChains(ToolChains):
    """Steps of built-in tools alone really run, in a `folder` where no tools file can replace them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(Project(folder))

    def is_pure(self, steps: Sequence[ToolStep]) -> bool:
        return super().is_pure(steps) and not (steps and TOOL_CHAIN in CUE.get().script.case.tools)

    @asynccontextmanager
    async def reserve(self) -> AsyncIterator[Runner]:
        yield _ScriptedRunner(self)

    async def run_built_in(self, value: Any, steps: Sequence[ToolStep], key: str) -> Any:
        async with super().reserve() as runner:
            return await runner.run(value, steps, key)


class _ScriptedRunner(Runner):
    def __init__(self, chains: ScriptedToolChains) -> None:
        self._chains = chains

    async def run(self, value: Any, steps: Sequence[ToolStep], key: str, policy: Policy | None = None) -> Any:
        cue = CUE.get()
        named = any(entry.task == cue.task for entry in cue.script.case.tools.get(TOOL_CHAIN, ()))
        if not named and all(step.tool in built_in.TOOLS and step.condition in built_in.CONDITIONS for step in steps):
            return await self._chains.run_built_in(value, steps, key)
        return await _result(await _entry_for({"tool": TOOL_CHAIN, "input": value, "args": {}, "policy": {}}))


async def _entry_for(call: dict[str, Any]) -> Result:
    cue, name = CUE.get(), call["tool"]
    cue.script.tool_calls.append({"task": cue.task, **call, "input": _input_view(call["input"])})
    entries = cue.script.case.tools.get(name, ())
    if not (taken := cue.script.take(("tools", name), entries, cue, f"a call of {name}", as_text(call["input"]))):
        raise FatalError(cue.task, OFF_SCRIPT)
    return taken[1]


def _input_view(given: Any) -> Any:
    """A tool gets a conversation as plain JSON, with ids and times that no test could know."""
    if CUE.get().input_type == "chat_history" and isinstance(given, dict) and "messages" in given:
        with suppress(ValidationError):
            return conversation_view(given)
    return given


async def _result(entry: Result) -> Any:
    await delay(entry)
    if entry.error:
        raise ToolError(entry.error)
    return entry.result

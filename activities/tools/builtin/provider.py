"""The built-in providers. The code of each is imported when a chain first uses it, so that workers start fast."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from ....compiler.policy.evaluate import call_arguments
from ....runtime.processes.child import ProcessStartError
from ....runtime.processes.pool import ProcessPool
from ....runtime.project import Project
from ....runtime.settings import Settings
from ....runtime.store import Store
from ....schemas.formats.policy import BROWSE, FILES, OLD_WEB, SHELL, WEB, canonical_provider
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..errors import ToolError, suggest
from ..provider import ToolListing, ToolSession
from ..python.typed import TypedTool
from .options import ToolOptions, check_spelling

if TYPE_CHECKING:
    from .file_calls import Readings
    from .web import Resolver


@dataclass(frozen=True)
class _Tool:
    spec: ToolSpec
    function: Callable[..., Any]
    """It takes what the call runs under, and then the tool's parameters."""


@dataclass(frozen=True)
class _Call:
    tool: _Tool
    arguments: dict[str, Any]
    fixed: Mapping[str, str]
    keys: dict[str, str]
    run: str

    async def under(self, setting: Any) -> Any:
        return await TypedTool(partial(self.tool.function, setting), None).call(self.arguments, {})


@dataclass(frozen=True)
class _Session:
    provider: str
    tools: Mapping[str, _Tool]
    perform: Callable[[_Call], Awaitable[Any]]

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        if tool not in self.tools:
            raise ToolError(f'{self.provider} has no tool "{tool}"; {suggest(tool, self.tools, "")}')
        check_spelling(policy)
        # A task gives the same args to every tool that it runs, so only the input can have a key too many.
        taken = {*(self.tools[tool].spec.parameters or {})["properties"], *(given if isinstance(given, dict) else ())}
        merged = call_arguments(self.provider, tool, given, args)
        arguments = {name: value for name, value in merged.items() if name in taken}
        return Value.of(await self.perform(_Call(self.tools[tool], arguments, args, dict(policy), run)))


class BuiltInTools:
    def __init__(
        self,
        project: Project,
        settings: Settings | None = None,
        environ: Mapping[str, str] | None = None,
        store: Store | None = None,
        *,
        resolver: "Resolver | None" = None,
    ) -> None:
        """`resolver` replaces DNS."""
        self._project, self._settings, self._store, self._resolver = project, settings, store, resolver
        self._environ = {} if environ is None else environ
        self._pool: ProcessPool | None = None

    def names(self) -> list[str]:
        return [FILES, SHELL, BROWSE, WEB, OLD_WEB]

    async def list_tools(self, provider: str) -> ToolListing:
        tools = await asyncio.to_thread(_tools_of, provider)
        return ToolListing(tuple(tools[name].spec for name in sorted(tools)), {})

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        tools = await asyncio.to_thread(_tools_of, provider)
        async with contextlib.AsyncExitStack() as stack:
            if provider in (FILES, BROWSE):
                yield _Session(provider, tools, await self._files(stack))
            else:
                yield _Session(provider, tools, self._shell if provider == SHELL else self._web)

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.aclose()

    async def _files(self, stack: contextlib.AsyncExitStack) -> Callable[[_Call], Awaitable[Any]]:
        from .file_calls import call_file_tool, file_pool
        from .file_host import Request

        self._pool = self._pool or file_pool(self._project, self._settings, self._environ, self._store)
        try:
            child = await stack.enter_async_context(self._pool.reserve())
        except ProcessStartError as error:
            raise ToolError(f"the file tools cannot start: {error}") from None

        async def perform(call: _Call) -> Any:
            request = Request(call.tool.function, call.arguments, call.keys, absolute_paths="path" in call.fixed)
            return await call_file_tool(child, request, self._readings, call.run)

        return perform

    async def _shell(self, call: _Call) -> Any:
        from .shell import Shell

        return await call.under(Shell(self._project.root, self._environ, ToolOptions(call.keys), call.fixed))

    async def _web(self, call: _Call) -> Any:
        from .web import Web, resolve

        method = call.tool.spec.name.removeprefix("web_").upper()
        return await call.under(Web(self._environ, self._resolver or resolve, method, ToolOptions(call.keys)))

    @cached_property
    def _readings(self) -> "Readings":
        from .file_calls import Readings

        return Readings(self._store)


@cache
def _tools_of(provider: str) -> dict[str, _Tool]:
    def tool(function: Callable[..., Any], *, reads: bool, name: str | None = None, description: str = "") -> _Tool:
        typed = TypedTool(partial(function, None), name)
        description = " ".join((description or typed.description).split())
        fields = {"description": description, "parameters": typed.parameters, "repeatable": reads, "gated": not reads}
        return _Tool(ToolSpec(provider=provider, name=typed.name, closed=True, **fields), function)

    if provider == SHELL:
        from .shell import local_shell

        tools = [tool(local_shell, reads=False)]
    elif canonical_provider(provider) == WEB:
        from .web import METHODS, READS, description_of, fetch, send, tool_name

        tools = [
            tool(
                fetch if each in READS else send,
                reads=each in READS,
                name=tool_name(each),
                description=description_of(each),
            )
            for each in METHODS
        ]
    else:
        from .file_host import CHANGES, TOOLS

        tools = [tool(function, reads=function not in CHANGES) for function in TOOLS[provider]]
    return {each.spec.name: each for each in tools}

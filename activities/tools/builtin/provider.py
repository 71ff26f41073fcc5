"""The tool providers that need no configuration: files, browsing, the shell and the web."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ....compiler.policy.evaluate import call_arguments
from ....runtime.processes.child import ProcessStartError
from ....runtime.processes.pool import PooledProcess, ProcessPool
from ....runtime.project import Project
from ....runtime.settings import Settings
from ....runtime.store import Store
from ....schemas.formats.policy import BROWSE, FILES, OLD_WEB, SHELL, WEB, canonical_provider
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..errors import ToolError, suggest
from ..provider import ToolListing, ToolSession
from ..python.typed import TypedTool
from . import web
from .file_child import TOOLS, WRITING_TOOLS, FileRequest
from .file_process import ReadTracker, call_file_tool, create_file_pool
from .options import ToolOptions, check_option_names
from .shell import ShellContext, local_shell


@dataclass(frozen=True)
class _BuiltInTool:
    spec: ToolSpec
    function: Callable[..., Any]
    """Takes a context object, and then the tool's parameters."""


@dataclass(frozen=True)
class _BuiltInCall:
    """One call of a built-in tool."""

    tool: _BuiltInTool
    arguments: dict[str, Any]
    fixed_args: Mapping[str, str]
    """The task's `tools.args`. The chain's author wrote these, so they are trusted more than a model's."""
    options: dict[str, str]
    run: str

    async def run_with(self, ctx: Any) -> Any:
        """Validate the arguments and call the tool in this process."""
        return await TypedTool(partial(self.tool.function, ctx), None).call(self.arguments, {})


@dataclass(frozen=True)
class _BuiltInSession:
    """The `ToolSession` of one built-in provider."""

    provider: str
    tools: Mapping[str, _BuiltInTool]
    execute: Callable[[_BuiltInCall], Awaitable[Any]]

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        if tool not in self.tools:
            raise ToolError(f'{self.provider} has no tool "{tool}"; {suggest(tool, self.tools, "")}')
        check_option_names(policy)
        # A task passes the same `args` to every tool that it runs, so drop those that this tool does not take.
        # An unknown key in the input is kept, and reported as an error.
        parameters = (self.tools[tool].spec.parameters or {})["properties"]
        accepted = {*parameters, *(given if isinstance(given, dict) else ())}
        merged = call_arguments(self.provider, tool, given, args)
        arguments = {name: value for name, value in merged.items() if name in accepted}
        return Value.of(await self.execute(_BuiltInCall(self.tools[tool], arguments, args, dict(policy), run)))


class BuiltInTools:
    """The `ToolProvider` for all built-in tools."""

    def __init__(
        self,
        project: Project,
        settings: Settings | None = None,
        environ: Mapping[str, str] | None = None,
        store: Store | None = None,
        *,
        resolver: web.Resolver = web.resolve,
    ) -> None:
        """Set up the providers. `resolver` replaces DNS look-ups, for tests."""
        self._project, self._settings, self._store, self._resolver = project, settings, store, resolver
        self._environ = {} if environ is None else environ
        self._read_tracker = ReadTracker(store)
        self._pool: ProcessPool | None = None

    def names(self) -> list[str]:
        return [FILES, SHELL, BROWSE, WEB, OLD_WEB]

    async def list_tools(self, provider: str) -> ToolListing:
        tools = await asyncio.to_thread(_load_tools, provider)
        return ToolListing(tuple(tools[name].spec for name in sorted(tools)), {})

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        tools = await asyncio.to_thread(_load_tools, provider)
        async with contextlib.AsyncExitStack() as stack:
            if provider in (FILES, BROWSE):
                child = await self._reserve_file_process(stack)
                yield _BuiltInSession(provider, tools, partial(self._call_file_tool, child))
            else:
                yield _BuiltInSession(provider, tools, self._call_shell if provider == SHELL else self._call_web)

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.aclose()

    async def _reserve_file_process(self, stack: contextlib.AsyncExitStack) -> PooledProcess:
        """Reserve a child process until `stack` closes."""
        self._pool = self._pool or create_file_pool(self._project, self._settings, self._environ, self._store)
        try:
            return await stack.enter_async_context(self._pool.reserve())
        except ProcessStartError as error:
            raise ToolError(f"the file tools cannot start: {error}") from None

    async def _call_file_tool(self, child: PooledProcess, call: _BuiltInCall) -> Any:
        absolute_paths = "path" in call.fixed_args
        request = FileRequest(call.tool.function, call.arguments, call.options, absolute_paths)
        return await call_file_tool(child, request, self._read_tracker, call.run)

    async def _call_shell(self, call: _BuiltInCall) -> Any:
        ctx = ShellContext(self._project.root, self._environ, ToolOptions(call.options), call.fixed_args)
        return await call.run_with(ctx)

    async def _call_web(self, call: _BuiltInCall) -> Any:
        method = call.tool.spec.name.removeprefix("web_").upper()
        return await call.run_with(web.WebContext(self._environ, self._resolver, method, ToolOptions(call.options)))


@cache
def _load_tools(provider: str) -> dict[str, _BuiltInTool]:
    """Return a provider's tools by name. Building their schemas is slow, so it waits until a chain uses them."""
    if provider == SHELL:
        tools = [_describe(provider, local_shell, read_only=False)]
    elif canonical_provider(provider) == WEB:
        tools = []
        for method in web.METHODS:
            read_only = method in web.READ_METHODS
            function = web.fetch if read_only else web.send
            tools.append(_describe(provider, function, read_only, web.tool_name(method), web.tool_description(method)))
    else:
        tools = [_describe(provider, function, function not in WRITING_TOOLS) for function in TOOLS[provider]]
    return {tool.spec.name: tool for tool in tools}


def _describe(
    provider: str, function: Callable[..., Any], read_only: bool, name: str | None = None, description: str = ""
) -> _BuiltInTool:
    """Make a tool from a function. One that only reads can be repeated, and any other needs approval by default."""
    typed = TypedTool(partial(function, None), name)
    spec = ToolSpec(
        provider=provider,
        name=typed.name,
        description=" ".join((description or typed.description).split()),
        parameters=typed.parameters,
        closed=True,
        repeatable=read_only,
        gated=not read_only,
    )
    return _BuiltInTool(spec, function)

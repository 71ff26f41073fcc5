"""The tool providers that need no configuration: files, browsing, the shell and the web."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ....compiler.policy.evaluate import call_arguments
from ....runtime.processes.child import ProcessStartError
from ....runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ....runtime.project import Project
from ....runtime.secrets import mask_data
from ....runtime.settings import Settings
from ....runtime.store import Store, StoreUnavailableError
from ....runtime.variables import UnsetVariableError, expand_variables
from ....schemas import limits
from ....schemas.files import ReturnedFile
from ....schemas.formats.policy import BROWSE, FILES, OLD_WEB, SHELL, WEB, canonical_provider
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ...once import stable_id
from ..errors import NoAnswerError, ToolError, suggest
from ..provider import ToolListing, ToolSession
from ..python.typed import TypedTool
from . import file_child, web
from .file_child import TOOLS, WRITING_TOOLS, FileReply, FileRequest
from .files import FileRead
from .options import ToolOptions, check_option_names
from .protected_paths import expand_home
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
        self, tool: str, given: Any, args: Mapping[str, str], /, *, policy: Mapping[str, str], run: str = "", **_: Any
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
        result = await self.execute(_BuiltInCall(self.tools[tool], arguments, args, dict(policy), run))
        return Value.of(result.reference, [result]) if isinstance(result, ReturnedFile) else Value.of(result)


class _ReadTracker:
    """Remembers which file versions each run has read.

    Reads are kept in the store, so that they count on any worker and after a restart.
    """

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._in_memory: set[tuple[str, FileRead]] = set()

    async def add(self, run: str, read: FileRead) -> None:
        if not (self._store and run):
            self._in_memory.add((run, read))
            return
        async with self._store.claim(run, _claim_name(read)) as claim:
            if await claim.result() is None:
                await claim.finish(b"")

    async def has(self, run: str, read: FileRead) -> bool:
        if not (self._store and run):
            return (run, read) in self._in_memory
        async with self._store.claim(run, _claim_name(read)) as claim:
            return await claim.result() is not None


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
        self._read_tracker = _ReadTracker(store)
        self._pool: ProcessPool | None = None

    def names(self) -> list[str]:
        return [FILES, SHELL, BROWSE, WEB, OLD_WEB]

    async def list_tools(self, provider: str) -> ToolListing:
        tools = await asyncio.to_thread(_load_tools, provider)
        return ToolListing(tuple(tools[name].spec for name in sorted(tools)), {})

    @asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        tools = await asyncio.to_thread(_load_tools, provider)
        async with AsyncExitStack() as stack:
            if provider in (FILES, BROWSE):
                child = await self._reserve_file_process(stack)
                yield _BuiltInSession(provider, tools, partial(self._call_file_tool, child))
            else:
                yield _BuiltInSession(provider, tools, self._call_shell if provider == SHELL else self._call_web)

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.aclose()

    async def _reserve_file_process(self, stack: AsyncExitStack) -> PooledProcess:
        """Reserve a child process until `stack` closes."""
        self._pool = self._pool or _create_file_pool(self._project, self._settings, self._environ, self._store)
        try:
            return await stack.enter_async_context(self._pool.reserve())
        except ProcessStartError as error:
            raise ToolError(f"the file tools cannot start: {error}") from None

    async def _call_file_tool(self, child: PooledProcess, call: _BuiltInCall) -> Any:
        """Run a file tool in `child`, and record the reads that it makes."""
        absolute_paths = "path" in call.fixed_args
        request = FileRequest(call.tool.function, call.arguments, call.options, absolute_paths)
        reply = await _send_request(child, request)
        if reply.required:
            # Only the child knows the file's hash, so the first try of a change tells us which read to look up.
            candidates = {reply.required, reply.required._replace(whole=True)}
            known = frozenset([read for read in candidates if await self._read_tracker.has(call.run, read)])
            if reply.required in known:
                reply = await _send_request(child, request._replace(earlier_reads=known))
        if reply.error is not None:
            raise ToolError(reply.error)
        # A masked result is not a whole read, or the model would write *** back in place of the secret.
        masked = isinstance(reply.result, str) and mask_data(reply.result) != reply.result
        # The file may have changed, so the result must not be lost. At worst the model has to read the file again.
        with suppress(StoreUnavailableError):
            for read in reply.new_reads:
                if not (masked and read.whole):
                    await self._read_tracker.add(call.run, read)
        return reply.result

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
        read_only=read_only,
        gated=not read_only,
    )
    return _BuiltInTool(spec, function)


def _create_file_pool(
    project: Project, settings: Settings | None, environ: Mapping[str, str], store: Store | None
) -> ProcessPool:
    """Return a pool of file tool processes that protect this project's store and configured files."""
    root = project.root.absolute()
    configured = [str(settings.temporal_binary)] if settings and settings.temporal_binary else []
    for service in settings.openapi.values() if settings else ():
        with suppress(UnsetVariableError):
            # Leave out URLs. They may hold credentials, and anyone can see a process's arguments.
            configured += [spec] if "://" not in (spec := expand_variables(service.spec, environ)) else []
    return ProcessPool(
        f"{file_child.__name__}:serve",
        str(root),
        str(store.folder.absolute()) if store and store.folder else "",
        *(str(root / expand_home(name)) for name in configured),
        memory_limit=limits.FILE_TOOL_MEMORY_BYTES,
    )


async def _send_request(child: PooledProcess, request: FileRequest) -> FileReply:
    try:
        return await child.request(request)
    except ProcessDiedError as error:
        error_type = NoAnswerError if request.tool in WRITING_TOOLS else ToolError
        raise error_type(f"{request.tool.__name__} crashed: {error}") from None


def _claim_name(read: FileRead) -> str:
    return f"read-{stable_id(*read)}"

"""The API that a tools file uses: the `manager` passed to its `register` function.

Every tool process imports this module. Pydantic and asyncio are slow to load, so they are imported only when needed.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ....runtime.json_data import to_jsonable
from ....runtime.processes.child import ProcessStartError
from ..errors import ToolError, suggest
from . import kerf_builtins
from .loader import load, loading

if TYPE_CHECKING:
    import asyncio

LOAD_SECONDS = 60

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class RegisteredTool:
    """A tool's function, with the details that go into its `ToolSpec`."""

    fn: Callable[[Any, dict[str, str]], Any]
    description: str
    parameters: dict[str, Any] | None
    idempotent: bool
    read_only: bool = False
    closed: bool = False


class ToolCollector:
    """Keeps the tools that a `ToolManager` accepts, and sets the rules for loading them. kerf has its own subclass.

    This is apart from the manager because tools files see every public member of that.
    """

    def __init__(self) -> None:
        self.tools: dict[str, RegisteredTool] = {}

    def add(self, name: str, tool: RegisteredTool) -> None:
        if name in self.tools:
            self.report_replaced("tool", name)
        self.tools[name] = tool

    def load_file(self, file: Path, manager: "ToolManager") -> None:
        register_file(file, manager, LOAD_SECONDS)

    def report_skipped(self, reason: str) -> None:
        print(f"warning: skipped {reason}", file=sys.stderr)

    def report_replaced(self, kind: str, name: str) -> None:
        print(f'{caller_location()}: warning: {kind} "{name}" replaces an earlier one of that name', file=sys.stderr)

    def check_signature(self, name: str, fn: Callable[..., Any]) -> None:
        """Raise `ValueError` if the function cannot be called as `fn(input, args)`."""
        try:
            # A decorator may take different arguments from the function that it wraps.
            signature = inspect.signature(fn, follow_wrapped=False)
        except ValueError:
            return  # Some built-in functions have no signature.
        try:
            signature.bind(None, None)
        except TypeError:
            raise wrong_signature(name, signature) from None


class ToolManager:
    """Registers the tools and conditions of one file (for a chain) or of all files (for a kerf workflow).

    `tools` and `conditions` hold everything that `run_tool_chain` can name, including kerf's built-in ones. The public
    members are those of kerf's manager, and `tool`.
    """

    def __init__(self, tools: ToolCollector | None = None, /) -> None:
        self._collector = tools or ToolCollector()
        self.tools: dict[str, Callable[[Any, Any], Any]] = dict(kerf_builtins.TOOLS)
        self.conditions: dict[str, Callable[[dict[str, Any]], Any]] = dict(kerf_builtins.CONDITIONS)

    def register_tool(
        self,
        name: str,
        fn: Callable[[Any, Any], Any],
        *,
        description: str = "",
        parameters: Mapping[str, Any] | None = None,
        idempotent: bool = False,
        read_only: bool = False,
    ) -> None:
        """Register `fn(input, args)`, sync or async, as a tool.

        `parameters` is the JSON Schema that a model sees. With `idempotent=True` the engine may repeat a call whose
        outcome it does not know. `read_only=True` implies that, and also lets an evaluation call the tool.
        """
        if not isinstance(name, str) or not name.strip():
            raise ValueError('a tool needs a name as text, as in register_tool("lookup", lookup)')
        if not callable(fn):
            raise ValueError(f'tool "{name}" needs a function, not {type(fn).__name__}')
        self._collector.check_signature(name, fn)
        if not isinstance(description, str | None):
            raise ValueError(f'the description of tool "{name}" must be text')
        if not isinstance(parameters, Mapping | None):
            raise ValueError(f'the parameters of tool "{name}" must be a JSON Schema, as a dict')
        for option, value in {"idempotent": idempotent, "read_only": read_only}.items():
            if not isinstance(value, bool):
                raise ValueError(f'{option} of tool "{name}" must be True or False')
        name = to_jsonable(name)
        tool = RegisteredTool(
            fn, to_jsonable(description or ""), to_jsonable(parameters), idempotent or read_only, read_only
        )
        self._collector.add(name, tool)
        self.tools[name] = fn

    def register_condition(self, name: str, fn: Callable[[dict[str, Any]], Any]) -> None:
        """Register `fn(context)`, sync or async, as the `condition` of a step in a kerf workflow."""
        if not isinstance(name, str) or not callable(fn):
            raise ValueError('a condition needs a name and a function, as in register_condition("is_long", is_long)')
        if name in self.conditions:
            self._collector.report_replaced("condition", name)
        self.conditions[name] = fn

    @overload
    def tool(
        self, fn: _Function, name: str | None = None, idempotent: bool = False, *, read_only: bool = False
    ) -> _Function: ...

    @overload
    def tool(
        self, *, name: str | None = None, idempotent: bool = False, read_only: bool = False
    ) -> Callable[[_Function], _Function]: ...

    def tool(
        self,
        fn: Callable[..., Any] | None = None,
        name: str | None = None,
        idempotent: bool = False,
        *,
        read_only: bool = False,
    ) -> Any:
        """Register a function with typed parameters as a tool. This also works as a decorator.

        The docstring becomes the description, and the signature becomes the schema that validates the arguments.
        """
        if fn is None:
            return lambda fn: self.tool(fn, name, idempotent, read_only=read_only)
        if not callable(fn):
            raise ValueError('manager.tool takes a function; give a name as in manager.tool(name="lookup")')
        from .typed import TypedTool

        typed = TypedTool(fn, name)
        self.register_tool(
            typed.name,
            typed.call,
            description=typed.description,
            parameters=typed.parameters,
            idempotent=idempotent,
            read_only=read_only,
        )
        tools, key = self._collector.tools, to_jsonable(typed.name)
        tools[key] = replace(tools[key], closed=not typed.takes_any)
        return fn

    def run_tool_chain(
        self, input_data: Any, chain: Iterable[Mapping[str, Any]], context: dict[str, Any] | None = None
    ) -> Any:
        """Pass a value through steps, each a dict with `tool`, and optionally `condition` and `params`."""
        value, context = input_data, context or {}
        for step in chain:
            tool = _look_up("tool", step["tool"], self.tools)
            condition = _look_up("condition", step.get("condition", "always_true"), self.conditions)
            if wait_for_result(condition(context)):
                value = context["last_output"] = wait_for_result(tool(value, step.get("params", {})))
        return value

    def load_project_tools(self, tools_dir: str | os.PathLike[str]) -> None:
        """Register the tools of every file in a folder. A file that fails to load is reported and skipped."""
        folder = Path(tools_dir).absolute()
        for file in sorted(filter(os.path.isfile, folder.glob("[!_.]*.py"))):
            try:
                self._collector.load_file(file, self)
            except ProcessStartError as error:
                self._collector.report_skipped(str(error))


def register_file(file: Path, manager: ToolManager, seconds: float) -> None:
    """Import a tools file and call its `register`. Raises `ProcessStartError`, naming the file and the line."""
    with loading(file, seconds, "a tool"):
        register = getattr(load(file), "register", None)
        if not callable(register):
            raise ToolError("it has no register function; add `def register(manager):` and register its tools")
        wait_for_result(register(manager))


def caller_location() -> str:
    """Return the file and line of the project's code that is calling the manager."""
    tools_package = str(Path(__file__).parents[1])
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    return next((f"{file}:{line}" for file, line in frames if not file.startswith(tools_package)), __file__)


def wrong_signature(name: str, signature: inspect.Signature) -> ValueError:
    """Return the error for a plain tool that cannot be called as `fn(input, args)`."""
    return ValueError(
        f'the function of tool "{name}" must take two parameters, (input, args), '
        f"not ({', '.join(signature.parameters)}); for named parameters, register it with manager.tool"
    )


def _look_up(kind: str, name: str, known: Mapping[str, _Function]) -> _Function:
    if name not in known:
        raise ValueError(f'no {kind} "{name}" is registered; {suggest(str(name), known, "register it in tools/")}')
    return known[name]


# The loop lasts as long as the process, because clients and pools created in one call stay bound to it.
_loop: "asyncio.AbstractEventLoop | None" = None


def wait_for_result(result: Any) -> Any:
    """Run an awaitable or an async generator to completion, and return any other value unchanged."""
    global _loop
    if inspect.isasyncgen(result):
        result = _collect(result)
    if not inspect.isawaitable(result):
        return result
    import asyncio

    if _loop is None or _loop.is_closed():
        _loop = asyncio.new_event_loop()
    if _loop.is_running():
        # An async tool is calling another through `manager.run_tool_chain`, and blocks the loop while it waits.
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, _await(result)).result()
    asyncio.set_event_loop(_loop)
    return _loop.run_until_complete(result)


async def _collect(items: Any) -> list[Any]:
    return [item async for item in items]


async def _await(result: Any) -> Any:
    return await result

"""The `manager` that a tools file's `register` function receives."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, overload

from ....runtime.json_data import to_jsonable
from ....runtime.processes.child import ProcessStartError
from ..errors import ToolError, suggest
from ..kerf import builtin_tools
from .call import wait_for_result
from .loader import load, loading

LOAD_SECONDS = 60

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class RegisteredTool:
    fn: Callable[[Any, dict[str, str]], Any]
    description: str
    parameters: dict[str, Any] | None
    idempotent: bool
    closed: bool = False


class ToolManager:
    """Collects tools and conditions: of one file for a chain, and of all the files for a kerf workflow.

    `tools` and `conditions` are what `run_tool_chain` can name, kerf's built-in ones included.
    """

    def __init__(self, tools: dict[str, RegisteredTool] | None = None, /) -> None:
        self._tools = {} if tools is None else tools
        self.tools: dict[str, Callable[[Any, Any], Any]] = dict(builtin_tools.TOOLS)
        self.conditions: dict[str, Callable[[dict[str, Any]], Any]] = dict(builtin_tools.CONDITIONS)

    def register_tool(
        self,
        name: str,
        fn: Callable[[Any, Any], Any],
        *,
        description: str = "",
        parameters: Mapping[str, Any] | None = None,
        idempotent: bool = False,
    ) -> None:
        """Offer `fn(input, args)`, sync or async, as a tool.

        `parameters` is the JSON Schema that a model sees. With `idempotent=True` the engine may repeat a call whose
        outcome it does not know.
        """
        if not isinstance(name, str) or not name.strip():
            raise ValueError('a tool needs a name as text, as in register_tool("lookup", lookup)')
        if not callable(fn):
            raise ValueError(f'tool "{name}" needs a function, not {type(fn).__name__}')
        self._check_signature(name, fn)
        if not isinstance(description, str | None):
            raise ValueError(f'the description of tool "{name}" must be text')
        if not isinstance(parameters, Mapping | None):
            raise ValueError(f'the parameters of tool "{name}" must be a JSON Schema, as a dict')
        if not isinstance(idempotent, bool):
            raise ValueError(f'idempotent of tool "{name}" must be True or False')
        name = to_jsonable(name)
        if name in self._tools:
            self._note_replaced("tool", name)
        self.tools[name] = fn
        self._tools[name] = RegisteredTool(fn, to_jsonable(description or ""), to_jsonable(parameters), idempotent)

    def register_condition(self, name: str, fn: Callable[[dict[str, Any]], Any]) -> None:
        """Offer `fn(context)`, sync or async, as the `condition` of a step in a kerf workflow."""
        if not isinstance(name, str) or not callable(fn):
            raise ValueError('a condition needs a name and a function, as in register_condition("is_long", is_long)')
        if name in self.conditions:
            self._note_replaced("condition", name)
        self.conditions[name] = fn

    @overload
    def tool(self, fn: _Function, name: str | None = None, idempotent: bool = False) -> _Function: ...

    @overload
    def tool(self, *, name: str | None = None, idempotent: bool = False) -> Callable[[_Function], _Function]: ...

    def tool(self, fn: Callable[..., Any] | None = None, name: str | None = None, idempotent: bool = False) -> Any:
        """Offer a function with typed parameters as a tool; also a decorator.

        Its docstring is the description, and its signature gives the schema that arguments are checked against.
        """
        if fn is None:
            return lambda fn: self.tool(fn, name, idempotent)
        if not callable(fn):
            raise ValueError('manager.tool takes a function; give a name as in manager.tool(name="lookup")')
        from .typed import TypedTool

        typed = TypedTool(fn, name)
        self.register_tool(
            typed.name, typed.call, description=typed.description, parameters=typed.parameters, idempotent=idempotent
        )
        key = to_jsonable(typed.name)
        self._tools[key] = replace(self._tools[key], closed=not typed.takes_any)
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
        """Register what each tools file in a folder offers. One that fails to load is reported and skipped."""
        folder = Path(tools_dir).absolute()
        for name in sorted(file.name for file in folder.glob("[!_.]*.py") if file.is_file()):
            try:
                self._load_file(folder / name)
            except ProcessStartError as error:
                self._note_skipped(str(error))

    def _load_file(self, file: Path) -> None:
        register_file(file, self, LOAD_SECONDS)

    def _note_skipped(self, why: str) -> None:
        print(f"warning: skipped {why}", file=sys.stderr)

    def _note_replaced(self, kind: str, name: str) -> None:
        print(f'{caller_location()}: warning: {kind} "{name}" replaces an earlier one of that name', file=sys.stderr)

    def _check_signature(self, name: str, fn: Callable[..., Any]) -> None:
        try:
            # A decorator may well take other arguments than the function it wraps.
            signature = inspect.signature(fn, follow_wrapped=False)
        except ValueError:
            return  # Some built-in functions do not tell.
        try:
            signature.bind(None, None)
        except TypeError:
            raise wrong_signature(name, signature) from None


def register_file(file: Path, manager: ToolManager, seconds: float) -> None:
    """Raises `ChildStartError`, with the file and the line."""
    with loading(file, seconds, "a tool"):
        register = getattr(load(file), "register", None)
        if not callable(register):
            raise ToolError("it has no register function; add `def register(manager):` and register its tools")
        wait_for_result(register(manager))


def caller_location() -> str:
    """The file and line of the project's code that is calling the manager."""
    frame, ours = sys._getframe(), str(Path(__file__).parents[2])
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def wrong_signature(name: str, signature: inspect.Signature) -> ValueError:
    return ValueError(
        f'the function of tool "{name}" must take two parameters, (input, args), '
        f"not ({', '.join(signature.parameters)}); for named parameters, register it with manager.tool"
    )


def _look_up(kind: str, name: str, known: Mapping[str, _Function]) -> _Function:
    if name not in known:
        raise ValueError(f'no {kind} "{name}" is registered; {suggest(str(name), known, "register it in tools/")}')
    return known[name]

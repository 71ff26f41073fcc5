"""The `manager` that a tools file's `register` function receives."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from ...runtime.plain_json import plain

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class RegisteredTool:
    fn: Callable[[Any, dict[str, str]], Any]
    description: str
    parameters: dict[str, Any] | None
    idempotent: bool


class ToolManager:
    """Collects the tools of one file."""

    def __init__(self, tools: dict[str, RegisteredTool] | None = None, /) -> None:
        self._tools = {} if tools is None else tools

    def register_tool(
        self,
        name: str,
        fn: Callable[[Any, dict[str, str]], Any],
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
        _check_function(name, fn)
        if not isinstance(description, str | None):
            raise ValueError(f'the description of tool "{name}" must be text')
        if not isinstance(parameters, Mapping | None):
            raise ValueError(f'the parameters of tool "{name}" must be a JSON Schema, as a dict')
        if not isinstance(idempotent, bool):
            raise ValueError(f'idempotent of tool "{name}" must be True or False')
        name = plain(name)
        if name in self._tools:
            caller = inspect.stack(0)
            place = next(frame for frame in caller if frame.filename != __file__)
            print(
                f'{place.filename}:{place.lineno}: warning: tool "{name}" replaces an earlier one of that name',
                file=sys.stderr,
            )
        self._tools[name] = RegisteredTool(fn, plain(description or ""), plain(parameters), idempotent)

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
        return fn


def _check_function(name: str, fn: Any) -> None:
    if not callable(fn):
        raise ValueError(f'tool "{name}" needs a function, not {type(fn).__name__}')
    try:
        # A decorator may well take other arguments than the function it wraps.
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:
        return  # Some built-in functions do not tell.
    try:
        signature.bind(None, None)
    except TypeError:
        raise ValueError(
            f'the function of tool "{name}" must take two parameters, (input, args), '
            f"not ({', '.join(signature.parameters)}); for named parameters, register it with manager.tool"
        ) from None

"""The typed form of a tool: a function's signature as a schema, and as the check of its arguments."""

import functools
import inspect
import json
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ..arguments import coerce_arguments
from ..errors import ToolError, suggest

_PROBLEMS_SHOWN = 5
_VALUE_CHARS = 60
_DATA_KEYWORDS = ("default", "const", "enum", "examples")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs")


class TypedTool:
    def __init__(self, fn: Callable[..., Any], name: str | None) -> None:
        declared = _declaration(fn)
        self.name: str = getattr(declared, "__name__", "") if name is None else name
        if not self.name or self.name == "<lambda>":
            raise ValueError('this function has no name; give one, as in manager.tool(fn, name="lookup")')
        self.description = inspect.getdoc(declared) or ""
        self._fn = fn
        parameters = [p for p in inspect.signature(fn).parameters.values() if p.kind != Parameter.VAR_POSITIONAL]
        self._named = [p.name for p in parameters if p.kind != Parameter.VAR_KEYWORD]
        self._positional = [p.name for p in parameters if p.kind == Parameter.POSITIONAL_ONLY]
        self.takes_any = len(self._named) < len(parameters)
        try:
            self._adapter = _adapter(parameters, _namespace(declared))
            self.parameters: dict[str, Any] = _without_titles(self._adapter.json_schema())
        except PydanticUserError as error:
            reason = error.message.splitlines()[0].partition(". ")[0]
            raise ValueError(f'a parameter of tool "{self.name}" has a type that JSON cannot give: {reason}') from None

    def call(self, given: Any, args: dict[str, str]) -> Any:
        arguments = self._validate(self._gather(given, args))
        return self._fn(*[arguments.pop(name) for name in self._positional], **arguments)

    def _gather(self, given: Any, args: dict[str, str]) -> dict[str, Any]:
        # A task gives the same args to every tool that it runs, so some are meant for others.
        mine = {name: value for name, value in args.items() if self.takes_any or name in self._named}
        if isinstance(given, dict):
            return given | mine
        free = next((name for name in self._named if name not in mine), None)
        return mine if given is None or free is None else {free: given} | mine

    def _validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._adapter.validate_python(coerce_arguments(arguments, self.parameters))
        except ValidationError as error:
            problems = [self._explain(problem) for problem in error.errors()[:_PROBLEMS_SHOWN]]
            if (more := error.error_count() - len(problems)) > 0:
                problems.append(f"and {more} more")
            raise ToolError(f"invalid arguments: {'; '.join(problems)}") from None

    def _explain(self, problem: Any) -> str:
        place = ".".join(map(str, problem["loc"]))[:_VALUE_CHARS]
        if problem["type"].startswith("missing"):
            return f"{place} is required"
        if problem["type"] == "unexpected_keyword_argument":
            return f"{place} is not a parameter ({suggest(place, self._named, 'the tool has none')})"
        value = json.dumps(problem["input"], ensure_ascii=False, default=str)
        # A value is shown whole or not at all: part of a secret would escape masking.
        return f"{place}: {problem['msg']}" + (f" (got {value})" if len(value) <= _VALUE_CHARS else "")


def _declaration(fn: Any) -> Any:
    """The function that holds the name, the docstring and the annotations."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def _namespace(declared: Any) -> dict[str, Any]:
    """Where the names in annotations that were written as text are looked up."""
    return getattr(inspect.unwrap(declared), "__globals__", None) or vars(inspect.getmodule(declared) or typing)


def _adapter(parameters: list[Parameter], namespace: dict[str, Any]) -> TypeAdapter[Any]:
    """Validates arguments without calling the tool, whose own `ValidationError` is no fault of the caller."""

    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    by_name = [p if p.kind == Parameter.VAR_KEYWORD else p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters]
    collect.__signature__ = inspect.Signature(by_name)  # pyright: ignore[reportFunctionMemberAccess]
    collect.__annotations__ = {p.name: Any if p.annotation is p.empty else p.annotation for p in by_name}
    collect.__annotations__ = typing.get_type_hints(collect, namespace, include_extras=True)
    return TypeAdapter(collect)  # pyright: ignore[reportArgumentType]


def _without_titles(schema: Any) -> Any:
    """Pydantic's titles only repeat the names, and a model pays for every token."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    compact: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS:
            compact[keyword] = {name: _without_titles(member) for name, member in value.items()}
        elif keyword != "title":
            compact[keyword] = value if keyword in _DATA_KEYWORDS else _without_titles(value)
    return compact

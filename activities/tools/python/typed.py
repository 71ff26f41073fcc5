"""Typed tools: a function's signature provides the JSON Schema and validates the arguments."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ..arguments import coerce_arguments
from ..errors import ToolError, suggest

_MAX_ERRORS_SHOWN = 5
_VALUE_CHARS = 60
_DATA_KEYWORDS = ("default", "const", "enum", "examples")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs")


class TypedTool:
    """Wraps a function with typed parameters so that it can be called as `call(input, args)`."""

    def __init__(self, fn: Callable[..., Any], name: str | None) -> None:
        function = _unwrap_partial(fn)
        self.name: str = getattr(function, "__name__", "") if name is None else name
        if not self.name or self.name == "<lambda>":
            raise ValueError('this function has no name; give one, as in manager.tool(fn, name="lookup")')
        self.description = inspect.getdoc(function) or ""
        self._fn = fn
        parameters = [p for p in inspect.signature(fn).parameters.values() if p.kind != Parameter.VAR_POSITIONAL]
        self._named = [p.name for p in parameters if p.kind != Parameter.VAR_KEYWORD]
        self._positional = [p.name for p in parameters if p.kind == Parameter.POSITIONAL_ONLY]
        self.takes_any = len(self._named) < len(parameters)
        try:
            self._validator = _argument_validator(parameters, _annotation_namespace(function))
            self.parameters: dict[str, Any] = _without_titles(self._validator.json_schema())
        except PydanticUserError as error:
            reason = error.message.splitlines()[0].partition(". ")[0]
            raise ValueError(f'a parameter of tool "{self.name}" has a type that JSON cannot give: {reason}') from None

    def call(self, value: Any, args: dict[str, str]) -> Any:
        arguments = self.arguments(value, args)
        return self._fn(*[arguments.pop(name) for name in self._positional], **arguments)

    def arguments(self, value: Any, args: Mapping[str, str]) -> dict[str, Any]:
        """Return the validated arguments in the signature's order, with their defaults, or raise `ToolError`."""
        return self._validate(self._merge(value, args))

    def _merge(self, value: Any, args: Mapping[str, str]) -> dict[str, Any]:
        # A task passes the same `args` to every tool that it runs, so skip those meant for other tools.
        from_task = {name: text for name, text in args.items() if self.takes_any or name in self._named}
        if isinstance(value, dict):
            return value | from_task
        free = next((name for name in self._named if name not in from_task), None)
        return from_task if value is None or free is None else {free: value} | from_task

    def _validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._validator.validate_python(coerce_arguments(arguments, self.parameters))
        except ValidationError as error:
            problems = [self._explain(problem) for problem in error.errors()[:_MAX_ERRORS_SHOWN]]
            if (more := error.error_count() - len(problems)) > 0:
                problems.append(f"and {more} more")
            raise ToolError(f"invalid arguments: {'; '.join(problems)}") from None

    def _explain(self, problem: Any) -> str:
        location = ".".join(map(str, problem["loc"]))[:_VALUE_CHARS]
        if problem["type"].startswith("missing"):
            return f"{location} is required"
        if problem["type"] == "unexpected_keyword_argument":
            return f"{location} is not a parameter ({suggest(location, self._named, 'the tool has none')})"
        value = json.dumps(problem["input"], ensure_ascii=False, default=str)
        # Show a value whole or not at all, because a truncated secret would escape masking.
        return f"{location}: {problem['msg']}" + (f" (got {value})" if len(value) <= _VALUE_CHARS else "")


def _unwrap_partial(fn: Any) -> Any:
    """Return the underlying function, which has the name, the docstring and the annotations."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def _annotation_namespace(function: Any) -> dict[str, Any]:
    """Return the namespace in which string annotations are evaluated."""
    return getattr(inspect.unwrap(function), "__globals__", None) or vars(inspect.getmodule(function) or typing)


def _argument_validator(parameters: list[Parameter], namespace: dict[str, Any]) -> TypeAdapter[Any]:
    """Build a validator that does not call the tool, whose own `ValidationError` must not be blamed on the caller."""

    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    by_name = [p if p.kind == Parameter.VAR_KEYWORD else p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters]
    collect.__signature__ = inspect.Signature(by_name)  # pyright: ignore[reportFunctionMemberAccess]
    collect.__annotations__ = {p.name: Any if p.annotation is p.empty else p.annotation for p in by_name}
    collect.__annotations__ = typing.get_type_hints(collect, namespace, include_extras=True)
    return TypeAdapter(collect)  # pyright: ignore[reportArgumentType]


def _without_titles(schema: Any) -> Any:
    """Remove Pydantic's titles from a schema. They only repeat the names, and cost tokens."""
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

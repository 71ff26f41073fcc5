"""Calling a function or a method: Go's rules for arguments, and one kind of error."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gotime.go import Time

from . import (
    builtin_functions,
    collection_functions,
    number_functions,
    other_functions,
    regex_functions,
    text_functions,
    time_functions,
)
from .errors import CallError, TemplateError
from .model import Duration, Missing, NilMap, Version, as_integer, describe, exact, is_number, nearest_float
from .rendering import check_bytes, check_time, for_data
from .signatures import SIGNATURES, Signature
from .syntax import nodes

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **builtin_functions.FUNCTIONS,
    **collection_functions.FUNCTIONS,
    **number_functions.FUNCTIONS,
    **other_functions.FUNCTIONS,
    **regex_functions.FUNCTIONS,
    **text_functions.FUNCTIONS,
    **time_functions.FUNCTIONS,
}
_METHODS = {**time_functions.METHODS, **other_functions.METHODS}

# In a data template these may be given a missing value; they test for one or stand in for it.
_TAKE_MISSING = {"default", "coalesce", "ternary", "empty", "all", "any", "not", "kindIs", "kindOf", "typeIs", "typeOf"}
_TAKE_MISSING |= {"hasKey"}

_CLASSES = {"string": str, "int": int, "float": float, "bool": bool, "time": Time, "duration": Duration}
_CLASSES |= {"version": Version}
_CONVERTERS = {"string": "toString", "int": "int", "float": "float64"}


class Argument(NamedTuple):
    value: Any
    term: nodes.TermNode | None
    """None for a piped value."""


def require_present(value: Any) -> Any:
    """A data template refuses a missing value."""
    if type(value) is Missing and value.name and for_data():
        raise TemplateError(f"{value.name} is missing; check the name, or give a fallback with default")
    return value


def call(name: str, arguments: list[Argument]) -> Any:
    # A `must` function differs only where the plain one hides its errors.
    function = FUNCTIONS.get(name) or FUNCTIONS[name[4].lower() + name[5:]]
    return _invoke(name, function, _values(name, SIGNATURES[name], arguments))


def has_method(value: Any, name: str) -> bool:
    return name in _METHODS.get(type(value), ())


def call_method(value: Any, name: str, arguments: list[Argument]) -> Any:
    parameters, method = _METHODS[type(value)][name]
    return _invoke(name, method, [value, *_values(name, Signature.parse(parameters), arguments)])


def _invoke(name: str, function: Callable[..., Any], values: list[Any]) -> Any:
    check_time()
    try:
        result = function(*values)
    except CallError as error:
        raise TemplateError(f"{name}: {error}") from None
    except (TemplateError, RecursionError, MemoryError):
        raise
    except Exception as error:
        # The libraries behind some functions raise anything, in words meant for programmers.
        raise TemplateError(f"{name} cannot work with these arguments") from error
    if type(result) is str:
        check_bytes(len(result))
    return result


def _values(name: str, signature: Signature, arguments: list[Argument]) -> list[Any]:
    required, rest = signature
    if len(arguments) < len(required) or (len(arguments) > len(required) and not rest):
        wanted = f"{'at least ' if rest else ''}{len(required)} argument{'' if len(required) == 1 else 's'}"
        raise TemplateError(f"{name} takes {wanted}, but got {len(arguments)}")
    values = []
    for index, argument in enumerate(arguments):
        kind = required[index] if index < len(required) else rest or ""
        value = argument.value
        if type(value) is Missing:
            if name not in _TAKE_MISSING:
                require_present(value)
            value = value if for_data() and name in _TAKE_MISSING else None
        if kind != "any" and type(value) is not _CLASSES.get(kind):
            value = _converted(argument, kind, f"argument {index + 1} of {name}")
        values.append(value)
    return values


def _converted(argument: Argument, kind: str, place: str) -> Any:
    value = argument.value
    if (kind == "list" and isinstance(value, list)) or (kind == "dict" and type(value) in (dict, NilMap)):
        return value
    if kind == "dict" and (type(value) is Missing or isinstance(argument.term, nodes.NilNode)):
        return NilMap()
    # A number written in the template has no type until it is used, so `3.0` is a fine int.
    if is_number(value) and (for_data() or isinstance(argument.term, nodes.NumberNode | nodes.CharacterNode)):
        if kind == "float":
            return nearest_float(value)
        if kind in ("int", "duration") and value % 1 == 0 and -(2**63) <= exact(value) < 2**63:
            return _CLASSES[kind](as_integer(value))
    subject = f"{value.name} is missing" if type(value) is Missing and value.name else f"it is {describe(value)}"
    advice = f"; convert it with {_CONVERTERS[kind]}" if kind in _CONVERTERS and is_number(value) else ""
    raise TemplateError(f"{place} must be {'an' if kind == 'int' else 'a'} {kind}, but {subject}{advice}")

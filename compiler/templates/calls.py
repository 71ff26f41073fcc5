"""Calling a function or a method: Go's rules for arguments, and one kind of error."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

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
from .model import BigNumber, Duration, Missing, NilMap, Version, as_integer, describe, exact, is_number, nearest_float
from .records import conversation_in, text_of
from .rendering import allows_missing, check_bytes, check_time, for_data, strict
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

# In a strict template these may be given a missing value; they test for one or stand in for it.
_TAKE_MISSING = {"default", "coalesce", "ternary", "empty", "all", "any", "not", "kindIs", "kindOf", "typeIs", "typeOf"}
_TAKE_MISSING |= {"hasKey"}
# In a task's text so may these, as in Go. None of them can print it.
_TAKE_MISSING_IN_TEXT = {"eq", "ne", "deepEqual", "has", "mustHas", "typeIsLike", "get", "pluck"}
_TAKE_MISSING_IN_TEXT |= {"merge", "mergeOverwrite", "mustMerge", "mustMergeOverwrite"}

_CLASSES = {"string": str, "int": int, "float": float, "bool": bool, "time": Time, "duration": Duration}
_CLASSES |= {"list": list, "dict": dict, "version": Version}
_CONVERTERS = {"string": "toString", "int": "int", "float": "float64"}


Terms = Sequence[nodes.TermNode | None]
"""The arguments as written. None stands for the piped value."""


def require_present(value: Any) -> Any:
    """A strict template refuses a missing value."""
    if type(value) is Missing and value.name and not allows_missing():
        raise TemplateError(f"{value.name} is missing; check the name, or give a fallback with default")
    return value


def bind_function(name: str, terms: Terms) -> Callable[[list[Any]], Any]:
    # A `must` function differs only where the plain one hides its errors.
    function = FUNCTIONS.get(name) or FUNCTIONS[name[4].lower() + name[5:]]
    return _bind(name, function, SIGNATURES[name], terms)


def has_method(value: Any, name: str) -> bool:
    return name in _METHODS.get(type(value), ())


def call_method(value: Any, name: str, terms: Terms, values: list[Any]) -> Any:
    parameters, method = _METHODS[type(value)][name]
    return _bind(name, partial(method, value), Signature.parse(parameters), terms)(values)


def _bind(name: str, function: Callable[..., Any], signature: Signature, terms: Terms) -> Callable[[list[Any]], Any]:
    required, rest = signature
    count_fits = len(terms) == len(required) or (len(terms) > len(required) and rest)
    kinds = [*required, *[rest or ""] * (len(terms) - len(required))]
    typed = [(index, _CLASSES[kind]) for index, kind in enumerate(kinds) if kind in _CLASSES]

    def invoke(values: list[Any]) -> Any:
        if not count_fits:
            wanted = f"{'at least ' if rest else ''}{len(required)} argument{'' if len(required) == 1 else 's'}"
            raise TemplateError(f"{name} takes {wanted}, but got {len(terms)}")
        for index, expected in typed:
            if type(values[index]) is not expected:
                values[index] = _converted(name, index, values[index], kinds[index], terms[index])
        if Missing in map(type, values):
            values = [_absent(name, value) if type(value) is Missing else value for value in values]
        return _run(name, function, values)

    return invoke


def _run(name: str, function: Callable[..., Any], values: list[Any]) -> Any:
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


def _absent(name: str, value: Missing) -> Missing | None:
    """What a function gets for a missing value."""
    if name in _TAKE_MISSING:
        return value if strict() else None
    _require_argument(name, value)
    return None


def _require_argument(name: str, value: Any) -> None:
    if name not in _TAKE_MISSING and (for_data() or name not in _TAKE_MISSING_IN_TEXT):
        require_present(value)


def _converted(name: str, index: int, value: Any, kind: str, term: nodes.TermNode | None) -> Any:
    _require_argument(name, value)
    if kind == "string" and (conversation := conversation_in(value)):
        return text_of(conversation)
    if kind == "float" and type(value) is BigNumber:
        return value
    if (kind == "list" and isinstance(value, list)) or (kind == "dict" and type(value) is NilMap):
        return value
    if kind == "dict" and (type(value) is Missing or isinstance(term, nodes.NilNode)):
        return NilMap()
    # A number written in the template has no type until it is used, so `3.0` is a fine int.
    if is_number(value) and (strict() or isinstance(term, nodes.NumberNode | nodes.CharacterNode)):
        if kind == "float":
            return nearest_float(value)
        if kind in ("int", "duration") and value % 1 == 0 and -(2**63) <= exact(value) < 2**63:
            return _CLASSES[kind](as_integer(value))
    article = "an" if kind == "int" else "a"
    subject = f"{value.name} is missing" if type(value) is Missing and value.name else f"it is {describe(value)}"
    advice = f"; convert it with {_CONVERTERS[kind]}" if kind in _CONVERTERS and is_number(value) else ""
    raise TemplateError(f"argument {index + 1} of {name} must be {article} {kind}, but {subject}{advice}")

"""Calls template functions and methods: checks and converts their arguments, and normalises their errors.

To add a function, put it in the `FUNCTIONS` table of a module here, and list its parameter types in `analysis`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gotime.go import Time

from ..analysis import SIGNATURES, FunctionSignature
from ..context import allows_missing, check_bytes, check_time, is_data_template, is_strict
from ..conversion import as_conversation, last_reply_text
from ..errors import FunctionError, TemplateError
from ..parser import LiteralNode, Term
from ..values import (
    BigNumber,
    Duration,
    Missing,
    NilMap,
    SemVer,
    as_integer,
    describe,
    exact_value,
    is_number,
    nearest_float,
)
from . import builtins, collections, dates, gotpl_adapter, numbers, regex, strings

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **builtins.FUNCTIONS,
    **collections.FUNCTIONS,
    **numbers.FUNCTIONS,
    **gotpl_adapter.FUNCTIONS,
    **regex.FUNCTIONS,
    **strings.FUNCTIONS,
    **dates.FUNCTIONS,
}
_METHODS = {**dates.METHODS, **gotpl_adapter.METHODS}

# These functions test for a missing value or replace it, so even a strict template may pass them one.
_ACCEPT_MISSING = {
    "default",
    "coalesce",
    "ternary",
    "empty",
    "all",
    "any",
    "not",
    "kindIs",
    "kindOf",
    "typeIs",
    "typeOf",
}
_ACCEPT_MISSING |= {"hasKey"}
# A strict text template may also pass one to these, as in Go, because none of them can print it.
_ACCEPT_MISSING_IN_TEXT = {"eq", "ne", "deepEqual", "has", "mustHas", "typeIsLike", "get", "pluck"}
_ACCEPT_MISSING_IN_TEXT |= {"merge", "mergeOverwrite", "mustMerge", "mustMergeOverwrite"}

_CLASSES = {"string": str, "int": int, "float": float, "bool": bool, "time": Time, "duration": Duration}
_CLASSES |= {"list": list, "dict": dict, "version": SemVer}
_CONVERTERS = {"string": "toString", "int": "int", "float": "float64"}


ArgumentTerms = Sequence[Term | None]
"""A call's arguments as written in the template. None stands for the piped value."""


def require_present(value: Any) -> Any:
    """Return the value, or raise if it is missing and the template does not allow that here."""
    if type(value) is Missing and value.name and not allows_missing():
        raise TemplateError(f"{value.name} is missing; check the name, or give a fallback with default")
    return value


def bind_function(name: str, terms: ArgumentTerms) -> Callable[[list[Any]], Any]:
    """Return a callable that applies the named function to the evaluated arguments of one call."""
    # `mustFoo` has its own entry only if `foo` hides its errors. Otherwise they are the same function.
    function = FUNCTIONS.get(name) or FUNCTIONS[name[4].lower() + name[5:]]
    return _bind(name, function, SIGNATURES[name], terms)


def has_method(value: Any, name: str) -> bool:
    return name in _METHODS.get(type(value), ())


def call_method(value: Any, name: str, terms: ArgumentTerms, values: list[Any]) -> Any:
    """Call a method of a time, duration or version with the evaluated arguments in `values`."""
    parameters, method = _METHODS[type(value)][name]
    return _bind(name, partial(method, value), FunctionSignature.parse(parameters), terms)(values)


def _bind(
    name: str, function: Callable[..., Any], signature: FunctionSignature, terms: ArgumentTerms
) -> Callable[[list[Any]], Any]:
    required, variadic = signature
    count_fits = len(terms) == len(required) or (len(terms) > len(required) and variadic)
    kinds = [*required, *[variadic or ""] * (len(terms) - len(required))]
    typed = [(index, _CLASSES[kind]) for index, kind in enumerate(kinds) if kind in _CLASSES]

    def invoke(values: list[Any]) -> Any:
        if not count_fits:
            wanted = f"{'at least ' if variadic else ''}{len(required)} argument{'' if len(required) == 1 else 's'}"
            raise TemplateError(f"{name} takes {wanted}, but got {len(terms)}")
        for index, expected in typed:
            if type(values[index]) is not expected:
                values[index] = _convert_argument(name, index, values[index], kinds[index], terms[index])
        if Missing in map(type, values):
            values = [_missing_argument(name, value) if type(value) is Missing else value for value in values]
        return _call(name, function, values)

    return invoke


def _call(name: str, function: Callable[..., Any], values: list[Any]) -> Any:
    check_time()
    try:
        result = function(*values)
    except FunctionError as error:
        raise TemplateError(f"{name}: {error}") from None
    except (TemplateError, RecursionError, MemoryError):
        raise
    except Exception as error:
        # The libraries behind some functions raise arbitrary exceptions, whose messages would not help an author.
        raise TemplateError(f"{name} cannot work with these arguments") from error
    if type(result) is str:
        check_bytes(len(result))
    return result


def _missing_argument(name: str, value: Missing) -> Missing | None:
    """Return what the function receives in place of a missing value, or raise if it may not have one."""
    if name in _ACCEPT_MISSING:
        return value if is_strict() else None
    _check_missing_argument(name, value)
    return None


def _check_missing_argument(name: str, value: Any) -> None:
    if name not in _ACCEPT_MISSING and (is_data_template() or name not in _ACCEPT_MISSING_IN_TEXT):
        require_present(value)


def _convert_argument(name: str, index: int, value: Any, kind: str, term: Term | None) -> Any:
    """Convert an argument to the parameter type `kind`, or raise if Go's rules do not allow it."""
    _check_missing_argument(name, value)
    if kind == "string" and (conversation := as_conversation(value)):
        return last_reply_text(conversation)
    if kind == "float" and type(value) is BigNumber:
        return value
    if (kind == "list" and isinstance(value, list)) or (kind == "dict" and type(value) is NilMap):
        return value
    if kind == "dict" and (type(value) is Missing or (isinstance(term, LiteralNode) and value is None)):
        return NilMap()
    # As in Go, a number literal has no type until it is used, so `3.0` is a valid int.
    if is_number(value) and (is_strict() or isinstance(term, LiteralNode)):
        if kind == "float":
            return nearest_float(value)
        if kind in ("int", "duration") and value % 1 == 0 and -(2**63) <= exact_value(value) < 2**63:
            return _CLASSES[kind](as_integer(value))
    article = "an" if kind == "int" else "a"
    subject = f"{value.name} is missing" if type(value) is Missing and value.name else f"it is {describe(value)}"
    advice = f"; convert it with {_CONVERTERS[kind]}" if kind in _CONVERTERS and is_number(value) else ""
    raise TemplateError(f"argument {index + 1} of {name} must be {article} {kind}, but {subject}{advice}")

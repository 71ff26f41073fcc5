"""Sprig's functions for lists and dicts."""

from collections.abc import Callable
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from ..context import check_items, check_time, is_strict
from ..errors import FunctionError
from ..values import GoSlice, Missing, NilMap, StringMap, check_size, describe, equality_key, is_true, type_of
from .numbers import to_int
from .strings import to_string


def _equality_keys(items: Any) -> list[Any]:
    check_size(items)
    return [equality_key(item) for item in items]


def _concat(*lists: list[Any]) -> list[Any]:
    check_items(sum(map(len, lists)))
    return list(chain(*lists)) or GoSlice(nil=True)


def _uniq(items: list[Any]) -> list[Any]:
    first: dict[Any, Any] = {}
    for key, item in zip(_equality_keys(items), items, strict=True):
        first.setdefault(key, item)
    return list(first.values())


def _without(items: list[Any], *unwanted: Any) -> list[Any]:
    keys = set(_equality_keys(unwanted))
    return [item for key, item in zip(_equality_keys(items), items, strict=True) if key not in keys]


def _has(wanted: Any, items: Any) -> bool:
    if items is not None and not isinstance(items, list):
        raise FunctionError(f"the last argument must be a list, but it is {describe(items)}")
    if type(wanted) is str:
        return wanted in (items or ())
    return _equality_keys([wanted])[0] in _equality_keys(items or ())


def _slice(items: list[Any], *bounds: Any) -> list[Any] | None:
    if not items:
        return items if is_strict() else None
    start = to_int(bounds[0]) if bounds else 0
    end = to_int(bounds[1]) if len(bounds) > 1 else len(items)
    if not 0 <= start <= end <= len(items):
        raise FunctionError(f"{start} to {end} is out of range, as the length is {len(items)}")
    return GoSlice(items[start:end], type_of(items))


def _end_item(name: str, index: int, items: list[Any]) -> Any:
    """Return the first or last item. That of an empty list is missing."""
    if items:
        return items[index]
    return Missing(f"the {name} item of an empty list") if is_strict() else None


def _chunk(size: int, items: list[Any]) -> GoSlice:
    if size < 1:
        raise FunctionError("the size must be at least 1")
    return GoSlice((items[start : start + size] for start in range(0, len(items), size)), "[][]interface {}")


def _dict(*values: Any) -> dict[str, Any]:
    return dict(zip_longest(map(to_string, values[::2]), values[1::2], fillvalue=""))


def _set(target: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    if isinstance(target, NilMap):
        raise FunctionError("the dict is missing")
    target[key] = value
    return target


def _unset(target: dict[str, Any], key: str) -> dict[str, Any]:
    target.pop(key, None)
    return target


def _dig(*arguments: Any) -> Any:
    """Follow keys into nested dicts. The arguments are the keys, a default and the dict."""
    if len(arguments) < 3:
        raise FunctionError("give one or more keys, a default and a dict")
    *keys, default, value = arguments
    if not all(isinstance(key, str) for key in keys):
        raise FunctionError("the keys must be strings")
    for key in keys:
        if type(value) not in (dict, NilMap):
            raise FunctionError(f'cannot look for "{key}" in {describe(value)}')
        if key not in value:
            return default
        value = value[key]
    return value


def _merge(target: dict[str, Any], *sources: dict[str, Any], overwrite: bool) -> dict[str, Any]:
    for source in sources:
        if isinstance(target, NilMap) and not isinstance(source, NilMap):
            target = {}
        _merge_into(target, source, overwrite)
    return target


def _merge_into(target: dict[str, Any], source: dict[str, Any], overwrite: bool) -> None:
    check_time()
    for key, new in list(source.items()):
        old = target.get(key)
        if isinstance(new, dict) and isinstance(old, dict):
            _merge_into(old, new, overwrite)
        # Sprig treats an empty value as absent, and never lets a dict replace a value that is present.
        if (not is_true(old) and (new is not None or overwrite)) or (overwrite and not isinstance(new, dict)):
            target[key] = new


def _deep_copy(value: Any) -> Any:
    if value is None:
        raise FunctionError("cannot copy a missing value or null")
    check_size(value)
    return _copy(value)


def _copy(value: Any) -> Any:
    match value:
        case GoSlice():
            return GoSlice(map(_copy, value), value.go_type, nil=value.nil)
        case list():
            return [_copy(item) for item in value]
        case StringMap() | NilMap():
            return type(value)(value)
        case dict():
            return {key: _copy(item) for key, item in value.items()}
    return value


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: list(items),
    "first": partial(_end_item, "first", 0),
    "last": partial(_end_item, "last", -1),
    "rest": lambda items: items[1:] if items else GoSlice(nil=True),
    "initial": lambda items: items[:-1] if items else GoSlice(nil=True),
    "append": lambda items, item: [*items, item],
    "push": lambda items, item: [*items, item],
    "prepend": lambda items, item: [item, *items],
    "concat": _concat,
    "reverse": lambda items: items[::-1],
    "uniq": _uniq,
    "without": _without,
    "has": _has,
    "compact": lambda items: [item for item in items if is_true(item)],
    "slice": _slice,
    "chunk": _chunk,
    "dict": _dict,
    "get": lambda source, key: source.get(key, ""),
    "hasKey": lambda source, key: key in source,
    # Go's order is random. Sorting makes a step render the same text every time.
    "keys": lambda *sources: GoSlice(chain(*map(sorted, sources)), "[]string"),
    "values": lambda source: [source[key] for key in sorted(source)],
    "pick": lambda source, *keys: {key: source[key] for key in keys if key in source},
    "omit": lambda source, *keys: {key: item for key, item in source.items() if key not in keys},
    "pluck": lambda key, *sources: [source[key] for source in sources if key in source],
    "dig": _dig,
    "deepCopy": _deep_copy,
    "set": _set,
    "unset": _unset,
    "merge": partial(_merge, overwrite=False),
    "mergeOverwrite": partial(_merge, overwrite=True),
}

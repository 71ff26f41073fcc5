"""Sprig's arithmetic, in which floats are added and multiplied as the decimals they print as.

Sprig reads what is no number as 0, drops fractions and wraps at 64 bits. A strict template is exact, or fails.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import reduce
from typing import Any

from .errors import CallError
from .model import BigNumber, Duration, Int64, Slice, describe, exact, json_number, nearest_float
from .printing import quote, show
from .rendering import allows_missing, check_items, refuse_if_strict, strict

_MIN, _MAX = -(2**63), 2**63 - 1
_LARGEST = 10**308
_DECIMAL = re.compile(r"[+-]?(?:[0-9]{1,300}(?:\.[0-9]{0,300})?|\.[0-9]{1,300})(?:[eE][+-]?[0-9]{1,3})?")
_INTEGER = re.compile(r"([+-]?)(0[xX](?:_?[0-9a-fA-F])+|0[bB](?:_?[01])+|0[oO]?(?:_?[0-7])+|0|[1-9](?:_?[0-9])*)")
_FLOAT = re.compile(r"[+-]?(?:(?:D\.?|(?:D)?\.D)(?:e[+-]?D)?|inf|infinity)|nan".replace("D", "[0-9]+(?:_[0-9]+)*"))
_HEX_FLOAT = re.compile(r"[+-]?0x(?:[0-9a-f]+\.?|[0-9a-f]*\.[0-9a-f]+)p[+-]?[0-9]{1,3}")


def wrapped(number: int) -> Int64:
    return Int64(_bounded(number) if strict() else (number - _MIN) % 2**64 + _MIN)


def _bounded(number: int) -> int:
    if abs(number) > _LARGEST:
        raise CallError("the number is too large")
    return number


def _exactly(value: Any) -> int | Fraction:
    """Read a number for a strict template. Text is decimal, whatever zeros it begins with."""
    if isinstance(value, int | BigNumber):
        return int(exact(value))
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else Fraction(repr(value))
    if isinstance(value, str):
        if _DECIMAL.fullmatch(value.strip()):
            return Fraction(value.strip())
        with suppress(ValueError):
            return int(value, 0)
    if value is None and allows_missing():
        return 0
    shown = quote(value[:100]) if isinstance(value, str) else show(value) if type(value) is float else describe(value)
    raise CallError(f"{shown} is not a number")


def _from_exact(number: int | Fraction) -> float:
    """The nearest float, except that a whole number keeps its digits in a strict template."""
    if strict() and number.denominator == 1 and abs(number) <= _LARGEST:
        return json_number(int(number))
    try:
        return float(number)
    except OverflowError:
        refuse_if_strict("the number is too large")
        return math.inf if number > 0 else -math.inf


def to_whole(value: Any) -> int:
    """Read an argument of integer arithmetic, which in a strict template may not lose a fraction."""
    if strict() and _exactly(value).denominator != 1:
        raise CallError(f"{show(value)[:100]} is not a whole number; use addf, mulf and the like, or cut it with int")
    return to_int(value)


def _terms(values: tuple[Any, ...]) -> list[Any]:
    """What `get` gives for an absent key adds nothing to a sum, as in `add1 (get $counts $key)`."""
    return [value for value in values if value != ""]


def to_int(value: Any) -> int:
    if strict():
        return _bounded(int(_exactly(value)))
    if isinstance(value, BigNumber):
        return value.exact
    if isinstance(value, str):
        found = _INTEGER.fullmatch(re.sub(r"\.0+\Z", "", value)) if len(value) < 1000 else None
        if not found:
            return 0
        number = int(found[0], 8 if re.match("0[0-7_]", found[2]) else 0)
        return number if _MIN <= number <= _MAX else 0
    if isinstance(value, float):
        return int(value) if _MIN <= value <= _MAX else _MIN
    return int(value) if isinstance(value, int) and not isinstance(value, Duration) else 0


def to_float(value: Any) -> float:
    if isinstance(value, float):
        return value
    if strict():
        return _from_exact(_exactly(value))
    if not isinstance(value, str):
        return nearest_float(value) if isinstance(value, int) and not isinstance(value, Duration) else 0.0
    text = value.lower()
    if _HEX_FLOAT.fullmatch(text):
        return float.fromhex(text)
    if len(text) > 1000 or not _FLOAT.fullmatch(text):
        return 0.0
    return 0.0 if math.isinf(float(text)) and "inf" not in text else float(text)


def parse_int(text: str, base: int = 10) -> int | None:
    """Digits with an optional sign, clamped to 64 bits."""
    found = re.fullmatch(f"([+-]?)0*([0-{base - 1}]+?)" if len(text) < 1000 else "(?!)", text)
    return max(_MIN, min(_MAX, int(found[1] + found[2], base))) if found else None


def _octal(value: Any) -> Int64:
    number = parse_int(show(value), 8)
    if number is not None and _MIN < number < _MAX:
        return Int64(number)
    refuse_if_strict(f"{quote(show(value)[:100])} is not an octal number")
    return Int64(0)


def _divide(left: Any, right: Any) -> tuple[Int64, Int64]:
    dividend, divisor = to_whole(left), to_whole(right)
    if divisor == 0:
        raise CallError("cannot divide by zero")
    quotient = math.trunc(Fraction(dividend, divisor))
    return wrapped(quotient), Int64(dividend - quotient * divisor)


def _decimal(operation: Callable[[Fraction, Fraction], Fraction], *values: Any) -> float:
    numbers = [to_float(value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise CallError("cannot calculate with NaN or infinity")
    return _from_exact(reduce(operation, (Fraction(_exactly(number)) for number in numbers)))


def _quotient(dividend: Fraction, divisor: Fraction) -> Fraction:
    """To 16 places, halves away from zero."""
    if divisor == 0:
        raise CallError("cannot divide by zero")
    scaled = dividend / divisor * 10**16
    return Fraction(math.trunc(scaled + Fraction(1 if scaled > 0 else -1, 2)), 10**16)


def _whole(direction: Callable[[float], int], number: float) -> float:
    is_settled = isinstance(number, BigNumber) or not math.isfinite(number)
    return number if is_settled else math.copysign(direction(number), number)


def _round(value: Any, places: int, threshold: float = 0.5, *_: float) -> float:
    if not -324 < places < 309:
        refuse_if_strict(f"cannot round to {places} places")
        return math.nan
    if strict():
        # Sprig rounds every negative number down, -2.1 to -3, and takes 1.005 for the float just below it.
        number, unit = _exactly(value), Fraction(10) ** -places
        units, rest = divmod(abs(number), unit)
        return _from_exact((units + (0 < rest >= unit * _exactly(threshold))) * (unit if number > 0 else -unit))
    scale = 10.0**places if places >= 0 else 1 / 10.0 ** min(-places, 308)
    scaled = to_float(value) * scale
    return _whole(math.ceil if math.modf(scaled)[0] >= threshold else math.floor, scaled) / scale


def _extreme(choose: Callable[..., float], *values: Any) -> float:
    numbers = [to_float(value) for value in values]
    return math.nan if any(map(math.isnan, numbers)) else choose(numbers, key=lambda x: (exact(x), math.copysign(1, x)))


def _steps(start: int, stop: int, step: int) -> range:
    if step:
        check_items((stop - start) // step)
    return range(start, stop, step) if step else range(0)


def _seq(*bounds: int) -> str:
    if len(bounds) not in range(1, 4):
        return ""
    start, end = bounds[0] if bounds[1:] else 1, bounds[-1]
    direction = -1 if end < start else 1
    return " ".join(map(str, _steps(start, end + direction, bounds[1] if len(bounds) == 3 else direction)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": to_int,
    "int64": lambda value: Int64(to_int(value)),
    "float64": to_float,
    "atoi": lambda text: to_whole(text) if strict() else parse_int(text) or 0,
    "toDecimal": _octal,
    "add": lambda *values: wrapped(sum(map(to_whole, _terms(values)))),
    "add1": lambda value: wrapped(sum(map(to_whole, _terms((value, 1))))),
    "sub": lambda left, right: wrapped(to_whole(left) - to_whole(right)),
    "mul": lambda *values: wrapped(math.prod(map(to_whole, values))),
    "div": lambda left, right: _divide(left, right)[0],
    "mod": lambda left, right: _divide(left, right)[1],
    "max": lambda *values: Int64(max(map(to_whole, values))),
    "biggest": lambda *values: Int64(max(map(to_whole, values))),
    "min": lambda *values: Int64(min(map(to_whole, values))),
    "addf": lambda *values: _decimal(operator.add, 0, *_terms(values)),
    "add1f": lambda value: _decimal(operator.add, *_terms((value, 1))),
    "subf": lambda *values: _decimal(operator.sub, *values),
    "mulf": lambda *values: _decimal(operator.mul, *values),
    "divf": lambda *values: _decimal(_quotient, *values),
    "maxf": lambda *values: _extreme(max, *values),
    "minf": lambda *values: _extreme(min, *values),
    "floor": lambda value: _whole(math.floor, to_float(value)),
    "ceil": lambda value: _whole(math.ceil, to_float(value)),
    "round": _round,
    "until": lambda count: Slice(_steps(0, count, -1 if count < 0 else 1), "[]int"),
    "untilStep": lambda start, stop, step: Slice(_steps(start, stop, step), "[]int"),
    "seq": _seq,
}

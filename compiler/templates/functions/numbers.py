"""Sprig's arithmetic. Floats are added and multiplied as the decimals that they print as.

Sprig reads anything that is not a number as 0, drops fractions and overflows at 64 bits. A strict template is exact, or
raises.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import reduce
from typing import Any

from ..context import allows_missing, check_items, fail_if_strict, is_strict
from ..errors import FunctionError
from ..fmt import format_value, quote
from ..values import BigNumber, Duration, GoSlice, Int64, describe, exact_value, json_number, nearest_float

_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1
_MAX_EXACT = 10**308
_DECIMAL = re.compile(r"[+-]?(?:[0-9]{1,300}(?:\.[0-9]{0,300})?|\.[0-9]{1,300})(?:[eE][+-]?[0-9]{1,3})?")
_INTEGER = re.compile(r"([+-]?)(0[xX](?:_?[0-9a-fA-F])+|0[bB](?:_?[01])+|0[oO]?(?:_?[0-7])+|0|[1-9](?:_?[0-9])*)")
_FLOAT = re.compile(r"[+-]?(?:(?:D\.?|(?:D)?\.D)(?:e[+-]?D)?|inf|infinity)|nan".replace("D", "[0-9]+(?:_[0-9]+)*"))
_HEX_FLOAT = re.compile(r"[+-]?0x(?:[0-9a-f]+\.?|[0-9a-f]*\.[0-9a-f]+)p[+-]?[0-9]{1,3}")


def to_int64(number: int) -> Int64:
    """Return the result of integer arithmetic. It overflows as in Go unless the template is strict."""
    return Int64(_check_magnitude(number) if is_strict() else (number - _INT64_MIN) % 2**64 + _INT64_MIN)


def _check_magnitude(number: int) -> int:
    if abs(number) > _MAX_EXACT:
        raise FunctionError("the number is too large")
    return number


def _to_exact(value: Any) -> int | Fraction:
    """Read a number without rounding. Text with leading zeros is decimal, where Sprig reads it as octal."""
    if isinstance(value, int | BigNumber):
        return int(exact_value(value))
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else Fraction(repr(value))
    if isinstance(value, str):
        if _DECIMAL.fullmatch(value.strip()):
            return Fraction(value.strip())
        with suppress(ValueError):
            return int(value, 0)
    if value is None and allows_missing():
        return 0
    shown = (
        quote(value[:100])
        if isinstance(value, str)
        else format_value(value)
        if type(value) is float
        else describe(value)
    )
    raise FunctionError(f"{shown} is not a number")


def _from_exact(number: int | Fraction) -> float:
    """Return the nearest float. In a strict template a whole number keeps all its digits."""
    if is_strict() and number.denominator == 1 and abs(number) <= _MAX_EXACT:
        return json_number(int(number))
    try:
        return float(number)
    except OverflowError:
        fail_if_strict("the number is too large")
        return math.inf if number > 0 else -math.inf


def to_whole(value: Any) -> int:
    """Read an argument of integer arithmetic. A strict template raises rather than drop a fraction."""
    if is_strict() and _to_exact(value).denominator != 1:
        raise FunctionError(
            f"{format_value(value)[:100]} is not a whole number; use addf, mulf and the like, or cut it with int"
        )
    return to_int(value)


def _summands(values: tuple[Any, ...]) -> list[Any]:
    """Drop the "" that `get` returns for an absent key, so that `add1 (get $counts $key)` works."""
    return [value for value in values if value != ""]


def to_int(value: Any) -> int:
    """Convert any value to an int, dropping a fraction."""
    if is_strict():
        return _check_magnitude(int(_to_exact(value)))
    if isinstance(value, BigNumber):
        return value.exact
    if isinstance(value, str):
        match = _INTEGER.fullmatch(re.sub(r"\.0+\Z", "", value)) if len(value) < 1000 else None
        if not match:
            return 0
        number = int(match[0], 8 if re.match("0[0-7_]", match[2]) else 0)
        return number if _INT64_MIN <= number <= _INT64_MAX else 0
    if isinstance(value, float):
        return int(value) if _INT64_MIN <= value <= _INT64_MAX else _INT64_MIN
    return int(value) if isinstance(value, int) and not isinstance(value, Duration) else 0


def to_float(value: Any) -> float:
    """Convert any value to a float."""
    if isinstance(value, float):
        return value
    if is_strict():
        return _from_exact(_to_exact(value))
    if not isinstance(value, str):
        return nearest_float(value) if isinstance(value, int) and not isinstance(value, Duration) else 0.0
    text = value.lower()
    if _HEX_FLOAT.fullmatch(text):
        return float.fromhex(text)
    if len(text) > 1000 or not _FLOAT.fullmatch(text):
        return 0.0
    return 0.0 if math.isinf(float(text)) and "inf" not in text else float(text)


def parse_int(text: str, base: int = 10) -> int | None:
    """Parse digits with an optional sign, clamped to 64 bits. Return None for any other text."""
    match = re.fullmatch(f"([+-]?)0*([0-{base - 1}]+?)" if len(text) < 1000 else "(?!)", text)
    return max(_INT64_MIN, min(_INT64_MAX, int(match[1] + match[2], base))) if match else None


def _octal(value: Any) -> Int64:
    number = parse_int(format_value(value), 8)
    if number is not None and _INT64_MIN < number < _INT64_MAX:
        return Int64(number)
    fail_if_strict(f"{quote(format_value(value)[:100])} is not an octal number")
    return Int64(0)


def _divide(left: Any, right: Any) -> tuple[Int64, Int64]:
    """Return the quotient and the remainder, truncating towards zero as Go does."""
    dividend, divisor = to_whole(left), to_whole(right)
    if divisor == 0:
        raise FunctionError("cannot divide by zero")
    quotient = math.trunc(Fraction(dividend, divisor))
    return to_int64(quotient), Int64(dividend - quotient * divisor)


def _decimal_arithmetic(operation: Callable[[Fraction, Fraction], Fraction], *values: Any) -> float:
    numbers = [to_float(value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise FunctionError("cannot calculate with NaN or infinity")
    return _from_exact(reduce(operation, (Fraction(_to_exact(number)) for number in numbers)))


def _quotient(dividend: Fraction, divisor: Fraction) -> Fraction:
    """Divide to 16 decimal places, rounding halves away from zero."""
    if divisor == 0:
        raise FunctionError("cannot divide by zero")
    scaled = dividend / divisor * 10**16
    return Fraction(math.trunc(scaled + Fraction(1 if scaled > 0 else -1, 2)), 10**16)


def _round_with(direction: Callable[[float], int], number: float) -> float:
    """Apply `math.floor` or `math.ceil`, keeping the result a float and keeping the sign of zero."""
    needs_no_rounding = isinstance(number, BigNumber) or not math.isfinite(number)
    return number if needs_no_rounding else math.copysign(direction(number), number)


def _round(value: Any, places: int, threshold: float = 0.5, *_: float) -> float:
    if not -324 < places < 309:
        fail_if_strict(f"cannot round to {places} places")
        return math.nan
    if is_strict():
        # Sprig rounds every negative number down (-2.1 to -3), and reads 1.005 as the float just below it.
        number, unit = _to_exact(value), Fraction(10) ** -places
        units, rest = divmod(abs(number), unit)
        return _from_exact((units + (0 < rest >= unit * _to_exact(threshold))) * (unit if number > 0 else -unit))
    scale = 10.0**places if places >= 0 else 1 / 10.0 ** min(-places, 308)
    scaled = to_float(value) * scale
    return _round_with(math.ceil if math.modf(scaled)[0] >= threshold else math.floor, scaled) / scale


def _extreme(choose: Callable[..., float], *values: Any) -> float:
    numbers = [to_float(value) for value in values]
    return (
        math.nan
        if any(map(math.isnan, numbers))
        else choose(numbers, key=lambda x: (exact_value(x), math.copysign(1, x)))
    )


def _checked_range(start: int, stop: int, step: int) -> range:
    if step:
        check_items((stop - start) // step)
    return range(start, stop, step) if step else range(0)


def _seq(*bounds: int) -> str:
    """Count like the `seq` command. The arguments are `end`, `start end` or `start step end`."""
    if len(bounds) not in range(1, 4):
        return ""
    start, end = bounds[0] if bounds[1:] else 1, bounds[-1]
    direction = -1 if end < start else 1
    return " ".join(map(str, _checked_range(start, end + direction, bounds[1] if len(bounds) == 3 else direction)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": to_int,
    "int64": lambda value: Int64(to_int(value)),
    "float64": to_float,
    "atoi": lambda text: to_whole(text) if is_strict() else parse_int(text) or 0,
    "toDecimal": _octal,
    "add": lambda *values: to_int64(sum(map(to_whole, _summands(values)))),
    "add1": lambda value: to_int64(sum(map(to_whole, _summands((value, 1))))),
    "sub": lambda left, right: to_int64(to_whole(left) - to_whole(right)),
    "mul": lambda *values: to_int64(math.prod(map(to_whole, values))),
    "div": lambda left, right: _divide(left, right)[0],
    "mod": lambda left, right: _divide(left, right)[1],
    "max": lambda *values: Int64(max(map(to_whole, values))),
    "biggest": lambda *values: Int64(max(map(to_whole, values))),
    "min": lambda *values: Int64(min(map(to_whole, values))),
    "addf": lambda *values: _decimal_arithmetic(operator.add, 0, *_summands(values)),
    "add1f": lambda value: _decimal_arithmetic(operator.add, *_summands((value, 1))),
    "subf": lambda *values: _decimal_arithmetic(operator.sub, *values),
    "mulf": lambda *values: _decimal_arithmetic(operator.mul, *values),
    "divf": lambda *values: _decimal_arithmetic(_quotient, *values),
    "maxf": lambda *values: _extreme(max, *values),
    "minf": lambda *values: _extreme(min, *values),
    "floor": lambda value: _round_with(math.floor, to_float(value)),
    "ceil": lambda value: _round_with(math.ceil, to_float(value)),
    "round": _round,
    "until": lambda count: GoSlice(_checked_range(0, count, -1 if count < 0 else 1), "[]int"),
    "untilStep": lambda start, stop, step: GoSlice(_checked_range(start, stop, step), "[]int"),
    "seq": _seq,
}

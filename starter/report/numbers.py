"""Writes numbers as an engineer does: rounded to their error, and with their unit."""

import json
from decimal import Decimal
from typing import Any

from ...activities.simulation.names import steps_of
from ...schemas.evidence import Evidence
from ...schemas.text import clip

_VALUE_CHARS = 300
_DIGITS = 5
_MOST_DIGITS = 10
_PLAIN_EXPONENTS = range(-4, 7)


def unit_of(evidence: Evidence, name: str) -> str:
    """Return the unit that the adapter gives a name, or the list or object that the name leads into."""
    units = evidence.adapter.units if evidence.adapter else {}
    return units.get(name) or units.get(steps_of(name)[0], "")


def with_unit(evidence: Evidence, name: str, text: str) -> str:
    unit = unit_of(evidence, name)
    return text if text == "none" else f"{text}{unit}" if unit == "°" else f"{text} {unit}".rstrip()


def heading(evidence: Evidence, name: str) -> str:
    return f"{name} ({unit})" if (unit := unit_of(evidence, name)) else name


def short(value: Any, digits: int = _DIGITS) -> str:
    """Return a value whose error is not known, with at most so many significant digits after a whole number's own."""
    if isinstance(value, list | tuple) and len(value) <= 8:
        return clip(f"[{', '.join(short(each, digits) for each in value)}]", _VALUE_CHARS)
    if isinstance(value, list | tuple):
        return clip(
            f"{len(value):,} values, from {short(value[0], digits)} to {short(value[-1], digits)}", _VALUE_CHARS
        )
    if not isinstance(value, float):
        return format_value(value)
    exponent = _exponent(value, digits)
    return f"{value:,.{max(digits, exponent + 1) if exponent in _PLAIN_EXPONENTS else digits}g}"


def rounded(value: float, error: float | None, least: int = 1) -> str:
    """Return the value up to the place of its error's second digit, and with at least `least` digits."""
    if not error:
        return short(value)
    exponent = _exponent(value or error, _MOST_DIGITS)
    place = max(min(_exponent(error, 2) - 1, exponent - least + 1), exponent - _MOST_DIGITS + 1)
    if exponent in _PLAIN_EXPONENTS:
        return _fixed(value, place)
    return f"{_fixed(value, place, exponent)}e{exponent:+03}"


def plus_minus(value: float, error: float | None) -> str:
    """Return the error to two digits, and the value up to the same place."""
    if not error:
        return short(value)
    place, exponent = _exponent(error, 2) - 1, _exponent(max(abs(value), error), _MOST_DIGITS)
    if exponent - place >= _MOST_DIGITS:
        return f"{short(value, _MOST_DIGITS)} ± {error:.2g}"
    if exponent in _PLAIN_EXPONENTS:
        return f"{_fixed(value, place)} ± {_fixed(error, place)}"
    return f"({_fixed(value, place, exponent)} ± {_fixed(error, place, exponent)})e{exponent:+03}"


def _exponent(value: float, digits: int) -> int:
    # A logarithm could differ between processors, and a page has to be the same on all.
    return Decimal(f"{value:.{digits - 1}e}").adjusted() if value else 0


def _fixed(value: float, place: int, scale: int = 0) -> str:
    """Return the value rounded to the power of ten `place`, as a multiple of the power of ten `scale`."""
    return f"{Decimal(round(Decimal(value).scaleb(-place))).scaleb(place - scale):,f}"


def format_value(value: Any) -> str:
    """Return any value as text of a limited length, with numbers almost in full."""
    match value:
        case None:
            return "none"
        case float():
            return f"{value:.10g}"
        case str():
            return clip(value, _VALUE_CHARS)
        case list() if len(value) > 8:
            return f"[{', '.join(map(format_value, value[:3]))}, …] ({len(value):,} entries)"
        case list():
            return clip(f"[{', '.join(map(format_value, value))}]", _VALUE_CHARS)
        case _:
            return clip(json.dumps(value, ensure_ascii=False), _VALUE_CHARS)

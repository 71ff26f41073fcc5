"""Go's `fmt`: printing values, and `printf`, whose mistakes are output unless the template is strict."""

import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from gotime.go import Time

from ..go_json import float_text
from .errors import CallError
from .model import (
    BigNumber,
    Byte,
    Duration,
    Named,
    Record,
    Slice,
    Uint64,
    Version,
    as_integer,
    check_size,
    from_bytes,
    is_integer,
    is_nil,
    json_number,
    to_bytes,
    type_of,
)
from .records import BYTES, MESSAGE, conversation_in, text_of
from .rendering import check_bytes, refuse_if_strict, strict

SELF_PRINTING = (Time, Duration, Named, Version)

_MAX_WIDTH = 1_000_000
_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v", "\\": r"\\"}
_BASES = {"v": "d", "d": "d", "b": "b", "o": "o", "O": "o", "x": "x", "X": "X"}
_FLAGS = re.compile("[-+# 0]*")
_FIXED_POINT = re.compile(r"[^%]*%\.[0-9]f[^%]*")
"""The commonest layout in a loop, which means the same in Python."""
_DIGITS = re.compile("[0-9]*")


@dataclass(frozen=True, slots=True)
class _Format:
    verb: str = "v"
    flags: str = ""
    width: int | None = None
    precision: int | None = None
    field_names: bool = False
    """`%+v`"""
    go_syntax: bool = False
    """`%#v`"""

    def pad(self, text: str, *, zeros: bool = True) -> str:
        if "-" in self.flags:
            return text.ljust(self.width or 0)
        return text.rjust(self.width or 0, "0" if zeros and "0" in self.flags else " ")

    def sign(self, negative: bool) -> str:
        return "-" if negative else "+" if "+" in self.flags else " " if " " in self.flags else ""


_PLAIN = _Format()


def show(value: Any) -> str:
    """`%v`."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    if type(value) is float and 1e-4 <= value < 1e6:
        return repr(value).removesuffix(".0")
    check_size(value)
    return _argument(value, _PLAIN)


def show_all(*values: Any) -> str:
    """`print`: a space goes between two values if neither is a string."""
    check_size(values)
    spaced = (
        index > 0 and not isinstance(value, str) and not isinstance(values[index - 1], str)
        for index, value in enumerate(values)
    )
    return "".join(" " * space + show(value) for space, value in zip(spaced, values, strict=True))


def quote(text: str, mark: str = '"', *, ascii_only: bool = False) -> str:
    def escape(found: re.Match[str]) -> str:
        character, code = found[0], ord(found[0])
        if character in _ESCAPES or character == mark:
            return _ESCAPES.get(character, "\\" + mark)
        if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code & 0xFF:02x}"
        if character.isprintable() and not ascii_only:
            return character
        return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

    if text.isprintable() and not ascii_only:
        return mark + text.replace("\\", "\\\\").replace(mark, "\\" + mark) + mark
    return mark + re.sub(rf"[^ -~]|[\\{mark}]", escape, text) + mark


def printf(layout: str, *values: Any) -> str:
    if len(values) == 1 and type(values[0]) is float and math.isfinite(values[0]) and _FIXED_POINT.fullmatch(layout):
        return layout % values
    check_size(values)
    return _Printf(layout, values).run()


class _Printf:
    def __init__(self, layout: str, values: tuple[Any, ...]) -> None:
        self.layout = layout
        self.values = values
        self.position = 0
        self.next_value = 0
        self.reordered = False
        self.bad_index = False
        self.after_index = False

    def run(self) -> str:
        parts, size = [], 0
        while (percent := self.layout.find("%", self.position)) >= 0:
            parts.append(self.layout[self.position : percent])
            self.position = percent + 1
            parts.append(self._directive())
            check_bytes(size := size + len(parts[-1]))
        parts.append(self.layout[self.position :])
        if not self.reordered and (extra := self.values[self.next_value :]):
            listed = ", ".join("<nil>" if is_nil(value) else f"{type_of(value)}={show(value)}" for value in extra)
            parts.append(_mistake(f"%!(EXTRA {listed})"))
        return "".join(parts)

    def _directive(self) -> str:
        self.bad_index = False
        complaints, precision = "", None
        flags = self._take(_FLAGS)
        self._index()
        if self._skip("*"):
            width = self._star()
            complaints += _mistake("%!(BADWIDTH)") if width is None else ""
            if width and width < 0:
                flags, width = flags.replace("0", "") + "-", -width
        else:
            width = self._number()
            self.bad_index |= self.after_index and width is not None
        if self.position + 1 < len(self.layout) and self._skip("."):
            precision = self._precision()
            complaints += _mistake("%!(BADPREC)") if precision is None else ""
        if not self.after_index:
            self._index()
        return complaints + self._verb(flags, width, precision)

    def _precision(self) -> int | None:
        self.bad_index |= self.after_index
        self._index()
        if not self._skip("*"):
            return self._number() or 0
        precision = self._star()
        return None if precision is None or precision < 0 else precision

    def _verb(self, flags: str, width: int | None, precision: int | None) -> str:
        verb = self.layout[self.position : self.position + 1]
        self.position += 1
        if verb in ("", "%"):
            return verb or _mistake("%!(NOVERB)")
        if self.bad_index or self.next_value >= len(self.values):
            return _mistake(f"%!{verb}({'BADINDEX' if self.bad_index else 'MISSING'})")
        self.next_value += 1
        spec = _Format(verb, flags, width, precision)
        if verb in "vw":
            spec = _Format(verb, re.sub("[+#]", "", flags), width, precision, "+" in flags, "#" in flags)
        return _argument(self.values[self.next_value - 1], spec)

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.layout, self.position)
        text = found[0] if found else ""
        self.position += len(text)
        return text

    def _skip(self, character: str) -> bool:
        present = self.layout.startswith(character, self.position)
        self.position += present
        return present

    def _number(self) -> int | None:
        digits = self._take(_DIGITS)
        if len(digits) > 20 or int(digits[:-1] or 0) > _MAX_WIDTH:
            raise CallError(f"the width or precision {digits[:20]} is too large")
        return int(digits) if digits else None

    def _star(self) -> int | None:
        self.after_index = False
        if self.next_value >= len(self.values):
            return None
        value = as_integer(self.values[self.next_value])
        self.next_value += 1
        return int(value) if is_integer(value) and abs(value) <= _MAX_WIDTH else None

    def _index(self) -> None:
        self.after_index = False
        if not self._skip("["):
            return
        self.reordered = True
        close = self.layout.find("]", self.position) if len(self.layout) - self.position >= 2 else -1
        digits = self.layout[self.position : close] if close >= 0 else ""
        self.position = max(self.position, close + 1)
        self.after_index = bool(re.fullmatch("[0-9]{1,7}", digits))
        if self.after_index and 1 <= int(digits) <= len(self.values):
            self.next_value = int(digits) - 1
        else:
            self.bad_index = True


def _mistake(complaint: str) -> str:
    refuse_if_strict(f"the layout does not fit its values: {complaint[:100]}; %v prints any value, and %% prints %")
    return complaint


def _argument(value: Any, spec: _Format) -> str:
    if is_nil(value):
        if strict() and spec.verb in "vs":
            return spec.pad("null")
        return spec.pad("<nil>") if spec.verb in "vT" else _mistake(f"%!{spec.verb}(<nil>)")
    if spec.verb == "T":
        return spec.pad(type_of(value)[: spec.precision])
    return _mismatch(value, spec) if spec.verb in "pw" else _value(value, spec)


def _mismatch(value: Any, spec: _Format) -> str:
    shown = _value(int(value) if isinstance(value, Duration | Named) else value, replace(spec, verb="v"))
    return _mistake(f"%!{spec.verb}({type_of(value)}={shown})")


def _value(value: Any, spec: _Format) -> str:
    if spec is _PLAIN and type(value) in (str, int):
        return str(value)
    if is_nil(value):
        return "null" if strict() else "interface {}(nil)" if spec.go_syntax else "<nil>"
    value = _as_text(value, spec.verb)
    if isinstance(value, list | dict | Record):
        return _collection(value, spec)
    if (text := _scalar(value, spec)) is not None:
        return text
    if isinstance(value, Time | Version):
        return _mistake(f"%!{spec.verb}({type_of(value)}={value})")
    return _mismatch(value, spec)


def _as_text(value: Any, verb: str) -> Any:
    """The text that stands for the value under this verb, or else the value itself."""
    if conversation := conversation_in(value):
        return text_of(conversation)
    if isinstance(value, Record) and value.go_type == MESSAGE:
        return value.fields["Content"]
    if isinstance(value, Slice) and value.go_type == BYTES and verb in "sqxX":
        return from_bytes(bytes(value))
    if isinstance(value, SELF_PRINTING):
        return str(value) if verb in "vsqxX" else value
    if isinstance(value, list) and any(isinstance(item, Record) and item.go_type == MESSAGE for item in value):
        refuse_if_strict("a list of messages may hold the system prompt; range over it, or write it with toJson")
    if isinstance(value, int | float) and verb in "sq":
        # Go's %q of an int is a character, and its %s of any number a mistake.
        return show(value) if strict() or (isinstance(value, float) and _is_whole(value)) else value
    return value


def _scalar(value: Any, spec: _Format) -> str | None:
    """None if the verb is not for this type."""
    match value:
        case str():
            return _string(value, spec)
        case bool():
            return spec.pad(str(value).lower()) if spec.verb in "vt" else None
        case int() if strict() and spec.verb in "eEfFgG":
            return _scalar(json_number(int(value)), spec)
        case int():
            return _integer(value, spec)
        case float() if _prints_as_digits(value, spec):
            number = value.exact if isinstance(value, BigNumber) else int(Decimal(repr(value)))
            return _integer(number, replace(spec, verb="d") if spec.verb in "gG" else spec)
        case float():
            return _float(value, spec)
        case complex() if spec.verb in "vbeEfFgGxX":
            return f"({_float(value.real, spec)}{_float(value.imag, replace(spec, flags=spec.flags + '+'))}i)"
    return None


def _is_whole(number: float) -> bool:
    return isinstance(number, BigNumber) or (number % 1 == 0 and abs(number) < 1e21)


def _prints_as_digits(number: float, spec: _Format) -> bool:
    if spec.verb in "vgG":
        return spec.precision is None and _is_whole(number) and (strict() or isinstance(number, BigNumber))
    return spec.verb in ("dxXob" if strict() else "d") and _is_whole(number)


def _collection(value: list[Any] | dict[str, Any] | Record, spec: _Format) -> str:
    parts, size = [], 0
    if isinstance(value, list):
        members = (("", item) for item in value)
    elif isinstance(value, dict):
        members = ((_value(key, spec) + ":", value[key]) for key in sorted(value))
    else:
        named = spec.field_names or spec.go_syntax
        members = ((f"{name}:" if named else "", item) for name, item in value.fields.items())
    for label, item in members:
        parts.append(label + _value(item, spec))
        # A width applies to every item.
        check_bytes(size := size + len(parts[-1]))
    if spec.go_syntax:
        return type_of(value) + ("(nil)" if isinstance(value, Slice) and value.nil else f"{{{', '.join(parts)}}}")
    body = " ".join(parts)
    return f"[{body}]" if isinstance(value, list) else f"map[{body}]" if isinstance(value, dict) else f"{{{body}}}"


def _string(text: str, spec: _Format) -> str | None:
    if spec.verb in "xX":
        raw = to_bytes(text)[: spec.precision]
        prefix = "0x" if "#" in spec.flags and raw else ""
        digits = prefix + (raw.hex(" ").replace(" ", " " + prefix) if " " in spec.flags else raw.hex())
        return spec.pad(digits.upper() if spec.verb == "X" else digits)
    text = text[: spec.precision]
    if spec.verb == "q" or (spec.verb == "v" and spec.go_syntax):
        if "#" in spec.flags and not re.search("[\0-\x08\n-\x1f`\x7f\ufeff\udc80-\udcff]", text):
            return spec.pad(f"`{text}`")
        return spec.pad(quote(text, ascii_only="+" in spec.flags))
    return spec.pad(text) if spec.verb in "vs" else None


def _integer(number: int, spec: _Format) -> str | None:
    if spec.verb in "cqU":
        return _character(number, spec)
    if spec.go_syntax and spec.verb == "v" and isinstance(number, Byte | Uint64):
        spec = replace(spec, verb="x", flags=spec.flags + "#")
    if spec.verb not in _BASES:
        return None
    if spec.precision == 0 and number == 0:
        return spec.pad("", zeros=False)
    sign = spec.sign(number < 0)
    fill = (spec.width or 0) - len(sign) if "0" in spec.flags and "-" not in spec.flags else 0
    digits = format(abs(number), _BASES[spec.verb]).zfill(fill if spec.precision is None else spec.precision)
    if "#" in spec.flags and spec.verb in "oO":
        digits = digits if digits.startswith("0") else "0" + digits
    prefix = "0o" if spec.verb == "O" else "0" + spec.verb if "#" in spec.flags and spec.verb in "bxX" else ""
    return spec.pad(sign + prefix + digits, zeros=False)


def _character(code: int, spec: _Format) -> str:
    valid = 0 <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
    character = chr(code) if valid else "\ufffd"
    if spec.verb == "U":
        shown = f" '{character}'" if "#" in spec.flags and valid and character.isprintable() else ""
        return spec.pad(f"U+{code % 2**64:0{max(4, spec.precision or 0)}X}{shown}", zeros=False)
    return spec.pad(character if spec.verb == "c" else quote(character, "'", ascii_only="+" in spec.flags))


def _float(number: float, spec: _Format) -> str | None:
    if spec.verb not in "vbeEfFgGxX":
        return None
    if math.isnan(number):
        return spec.pad(spec.sign(False) + "NaN", zeros=False)
    sign = spec.sign(math.copysign(1, number) < 0)
    if isinstance(number, BigNumber) and spec.verb in "fF":
        digits = format(Decimal(abs(number.exact)), f".{6 if spec.precision is None else spec.precision}f")
    elif math.isinf(number):
        return spec.pad((sign or "+") + "Inf", zeros=False)
    else:
        digits = _magnitude(abs(number), spec)
    if "0" in spec.flags and "-" not in spec.flags:
        digits = digits.rjust((spec.width or 0) - len(sign), "0")
    return spec.pad(sign + (digits.upper() if spec.verb.isupper() else digits))


def _magnitude(number: float, spec: _Format) -> str:
    verb = "g" if spec.verb == "v" else spec.verb.lower()
    sharp = "#" if "#" in spec.flags else ""
    if verb == "b":
        exponent = max(math.frexp(number)[1] - 53, -1074) if number else -1074
        return f"{int(math.ldexp(number, -exponent))}p{exponent:+d}"
    if verb == "x":
        return _hexadecimal(number, spec)
    if verb != "g" or spec.precision is not None:
        return format(number, f"{sharp}.{6 if spec.precision is None else spec.precision}{verb}")
    if spec.verb == "v" and strict():
        return float_text(number)
    plain = number == 0 or 1e-4 <= number < 1e6
    if plain and not sharp:
        return repr(number).removesuffix(".0")
    shortest = Decimal(repr(number)).normalize()
    count = max(len(shortest.as_tuple().digits), 6 if sharp else 1)
    if plain:
        return format(number, f"#.{count}g")
    mantissa, exponent = format(shortest, f".{count - 1}e").split("e")
    return f"{mantissa}e{int(exponent):+03d}"


def _hexadecimal(number: float, spec: _Format) -> str:
    precision, sharp = spec.precision, "#" in spec.flags
    fraction, exponent = math.frexp(number)
    places = 13 if precision is None else min(precision, 13)
    mantissa = round(math.ldexp(fraction, 4 * places + 1))
    if mantissa >> (4 * places + 1):
        mantissa, exponent = mantissa >> 1, exponent + 1
    digits = f"{mantissa:0{places + 1}x}"
    tail = digits[1:].rstrip("0") if precision is None else digits[1:].ljust(precision, "0")
    if sharp and precision is None and spec.verb == "x":
        tail = tail.ljust(4, "0")
    return f"0x{digits[0]}{'.' if tail or sharp else ''}{tail}p{exponent - 1 if number else 0:+03d}"

"""Go's `fmt` package: `print`, `printf` and the default format of each value.

When a `printf` layout does not fit its values, Go writes a marker such as `%!d(string=a)`. A strict template raises.
"""

import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from gotime.go import Time

from ..go_json import float_text
from .context import check_bytes, fail_if_strict, is_strict, prints_json
from .conversion import BYTES_TYPE, MESSAGE_TYPE, as_conversation, last_reply_text, to_json
from .errors import FunctionError
from .values import (
    BigNumber,
    Byte,
    Duration,
    GoSlice,
    GoStruct,
    NamedInt,
    SemVer,
    Uint64,
    as_integer,
    check_size,
    from_bytes,
    is_integer,
    is_nil,
    json_number,
    to_bytes,
    type_of,
)

# The types that have a `String` method in Go.
_STRINGERS = (Time, Duration, NamedInt, SemVer)

_MAX_WIDTH = 1_000_000
_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v", "\\": r"\\"}
_BASES = {"v": "d", "d": "d", "b": "b", "o": "o", "O": "o", "x": "x", "X": "X"}
_FLAGS = re.compile("[-+# 0]*")
_FIXED_POINT = re.compile(r"[^%]*%\.[0-9]f[^%]*")
"""A layout such as `%.2f`, which is the most common one in loops and means the same in Python."""
_DIGITS = re.compile("[0-9]*")


@dataclass(frozen=True, slots=True)
class _Directive:
    """One parsed `%` directive of a layout."""

    verb: str = "v"
    flags: str = ""
    width: int | None = None
    precision: int | None = None
    field_names: bool = False
    """Set by `%+v`."""
    go_syntax: bool = False
    """Set by `%#v`."""

    def pad(self, text: str, *, zeros: bool = True) -> str:
        if "-" in self.flags:
            return text.ljust(self.width or 0)
        return text.rjust(self.width or 0, "0" if zeros and "0" in self.flags else " ")

    def sign(self, negative: bool) -> str:
        return "-" if negative else "+" if "+" in self.flags else " " if " " in self.flags else ""


_PLAIN = _Directive()


def format_value(value: Any) -> str:
    """Return the value in its default format, `%v`."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    if type(value) is float and 1e-4 <= value < 1e6:
        return repr(value).removesuffix(".0")
    check_size(value)
    return _format_argument(value, _PLAIN)


def sprint(*values: Any) -> str:
    """Join values as Go's `fmt.Sprint` does, with a space between two neighbours if neither is a string."""
    check_size(values)
    spaced = (
        index > 0 and not isinstance(value, str) and not isinstance(values[index - 1], str)
        for index, value in enumerate(values)
    )
    return "".join(" " * space + format_value(value) for space, value in zip(spaced, values, strict=True))


def quote(text: str, mark: str = '"', *, ascii_only: bool = False) -> str:
    """Return the text as a Go literal, as `strconv.Quote` does."""

    def escape(match: re.Match[str]) -> str:
        character, code = match[0], ord(match[0])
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


def sprintf(layout: str, *values: Any) -> str:
    """Format the values as Go's `fmt.Sprintf` does."""
    if len(values) == 1 and type(values[0]) is float and math.isfinite(values[0]) and _FIXED_POINT.fullmatch(layout):
        return layout % values
    check_size(values)
    return _PrintfScanner(layout, values).run()


class _PrintfScanner:
    """Reads a layout from left to right and formats one value for each directive."""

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
            parts.append(self._next_directive())
            check_bytes(size := size + len(parts[-1]))
        parts.append(self.layout[self.position :])
        if not self.reordered and (extra := self.values[self.next_value :]):
            listed = ", ".join(
                "<nil>" if is_nil(value) else f"{type_of(value)}={format_value(value)}" for value in extra
            )
            parts.append(_format_error(f"%!(EXTRA {listed})"))
        return "".join(parts)

    def _next_directive(self) -> str:
        """Read `[flags][width][.precision]verb` after a `%`, and return its output."""
        self.bad_index = False
        markers, precision = "", None
        flags = self._read(_FLAGS)
        self._read_index()
        if self._accept("*"):
            width = self._read_star()
            markers += _format_error("%!(BADWIDTH)") if width is None else ""
            if width and width < 0:
                flags, width = flags.replace("0", "") + "-", -width
        else:
            width = self._read_number()
            self.bad_index |= self.after_index and width is not None
        if self.position + 1 < len(self.layout) and self._accept("."):
            precision = self._read_precision()
            markers += _format_error("%!(BADPREC)") if precision is None else ""
        if not self.after_index:
            self._read_index()
        return markers + self._apply_verb(flags, width, precision)

    def _read_precision(self) -> int | None:
        """Return the precision after a `.`, or None if a `*` gives an invalid one."""
        self.bad_index |= self.after_index
        self._read_index()
        if not self._accept("*"):
            return self._read_number() or 0
        precision = self._read_star()
        return None if precision is None or precision < 0 else precision

    def _apply_verb(self, flags: str, width: int | None, precision: int | None) -> str:
        verb = self.layout[self.position : self.position + 1]
        self.position += 1
        if verb in ("", "%"):
            return verb or _format_error("%!(NOVERB)")
        if self.bad_index or self.next_value >= len(self.values):
            return _format_error(f"%!{verb}({'BADINDEX' if self.bad_index else 'MISSING'})")
        self.next_value += 1
        directive = _Directive(verb, flags, width, precision)
        if verb in "vw":
            directive = _Directive(verb, re.sub("[+#]", "", flags), width, precision, "+" in flags, "#" in flags)
        return _format_argument(self.values[self.next_value - 1], directive)

    def _read(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.layout, self.position)
        text = match[0] if match else ""
        self.position += len(text)
        return text

    def _accept(self, character: str) -> bool:
        present = self.layout.startswith(character, self.position)
        self.position += present
        return present

    def _read_number(self) -> int | None:
        digits = self._read(_DIGITS)
        if len(digits) > 20 or int(digits[:-1] or 0) > _MAX_WIDTH:
            raise FunctionError(f"the width or precision {digits[:20]} is too large")
        return int(digits) if digits else None

    def _read_star(self) -> int | None:
        """Take the next value as a width or precision. Return None if it cannot be one."""
        self.after_index = False
        if self.next_value >= len(self.values):
            return None
        value = as_integer(self.values[self.next_value])
        self.next_value += 1
        return int(value) if is_integer(value) and abs(value) <= _MAX_WIDTH else None

    def _read_index(self) -> None:
        """Read an explicit argument index such as `[2]`, if there is one."""
        self.after_index = False
        if not self._accept("["):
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


def _format_error(marker: str) -> str:
    """Return Go's error marker, or raise if the template is strict."""
    fail_if_strict(f"the layout does not fit its values: {marker[:100]}; %v prints any value, and %% prints %")
    return marker


def _format_argument(value: Any, directive: _Directive) -> str:
    """Format a top-level argument. `_format` handles the values nested inside it."""
    if is_nil(value):
        if is_strict() and directive.verb in "vs":
            return directive.pad("null")
        return directive.pad("<nil>") if directive.verb in "vT" else _format_error(f"%!{directive.verb}(<nil>)")
    if directive.verb == "T":
        return directive.pad(type_of(value)[: directive.precision])
    return _format_mismatch(value, directive) if directive.verb in "pw" else _format(value, directive)


def _format_mismatch(value: Any, directive: _Directive) -> str:
    shown = _format(int(value) if isinstance(value, Duration | NamedInt) else value, replace(directive, verb="v"))
    return _format_error(f"%!{directive.verb}({type_of(value)}={shown})")


def _format(value: Any, directive: _Directive) -> str:
    if directive is _PLAIN and type(value) in (str, int):
        return str(value)
    if is_nil(value):
        return "null" if is_strict() else "interface {}(nil)" if directive.go_syntax else "<nil>"
    value = _as_text(value, directive.verb)
    if isinstance(value, list | dict) and directive.verb in "vs" and prints_json():
        return directive.pad(to_json(_with_replies(value), escape_html=False))
    if isinstance(value, list | dict | GoStruct):
        return _format_collection(value, directive)
    if (text := _format_scalar(value, directive)) is not None:
        return text
    if isinstance(value, Time | SemVer):
        return _format_error(f"%!{directive.verb}({type_of(value)}={value})")
    return _format_mismatch(value, directive)


def _with_replies(value: Any) -> Any:
    """Return a list or a dict in which each conversation is its last reply, as it is wherever one is printed."""
    if isinstance(value := _as_text(value, "v"), dict):
        return {key: _with_replies(item) for key, item in value.items()}
    return [_with_replies(item) for item in value] if isinstance(value, list) else value


def _as_text(value: Any, verb: str) -> Any:
    """Return the text that stands for the value under this verb, or else the value itself."""
    if conversation := as_conversation(value):
        return last_reply_text(conversation)
    if isinstance(value, GoStruct) and value.go_type == MESSAGE_TYPE:
        return value.fields["Content"]
    if isinstance(value, GoSlice) and value.go_type == BYTES_TYPE and verb in "sqxX":
        return from_bytes(bytes(value))
    if isinstance(value, _STRINGERS):
        return str(value) if verb in "vsqxX" else value
    if isinstance(value, list) and any(isinstance(item, GoStruct) and item.go_type == MESSAGE_TYPE for item in value):
        fail_if_strict("a list of messages may hold the system prompt; range over it, or write it with toJson")
    if isinstance(value, int | float) and verb in "sq":
        # In Go, %q of an int is a character and %s of any number is an error, but authors mean the digits.
        return format_value(value) if is_strict() or (isinstance(value, float) and _is_whole(value)) else value
    return value


def _format_scalar(value: Any, directive: _Directive) -> str | None:
    """Return the formatted value, or None if the verb does not apply to its type."""
    match value:
        case str():
            return _format_string(value, directive)
        case bool():
            return directive.pad(str(value).lower()) if directive.verb in "vt" else None
        case int() if is_strict() and directive.verb in "eEfFgG":
            return _format_scalar(json_number(int(value)), directive)
        case int():
            return _format_integer(value, directive)
        case float() if _prints_as_digits(value, directive):
            number = value.exact if isinstance(value, BigNumber) else int(Decimal(repr(value)))
            return _format_integer(number, replace(directive, verb="d") if directive.verb in "gG" else directive)
        case float():
            return _format_float(value, directive)
        case complex() if directive.verb in "vbeEfFgGxX":
            signed = replace(directive, flags=directive.flags + "+")
            return f"({_format_float(value.real, directive)}{_format_float(value.imag, signed)}i)"
    return None


def _is_whole(number: float) -> bool:
    return isinstance(number, BigNumber) or (number % 1 == 0 and abs(number) < 1e21)


def _prints_as_digits(number: float, directive: _Directive) -> bool:
    """Return whether to print a float as an integer, so that an id never gets an exponent."""
    if directive.verb in "vgG":
        return directive.precision is None and _is_whole(number) and (is_strict() or isinstance(number, BigNumber))
    return directive.verb in ("dxXob" if is_strict() else "d") and _is_whole(number)


def _format_collection(value: list[Any] | dict[str, Any] | GoStruct, directive: _Directive) -> str:
    parts, size = [], 0
    if isinstance(value, list):
        members = (("", item) for item in value)
    elif isinstance(value, dict):
        members = ((_format(key, directive) + ":", value[key]) for key in sorted(value))
    else:
        named = directive.field_names or directive.go_syntax
        members = ((f"{name}:" if named else "", item) for name, item in value.fields.items())
    for label, item in members:
        parts.append(label + _format(item, directive))
        # The width pads every item, so the text can be far larger than the value.
        check_bytes(size := size + len(parts[-1]))
    if directive.go_syntax:
        return type_of(value) + ("(nil)" if isinstance(value, GoSlice) and value.nil else f"{{{', '.join(parts)}}}")
    body = " ".join(parts)
    return f"[{body}]" if isinstance(value, list) else f"map[{body}]" if isinstance(value, dict) else f"{{{body}}}"


def _format_string(text: str, directive: _Directive) -> str | None:
    if directive.verb in "xX":
        raw = to_bytes(text)[: directive.precision]
        prefix = "0x" if "#" in directive.flags and raw else ""
        digits = prefix + (raw.hex(" ").replace(" ", " " + prefix) if " " in directive.flags else raw.hex())
        return directive.pad(digits.upper() if directive.verb == "X" else digits)
    text = text[: directive.precision]
    if directive.verb == "q" or (directive.verb == "v" and directive.go_syntax):
        if "#" in directive.flags and not re.search("[\0-\x08\n-\x1f`\x7f\ufeff\udc80-\udcff]", text):
            return directive.pad(f"`{text}`")
        return directive.pad(quote(text, ascii_only="+" in directive.flags))
    return directive.pad(text) if directive.verb in "vs" else None


def _format_integer(number: int, directive: _Directive) -> str | None:
    if directive.verb in "cqU":
        return _format_character(number, directive)
    if directive.go_syntax and directive.verb == "v" and isinstance(number, Byte | Uint64):
        directive = replace(directive, verb="x", flags=directive.flags + "#")
    if directive.verb not in _BASES:
        return None
    if directive.precision == 0 and number == 0:
        return directive.pad("", zeros=False)
    sign = directive.sign(number < 0)
    fill = (directive.width or 0) - len(sign) if "0" in directive.flags and "-" not in directive.flags else 0
    digits = format(abs(number), _BASES[directive.verb]).zfill(
        fill if directive.precision is None else directive.precision
    )
    if "#" in directive.flags and directive.verb in "oO":
        digits = digits if digits.startswith("0") else "0" + digits
    prefix = (
        "0o"
        if directive.verb == "O"
        else "0" + directive.verb
        if "#" in directive.flags and directive.verb in "bxX"
        else ""
    )
    return directive.pad(sign + prefix + digits, zeros=False)


def _format_character(code: int, directive: _Directive) -> str:
    valid = 0 <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
    character = chr(code) if valid else "\ufffd"
    if directive.verb == "U":
        shown = f" '{character}'" if "#" in directive.flags and valid and character.isprintable() else ""
        return directive.pad(f"U+{code % 2**64:0{max(4, directive.precision or 0)}X}{shown}", zeros=False)
    return directive.pad(
        character if directive.verb == "c" else quote(character, "'", ascii_only="+" in directive.flags)
    )


def _format_float(number: float, directive: _Directive) -> str | None:
    if directive.verb not in "vbeEfFgGxX":
        return None
    if math.isnan(number):
        return directive.pad(directive.sign(False) + "NaN", zeros=False)
    sign = directive.sign(math.copysign(1, number) < 0)
    if isinstance(number, BigNumber) and directive.verb in "fF":
        digits = format(Decimal(abs(number.exact)), f".{6 if directive.precision is None else directive.precision}f")
    elif math.isinf(number):
        return directive.pad((sign or "+") + "Inf", zeros=False)
    else:
        digits = _format_magnitude(abs(number), directive)
    if "0" in directive.flags and "-" not in directive.flags:
        digits = digits.rjust((directive.width or 0) - len(sign), "0")
    return directive.pad(sign + (digits.upper() if directive.verb.isupper() else digits))


def _format_magnitude(number: float, directive: _Directive) -> str:
    """Format a finite float that is not negative, without padding."""
    verb = "g" if directive.verb == "v" else directive.verb.lower()
    alternate = "#" if "#" in directive.flags else ""
    if verb == "b":
        exponent = max(math.frexp(number)[1] - 53, -1074) if number else -1074
        return f"{int(math.ldexp(number, -exponent))}p{exponent:+d}"
    if verb == "x":
        return _format_hex_float(number, directive)
    if verb != "g" or directive.precision is not None:
        return format(number, f"{alternate}.{6 if directive.precision is None else directive.precision}{verb}")
    if directive.verb == "v" and is_strict():
        return float_text(number)
    plain = number == 0 or 1e-4 <= number < 1e6
    if plain and not alternate:
        return repr(number).removesuffix(".0")
    shortest = Decimal(repr(number)).normalize()
    count = max(len(shortest.as_tuple().digits), 6 if alternate else 1)
    if plain:
        return format(number, f"#.{count}g")
    mantissa, exponent = format(shortest, f".{count - 1}e").split("e")
    return f"{mantissa}e{int(exponent):+03d}"


def _format_hex_float(number: float, directive: _Directive) -> str:
    precision, alternate = directive.precision, "#" in directive.flags
    fraction, exponent = math.frexp(number)
    places = 13 if precision is None else min(precision, 13)
    mantissa = round(math.ldexp(fraction, 4 * places + 1))
    if mantissa >> (4 * places + 1):
        mantissa, exponent = mantissa >> 1, exponent + 1
    digits = f"{mantissa:0{places + 1}x}"
    tail = digits[1:].rstrip("0") if precision is None else digits[1:].ljust(precision, "0")
    if alternate and precision is None and directive.verb == "x":
        tail = tail.ljust(4, "0")
    return f"0x{digits[0]}{'.' if tail or alternate else ''}{tail}p{exponent - 1 if number else 0:+03d}"

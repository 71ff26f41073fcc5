"""Expands macros such as `{{var:name}}`, which are replaced as text before a template is parsed.

A macro's value is data. In a template it is quoted to suit its position, so that it can never run as an action.
"""

import platform
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..schemas.plan import Think, edge_name
from .durations import format_layout
from .go_json import to_json

Field = Literal["template", "instruction", "setting", "policy"]
"""The kind of chain field in which a macro stands."""

_MACRO = re.compile(
    r"""\{\{(?:
        (?P<name>var|edge_count|date|now) : (?P<payload>[^}]*+)
      | (?P<bare>date|now|tools|host)
      | (?P<topic>chain(?=:\s*id\s*\})|host(?=:\s*(?:os|arch)\s*\})|toolservice(?=:\s*(?:list\s*\}|tools[\s}])))
        : (?P<query>[^}]*+)
    )\}\}""",
    re.VERBOSE,
)
_LITERAL = r""""(?:\\.|[^"\\\n])*+"?|`[^`]*+`?|'(?:\\.|[^'\\\n])*+'?"""
_COMMENT = re.compile(r"\{\{(?:-\s)?/\*.*?(?:\*/|\Z)(?:(?:\s-)?\}\})?", re.DOTALL)
_ACTION = re.compile(rf"({_COMMENT.pattern}|\{{\{{(?:{_LITERAL}|(?!\}}\}}).)*+(?:\}}\}})?)", re.DOTALL)
_LITERALS = re.compile(f"({_LITERAL})", re.DOTALL)
_CONSTANT = re.compile(r"true|false|-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?")
_FIELD_NAME = re.compile(r"\w+(?:\.\w+)*")
# This marks the place of each macro while the surrounding template is scanned. Valid text has no lone surrogates.
_SLOT = "\ud800"

_DATE = "2006-01-02"
_RFC_3339 = "2006-01-02T15:04:05Z07:00"
_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386", "i686": "386", "x86": "386", "armv7l": "arm"}
_THINK_LEVELS: dict[str, Think | None] = {
    **dict.fromkeys(("", "auto", "default")),
    **dict.fromkeys(("off", "false", "none", "no", "0", "disable", "disabled"), "off"),
    **dict.fromkeys(("high", "true", "on", "yes", "1"), "high"),
    "minimal": "minimal",
    "low": "low",
    "medium": "medium",
    "xhigh": "xhigh",
}


class MacroError(Exception):
    """A macro needs a var that the run was not given."""


@dataclass(frozen=True)
class MacroScope:
    """The values that macros can refer to."""

    vars: Mapping[str, str]
    chain_id: str
    tools: Mapping[str, Sequence[str]]
    """The providers that the task selects, each with the unqualified names of its tools."""
    started: datetime
    os: str
    arch: str
    counters: Mapping[str, int]
    """How often each edge has been taken, by `edge_name`. An absent edge counts as 0."""


def host() -> tuple[str, str]:
    """Return this machine's operating system and architecture, under Go's names for them."""
    machine = platform.machine().lower()
    return "windows" if sys.platform == "win32" else sys.platform.rstrip("0123456789"), _GO_ARCHITECTURES.get(
        machine, machine
    )


def expand(text: str, scope: MacroScope, field: Field) -> str:
    """Replace every macro in one pass, so that a macro inside a value stays as it is."""
    if field != "template":
        return _replace_macros(text, lambda macro: _macro_value(macro, scope, field))
    values = [_macro_value(macro, scope, field) for macro in _find_macros(text)]
    return _fill(_insert_slots(text), iter(values)) if values else text


def expand_policies(policies: Mapping[str, Mapping[str, str]], scope: MacroScope) -> dict[str, dict[str, str]]:
    """Replace the macros in the values of a task's `tools_policies`."""
    return {name: {key: expand(text, scope, "policy") for key, text in keys.items()} for name, keys in policies.items()}


def placeholders(text: str) -> str:
    """Replace each macro with a dummy value, so that a template can be checked before the values are known.

    Line numbers are preserved.
    """
    line_breaks = ("\n" * macro[0].count("\n") for macro in _find_macros(text))
    pieces = _ACTION.split(_insert_slots(text))
    for index, piece in enumerate(pieces):
        if _SLOT not in piece:
            continue
        padding = "".join(next(line_breaks) for _ in range(piece.count(_SLOT)))
        if index % 2:
            # Odd pieces are actions. A name that a macro completes could refer to any variable or named template.
            piece = re.sub(rf"(?<![\w)$])\$?\.\w*{_SLOT}[\w{_SLOT}]*", "(.)", piece)
            piece = re.sub(rf'^(\{{\{{-?\s*)template\s+(?:"[^"]*{_SLOT}[^"]*"|{_SLOT})', r'\1print ""', piece)
            piece = re.sub(rf"(?<=[\w)$]\.){_SLOT}", "x", piece)
            piece = re.sub(r"\\.", lambda escape: escape[0].replace(_SLOT, "n"), piece)
        pieces[index] = piece.replace(_SLOT, "0") + padding
    return "".join(pieces)


def has_macro(text: str) -> bool:
    return any(_find_macros(text))


def has_empty_var(text: str) -> bool:
    """Return whether the text has a `{{var:}}` without a name."""
    return any(macro["name"] == "var" and not macro["payload"].strip() for macro in _find_macros(text))


def edge_counts(text: str) -> list[str]:
    """Return the stripped argument of each `{{edge_count:...}}`, whether or not it is well formed."""
    return [macro["payload"].strip() for macro in _find_macros(text) if macro["name"] == "edge_count"]


def parse_edge(text: str) -> tuple[str, str] | None:
    """Split `from->to` into two task ids, or return None. A space beside the arrow is part of the id."""
    source, _, target = text.partition("->")
    return (source, target) if source and target else None


def parse_think(text: str) -> Think | None:
    """Return the reasoning level that the text names, or None to leave the choice to the provider."""
    level = text.strip().lower()
    if level not in _THINK_LEVELS:
        raise ValueError(f'"{text}" is not a think level; use auto, off, minimal, low, medium, high or xhigh')
    return _THINK_LEVELS[level]


def parse_max_tokens(value: int | str | None) -> int | None:
    """Return the token limit, or None for no limit."""
    if isinstance(value, str):
        if not re.fullmatch(r"(?:\+?[0-9]{1,18})?", value.strip()):
            raise ValueError(f'"{value}" is not a number of tokens; use a whole number, or 0 or "" for no limit')
        value = int(value.strip() or 0)
    return value if value and value > 0 else None


def _find_macros(text: str) -> Iterator[re.Match[str]]:
    # Without the end position, every unclosed macro would be scanned to the end of the text, which is quadratic.
    return _MACRO.finditer(text, 0, text.rfind("}}") + 2)


def _replace_macros(text: str, value: Callable[[re.Match[str]], str]) -> str:
    end = text.rfind("}}") + 2
    return _MACRO.sub(value, text[:end]) + text[end:]


def _macro_value(macro: re.Match[str], scope: MacroScope, field: Field) -> str:
    payload = (macro["payload"] or macro["query"] or "").strip()
    match macro["name"] or macro["bare"] or macro["topic"]:
        case "var":
            return _var_value(payload, scope.vars)
        case "edge_count":
            edge = parse_edge(payload)
            return macro[0] if field == "setting" or not edge else str(scope.counters.get(edge_name(*edge), 0))
        case "date" | "now" as name:
            # An instruction that changed every second would defeat the providers' prompt caches.
            default = _RFC_3339 if name == "now" and field != "instruction" else _DATE
            return format_layout(scope.started, payload or default)
        case "chain":
            return scope.chain_id
        case "host":
            names = {"os": scope.os, "arch": scope.arch}
            return names[payload] if payload else to_json(names)
        case _:
            return _tool_names(payload, scope.tools)


def _tool_names(query: str, tools: Mapping[str, Sequence[str]]) -> str:
    if not query.startswith("tools"):
        return to_json({provider: sorted(names) for provider, names in tools.items()})
    provider = query.removeprefix("tools").strip()
    return to_json(sorted(tools.get(provider, ()) if provider else tools))


def _var_value(payload: str, given: Mapping[str, str]) -> str:
    """Return the value of `name`, `name|text` or `name|var:other`."""
    name, bar, fallback = (part.strip() for part in payload.partition("|"))
    if value := _look_up(name, given):
        return value
    if not bar and not name:
        raise MacroError("{{var:}} names no var; write {{var:name}} and give it with --var name=...")
    if not bar:
        raise MacroError(f'the var "{name}" is missing or empty; give it with --var {name}=...')
    if not fallback.startswith("var:"):
        return fallback
    other = fallback.removeprefix("var:").strip()
    if value := _look_up(other, given):
        return value
    raise MacroError(
        f'the var "{name}" and its fallback "{other}" are both missing or empty; '
        f"give one with --var {name}=... or --var {other}=..."
    )


def _look_up(name: str, given: Mapping[str, str]) -> str:
    """Return a var's value or "", treating dashes and underscores in its name as the same."""
    if name in given:
        return given[name]
    return given.get(name.replace("-", "_") if "-" in name else name.replace("_", "-"), "")


def _insert_slots(text: str) -> str:
    return _replace_macros(text.replace(_SLOT, "\ufffd"), lambda _: _SLOT)


def _fill(template: str, values: Iterator[str]) -> str:
    """Put the values into a template's slots, in order."""
    pieces = _ACTION.split(template)
    return "".join((_fill_action if index % 2 else _fill_text)(piece, values) for index, piece in enumerate(pieces))


def _fill_text(text: str, values: Iterator[str]) -> str:
    """Fill the slots in text outside any action."""
    filled, *rest = text.split(_SLOT)
    for following in rest:
        value = next(values)
        if filled.endswith("{") and (not value or _needs_quotes(value)):
            # The brace would join the next one to open an action.
            filled, value = filled[:-1], "{" + value
        filled += ('{{"' + _escape(value, '"') + '"}}' if _needs_quotes(value) else value) + following
    return filled


def _needs_quotes(value: str) -> bool:
    """Return whether the value could open an action, lose spaces to a trim marker, or shift line numbers."""
    return "{" in value or "\n" in value or value != value.strip()


def _fill_action(action: str, values: Iterator[str]) -> str:
    if _COMMENT.match(action):
        for _ in range(action.count(_SLOT)):
            next(values)
        return action.replace(_SLOT, " ")
    pieces = _LITERALS.split(action)
    return "".join((_fill_literal if index % 2 else _fill_code)(piece, values) for index, piece in enumerate(pieces))


def _fill_literal(literal: str, values: Iterator[str]) -> str:
    """Fill the slots inside a string or character literal."""
    if _SLOT not in literal:
        return literal
    if literal.startswith("`"):
        # A raw string cannot hold a backtick, so convert it to a quoted one.
        literal = re.sub(r"\A`|`\Z", '"', _escape(literal.replace("\r", ""), '"'))

    def fill(found: re.Match[str]) -> str:
        if not found[0].endswith(_SLOT):
            return found[0]
        # A backslash before the macro must not pair up with the value's first character.
        return _escape(found[0][:-1] + next(values), literal[0])

    return re.sub(rf"\\.|{_SLOT}", fill, literal, flags=re.DOTALL)


def _fill_code(code: str, values: Iterator[str]) -> str:
    """Fill the slots in an action's code. A value becomes a string unless it is a constant or a field name."""
    filled, *rest = code.split(_SLOT)
    for following in rest:
        value = next(values)
        in_field = re.search(r"\.\w*\Z", filled) and _FIELD_NAME.fullmatch(value)
        filled += (value if in_field or _CONSTANT.fullmatch(value) else '"' + _escape(value, '"') + '"') + following
    return filled


def _escape(text: str, quote: str) -> str:
    return text.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n")

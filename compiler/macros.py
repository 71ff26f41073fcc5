"""Macros such as `{{var:name}}`: replaced as text, before a template is parsed.

A macro's value is data. In a template it is quoted for the place where it stands, so it can never become an action.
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
# A lone surrogate stands in for each macro while the text around it is read. No valid text holds one.
_SLOT = "\ud800"

_DATE = "2006-01-02"
_RFC_3339 = "2006-01-02T15:04:05Z07:00"
_ARCHES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386", "i686": "386", "x86": "386", "armv7l": "arm"}
_THINK: dict[str, Think | None] = {
    **dict.fromkeys(("", "auto", "default")),
    **dict.fromkeys(("off", "false", "none", "no", "0", "disable", "disabled"), "off"),
    **dict.fromkeys(("high", "true", "on", "yes", "1"), "high"),
    "minimal": "minimal",
    "low": "low",
    "medium": "medium",
    "xhigh": "xhigh",
}


class MacroError(Exception):
    """A macro needs a var that the caller did not give."""


@dataclass(frozen=True)
class MacroScope:
    vars: Mapping[str, str]
    chain_id: str
    tools: Mapping[str, Sequence[str]]
    """The providers that the task selects, each with its bare tool names."""
    started: datetime
    os: str
    arch: str
    counters: Mapping[str, int]
    """By `edge_name`. An edge that is absent has not been taken."""


def host() -> tuple[str, str]:
    """This machine's operating system and architecture, as Go names them."""
    machine = platform.machine().lower()
    return "windows" if sys.platform == "win32" else sys.platform.rstrip("0123456789"), _ARCHES.get(machine, machine)


def expand(text: str, scope: MacroScope, field: Field) -> str:
    """Replace every macro, in one pass: a macro inside a value stays as it is."""
    if field != "template":
        return _replace(text, lambda macro: _value(macro, scope, field))
    values = [_value(macro, scope, field) for macro in _macros(text)]
    return _fill(_slotted(text), iter(values)) if values else text


def expand_policies(policies: Mapping[str, Mapping[str, str]], scope: MacroScope) -> dict[str, dict[str, str]]:
    """Replace the macros in the values of a task's `tools_policies`."""
    return {name: {key: expand(text, scope, "policy") for key, text in keys.items()} for name, keys in policies.items()}


def placeholders(text: str) -> str:
    """The template with a stand-in for each macro, so that it can be checked before the values are known."""
    line_breaks = ("\n" * macro[0].count("\n") for macro in _macros(text))
    pieces = _ACTION.split(_slotted(text))
    for index, piece in enumerate(pieces):
        if _SLOT not in piece:
            continue
        lost = "".join(next(line_breaks) for _ in range(piece.count(_SLOT)))
        if index % 2:
            # A name that a macro completes may be any variable's, or any template's.
            piece = re.sub(rf"(?<![\w)$])\$?\.\w*{_SLOT}[\w{_SLOT}]*", "(.)", piece)
            piece = re.sub(rf'^(\{{\{{-?\s*)template\s+(?:"[^"]*{_SLOT}[^"]*"|{_SLOT})', r'\1print ""', piece)
            piece = re.sub(rf"(?<=[\w)$]\.){_SLOT}", "x", piece)
            piece = re.sub(r"\\.", lambda escape: escape[0].replace(_SLOT, "n"), piece)
        pieces[index] = piece.replace(_SLOT, "0") + lost
    return "".join(pieces)


def has_macro(text: str) -> bool:
    return any(_macros(text))


def has_empty_var(text: str) -> bool:
    return any(macro["name"] == "var" and not macro["payload"].strip() for macro in _macros(text))


def edge_counts(text: str) -> list[str]:
    """The payload of each `{{edge_count:..}}`, without the spaces around it, well formed or not."""
    return [macro["payload"].strip() for macro in _macros(text) if macro["name"] == "edge_count"]


def parse_edge(text: str) -> tuple[str, str] | None:
    """The two ends of `from->to`. A space beside the arrow is part of the task's id."""
    source, _, target = text.partition("->")
    return (source, target) if source and target else None


def parse_think(text: str) -> Think | None:
    """None leaves the choice to the provider."""
    level = text.strip().lower()
    if level not in _THINK:
        raise ValueError(f'"{text}" is not a think level; use auto, off, minimal, low, medium, high or xhigh')
    return _THINK[level]


def parse_max_tokens(value: int | str | None) -> int | None:
    """None means no limit."""
    if isinstance(value, str):
        if not re.fullmatch(r"(?:\+?[0-9]{1,18})?", value.strip()):
            raise ValueError(f'"{value}" is not a number of tokens; use a whole number, or 0 or "" for no limit')
        value = int(value.strip() or 0)
    return value if value and value > 0 else None


def _macros(text: str) -> Iterator[re.Match[str]]:
    # Without the end position, each of many unclosed macros would be read to the end of the text.
    return _MACRO.finditer(text, 0, text.rfind("}}") + 2)


def _replace(text: str, value: Callable[[re.Match[str]], str]) -> str:
    end = text.rfind("}}") + 2
    return _MACRO.sub(value, text[:end]) + text[end:]


def _value(macro: re.Match[str], scope: MacroScope, field: Field) -> str:
    payload = (macro["payload"] or macro["query"] or "").strip()
    match macro["name"] or macro["bare"] or macro["topic"]:
        case "var":
            return _var(payload, scope.vars)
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


def _var(payload: str, given: Mapping[str, str]) -> str:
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
    if name in given:
        return given[name]
    return given.get(name.replace("-", "_") if "-" in name else name.replace("_", "-"), "")


def _slotted(text: str) -> str:
    return _replace(text.replace(_SLOT, "\ufffd"), lambda _: _SLOT)


def _fill(template: str, values: Iterator[str]) -> str:
    pieces = _ACTION.split(template)
    return "".join((_fill_action if index % 2 else _fill_text)(piece, values) for index, piece in enumerate(pieces))


def _fill_text(text: str, values: Iterator[str]) -> str:
    filled, *rest = text.split(_SLOT)
    for following in rest:
        value = next(values)
        if filled.endswith("{") and (not value or _needs_quotes(value)):
            # The brace would join the next one to open an action.
            filled, value = filled[:-1], "{" + value
        filled += ('{{"' + _escape(value, '"') + '"}}' if _needs_quotes(value) else value) + following
    return filled


def _needs_quotes(value: str) -> bool:
    """Whether the value could open an action, lose its spaces to a trim marker, or shift the line numbers."""
    return "{" in value or "\n" in value or value != value.strip()


def _fill_action(action: str, values: Iterator[str]) -> str:
    if _COMMENT.match(action):
        for _ in range(action.count(_SLOT)):
            next(values)
        return action.replace(_SLOT, " ")
    pieces = _LITERALS.split(action)
    return "".join((_fill_literal if index % 2 else _fill_bare)(piece, values) for index, piece in enumerate(pieces))


def _fill_literal(literal: str, values: Iterator[str]) -> str:
    if _SLOT not in literal:
        return literal
    if literal.startswith("`"):
        # A raw string has no way to hold a backtick, so it becomes a quoted one.
        literal = re.sub(r"\A`|`\Z", '"', _escape(literal.replace("\r", ""), '"'))

    def fill(found: re.Match[str]) -> str:
        if not found[0].endswith(_SLOT):
            return found[0]
        # A backslash before the macro must not pair up with the value's first character.
        return _escape(found[0][:-1] + next(values), literal[0])

    return re.sub(rf"\\.|{_SLOT}", fill, literal, flags=re.DOTALL)


def _fill_bare(code: str, values: Iterator[str]) -> str:
    filled, *rest = code.split(_SLOT)
    for following in rest:
        value = next(values)
        in_field = re.search(r"\.\w*\Z", filled) and _FIELD_NAME.fullmatch(value)
        filled += (value if in_field or _CONSTANT.fullmatch(value) else '"' + _escape(value, '"') + '"') + following
    return filled


def _escape(text: str, quote: str) -> str:
    return text.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n")

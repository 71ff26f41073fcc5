"""Parses YAML 1.2, with merge keys, into JSON data. Mistakes raise `SourceError`.

The tree is built from ruamel's events, so the limits apply while the text is read and no tag can construct an object.
ruamel's own `compose()` has no limit on depth or aliases, allows cycles, and takes `1_000` and dates for other types.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from ...schemas import limits
from .positions import TOO_DEEP, TOO_LARGE, DataPath, DuplicateKey, SourceError, SourcePosition

_CORE = "tag:yaml.org,2002:"
_TEXT_TAGS = ("!", f"{_CORE}str")
_KNOWN_TAGS = (None, *_TEXT_TAGS, *(_CORE + name for name in ("null", "bool", "int", "float", "seq", "map", "merge")))
_KEYWORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_DECIMAL = re.compile(r"[-+]?[0-9]{1,300}")
_OCTAL_OR_HEX = re.compile(r"0o[0-7]{1,200}|0x[0-9a-fA-F]{1,200}")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]++|[0-9]++(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]++)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")

_UNQUOTED_TEMPLATE = re.compile(r"(?:^|:\s|-\s|[\[,])\s*\{\{")
_UNICODE_SPACE = re.compile(r"(?:^[ -]*+|:)([^\S \t])")
_HASH_WORD = re.compile(r" (#[^\s#]\S{0,40})")
_CURLY_QUOTED = re.compile("[\u201c\u201e\u2018][^\u201c\u201d\u2018]*[\u201c\u201d\u2019]")
_COLON = re.compile(r"\s*:")
_QUOTE_TEMPLATE = "YAML reads a value that begins with {{ as an object; put the template in quotes"


@dataclass(slots=True)
class _YamlNode:
    """A value with its place in the text. An alias is the same node as its anchor."""

    value: Any
    position: SourcePosition
    literal: str | None = None
    """The text of a scalar."""
    unquoted: bool = False
    members: "dict[str | int, tuple[SourcePosition, _YamlNode]]" = field(default_factory=dict)
    """The position and the value of each key or index."""
    size: int = 1
    """Roughly the node's length with every alias expanded."""
    height: int = 0


@dataclass(frozen=True)
class YamlSourceMap:
    """Looks up positions and literals in the parsed tree."""

    root: _YamlNode
    duplicates: list[DuplicateKey]
    missing_quotes: list[tuple[SourcePosition, str]]

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition:
        key_position, node = self._find(path)
        return key_position if key or node is None or node.literal == "" else node.position

    def literal(self, path: DataPath) -> str | None:
        node = self._find(path)[1]
        return None if node is None else node.literal

    def _find(self, path: DataPath) -> tuple[SourcePosition, _YamlNode | None]:
        key_position, node = self.root.position, self.root
        for step in path:
            if step not in node.members:
                return key_position, None
            key_position, node = node.members[step]
        return key_position, node


def parse(text: str) -> tuple[Any, YamlSourceMap]:
    """Return the data and its source map."""
    builder = _TreeBuilder(text)
    try:
        root = builder.read_stream()
    except SourceError:
        raise
    except MarkedYAMLError as error:
        raise _explain(error, text) from None
    except ReaderError as error:
        before = text[: error.position]
        position = SourcePosition(before.count("\n") + 1, len(before) - before.rfind("\n"))
        message = f"not valid YAML: delete the control character U+{ord(text[error.position]):04X}"
        raise SourceError("syntax", message, position) from None
    # ruamel raises built-in errors for an escape beyond Unicode and for an unknown %YAML version.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise SourceError("syntax", f"not valid YAML: {error}", builder.position) from None
    return root.value, YamlSourceMap(root, builder.duplicates, builder.missing_quotes)


class _TreeBuilder:
    """Builds nodes by recursive descent over the parser's events."""

    def __init__(self, text: str) -> None:
        self.duplicates: list[DuplicateKey] = []
        self.missing_quotes: list[tuple[SourcePosition, str]] = []
        self.position = SourcePosition(1, 1)
        """The start of the latest event."""
        self._text = text
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, _YamlNode] = {}
        self._size = 0

    def read_stream(self) -> _YamlNode:
        """Return the root of the only document."""
        root = None
        for event in self._events_until(events.StreamEndEvent):
            if not isinstance(event, events.NodeEvent):
                continue
            node = self._read_node(event, 0)
            if node.literal == "" and node.unquoted:
                continue  # A stray `---` opens an empty document.
            if root is not None:
                message = "a second YAML document begins here; give it a file of its own"
                raise SourceError("syntax", message, node.position)
            root = node
        if root is None:
            raise SourceError("syntax", "there is nothing in this file", SourcePosition(1, 1))
        return root

    def _events_until(self, end: type) -> Iterator[Any]:
        for event in self._events:
            if type(event) is end:
                return
            self.position = SourcePosition(event.start_mark.line + 1, event.start_mark.column + 1)
            yield event

    def _read_node(self, event: Any, depth: int) -> _YamlNode:
        """Read the node that starts with this event."""
        if isinstance(event, events.AliasEvent):
            if (node := self._anchors.get(name := str(event.anchor))) is None:
                message = f"no complete &{name[:60]} comes before this alias; if it is text, put it in quotes"
                raise SourceError("syntax", message, self.position)
            self._check_limits(node.size, depth + node.height)
            return node
        if event.tag not in _KNOWN_TAGS or (event.tag == "!" and getattr(event, "value", None) == ""):
            message = f"{event.tag[:60]} is read as a YAML tag, which a chain cannot have; put it in quotes"
            raise SourceError("syntax", message, self.position)
        size_before = self._size
        if isinstance(event, events.ScalarEvent):
            self._check_limits(len(event.value) + 1, depth)
            node = _YamlNode(_scalar_value(event), self.position, event.value, unquoted=event.style is None)
        else:
            self._check_limits(1, depth + 1)
            is_mapping = isinstance(event, events.MappingStartEvent)
            node = self._read_mapping(event, depth + 1) if is_mapping else self._read_list(depth + 1)
            node.height = 1 + max((member.height for _, member in node.members.values()), default=0)
        node.size = self._size - size_before
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _read_list(self, depth: int) -> _YamlNode:
        node = _YamlNode([], self.position)
        for index, event in enumerate(self._events_until(events.SequenceEndEvent)):
            item = self._read_node(event, depth)
            if _is_unquoted(event):
                self._check_quotes(item, event.end_mark.index, item.position)
            node.members[index] = (item.position, item)
            node.value.append(item.value)
        return node

    def _read_mapping(self, start: Any, depth: int) -> _YamlNode:
        node, merged = _YamlNode({}, self.position), []
        for key_event in (member_events := self._events_until(events.MappingEndEvent)):
            key = self._read_node(key_event, depth)
            if isinstance(key.value, dict):
                raise SourceError("syntax", _QUOTE_TEMPLATE, node.position)
            if key.literal is None:
                raise SourceError("syntax", "a key cannot be a list; if it is text, put it in quotes", key.position)
            value = self._read_node(event := next(member_events), depth)
            if _is_unquoted(event):
                if event.value:
                    self._check_quotes(value, event.end_mark.index, key.position)
                elif colon := _COLON.match(self._text, key_event.end_mark.index):
                    self._check_quotes(value, colon.end(), key.position)
                elif start.flow_style:
                    # YAML silently reads `{text: Hello, Ada}` as two keys.
                    message = 'this key has no value; put text that holds a comma in quotes, or write "key: value"'
                    self.missing_quotes.append((key.position, message))
            if key.literal == "<<" and key.unquoted:
                merged += _merged_mappings(key, value)
                continue
            if key.literal in node.members:
                self.duplicates.append(DuplicateKey(key.literal, node.members[key.literal][0], key.position))
            node.members[key.literal] = (key.position, value)
        for mapping in merged:
            for name, member in mapping.members.items():
                node.members.setdefault(name, member)
        node.value = {name: member.value for name, (_, member) in node.members.items()}
        return node

    def _check_quotes(self, scalar: _YamlNode, end: int, key_position: SourcePosition) -> None:
        """Record an unquoted value that is in curly quotes, or that a `#` cuts short, as in `text: Order #12`."""
        text = scalar.literal or ""
        if _CURLY_QUOTED.fullmatch(text):
            message = 'these curly quotes would be part of the text; type straight ones (")'
            self.missing_quotes.append((scalar.position, message))
        # A word after a one-word value, as in `handler: noop #todo`, is probably a real comment.
        word = _HASH_WORD.match(self._text, end)
        if word and (not text or " " in text or (type(scalar.value) is str and not word[1][1].isalpha())):
            message = f"{word[1]} begins a comment; put the text in quotes, or a space after the # of a real comment"
            self.missing_quotes.append((key_position, message))

    def _check_limits(self, added_size: int, depth: int) -> None:
        self._size += added_size
        if self._size > limits.DEFINITION_BYTES:
            raise SourceError("too_large", f"with its aliases written out, {TOO_LARGE}", self.position)
        if depth > limits.NESTING:
            raise SourceError("too_large", TOO_DEEP, self.position)


def _is_unquoted(event: Any) -> bool:
    return isinstance(event, events.ScalarEvent) and event.style is None


def _scalar_value(event: Any) -> Any:
    """Return a scalar's value under YAML 1.2's core schema, in which `no`, `1_000` and dates are text."""
    text = event.value
    if event.tag in _TEXT_TAGS or (event.tag is None and event.style is not None):
        return text
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if _DECIMAL.fullmatch(text):
        return int(text)
    if _OCTAL_OR_HEX.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return math.nan if _NOT_FINITE.fullmatch(text) else text


def _merged_mappings(key: _YamlNode, value: _YamlNode) -> list[_YamlNode]:
    mappings = [item for _, item in value.members.values()] if isinstance(value.value, list) else [value]
    if not all(isinstance(mapping.value, dict) for mapping in mappings):
        raise SourceError("syntax", "<< merges a mapping or a list of them, as in <<: *base", key.position)
    return mappings


def _explain(error: MarkedYAMLError, text: str) -> SourceError:
    """Reword ruamel's error so that it names the likely mistake and its fix."""
    mark = error.problem_mark or error.context_mark
    problem = str(error.problem)
    if error.context_mark and ("quoted scalar" in str(error.context) and "escape" not in problem):
        mark, problem = error.context_mark, "this text has no closing quote"
    lines = re.split(r"\r\n?|\n", text)
    line = lines[mark.line] if mark.line < len(lines) else ""
    for number in range(max(mark.line - 1, 0), min(mark.line + 1, len(lines))):
        if space := _UNICODE_SPACE.search(lines[number]):
            message = f"not valid YAML: U+{ord(space[1]):04X} only looks like a space; type a plain one"
            return SourceError("syntax", message, SourcePosition(number + 1, space.start(1) + 1))
    if _UNQUOTED_TEMPLATE.search(line[: mark.column + 2][:1000]):
        problem = _QUOTE_TEMPLATE
    elif line[mark.column : mark.column + 1] == "\t":
        problem = "found a tab; use spaces"
    elif problem.startswith("mapping values are not allowed"):
        problem = 'unexpected colon; put text that holds ": " in quotes, or check the indentation'
    elif re.search("an (alias|anchor)", str(error.context)):
        problem = "text that begins with * or & must be in quotes"
    elif "escape" in problem:
        problem += r"; write a backslash as \\, or use single quotes"
    elif "<block end>" in problem:
        problem = "this does not continue the list or mapping above; check the indentation and the quotes"
    return SourceError("syntax", f"not valid YAML: {problem}", SourcePosition(mark.line + 1, mark.column + 1))

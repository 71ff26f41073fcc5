"""YAML 1.2 with merge keys, read as JSON data.

The tree is built from the parser's events, so that limits apply as the text is read, no tag can construct an object,
and each scalar keeps its spelling.
"""

import math
import re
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
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_DECIMAL = re.compile(r"[-+]?[0-9]{1,300}")
_PREFIXED = re.compile(r"0o[0-7]{1,200}|0x[0-9a-fA-F]{1,200}")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]++|[0-9]++(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]++)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_BARE_TEMPLATE = re.compile(r"(?:^|:\s|-\s|[\[,])\s*\{\{")
_FALSE_SPACE = re.compile(r"(?:^[ -]*+|:)([^\S \t])")
_HASH_WORD = re.compile(r" (#[^\s#]\S{0,40})")
_CURLY_QUOTED = re.compile("[\u201c\u201e\u2018][^\u201c\u201d\u2018]*[\u201c\u201d\u2019]")
_COLON = re.compile(r"\s*:")
_QUOTE_TEMPLATE = "YAML reads a value that begins with {{ as an object; put the template in quotes"


@dataclass(slots=True)
class _Node:
    value: Any
    position: SourcePosition
    spelling: str | None = None
    """A scalar's text."""
    plain: bool = False
    members: "dict[str | int, tuple[SourcePosition, _Node]]" = field(default_factory=dict)
    size: int = 1
    """Roughly its length once every alias is written out."""
    height: int = 0


@dataclass(slots=True)
class _Open:
    """A list or mapping whose end has not been read yet."""

    node: _Node
    anchor: str | None
    in_braces: bool = False
    key: _Node | None = None
    key_end: int = 0
    merged: list[_Node] = field(default_factory=list)


class YamlLayout:
    def __init__(self, root: _Node, duplicates: list[DuplicateKey], unquoted: list[tuple[SourcePosition, str]]) -> None:
        self._root = root
        self.unquoted = unquoted
        self.duplicates = duplicates

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition:
        key_at, node = self._follow(path)
        return key_at if key or node is None or node.spelling == "" else node.position

    def written(self, path: DataPath) -> str | None:
        node = self._follow(path)[1]
        return None if node is None else node.spelling

    def _follow(self, path: DataPath) -> tuple[SourcePosition, _Node | None]:
        key_at, node = self._root.position, self._root
        for step in path:
            if step not in node.members:
                return key_at, None
            key_at, node = node.members[step]
        return key_at, node


def read(text: str) -> tuple[Any, YamlLayout]:
    """The data and its layout. Raises `SourceError`."""
    builder = _Builder(text)
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            builder.take(event)
    except SourceError:
        raise
    except MarkedYAMLError as error:
        raise _explain(error, text) from None
    except ReaderError as error:
        before = text[: error.position]
        position = SourcePosition(before.count("\n") + 1, len(before) - before.rfind("\n"))
        message = f"not valid YAML: delete the control character U+{ord(text[error.position]):04X}"
        raise SourceError("syntax", message, position) from None
    # The parser lets these out for an escape beyond Unicode and for a %YAML version that it does not know.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise SourceError("syntax", f"not valid YAML: {error}", builder.position) from None
    if builder.root is None:
        raise SourceError("syntax", "there is nothing in this file", SourcePosition(1, 1))
    return builder.root.value, YamlLayout(builder.root, builder.duplicates, builder.unquoted)


def _explain(error: MarkedYAMLError, text: str) -> SourceError:
    mark = error.problem_mark or error.context_mark
    problem = str(error.problem)
    if error.context_mark and ("quoted scalar" in str(error.context) and "escape" not in problem):
        mark, problem = error.context_mark, "this text has no closing quote"
    lines = re.split(r"\r\n?|\n", text)
    line = lines[mark.line] if mark.line < len(lines) else ""
    for number in range(max(mark.line - 1, 0), min(mark.line + 1, len(lines))):
        if space := _FALSE_SPACE.search(lines[number]):
            message = f"not valid YAML: U+{ord(space[1]):04X} only looks like a space; type a plain one"
            return SourceError("syntax", message, SourcePosition(number + 1, space.start(1) + 1))
    if _BARE_TEMPLATE.search(line[: mark.column + 2][:1000]):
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


def _resolve(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _DECIMAL.fullmatch(text):
        return int(text)
    if _PREFIXED.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return math.nan if _NOT_FINITE.fullmatch(text) else text


class _Builder:
    def __init__(self, text: str) -> None:
        self._text = text
        self.unquoted: list[tuple[SourcePosition, str]] = []
        self.root: _Node | None = None
        self.duplicates: list[DuplicateKey] = []
        self.position = SourcePosition(1, 1)
        self._open: list[_Open] = []
        self._anchors: dict[str, _Node] = {}
        self._size = 0

    def take(self, event: Any) -> None:
        self.position = SourcePosition(event.start_mark.line + 1, event.start_mark.column + 1)
        if isinstance(event, events.AliasEvent):
            self._alias(str(event.anchor))
        elif isinstance(event, events.ScalarEvent | events.CollectionStartEvent):
            self._begin(event)
        elif isinstance(event, events.CollectionEndEvent):
            self._close(self._open.pop())

    def _alias(self, name: str) -> None:
        if name not in self._anchors:
            message = f"no complete &{name[:60]} comes before this alias; if it is text, put it in quotes"
            raise SourceError("syntax", message, self.position)
        node = self._anchors[name]
        self._grow(node.size, node.height)
        self._add(node, None)

    def _begin(self, event: Any) -> None:
        if event.tag not in _KNOWN_TAGS or (event.tag == "!" and getattr(event, "value", None) == ""):
            message = f"{event.tag[:60]} is read as a YAML tag, which a chain cannot have; put it in quotes"
            raise SourceError("syntax", message, self.position)
        if isinstance(event, events.ScalarEvent):
            plain = event.style is None
            is_text = event.tag in _TEXT_TAGS or (event.tag is None and not plain)
            value = event.value if is_text else _resolve(event.value)
            node = _Node(value, self.position, event.value, plain, size=len(event.value) + 1)
            self._grow(node.size, 0)
            self._note_unquoted(event, node)
            self._add(node, event.anchor)
        else:
            self._grow(1, 1)
            value = {} if isinstance(event, events.MappingStartEvent) else []
            self._open.append(_Open(_Node(value, self.position, height=1), event.anchor, bool(event.flow_style)))

    def _note_unquoted(self, event: Any, node: _Node) -> None:
        """YAML does not complain when it ends `text: Order #12` or `{text: Hello, Ada}` early."""
        parent, end = self._open[-1] if self._open else None, event.end_mark.index
        if parent is None:
            return
        if isinstance(parent.node.value, dict) and parent.key is None:
            parent.key_end = end
            return
        if not node.plain:
            return
        if _CURLY_QUOTED.fullmatch(event.value):
            self.unquoted.append(
                (node.position, 'these curly quotes would be part of the text; type straight ones (")')
            )
        if parent.key and not event.value:
            if not (colon := _COLON.match(self._text, parent.key_end)):
                if parent.in_braces:
                    message = 'this key has no value; put text that holds a comma in quotes, or write "key: value"'
                    self.unquoted.append((parent.key.position, message))
                return
            end = colon.end()
        # A remark after a single word, as in `handler: noop #todo`, is likely to be just that.
        word = _HASH_WORD.match(self._text, end)
        if word and (not event.value or " " in event.value or (type(node.value) is str and not word[1][1].isalpha())):
            message = f"{word[1]} begins a comment; put the text in quotes, or a space after the # of a real comment"
            self.unquoted.append((parent.key.position if parent.key else node.position, message))

    def _grow(self, size: int, height: int) -> None:
        self._size += size
        if self._size > limits.DEFINITION_BYTES:
            raise SourceError("too_large", f"with its aliases written out, {TOO_LARGE}", self.position)
        if len(self._open) + height > limits.NESTING:
            raise SourceError("too_large", TOO_DEEP, self.position)

    def _close(self, closed: _Open) -> None:
        node = closed.node
        for source in closed.merged:
            for name, member in source.members.items():
                node.members.setdefault(name, member)
        if isinstance(node.value, dict):
            node.value = {name: member.value for name, (_, member) in node.members.items()}
        else:
            node.value = [member.value for _, member in node.members.values()]
        self._add(node, closed.anchor)

    def _add(self, node: _Node, anchor: str | None) -> None:
        if anchor is not None:
            self._anchors[anchor] = node
        if not self._open:
            self._set_root(node)
            return
        parent = self._open[-1]
        parent.node.size += node.size
        parent.node.height = max(parent.node.height, node.height + 1)
        if isinstance(parent.node.value, list):
            parent.node.members[len(parent.node.members)] = (node.position, node)
        elif parent.key is not None:
            self._set_member(parent, parent.key, node)
            parent.key = None
        elif node.spelling is not None:
            parent.key = node
        elif isinstance(node.value, dict):
            raise SourceError("syntax", _QUOTE_TEMPLATE, parent.node.position)
        else:
            raise SourceError("syntax", "a key cannot be a list; if it is text, put it in quotes", node.position)

    def _set_root(self, node: _Node) -> None:
        if node.spelling == "" and node.plain:
            return  # A stray `---` opens an empty document.
        if self.root is not None:
            raise SourceError("syntax", "a second YAML document begins here; give it a file of its own", node.position)
        self.root = node

    def _set_member(self, parent: _Open, key: _Node, node: _Node) -> None:
        name, members = key.spelling or "", parent.node.members
        if name == "<<" and key.plain:
            sources = [member for _, member in node.members.values()] if isinstance(node.value, list) else [node]
            if not all(isinstance(source.value, dict) for source in sources):
                raise SourceError("syntax", "<< merges a mapping or a list of them, as in <<: *base", key.position)
            parent.merged += sources
            return
        if name in members:
            self.duplicates.append(DuplicateKey(name, members[name][0], key.position))
        members[name] = (key.position, node)

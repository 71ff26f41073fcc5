"""Parses the syntax of Go's `text/template` into a tree. Names are checked later, in `analysis`.

An action is the code between `{{` and `}}`. It holds a keyword such as `if`, or a pipeline: commands separated by `|`.
A command is a list of terms, of which the first is called with the others.
"""

import cmath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...schemas import limits
from .errors import TemplateError

TOO_DEEP = f"the template is nested too deeply; the limit is {limits.NESTING} levels"

_WHITESPACE = " \t\r\n"
_KEYWORDS = {"if", "with", "range", "else", "end", "break", "continue", "define", "template", "block"}
_CONSTANTS = {"true": True, "false": False, "nil": None}
_OPENING = re.compile(r"\{\{(?P<trim>-[ \t\r\n])?(?P<comment>/\*)?")
_COMMENT_CLOSING = re.compile(r"\*/(?:\}\}|[ \t\r\n]-\}\}[ \t\r\n]*)")
_TOKEN = re.compile(
    r"""
      (?P<close> \}\} | [ \t\r\n]++ -\}\} [ \t\r\n]* )
    | (?P<space> [ \t\r\n]+ )
    | (?P<number> (?: \.?\d | [+-][.\d] ) [\w.+-]* )
    | (?P<field> \.\w+ )
    | (?P<variable> \$\w* )
    | (?P<string> "(?:\\.|[^"\\\n])*+" | `[^`]*+` )
    | (?P<character> '(?:\\.|[^'\\\n])*+' )
    | (?P<word> \w+ )
    | (?P<symbol> := | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_UNCLOSED_QUOTES = {
    '"': 'a string opened with " is not closed on its line',
    "`": "a string opened with ` is never closed",
    "'": "a ' is not closed on its line; strings take double quotes",
}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.)", re.DOTALL)
_LETTER_ESCAPES = dict(zip("abfnrtv\\", "\a\b\f\n\r\t\v\\", strict=True))
_EXCERPT_CHARS = 120


@dataclass(slots=True, eq=False)
class Node:
    """A part of a template, with its line and the start of its source text for error messages."""

    line: int
    excerpt: str


@dataclass(slots=True, eq=False)
class LiteralNode(Node):
    """A string, number, character (as its code), boolean or `nil` (as None)."""

    value: Any


@dataclass(slots=True, eq=False)
class FunctionNode(Node):
    """The name of a function."""

    name: str


@dataclass(slots=True, eq=False)
class AccessNode(Node):
    """Zero or more fields read from `root`, which is ".", a `$variable` or a pipeline in parentheses."""

    root: "str | PipelineNode"
    fields: list[str]


Term = LiteralNode | FunctionNode | AccessNode


@dataclass(slots=True, eq=False)
class CommandNode(Node):
    """One stage of a pipeline."""

    terms: list[Term]


@dataclass(slots=True, eq=False)
class PipelineNode(Node):
    """Commands whose result is printed, or is stored in `variables` by `:=` or, if `assigns`, by `=`."""

    commands: list[CommandNode]
    variables: list[str]
    assigns: bool = False


@dataclass(slots=True, eq=False)
class ControlNode:
    """An `if`, `with` or `range`. `else_body` is None if there is no `else`."""

    keyword: str
    pipeline: PipelineNode
    body: "Body"
    else_body: "Body | None"


@dataclass(slots=True, eq=False)
class TemplateCallNode:
    """A `template` action, or the call that a `block` makes to itself."""

    line: int
    name: str
    pipeline: PipelineNode | None


@dataclass(slots=True, eq=False)
class JumpNode:
    """A `break` or `continue`."""

    keyword: str


Body = list[str | PipelineNode | ControlNode | TemplateCallNode | JumpNode]
"""A sequence of literal text and actions."""


def parse(source: str) -> tuple[Body, dict[str, Body]]:
    """Return the template's main body, and the templates that it defines by name."""
    parser = _TemplateParser(source)
    return parser.parse_body(depth=0), parser.definitions


class _TemplateToken(NamedTuple):
    """A piece of source. The `kind` of a keyword or a symbol is its own text."""

    kind: str
    text: str
    start: int
    line: int


def _tokenize(source: str) -> Iterator[_TemplateToken]:
    """Yield the text between actions and the tokens inside them, without comments or trimmed whitespace."""
    position, line = 0, 1
    while opening := _OPENING.search(source, position):
        text = source[position : opening.start()]
        if kept := text.rstrip(_WHITESPACE) if opening["trim"] else text:
            yield _TemplateToken("text", kept, position, line)
        line += text.count("\n")
        if opening["comment"]:
            position = _skip_comment(source, opening.end(), line)
        else:
            tokens = list(_tokenize_action(source, opening, line))
            yield from tokens
            position = tokens[-1].start + len(tokens[-1].text)
        line += source.count("\n", opening.start(), position)
    if position < len(source):
        yield _TemplateToken("text", source[position:], position, line)
    yield _TemplateToken("eof", "", len(source), line)


def _skip_comment(source: str, position: int, line: int) -> int:
    """Return the position after the comment whose text starts at `position`."""
    if (end := source.find("*/", position)) < 0:
        raise TemplateError("a comment opened with {{/* is never closed with */}}", line)
    if not (closing := _COMMENT_CLOSING.match(source, end)):
        line += source.count("\n", position, end)
        raise TemplateError("a comment must end with */}}, with nothing in between", line)
    return closing.end()


def _tokenize_action(source: str, opening: re.Match[str], first_line: int) -> Iterator[_TemplateToken]:
    yield _TemplateToken("open", opening[0], opening.start(), first_line)
    line = first_line + opening[0].count("\n")
    for match in _TOKEN.finditer(source, opening.end()):
        kind, text = match.lastgroup or "", match[0]
        if text in _UNCLOSED_QUOTES:
            raise TemplateError(_UNCLOSED_QUOTES[text], line)
        if kind != "space":
            yield _TemplateToken(text if kind == "symbol" or text in _KEYWORDS else kind, text, match.start(), line)
        if kind == "close":
            return
        line += text.count("\n")
    raise TemplateError("an action opened with {{ is never closed with }}", first_line)


class _TemplateParser:
    """A recursive-descent parser. `depth` counts the enclosing blocks, or the enclosing parentheses."""

    def __init__(self, source: str) -> None:
        self.definitions: dict[str, Body] = {}
        self._source = source
        self._tokens = list(_tokenize(source))
        self._index = 0

    def parse_body(self, depth: int, *, in_range: bool = False, until: tuple[str, ...] = ()) -> Body:
        """Parse up to and including one of the keywords in `until`, or else to the end of the source."""
        body: Body = []
        opening_line = self._previous.line
        if depth > limits.NESTING:
            raise TemplateError(TOO_DEEP, opening_line)
        while not self._accept("eof"):
            if text := self._accept("text"):
                body.append(text.text)
                continue
            self._expect("open")
            if self._accept(*until):
                return body
            body += self._parse_action(depth, in_range)
        if until:
            raise TemplateError("the block that opens here has no {{end}}", opening_line)
        return body

    def _parse_action(self, depth: int, in_range: bool) -> Body:
        """Parse what follows `{{`, and return the action's node, or nothing for a `define`."""
        keyword = self._accept(*_KEYWORDS)
        if not keyword:
            return [self._parse_pipeline("close")]
        match keyword.kind:
            case "if" | "with" | "range":
                return [self._parse_control(keyword.kind, depth, in_range)]
            case "break" | "continue" if in_range:
                self._expect("close")
                return [JumpNode(keyword.kind)]
            case "define" if depth == 0:
                name = self._parse_name()
                self._expect("close")
                self._parse_definition(name, depth)
                return []
            case "template":
                name = self._parse_name()
                pipeline = None if self._accept("close") else self._parse_pipeline("close")
                return [TemplateCallNode(keyword.line, name, pipeline)]
            case "block":
                call = TemplateCallNode(keyword.line, self._parse_name(), self._parse_pipeline("close"))
                self._parse_definition(call.name, depth)
                return [call]
        misplaced = {
            "end": "this {{end}} closes nothing",
            "else": "this {{else}} belongs to no if, with or range, or follows another {{else}}",
            "define": "a define cannot stand inside another block",
        }
        message = misplaced.get(keyword.kind, "{{" + keyword.kind + "}} can stand only inside a range")
        raise TemplateError(message, keyword.line)

    def _parse_control(self, keyword: str, depth: int, in_range: bool) -> ControlNode:
        pipeline = self._parse_pipeline("close")
        body = self.parse_body(depth + 1, in_range=in_range or keyword == "range", until=("else", "end"))
        else_body = None
        if self._previous.kind == "else":
            if keyword != "range" and self._accept(keyword):
                # `else if` and `else with` share the `end` of the first branch.
                return ControlNode(keyword, pipeline, body, [self._parse_control(keyword, depth, in_range)])
            self._expect("close")
            else_body = self.parse_body(depth + 1, in_range=in_range, until=("end",))
        self._expect("close")
        return ControlNode(keyword, pipeline, body, else_body)

    def _parse_name(self) -> str:
        if not (name := self._accept("string")):
            raise TemplateError("expected quoted template name", self._next.line)
        return _unquote(name)

    def _parse_definition(self, name: str, depth: int) -> None:
        """Parse the body of a named template. As in Go, a blank definition never conflicts with another."""
        body = self.parse_body(depth + 1, until=("end",))
        line = self._expect("close").line
        if name not in self.definitions or (_is_blank(self.definitions[name]) and not _is_blank(body)):
            self.definitions[name] = body
        elif not _is_blank(body):
            raise TemplateError(f"multiple definition of {name[:100]}", line)

    def _parse_pipeline(self, closing: str, depth: int = 0) -> PipelineNode:
        """Parse a pipeline and the token of kind `closing` that ends it."""
        first = self._next
        variables, assigns = self._parse_declarations()
        commands = [self._parse_command(closing, depth)]
        while self._accept("|") and self._next.kind != closing:
            commands.append(self._parse_command(closing, depth))
            if isinstance(head := commands[-1].terms[0], LiteralNode) or head.excerpt == ".":
                raise TemplateError("a | must be followed by a function", head.line)
        pipeline = PipelineNode(*self._span(first), commands, variables, assigns)
        self._expect(closing)
        return pipeline

    def _parse_declarations(self) -> tuple[list[str], bool]:
        """Parse `$a, $b :=` or `$a =` if present. Return the names, and whether it is an assignment."""
        start, names = self._index, []
        while variable := self._accept("variable"):
            names.append(variable.text)
            if operator := self._accept(":=", "="):
                return names, operator.kind == "="
            if not self._accept(","):
                break
        self._index = start
        return [], False

    def _parse_command(self, closing: str, depth: int) -> CommandNode:
        first = self._next
        if first.kind == closing:
            raise TemplateError("a value is missing here", first.line)
        terms = [self._parse_term(depth)]
        while self._next.kind not in (closing, "|"):
            if self._is_adjacent():
                raise self._unexpected()
            terms.append(self._parse_term(depth))
        return CommandNode(*self._span(first), terms)

    def _parse_term(self, depth: int) -> Term:
        if not (token := self._accept("string", "character", "number", "word", "field", "variable", ".", "(")):
            raise self._unexpected()
        if token.kind in ("string", "character", "number") or token.text in _CONSTANTS:
            return LiteralNode(*self._span(token), _literal_value(token))
        if token.kind == "(" and depth >= limits.NESTING:
            raise TemplateError(TOO_DEEP, token.line)
        root: str | PipelineNode = "." if token.kind == "field" else token.text
        if token.kind == "(":
            root = self._parse_pipeline(")", depth + 1)
        fields = [token.text[1:]] if token.kind == "field" else []
        while token.kind != "." and self._is_adjacent() and (field := self._accept("field")):
            fields.append(field.text[1:])
        if token.kind == "word":
            span = token.line, token.text
            function = FunctionNode(*span, token.text)
            if not fields:
                return function
            # `now.Year` means `(now).Year`.
            root = PipelineNode(*span, [CommandNode(*span, [function])], [])
        return AccessNode(*self._span(token), root, fields)

    @property
    def _next(self) -> _TemplateToken:
        return self._tokens[self._index]

    @property
    def _previous(self) -> _TemplateToken:
        return self._tokens[self._index - 1]

    def _accept(self, *kinds: str) -> _TemplateToken | None:
        """Consume and return the next token if it is of one of these kinds."""
        if self._next.kind not in kinds:
            return None
        self._index += 1
        return self._previous

    def _expect(self, kind: str) -> _TemplateToken:
        if not (token := self._accept(kind)):
            raise self._unexpected()
        return token

    def _is_adjacent(self) -> bool:
        """Return whether the next token follows the previous one with no space between."""
        return self._next.start == self._previous.start + len(self._previous.text)

    def _span(self, first: _TemplateToken) -> tuple[int, str]:
        """Return the line and the excerpt of a node that runs from `first` to the last token consumed."""
        end = self._previous.start + len(self._previous.text)
        return first.line, self._source[first.start : min(end, first.start + _EXCERPT_CHARS)]

    def _unexpected(self) -> TemplateError:
        """Return the error for the next token, with advice for the common mistakes."""
        token, previous = self._next, self._previous
        message = f"unexpected {token.text[:40].strip()} in an action"
        if token.kind in ("close", ")"):
            message = "a ( is never closed" if token.kind == "close" else "a ) has no ( before it"
        elif token.kind == ":" and previous.kind == "word":
            message = f'"{previous.text[:100]}:" begins no known macro; a macro has no spaces around its name'
        elif dashed := re.match(r"\.(\w+(?:-\w+)+)", self._source[previous.start : token.start + 200]):
            message += f'; a name with a dash is read with index, as in index . "{dashed[1]}"'
        return TemplateError(message, token.line)


def _is_blank(body: Body) -> bool:
    return all(isinstance(node, str) and node.isspace() for node in body)


def _literal_value(token: _TemplateToken) -> Any:
    if token.kind == "word":
        return _CONSTANTS[token.text]
    if token.kind == "number":
        return _number(token)
    text = _unquote(token)
    if token.kind == "character" and len(text) != 1:
        raise TemplateError("single quotes hold one character; strings take double quotes", token.line)
    return text if token.kind == "string" else ord(text)


def _unquote(token: _TemplateToken) -> str:
    """Return the value of a string or character literal."""
    quote, content = token.text[0], token.text[1:-1]
    if quote == "`":
        return content.replace("\r", "")

    def unescape(match: re.Match[str]) -> str:
        escape = match[1]
        if escape == quote or escape in _LETTER_ESCAPES:
            return _LETTER_ESCAPES.get(escape, quote)
        if len(escape) > 1:
            code = int(escape, 8) if escape[0].isdigit() else int(escape[1:], 16)
            if quote == '"' and code >= 0x80 and escape[0] not in "uU":
                # In a string, \xNN and \NNN are bytes of UTF-8. They are decoded together below.
                return chr(0xDC00 + code)
            if code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
                return chr(code)
        raise TemplateError(r"a string has an unknown escape; write \\ for a backslash, or use `backticks`", token.line)

    return _ESCAPE.sub(unescape, content).encode(errors="surrogateescape").decode(errors="surrogateescape")


def _number(token: _TemplateToken) -> complex:
    """Return the value of a number literal. Go's syntax is Python's, except for `017`, `0x1p-2` and `2i`."""
    # Encoding turns digits of other scripts, which Python would accept, into "?".
    text = token.text.lower().encode("ascii", "replace").decode()
    digits = text.lstrip("+-")
    try:
        if re.search("[0-9.]i$", text):
            number = complex(text[:-1] + "j")
        elif digits.startswith("0x"):
            number = float.fromhex(text.replace("_", "")) if "p" in text else int(text, 0)
        elif "." in text or "e" in text or (len(digits) > 100 and digits.isdigit()):
            # `int` cannot read thousands of digits, but `float` can, and then the number is found too large.
            number = int(float(text)) if digits.isdigit() else float(text)
        else:
            number = int(text, 8 if re.fullmatch("0[0-9_]+", digits) else 0)
    except OverflowError:
        number = cmath.inf
    except ValueError:
        raise TemplateError(f"bad number syntax: {token.text[:100]!r}", token.line) from None
    if not (-(2**63) <= number < 2**64 if isinstance(number, int) else cmath.isfinite(number)):
        raise TemplateError("a number is too large", token.line)
    return number

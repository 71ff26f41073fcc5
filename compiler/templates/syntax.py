"""gotpl's parser, mended where it departs from Go, with errors in an author's terms."""

import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...schemas import limits
from .errors import TemplateError


@contextmanager
def _without_gotpl_init() -> Iterator[None]:
    """Import parts of gotpl without its `__init__`, whose engines take three times as long to load as the parser."""
    spec = None if "gotpl" in sys.modules else importlib.util.find_spec("gotpl")
    if spec:
        sys.modules["gotpl"] = importlib.util.module_from_spec(spec)
    try:
        yield
    finally:
        if spec:
            del sys.modules["gotpl"]


with _without_gotpl_init():
    from gotpl.errors import TemplateSyntaxError
    from gotpl.parse import nodes
    from gotpl.parse.lexer import lex
    from gotpl.parse.parser import ParserLimits, _Parser
    from gotpl.parse.tokens import Token, TokenKind

__all__ = ["TOO_DEEP", "nodes", "parse"]

TOO_DEEP = f"the template is nested too deeply; the limit is {limits.NESTING} levels"

_BYTE_ESCAPE = re.compile(r"\\(?:x([89a-fA-F][0-9a-fA-F])|([23][0-7]{2})|.)")
_WORDING = {
    "unclosed action": "an action opened with {{ is never closed with }}",
    "unclosed comment": "a comment opened with {{/* is never closed with */}}",
    "comment ends before closing delimiter": "a comment must end with */}}, with nothing in between",
    "unclosed left paren": "a ( is never closed",
    "unexpected right paren": "a ) has no ( before it",
    "unterminated quoted string": 'a string opened with " is not closed on its line',
    "unterminated raw quoted string": "a string opened with ` is never closed",
    "unterminated character constant": "a ' is not closed on its line; strings take double quotes",
    "invalid character constant": "single quotes hold one character; strings take double quotes",
    "invalid quoted literal": r"a string has an unknown escape; write \\ for a backslash, or use `backticks`",
    "invalid numeric literal": "a number is too large",
    "missing value for command": "a value is missing here",
    "unexpected end": "this {{end}} closes nothing",
    "unexpected else": "this {{else}} belongs to no if, with or range, or follows another {{else}}",
    "unexpected define in control body": "a define cannot stand inside another block",
    "break outside range": "{{break}} can stand only inside a range",
    "continue outside range": "{{continue}} can stand only inside a range",
    "template nesting limit exceeded": TOO_DEEP,
}


class _GoParser(_Parser):
    def parse_list(self, stop_kinds: set[TokenKind], *, depth: int, top_level: bool) -> Any:
        opening = self.tokens[self.index - 1]
        try:
            return super().parse_list(stop_kinds, depth=depth, top_level=top_level)
        except TemplateSyntaxError as error:
            if str(error).endswith("unexpected EOF"):
                raise TemplateError("the block that opens here has no {{end}}", opening.line) from None
            raise

    def parse_block(self, depth: int) -> nodes.BlockNode:
        # A block is a template of its own, so it cannot leave a range around it.
        outer, self.range_depth = self.range_depth, 0
        block = super().parse_block(depth)
        self.range_depth = outer
        return block

    def parse_term(self) -> nodes.TermNode:
        term = super().parse_term()
        if not isinstance(term, nodes.IdentifierNode) or self.peek().kind is not TokenKind.FIELD:
            return term
        # `now.Year` means `(now).Year`.
        fields, end = self.collect_following_fields(term.end)
        call = nodes.PipeNode((), False, (nodes.CommandNode((term,), term.start, term.end),), term.start, term.end)
        return nodes.ParenthesizedNode(call, fields, term.start, end)

    def unquote_go(self, token: Token) -> str:
        text = super().unquote_go(token)
        if token.kind is not TokenKind.STRING or text.isascii():
            return text
        # In a string, \xNN and \NNN are bytes of UTF-8, not characters.
        marked = _BYTE_ESCAPE.sub(_mark_byte, token.value)
        text = super().unquote_go(Token(token.kind, marked, token.start, token.end, token.line))
        return text.encode(errors="surrogateescape").decode(errors="surrogateescape")

    def validate_number(self, token: Token, *, is_complex: bool) -> None:
        try:
            super().validate_number(token, is_complex=is_complex)
        except ValueError:
            # Python refuses to read thousands of digits.
            raise self.error(token, "invalid numeric literal") from None

    def unexpected(self, token: Token) -> TemplateSyntaxError:
        before = self.tokens[self.index - 1]
        if token.value == ":" and before.kind is TokenKind.IDENTIFIER:
            return self.error(token, f'"{before.value}:" begins no known macro; a macro has no spaces around its name')
        return self.error(token, f"unexpected {token.value[:40].strip() or 'space'} in an action")


def _mark_byte(escape: re.Match[str]) -> str:
    if not escape.lastindex:
        return escape[0]
    return chr(0xDC00 + (int(escape[1], 16) if escape[1] else int(escape[2], 8)))


def parse(source: str) -> nodes.ParsedTemplate:
    """Syntax only: names are not looked up."""
    try:
        return _GoParser(source, tuple(lex(source)), "", ParserLimits(max_nesting=limits.NESTING)).parse_document()
    except TemplateSyntaxError as error:
        message = str(error).split(": ", 1)[1][:200]
        if message.startswith("non executable command"):
            message = "a | must be followed by a function"
        if dashed := re.search(r"\.(\w+(?:-\w+)+)", _around(source, error.position)):
            message += f'; a name with a dash is read with index, as in index . "{dashed[1]}"'
        raise TemplateError(_WORDING.get(message, message), error.line) from None


def _around(source: str, position: int) -> str:
    """The text on both sides of a position that holds a dash; else nothing."""
    raw = source.encode(errors="replace")
    if raw[position : position + 1] != b"-":
        return ""
    return raw[max(raw.rfind(b".", 0, position), 0) : position + 200].decode(errors="ignore").split()[0]

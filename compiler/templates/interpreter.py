"""Runs a parsed template by the rules of Go's `text/template`.

A template reaches only dict keys, a record's fields, and the functions and methods in our tables: never an attribute
of a Python object.
"""

import io
from collections.abc import Generator, Iterable, Sequence
from functools import lru_cache
from typing import Any

from .analysis import Template
from .calls import Argument, call, call_method, has_method, require_present
from .errors import TemplateError, suggestion
from .model import NULL, Missing, Record, as_integer, byte_length, describe, is_integer, is_nil, is_true, valid_text
from .printing import show
from .rendering import CALL_DEPTH, check_bytes, check_time, for_data
from .syntax import nodes

_Jump = nodes.BreakNode | nodes.ContinueNode | None
_Walk = Generator[tuple[nodes.ListNode, Any], None, _Jump]
"""Yields each template that it calls, with its argument, and returns the jump that ended it."""

_NOT_PIPED: Any = object()


class Interpreter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._output = io.StringIO(newline="")
        self._size = 0
        self._position = 0
        self._variables: list[list[Any]] = []

    def text(self, dot: Any) -> str:
        # Calls are kept on a list, so that their depth does not depend on Python's stack.
        calls = [(self._walk(self._template.root, dot), [["$", dot]])]
        try:
            while calls:
                walk, self._variables = calls[-1]
                if (callee := next(walk, None)) is None:
                    calls.pop()
                    continue
                check_time()
                if len(calls) > CALL_DEPTH:
                    raise TemplateError(f"templates call each other more than {CALL_DEPTH:,} levels deep")
                calls.append((self._walk(*callee), [["$", callee[1]]]))
        except TemplateError as error:
            raise self._placed(error) from None
        text = valid_text(self._output.getvalue())
        check_bytes(byte_length(text))
        return text

    def value(self, pipeline: nodes.PipeNode, dot: Any) -> Any:
        self._variables = [["$", dot]]
        try:
            return require_present(self._pipeline(pipeline, dot))
        except TemplateError as error:
            raise self._placed(error) from None

    def _placed(self, error: TemplateError) -> TemplateError:
        return TemplateError(valid_text(str(error)), error.line or self._template.line(self._position))

    def _write(self, text: str) -> None:
        self._size += len(text)
        check_bytes(self._size)
        self._output.write(text)

    def _walk(self, block: nodes.ListNode, dot: Any) -> _Walk:
        for node in block.nodes:
            match node:
                case nodes.TextNode():
                    self._write(node.text)
                case nodes.ActionNode():
                    value = self._pipeline(node.pipeline, dot)
                    if not node.pipeline.declarations:
                        self._write(_printed(value))
                case nodes.IfNode() | nodes.WithNode() | nodes.RangeNode():
                    declared = len(self._variables)
                    jump = yield from (self._range(node, dot) if type(node) is nodes.RangeNode else self._if(node, dot))
                    del self._variables[declared:]
                    if jump:
                        return jump
                case nodes.TemplateCallNode() | nodes.BlockNode():
                    self._position = node.start
                    yield self._template.body(node), self._pipeline(node.pipeline, dot) if node.pipeline else NULL
                case _:
                    return node
        return None

    def _if(self, node: nodes.IfNode | nodes.WithNode | nodes.RangeNode, dot: Any) -> _Walk:
        value = self._pipeline(node.pipeline, dot)
        if is_true(value):
            return self._walk(node.body, value if isinstance(node, nodes.WithNode) else dot)
        return self._walk(node.else_body or nodes.ListNode(()), dot)

    def _range(self, node: nodes.RangeNode, dot: Any) -> _Walk:
        value = self._pipeline(node.pipeline, dot)
        names = [variable.name for variable in node.pipeline.declarations]
        declared, ran = len(self._variables), False
        for key, item in self._turns(node, value):
            check_time()
            ran = True
            for name, part in zip(reversed(names), (item, key), strict=False):
                self._variable(name)[1] = part
            jump = yield from self._walk(node.body, item)
            del self._variables[declared:]
            if isinstance(jump, nodes.BreakNode):
                break
        if ran or not node.else_body:
            return None
        # In Go a break in the else part ends this range, while a continue goes to the range around it.
        jump = yield from self._walk(node.else_body, dot)
        return jump if isinstance(jump, nodes.ContinueNode) else None

    def _turns(self, node: nodes.RangeNode, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, list):
            return enumerate(value)
        if isinstance(value, dict):
            return [(key, value[key]) for key in sorted(value)]
        if is_nil(value):
            if not node.else_body:
                require_present(value)
            return ()
        count = as_integer(value)
        if not is_integer(count):
            source = self._template.excerpt(node.pipeline.commands[-1])
            advice = "; convert it with int" if isinstance(value, float) else ""
            raise TemplateError(f"range takes a list, a dict or an int, but {source} is {describe(value)}{advice}")
        if len(node.pipeline.declarations) > 1:
            raise TemplateError("a range over an int sets only one variable")
        kind = type(count) if not hasattr(count, "name") else int
        return ((None, kind(number)) for number in range(count))

    def _variable(self, name: str) -> list[Any]:
        for variable in reversed(self._variables):
            if variable[0] == name:
                return variable
        raise TemplateError(f"{name} is not declared here")

    def _pipeline(self, pipeline: nodes.PipeNode, dot: Any) -> Any:
        value = _NOT_PIPED
        for command in pipeline.commands:
            self._position = command.start
            first, *terms = command.arguments
            if isinstance(first, nodes.NilNode):
                raise TemplateError("nil can only be a function's argument")
            value = self._term(first, dot, terms, value)
            if value is None:
                value = NULL
        for variable in pipeline.declarations:
            if pipeline.is_assignment:
                self._variable(variable.name)[1] = value
            else:
                self._variables.append([variable.name, value])
        return value

    def _term(
        self, term: nodes.TermNode, dot: Any, terms: Sequence[nodes.TermNode] = (), piped: Any = _NOT_PIPED
    ) -> Any:
        """The value of `term`, which is given the arguments `terms` and `piped` if there are any."""
        match term:
            case nodes.IdentifierNode("and" | "or"):
                return self._short_circuit(term.name, dot, terms, piped)
            case nodes.IdentifierNode():
                arguments = self._arguments(dot, terms, piped)
                self._position = term.start
                return call(term.name, arguments)
            case nodes.FieldNode():
                value, fields = dot, term.fields
            case nodes.VariableNode():
                value, fields = self._variable(term.name)[1], term.fields
            case nodes.ParenthesizedNode():
                value, fields = self._pipeline(term.pipeline, dot), term.fields
            case _:
                value, fields = dot if isinstance(term, nodes.DotNode) else _constant(term), ()
        for index, name in enumerate(fields, 1):
            if type(value) is dict or not has_method(value, name):
                value = self._field(value, name, term)
            elif index < len(fields):
                value = call_method(value, name, [])
            else:
                return call_method(value, name, self._arguments(dot, terms, piped))
            if index == len(fields) - 1 and type(value) is Missing:
                # Go gives up on the rest of the chain before it looks at the arguments.
                return Missing(self._template.excerpt(term))
        if terms or piped is not _NOT_PIPED:
            raise TemplateError(f"{self._template.excerpt(term)} is not a function, so it takes no arguments")
        return value

    def _field(self, value: Any, name: str, term: nodes.TermNode) -> Any:
        if isinstance(value, dict) and name in value:
            return value[name]
        if isinstance(value, dict | Missing):
            return Missing(self._template.excerpt(term))
        if isinstance(value, Record) and name in value.fields:
            return value.fields[name]
        advice = ""
        if isinstance(value, Record):
            advice = suggestion(name, value.fields) or f"; its fields are {', '.join(value.fields)}"
        elif isinstance(value, str) and value.lstrip().startswith("{"):
            advice = "; if it holds JSON, decode it with fromJson"
        raise TemplateError(f'in {self._template.excerpt(term)}, {describe(value)} has no field "{name}"{advice}')

    def _arguments(self, dot: Any, terms: Sequence[nodes.TermNode], piped: Any) -> list[Argument]:
        arguments = [Argument(self._term(term, dot), term) for term in terms]
        return arguments if piped is _NOT_PIPED else [*arguments, Argument(piped, None)]

    def _short_circuit(self, name: str, dot: Any, terms: Sequence[nodes.TermNode], piped: Any) -> Any:
        if not terms and piped is _NOT_PIPED:
            raise TemplateError(f"{name} takes at least 1 argument, but got 0")
        value = None
        for term in terms:
            value = self._term(term, dot)
            if is_true(value) == (name == "or"):
                return value
        return value if piped is _NOT_PIPED else piped


def _printed(value: Any) -> str:
    if type(value) is not Missing:
        return show(value)
    require_present(value)
    return "null" if for_data() else "<no value>"


def _constant(term: nodes.TermNode) -> Any:
    match term:
        case nodes.StringNode() | nodes.BoolNode():
            return term.value
        case nodes.CharacterNode():
            return ord(term.value)
        case nodes.NumberNode() | nodes.ComplexNode():
            return _number(term.text)
    return None


@lru_cache(maxsize=1024)
def _number(written: str) -> complex:
    text = written.replace("_", "").lower()
    digits = text.lstrip("+-")
    try:
        if text.endswith("i"):
            return complex(text[:-1] + "j")
        if digits.startswith("0x") and "p" in digits:
            return float.fromhex(text)
        if not digits.startswith("0x") and ("." in digits or "e" in digits):
            return float(text)
        number = int(text, 8 if digits.startswith("0") and digits.isdigit() else 0)
    except ValueError:
        raise TemplateError(f"{written} is not a number") from None
    if number >= 2**63:
        raise TemplateError(f"{written} is too large for an int")
    return number

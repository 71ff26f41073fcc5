"""One pass over a parsed template: that its names exist, and which variables it reads."""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from .errors import TemplateError, suggestion
from .signatures import IMPURE, MUTATING, SIGNATURES, WITHHELD
from .syntax import TOO_DEEP, nodes, parse

_CACHED_CHARS = 64 * 1024


def analyse(source: str) -> "Template":
    return _cached(source) if len(source) <= _CACHED_CHARS else Template(source)


class Template:
    """A template that parses and names only functions and `$variables` that exist.

    While walking, `top` says that dot is still the data that the template was given. A defined template sees that data
    only if a call passes it on, which counts as reading all of it.
    """

    def __init__(self, source: str) -> None:
        source = re.sub("[\ud800-\udfff]", "\ufffd", source)
        self.names: set[str] = set()
        self.whole = False
        self.leading: list[tuple[str, int]] = []
        self.compiled: dict[int, Callable[..., Any]] = {}
        """The interpreter's pipelines, by position, so that they are cached with the template."""
        self._functions: set[str] = set()
        self._calls: list[nodes.TemplateCallNode] = []
        self._source = source.encode()
        self._line_ends = [found.start() for found in re.finditer(b"\n", self._source)]
        try:
            parsed = parse(source)
            self.root = parsed.root
            self.definitions = {definition.name: definition.body for definition in parsed.definitions}
            self._in_root = False
            for body in self.definitions.values():
                self._block(body, {"$"}, top=False)
            self._in_root = True
            self._block(self.root, {"$"}, top=True)
        except RecursionError:
            raise TemplateError(TOO_DEEP) from None

    @property
    def impure(self) -> bool:
        return not self._functions.isdisjoint(IMPURE)

    @property
    def mutates(self) -> bool:
        return not self._functions.isdisjoint(MUTATING)

    def line(self, position: int) -> int:
        return bisect_left(self._line_ends, position) + 1

    def excerpt(self, node: nodes.TermNode | nodes.CommandNode | nodes.PipeNode) -> str:
        return self._source[node.start : min(node.end, node.start + 120)].decode(errors="ignore")

    def body(self, call: nodes.TemplateCallNode | nodes.BlockNode) -> nodes.ListNode:
        if call.name not in self.definitions:
            message = f'the template "{call.name}" is not defined{suggestion(call.name, self.definitions)}'
            raise TemplateError(message, self.line(call.start))
        return self.definitions[call.name]

    def require_templates(self) -> None:
        """Go looks a template up only when the call is reached, so rendering does not ask for this."""
        for call in self._calls:
            self.body(call)

    def _block(self, block: nodes.ListNode, scope: set[str], top: bool) -> None:
        for node in block.nodes:
            match node:
                case nodes.ActionNode(pipeline):
                    first = pipeline.commands[0].arguments[0]
                    if top and isinstance(first, nodes.FieldNode) and not pipeline.declarations:
                        self.leading.append((first.fields[0], self.line(first.start)))
                    self._pipeline(pipeline, scope, top)
                case nodes.IfNode() | nodes.WithNode() | nodes.RangeNode():
                    inner = set(scope)
                    self._pipeline(node.pipeline, inner, top, slots=2 if isinstance(node, nodes.RangeNode) else 1)
                    self._block(node.body, inner, top and isinstance(node, nodes.IfNode))
                    if node.else_body:
                        self._block(node.else_body, inner, top)
                case nodes.TemplateCallNode() | nodes.BlockNode():
                    if isinstance(node, nodes.TemplateCallNode):
                        self._calls.append(node)
                    if node.pipeline:
                        self._pipeline(node.pipeline, scope, top)

    def _pipeline(self, pipeline: nodes.PipeNode, scope: set[str], top: bool, slots: int = 1) -> None:
        for command in pipeline.commands:
            terms = command.arguments
            match terms:
                case (nodes.IdentifierNode("index" | "get" | "hasKey"), data, nodes.StringNode(name), *rest) if (
                    self._is_data(data, top)
                ):
                    self.names.add(name)
                    terms = rest
            for term in terms:
                self._term(term, scope, top)
        if len(pipeline.declarations) > slots:
            message = "too many variables; a range sets at most two, and any other action one"
            raise TemplateError(message, self.line(pipeline.start))
        for variable in pipeline.declarations:
            if pipeline.is_assignment:
                self._require_variable(variable, scope)
            scope.add(variable.name)

    def _is_data(self, term: nodes.TermNode, top: bool) -> bool:
        if isinstance(term, nodes.VariableNode):
            return self._in_root and term.name == "$" and not term.fields
        return top and isinstance(term, nodes.DotNode)

    def _term(self, term: nodes.TermNode, scope: set[str], top: bool) -> None:
        self.whole |= self._is_data(term, top)
        match term:
            case nodes.FieldNode(fields) if top:
                self.names.add(fields[0])
            case nodes.VariableNode(name, fields):
                self._require_variable(term, scope)
                if self._in_root and name == "$":
                    self.names.update(fields[:1])
            case nodes.ParenthesizedNode(pipeline):
                self._pipeline(pipeline, scope, top)
            case nodes.IdentifierNode(name):
                if name not in SIGNATURES:
                    advice = f": {WITHHELD[name]}" if name in WITHHELD else suggestion(name, SIGNATURES)
                    if name not in WITHHELD and (not advice or name in ("input", "previous_output", "last_error")):
                        advice = f"; to read a variable, write .{name}"
                    raise TemplateError(f'there is no function "{name}"{advice}', self.line(term.start))
                self._functions.add(name)

    def _require_variable(self, variable: nodes.VariableNode, scope: set[str]) -> None:
        if variable.name not in scope:
            advice = suggestion(variable.name, scope - {"$"}) or f"; declare it with {variable.name} := ..."
            raise TemplateError(f"{variable.name} is not declared here{advice}", self.line(variable.start))


_cached = lru_cache(maxsize=512)(Template)

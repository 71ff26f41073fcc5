"""Checks that the names in a template exist, and finds out which of the run's variables it reads."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .errors import TemplateError, did_you_mean
from .parser import (
    TOO_DEEP,
    AccessNode,
    Body,
    ControlNode,
    FunctionNode,
    LiteralNode,
    PipelineNode,
    TemplateCallNode,
    Term,
    parse,
)
from .signatures import IMPURE, MUTATING, SIGNATURES, UNSUPPORTED

_MAX_CACHED_CHARS = 64 * 1024


@dataclass(frozen=True)
class References:
    """What a template reads when its dot is the run's variables."""

    names: frozenset[str] = frozenset()
    """The variables that it may read by name."""
    whole: bool = False
    """Whether it uses the variables as a whole, and so may read any of them."""
    leading: tuple[tuple[str, int], ...] = ()
    """The name and line of each action that starts with `.name`."""
    impure: bool = False
    """Whether it may read the clock or draw random numbers."""


def parse_template(source: str) -> "ParsedTemplate":
    """Parse and check a template, reusing the result for a recent source."""
    return _parse_cached(source) if len(source) <= _MAX_CACHED_CHARS else ParsedTemplate(source)


class ParsedTemplate:
    """A syntax tree in which every function and `$variable` is known to exist."""

    def __init__(self, source: str) -> None:
        visitor = _NameVisitor()
        try:
            self.body, self._definitions = parse(re.sub("[\ud800-\udfff]", "\ufffd", source))
            # A named template sees the variables only if a call passes them on, which counts as reading all of them.
            for body in self._definitions.values():
                visitor.visit_body(body, {"$"}, set())
            visitor.visit_body(self.body, {"$"}, {".", "$"})
        except RecursionError:
            raise TemplateError(TOO_DEEP) from None
        impure = not visitor.functions.isdisjoint(IMPURE)
        self.references = References(frozenset(visitor.names), visitor.whole, tuple(visitor.leading), impure)
        self.mutates_dicts = not visitor.functions.isdisjoint(MUTATING)
        self.compiled: dict[PipelineNode, Callable[..., Any]] = {}
        """The interpreter stores compiled pipelines here, so that they are cached with the template."""
        self._calls = visitor.calls

    def called_body(self, call: TemplateCallNode) -> Body:
        """Return the body of the named template that `call` refers to."""
        if call.name not in self._definitions:
            advice = did_you_mean(call.name, self._definitions)
            raise TemplateError(f'the template "{call.name}" is not defined{advice}', call.line)
        return self._definitions[call.name]

    def check_template_calls(self) -> None:
        """Raise if any call names an undefined template. Rendering, as in Go, raises only on reaching the call."""
        for call in self._calls:
            self.called_body(call)


_parse_cached = lru_cache(maxsize=512)(ParsedTemplate)


class _NameVisitor:
    """Walks a tree and collects the names that it uses.

    `scope` holds the declared `$variables`. `roots` holds those of "." and "$" that still refer to the run's variables.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.whole = False
        self.leading: list[tuple[str, int]] = []
        self.functions: set[str] = set()
        self.calls: list[TemplateCallNode] = []

    def visit_body(self, body: Body, scope: set[str], roots: set[str]) -> None:
        for node in body:
            match node:
                case PipelineNode():
                    first = node.commands[0].terms[0]
                    reads_field = isinstance(first, AccessNode) and first.root == "." and first.fields
                    if reads_field and "." in roots and not node.variables:
                        self.leading.append((reads_field[0], first.line))
                    self._visit_pipeline(node, scope, roots)
                case ControlNode(keyword, pipeline):
                    inner = set(scope)
                    self._visit_pipeline(pipeline, inner, roots, max_variables=2 if keyword == "range" else 1)
                    self.visit_body(node.body, inner, roots if keyword == "if" else roots - {"."})
                    self.visit_body(node.else_body or [], inner, roots)
                case TemplateCallNode():
                    self.calls.append(node)
                    if node.pipeline:
                        self._visit_pipeline(node.pipeline, scope, roots)

    def _visit_pipeline(self, pipeline: PipelineNode, scope: set[str], roots: set[str], max_variables: int = 1) -> None:
        for command in pipeline.commands:
            terms = command.terms
            match terms:
                # `index . "name"` reads one variable, although it mentions all of them.
                case [
                    FunctionNode(name="index" | "get" | "hasKey"),
                    AccessNode(root=root, fields=[]),
                    LiteralNode(value=str(name)),
                    *rest,
                ] if root in roots:
                    self.names.add(name)
                    terms = rest
            for term in terms:
                self._visit_term(term, scope, roots)
        if len(pipeline.variables) > max_variables:
            raise TemplateError("too many variables; a range sets at most two, and any other action one", pipeline.line)
        for variable in pipeline.variables:
            if pipeline.assigns:
                _check_declared(variable, scope, pipeline.line)
            scope.add(variable)

    def _visit_term(self, term: Term, scope: set[str], roots: set[str]) -> None:
        match term:
            case FunctionNode():
                _check_function(term)
                self.functions.add(term.name)
            case AccessNode(root=PipelineNode() as pipeline):
                self._visit_pipeline(pipeline, scope, roots)
            case AccessNode(root=root) if root in roots:
                self.names.update(term.fields[:1])
                self.whole |= not term.fields
            case AccessNode(root=str(variable)) if variable != ".":
                _check_declared(variable, scope, term.line)


def _check_function(function: FunctionNode) -> None:
    name = function.name
    if name in SIGNATURES:
        return
    advice = did_you_mean(name, SIGNATURES)
    if name in UNSUPPORTED:
        advice = f": {UNSUPPORTED[name]}"
    elif not advice or name in ("input", "previous_output", "last_error"):
        advice = f"; to read a variable, write .{name}"
    raise TemplateError(f'there is no function "{name}"{advice}', function.line)


def _check_declared(variable: str, scope: set[str], line: int) -> None:
    if variable not in scope:
        advice = did_you_mean(variable, scope - {"$"}) or f"; declare it with {variable} := ..."
        raise TemplateError(f"{variable} is not declared here{advice}", line)

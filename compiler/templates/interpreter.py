"""Runs the text, branches, loops and calls of a template by the rules of Go's `text/template`."""

import io
from collections.abc import Generator, Iterable
from typing import Any

from .analysis import Template
from .calls import require_present
from .errors import TemplateError
from .expressions import Variables, compile_pipeline, variable
from .model import NULL, Missing, Named, as_integer, byte_length, describe, is_integer, is_nil, is_true, valid_text
from .printing import show
from .rendering import CALL_DEPTH, check_bytes, check_time, condition, for_data, strict
from .syntax import nodes

_Jump = nodes.BreakNode | nodes.ContinueNode | None
_Walk = Generator[tuple[nodes.ListNode, Any], None, _Jump]
"""Yields each template that it calls, with its argument, and returns the jump that ended it."""

_NOTHING = nodes.ListNode(())


class Interpreter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._output = io.StringIO(newline="")
        self._position = 0
        self._variables: Variables = []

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
            return require_present(self._evaluate(pipeline, dot))
        except TemplateError as error:
            raise self._placed(error) from None

    def _placed(self, error: TemplateError) -> TemplateError:
        return TemplateError(valid_text(str(error)), error.line or self._template.line(self._position))

    def _evaluate(self, pipeline: nodes.PipeNode, dot: Any) -> Any:
        self._position = pipeline.start
        compiled = self._template.compiled
        if pipeline.start not in compiled:
            compiled[pipeline.start] = compile_pipeline(self._template, pipeline)
        return compiled[pipeline.start](dot, self._variables)

    def _condition(self, pipeline: nodes.PipeNode, dot: Any) -> Any:
        with condition():
            return self._evaluate(pipeline, dot)

    def _walk(self, block: nodes.ListNode, dot: Any) -> _Walk:
        output = self._output
        for node in block.nodes:
            if isinstance(node, nodes.TextNode):
                output.write(node.text)
            elif isinstance(node, nodes.ActionNode):
                value = self._evaluate(node.pipeline, dot)
                if not node.pipeline.declarations:
                    output.write(_no_value(value) if type(value) is Missing else show(value))
            elif isinstance(node, (nodes.IfNode, nodes.WithNode, nodes.RangeNode)):
                declared = len(self._variables)
                jump = yield from (self._range(node, dot) if isinstance(node, nodes.RangeNode) else self._if(node, dot))
                del self._variables[declared:]
                if jump:
                    return jump
            elif isinstance(node, (nodes.BreakNode, nodes.ContinueNode)):
                return node
            else:
                yield self._template.body(node), self._evaluate(node.pipeline, dot) if node.pipeline else NULL
            check_bytes(output.tell())
        return None

    def _if(self, node: nodes.IfNode | nodes.WithNode, dot: Any) -> _Walk:
        value = self._condition(node.pipeline, dot)
        if is_true(value):
            return self._walk(node.body, value if isinstance(node, nodes.WithNode) else dot)
        return self._walk(node.else_body or _NOTHING, dot)

    def _range(self, node: nodes.RangeNode, dot: Any) -> _Walk:
        value = self._condition(node.pipeline, dot)
        targets = [variable(self._variables, declared.name) for declared in node.pipeline.declarations]
        declared, ran = len(self._variables), False
        for key, item in self._turns(node, value):
            check_time()
            ran = True
            if targets:
                # A single variable ends up with the item.
                targets[0][1], targets[-1][1] = key, item
            jump = yield from self._walk(node.body, item)
            del self._variables[declared:]
            if isinstance(jump, nodes.BreakNode):
                break
        if ran:
            return None
        # In Go a break in the else part ends this range, while a continue goes to the range around it.
        jump = yield from self._walk(node.else_body or _NOTHING, dot)
        return jump if isinstance(jump, nodes.ContinueNode) else None

    def _turns(self, node: nodes.RangeNode, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, list):
            return enumerate(value)
        if isinstance(value, dict):
            return [(key, value[key]) for key in sorted(value)]
        if is_nil(value):
            if for_data() and not node.else_body:
                require_present(value)
            return ()
        count = as_integer(value)
        if not is_integer(count):
            source = self._template.excerpt(node.pipeline.commands[-1])
            advice = "; convert it with int" if isinstance(value, float) else ""
            raise TemplateError(f"range takes a list, a dict or an int, but {source} is {describe(value)}{advice}")
        if len(node.pipeline.declarations) > 1:
            raise TemplateError("a range over an int sets only one variable")
        kind = int if isinstance(count, Named) else type(count)
        return ((None, kind(number)) for number in range(count))


def _no_value(value: Missing) -> str:
    require_present(value)
    return "null" if strict() else "<no value>"

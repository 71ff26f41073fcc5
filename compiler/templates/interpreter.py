"""Renders a parsed template by the rules of Go's `text/template`.

Statements are interpreted, and each pipeline is compiled once to a Python closure. A template can reach only dict
keys, struct fields, and the functions and methods in our tables. It never reaches an attribute of a Python object.
"""

import io
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from ...schemas.values import Conversation, Value
from .analysis import ParsedTemplate, parse_template
from .context import (
    MAX_CALL_DEPTH,
    RenderMode,
    check_bytes,
    check_time,
    in_condition,
    is_data_template,
    is_strict,
    render_context,
)
from .conversion import conversation_struct, is_conversation, to_data
from .errors import TemplateError, did_you_mean
from .fmt import format_value
from .functions import ArgumentTerms, bind_function, call_method, has_method, require_present
from .parser import AccessNode, Body, ControlNode, FunctionNode, JumpNode, LiteralNode, PipelineNode, Term
from .values import (
    NULL,
    GoStruct,
    Missing,
    NamedInt,
    as_integer,
    byte_length,
    describe,
    from_json,
    is_integer,
    is_nil,
    is_true,
    size_of,
    valid_text,
)

_Scope = list[list[Any]]
"""A `[name, value]` pair for each `$variable` in scope, innermost last."""
_Expression = Callable[..., Any]
"""Compiled code. It takes dot, the scope, and the piped value if there is one."""
_Execution = Generator[tuple[Body, Any], None, JumpNode | None]
"""A running body. It yields each named template to call, with its dot, and returns the jump that ended it."""


def render_text(source: str, dot: Value | Mapping[str, Value], mode: RenderMode, *, as_json: bool) -> str:
    """Render one template as text."""
    if "{{" not in source:
        return from_json(source)
    template = parse_template(source)
    with render_context(mode, as_json=as_json):
        data = _to_template_value(dot) if isinstance(dot, Value) else _variables_for(template, dot, {})
        return _Interpreter(template).render(NULL if data is None else data)


def render_shape(shape: Any, variables: Mapping[str, Value], *, as_json: bool) -> Any:
    """Render every string inside `shape` as a data template. The limits apply to the shape as a whole."""
    cache: dict[str, Any] = {}
    size = 0

    def render_part(part: Any, path: str) -> Any:
        nonlocal size
        if isinstance(part, dict):
            return {key: render_part(item, f"{path}.{key}" if path else key) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [render_part(item, f"{path}[{index}]") for index, item in enumerate(part)]
        if not isinstance(part, str) or "{{" not in part:
            return from_json(part) if isinstance(part, str) else part
        try:
            template = parse_template(part)
            value = _Interpreter(template).render_value(_variables_for(template, variables, cache))
            check_bytes(size := size + size_of(value))
            return value.origin if part is shape and is_conversation(value) else to_data(value)
        except TemplateError as error:
            raise TemplateError(f"{path}: {error}" if path else str(error), error.line) from None

    with render_context("data", as_json=as_json):
        return render_part(shape, "")


def _variables_for(template: ParsedTemplate, variables: Mapping[str, Value], cache: dict[str, Any]) -> dict[str, Any]:
    """Convert only the variables that the template may read, sharing the results through `cache`."""
    if template.mutates_dicts:
        # Its changes must not be seen by the next template.
        cache = {}
    names = [name for name in variables if template.references.whole or name in template.references.names]
    cache.update({name: _to_template_value(variables[name]) for name in names if name not in cache})
    return {from_json(name): cache[name] for name in names}


def _to_template_value(value: Value) -> Any:
    if isinstance(value.data, Conversation):
        return conversation_struct(value.data)
    return value.data if value.type == "int" else from_json(value.data)


class _Interpreter:
    """One execution of a template."""

    def __init__(self, template: ParsedTemplate) -> None:
        self._template = template
        self._output = io.StringIO(newline="")
        self._line = 1
        self._scope: _Scope = []

    def render(self, dot: Any) -> str:
        """Return the template's output."""
        # Calls of named templates use an explicit stack, so that Python's recursion limit does not bound their depth.
        stack = [(self._execute(self._template.body, dot), [["$", dot]])]
        try:
            while stack:
                execution, self._scope = stack[-1]
                if (call := next(execution, None)) is None:
                    stack.pop()
                    continue
                check_time()
                if len(stack) > MAX_CALL_DEPTH:
                    raise TemplateError(f"templates call each other more than {MAX_CALL_DEPTH:,} levels deep")
                stack.append((self._execute(*call), [["$", call[1]]]))
        except TemplateError as error:
            raise self._with_line(error) from None
        text = valid_text(self._output.getvalue())
        check_bytes(byte_length(text))
        return text

    def render_value(self, dot: Any) -> Any:
        """Return the value of the action if the template is a single action, and otherwise the output."""
        body = self._template.body
        # Whitespace around the action does not count, because a YAML block ends in a line break.
        action, *others = [node for node in body if not (isinstance(node, str) and node.isspace())] or [None]
        if others or not isinstance(action, PipelineNode) or action.variables:
            return self.render(dot)
        self._scope = [["$", dot]]
        try:
            value = require_present(self._evaluate(action, dot))
        except TemplateError as error:
            raise self._with_line(error) from None
        return "".join(node if isinstance(node, str) else value for node in body) if isinstance(value, str) else value

    def _with_line(self, error: TemplateError) -> TemplateError:
        return TemplateError(valid_text(str(error)), error.line or self._line)

    def _evaluate(self, pipeline: PipelineNode, dot: Any) -> Any:
        self._line = pipeline.line
        compiled = self._template.compiled
        if pipeline not in compiled:
            compiled[pipeline] = _compile_pipeline(pipeline)
        return compiled[pipeline](dot, self._scope)

    def _execute(self, body: Body, dot: Any) -> _Execution:
        output = self._output
        for node in body:
            if isinstance(node, str):
                output.write(node)
            elif isinstance(node, PipelineNode):
                value = self._evaluate(node, dot)
                if not node.variables:
                    output.write(_format_missing(value) if type(value) is Missing else format_value(value))
            elif isinstance(node, ControlNode):
                scope_size = len(self._scope)
                jump = yield from self._execute_control(node, dot)
                del self._scope[scope_size:]
                if jump:
                    return jump
            elif isinstance(node, JumpNode):
                return node
            else:
                yield self._template.called_body(node), self._evaluate(node.pipeline, dot) if node.pipeline else NULL
            check_bytes(output.tell())
        return None

    def _execute_control(self, node: ControlNode, dot: Any) -> _Execution:
        with in_condition():
            value = self._evaluate(node.pipeline, dot)
        if node.keyword == "range":
            return self._execute_range(node, value, dot)
        if is_true(value):
            return self._execute(node.body, value if node.keyword == "with" else dot)
        return self._execute(node.else_body or [], dot)

    def _execute_range(self, node: ControlNode, value: Any, dot: Any) -> _Execution:
        targets = [_find_variable(self._scope, name) for name in node.pipeline.variables]
        scope_size, iterated = len(self._scope), False
        for key, item in _range_items(node, value):
            check_time()
            iterated = True
            if targets:
                # If there is only one variable, it ends up with the item.
                targets[0][1], targets[-1][1] = key, item
            jump = yield from self._execute(node.body, item)
            del self._scope[scope_size:]
            if jump and jump.keyword == "break":
                break
        if iterated:
            return None
        # In Go, a `break` in the `else` part ends this range, while a `continue` goes to the enclosing range.
        jump = yield from self._execute(node.else_body or [], dot)
        return jump if jump and jump.keyword == "continue" else None


def _range_items(node: ControlNode, value: Any) -> Iterable[tuple[Any, Any]]:
    """Return the key and the item of each iteration over `value`."""
    if isinstance(value, list):
        return enumerate(value)
    if isinstance(value, dict):
        return [(key, value[key]) for key in sorted(value)]
    if is_nil(value):
        if is_data_template() and node.else_body is None:
            require_present(value)
        return ()
    count = as_integer(value)
    if not is_integer(count):
        excerpt = node.pipeline.commands[-1].excerpt
        advice = "; convert it with int" if isinstance(value, float) else ""
        raise TemplateError(f"range takes a list, a dict or an int, but {excerpt} is {describe(value)}{advice}")
    if len(node.pipeline.variables) > 1:
        raise TemplateError("a range over an int sets only one variable")
    item_type = int if isinstance(count, NamedInt) else type(count)
    return ((None, item_type(number)) for number in range(count))


def _format_missing(value: Missing) -> str:
    require_present(value)
    return "null" if is_strict() else "<no value>"


def _find_variable(scope: _Scope, name: str) -> list[Any]:
    for entry in reversed(scope):
        if entry[0] == name:
            return entry
    raise TemplateError(f"{name} is not declared here")


def _compile_pipeline(pipeline: PipelineNode) -> _Expression:
    heads = [command.terms[0] for command in pipeline.commands]
    defaults = [index for index, head in enumerate(heads) if isinstance(head, FunctionNode) and head.name == "default"]
    stages: list[tuple[_Expression, int]] = []
    for index, command in enumerate(pipeline.commands):
        head, *arguments = command.terms
        if isinstance(head, LiteralNode) and head.value is None:
            stage = _failure("nil can only be a function's argument")
        else:
            stage = _compile_term(head, [*arguments, None] if index else arguments)
        # An author who pipes to `default` expects a missing value, so the calls on the way there may be given one.
        stages.append((_as_condition(stage) if defaults and 0 < index < defaults[-1] else stage, command.line))

    def evaluate(dot: Any, scope: _Scope) -> Any:
        value = None
        for stage, line in stages:
            try:
                value = stage(dot, scope) if value is None else stage(dot, scope, value)
            except TemplateError as error:
                error.line = error.line or line
                raise
            if value is None:
                value = NULL
        for name in pipeline.variables:
            if pipeline.assigns:
                _find_variable(scope, name)[1] = value
            else:
                scope.append([name, value])
        return value

    return evaluate


def _as_condition(expression: _Expression) -> _Expression:
    def evaluate(*arguments: Any) -> Any:
        with in_condition():
            return expression(*arguments)

    return evaluate


def _failure(message: str) -> _Expression:
    """Return code that raises when it runs, for a mistake that Go reports only if it is reached."""

    def fail(*_: Any) -> NoReturn:
        raise TemplateError(message)

    return fail


def _compile_term(term: Term, terms: ArgumentTerms = ()) -> _Expression:
    """Compile `term`, called with `terms` as its arguments."""
    arguments = [_compile_term(argument) for argument in terms if argument is not None]
    match term:
        case FunctionNode(name="and" | "or" as name):
            return _short_circuit(arguments, name == "or") if terms else _failure(f"{name} takes at least 1 argument")
        case FunctionNode(name=name):
            function = bind_function(name, terms)
            return lambda dot, scope, *piped: function([*[argument(dot, scope) for argument in arguments], *piped])
        case AccessNode() if term.fields:
            return _compile_fields(term, arguments, terms)
        case _ if terms:
            return _failure(f"{term.excerpt} is not a function, so it takes no arguments")
        case AccessNode():
            return _compile_root(term.root)
        case LiteralNode(value=int(number)) if number >= 2**63:
            return _failure(f"{term.excerpt} is not a number that fits 64 bits")
        case LiteralNode(value=value):
            return lambda _dot, _scope: value


def _compile_root(root: str | PipelineNode) -> _Expression:
    if isinstance(root, PipelineNode):
        return _compile_pipeline(root)
    return (lambda dot, _: dot) if root == "." else (lambda _, scope: _find_variable(scope, root)[1])


def _short_circuit(operands: Sequence[_Expression], stop_at: bool) -> _Expression:
    """Compile `and` or `or`, which return the first operand whose truth is `stop_at`, or else the last."""

    def evaluate(dot: Any, scope: _Scope, *piped: Any) -> Any:
        value = None
        for operand in operands:
            value = operand(dot, scope)
            if is_true(value) == stop_at:
                return value
        return piped[0] if piped else value

    return evaluate


def _compile_fields(access: AccessNode, arguments: Sequence[_Expression], terms: ArgumentTerms) -> _Expression:
    """Compile `.a.b.c`. If the last name is a method, it is called with the arguments."""
    root, fields, missing = _compile_root(access.root), access.fields, Missing(access.excerpt)

    def evaluate(dot: Any, scope: _Scope, *piped: Any) -> Any:
        value = root(dot, scope)
        for count, name in enumerate(fields, 1):
            if isinstance(value, dict):
                value = value.get(name, missing)
            elif type(value) is Missing:
                # Go stops here, without looking at any arguments.
                return missing
            elif not has_method(value, name):
                value = _struct_field(value, name, access.excerpt)
            elif count < len(fields):
                value = call_method(value, name, (), [])
            else:
                return call_method(value, name, terms, [*[argument(dot, scope) for argument in arguments], *piped])
        if terms:
            raise TemplateError(f"{access.excerpt} is not a function, so it takes no arguments")
        return value

    return evaluate


def _struct_field(value: Any, name: str, excerpt: str) -> Any:
    advice = ""
    if isinstance(value, GoStruct):
        if name in value.fields:
            return value.fields[name]
        advice = did_you_mean(name, value.fields) or f"; its fields are {', '.join(value.fields)}"
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        advice = "; if it holds JSON, decode it with fromJson"
    raise TemplateError(f'in {excerpt}, {describe(value)} has no field "{name}"{advice}')

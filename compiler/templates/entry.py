"""From a run's values to a template's, and back."""

from collections.abc import Mapping
from typing import Any

from ...schemas.values import Conversation, Value
from .analysis import Template, analyse
from .errors import TemplateError
from .interpreter import Interpreter
from .model import NULL, from_json, size_of
from .records import conversation_record, is_conversation, to_data
from .rendering import Dialect, check_bytes, rendering
from .syntax import nodes


def render(source: str, dot: Value | Mapping[str, Value], dialect: Dialect) -> str:
    if "{{" not in source:
        return from_json(source)
    template = analyse(source)
    with rendering(dialect):
        data = _converted(dot) if isinstance(dot, Value) else _Variables(dot).for_template(template)
        return Interpreter(template).text(NULL if data is None else data)


def render_shape(shape: Any, variables: Mapping[str, Value]) -> Any:
    """The limits apply to the whole shape."""
    converted = _Variables(variables)
    size = 0

    def fill(part: Any, path: str) -> Any:
        nonlocal size
        if isinstance(part, dict):
            return {key: fill(item, f"{path}.{key}" if path else key) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [fill(item, f"{path}[{index}]") for index, item in enumerate(part)]
        if not isinstance(part, str) or "{{" not in part:
            return from_json(part) if isinstance(part, str) else part
        try:
            value = _evaluate(analyse(part), converted)
            check_bytes(size := size + size_of(value))
            return value.origin if part is shape and is_conversation(value) else to_data(value)
        except TemplateError as error:
            raise TemplateError(f"{path}: {error}" if path else str(error), error.line) from None

    with rendering("data"):
        return fill(shape, "")


def _evaluate(template: Template, variables: "_Variables") -> Any:
    dot = variables.for_template(template)
    # Blank space around a lone action is ignored, since a YAML block ends in a line break.
    match [node for node in template.root.nodes if not (isinstance(node, nodes.TextNode) and node.text.isspace())]:
        case [nodes.ActionNode(pipeline)] if not pipeline.declarations:
            value = Interpreter(template).value(pipeline, dot)
            if not isinstance(value, str) or len(template.root.nodes) == 1:
                return value
            return "".join(node.text if isinstance(node, nodes.TextNode) else value for node in template.root.nodes)
    return Interpreter(template).text(dot)


class _Variables:
    """Converts a variable when a template first may read it."""

    def __init__(self, variables: Mapping[str, Value]) -> None:
        self._variables = variables
        self._converted: dict[str, Any] = {}

    def for_template(self, template: Template) -> dict[str, Any]:
        # A template that changes dicts gets copies of its own.
        converted = {} if template.mutates else self._converted
        names = [name for name in self._variables if template.whole or name in template.names]
        for name in names:
            if name not in converted:
                converted[name] = _converted(self._variables[name])
        return {from_json(name): converted[name] for name in names}


def _converted(value: Value) -> Any:
    if isinstance(value.data, Conversation):
        return conversation_record(value.data)
    return value.data if value.type == "int" else from_json(value.data)

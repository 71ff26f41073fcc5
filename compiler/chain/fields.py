"""Checks templates against the schemas of the variables: that the fields exist, and that an `if` is true or false."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..source.positions import resolve_pointer
from ..templates.analysis import parse_template
from ..templates.parser import AccessNode, Body, ControlNode, FunctionNode, LiteralNode, PipelineNode, Term
from ..verbs import Schema

_NEVER_BOOLEAN = frozenset(
    {"len", "int", "int64", "float64", "add", "add1", "sub", "mul", "div", "mod", "max", "min", "list", "dict"}
)
_MOST_REFERENCES = 20


class UnknownField(NamedTuple):
    """A field that a template reads, and that the value before it cannot have."""

    line: int
    name: str
    owner: str
    """What the template reads it from, such as `.read`. It is empty if `name` stands for a variable."""
    known: Collection[str]


@dataclass(frozen=True)
class _Shape:
    """What a schema says about one value. The empty schema says nothing."""

    schema: Mapping[str, Any]
    root: Mapping[str, Any] | None = None
    """The schema in which references are resolved. The variables have none, since each is a root."""

    def part(self, schema: Any) -> "_Shape":
        root = self.root or schema
        for _ in range(_MOST_REFERENCES):
            if not isinstance(schema, dict):
                break
            choices = [each for each in schema.get("anyOf", schema.get("oneOf", ())) if each != {"type": "null"}]
            if "properties" in schema or not ("$ref" in schema or len(choices) == 1):
                return _Shape(schema, root)
            schema = resolve_pointer(root, schema["$ref"]) if "$ref" in schema else choices[0]
        return _UNKNOWN

    @property
    def fields(self) -> Mapping[str, Any]:
        return self.schema.get("properties", {})

    def allows(self, kind: str) -> bool:
        kinds = self.schema.get("type", kind)
        return kind in ([kinds] if isinstance(kinds, str) else kinds)

    def lacks(self, name: str) -> bool:
        is_closed = self.schema.get("additionalProperties") is False and "patternProperties" not in self.schema
        return not self.allows("object") or (is_closed and name not in self.fields)


_UNKNOWN = _Shape({})


def unknown_fields(source: str, variables: Mapping[str, Schema | None]) -> list[UnknownField]:
    """Return the variables and fields that a valid template reads, and that cannot exist."""
    walk = _Walk(variables)
    walk.body(parse_template(source).body, walk.variables)
    return walk.unknown


def can_be_boolean(source: str, variables: Mapping[str, Schema | None]) -> bool:
    """Return whether a valid template can give true or false."""
    parts = [part for part in parse_template(source).body if not (isinstance(part, str) and part.isspace())]
    texts = [part.strip() for part in parts if isinstance(part, str)]
    if texts or not parts:
        return len(parts) == 1 and texts[0] in ("true", "false")
    if len(parts) > 1 or not isinstance(parts[0], PipelineNode):
        return True
    walk = _Walk(variables)
    return all(walk.term(term, walk.variables).allows("boolean") for term in _results(parts[0]))


def _results(pipeline: PipelineNode) -> Iterator[Term]:
    """Yield the terms whose value can be the pipeline's."""
    head, *operands = pipeline.commands[-1].terms
    for term in operands if isinstance(head, FunctionNode) and head.name in ("and", "or") else [head]:
        match term:
            case AccessNode(root=PipelineNode() as nested, fields=[]):
                yield from _results(nested)
            case _:
                yield term


class _Walk:
    """Follows the shape of each value through a template."""

    def __init__(self, variables: Mapping[str, Schema | None]) -> None:
        self.variables = _Shape({"properties": variables, "additionalProperties": False})
        self.unknown: list[UnknownField] = []

    def body(self, body: Body, dot: _Shape) -> None:
        for node in body:
            if isinstance(node, PipelineNode):
                self._pipeline(node, dot)
            elif isinstance(node, ControlNode):
                value = self._pipeline(node.pipeline, dot)
                item = _UNKNOWN if "prefixItems" in value.schema else value.part(value.schema.get("items"))
                self.body(node.body, {"if": dot, "with": value, "range": item}[node.keyword])
                self.body(node.else_body or [], dot)

    def _pipeline(self, pipeline: PipelineNode, dot: _Shape) -> _Shape:
        shapes = [self.term(term, dot) for command in pipeline.commands for term in command.terms]
        return shapes[0] if len(shapes) == 1 else _UNKNOWN

    def term(self, term: Term, dot: _Shape) -> _Shape:
        if isinstance(term, FunctionNode):
            return _Shape({"type": "number"}) if term.name in _NEVER_BOOLEAN else _UNKNOWN
        if isinstance(term, LiteralNode):
            return _UNKNOWN if term.value in (True, False, "true", "false") else _Shape({"type": "string"})
        if isinstance(term.root, PipelineNode):
            shape = self._pipeline(term.root, dot)
        else:
            shape = {".": dot, "$": self.variables}.get(term.root, _UNKNOWN)
        for count, name in enumerate(term.fields):
            if shape.lacks(name):
                owner = "" if shape is self.variables else "." + ".".join(term.fields[:count])
                self.unknown.append(UnknownField(term.line, name, owner, shape.fields))
                return _UNKNOWN
            shape = shape.part(shape.fields.get(name))
        return shape

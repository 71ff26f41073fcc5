"""Reads the fields of a typed tool's result from its source, so that checking a chain runs no code of the project.

It gives a schema only where the source leaves no doubt: a `TypedDict`, a dataclass or a plain Pydantic model that is
defined in the tool's own file.
"""

import ast
from functools import lru_cache
from pathlib import Path

from ..schemas import limits
from .verbs import Schema

_SCALARS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_MARKERS = ("Required", "NotRequired", "ReadOnly")


def result_schema(root: Path | None, provider: str, tool: str) -> Schema | None:
    """Return the JSON Schema of what a tool in `tools/PROVIDER.py` returns, if its annotation tells."""
    if root is None or Path(provider).name != provider:
        return None
    try:
        with (root / "tools" / f"{provider}.py").open("rb") as file:
            return _results_in(file.read(limits.DEFINITION_BYTES)).get(tool)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        # Loading the file reports what is wrong with it.
        return None


@lru_cache(maxsize=16)
def _results_in(source: bytes) -> dict[str, Schema]:
    nodes = list(ast.walk(ast.parse(source)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    records = {name: node for name, node in classes.items() if _is_record(node, classes)}
    results: dict[str, Schema] = {}
    for function in functions:
        uses = [call for call in nodes if isinstance(call, ast.Call) and _registers(call, function.name)]
        # Another decorator, or another function of this name, may return something else.
        is_sure = all(_name(each) == "tool" for each in function.decorator_list)
        if is_sure and sum(other.name == function.name for other in functions) == 1:
            for use in (*uses, *function.decorator_list):
                results[_tool_name(use, function.name)] = _schema(function.returns, records)
    return results


def _registers(call: ast.Call, function: str) -> bool:
    given = next(iter(call.args), None)
    return _name(call) == "tool" and isinstance(given, ast.Name) and given.id == function


def _tool_name(use: ast.expr, function: str) -> str:
    """Return the name that `manager.tool` gives the function, or "" if it is computed."""
    given = (
        [*use.args[1:2], *(each.value for each in use.keywords if each.arg == "name")]
        if isinstance(use, ast.Call)
        else []
    )
    return function if not given else str(given[0].value) if isinstance(given[0], ast.Constant) else ""


def _name(node: ast.expr | None) -> str:
    """Return the last part of a dotted name, which may be called or subscripted."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return _name(inner)
    return ""


def _is_record(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> bool:
    """Return whether the class's annotated names are all the keys that its JSON can have."""
    bases = [_name(base) for base in node.bases]
    if any(_name(base) == node.name for other in classes.values() for base in other.bases):
        return False
    if bases == ["BaseModel"]:
        # A configuration, an alias or a computed field changes the keys.
        is_plain = all(isinstance(part, ast.AnnAssign | ast.Expr) for part in node.body)
        return is_plain and not node.keywords and "alias" not in ast.unparse(node)
    if bases == ["TypedDict"]:
        return all(each.arg == "total" for each in node.keywords)
    return not bases and [_name(each) for each in node.decorator_list] == ["dataclass"]


def _schema(annotation: ast.expr | None, records: dict[str, ast.ClassDef]) -> Schema:
    name = _name(annotation)
    match annotation:
        case ast.BinOp(left=inner, right=ast.Constant(value=None)):
            return _schema(inner, records)
        case ast.Subscript(slice=inner) if name in (*_MARKERS, "Optional"):
            return _schema(inner, records)
        case ast.Subscript(slice=inner) if name == "list":
            return {"type": "array", "items": _schema(inner, records)}
        case ast.Name() if name in records:
            others = {other: node for other, node in records.items() if other != name}
            fields = [part for part in records[name].body if isinstance(part, ast.AnnAssign)]
            properties = {_name(part.target): _schema(part.annotation, others) for part in fields}
            return {"type": "object", "properties": properties, "additionalProperties": False}
    return {"type": _SCALARS[name]} if name in _SCALARS else {}

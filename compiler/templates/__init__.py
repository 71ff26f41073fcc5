"""Go templates with the Sprig functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...schemas.values import Value
from .errors import TemplateError

__all__ = ["References", "TemplateError", "check", "references", "render", "render_data", "render_data_text"]


@dataclass(frozen=True)
class References:
    names: frozenset[str]
    whole: bool
    leading: tuple[tuple[str, int], ...]
    impure: bool


def _compile(source: str) -> Any:
    import gotpl
    from gotpl.funcs.sprig import text_func_map

    try:
        return gotpl.Template(source, functions=text_func_map(environ={}))
    except gotpl.TemplateSyntaxError as error:
        raise TemplateError(str(error), error.line) from None


def check(source: str) -> None:
    _compile(source)


def references(source: str) -> References:
    import re

    found = re.finditer(r"\{\{-?\s*\.(\w+)", source)
    return References(frozenset(), True, tuple((m[1], source.count("\n", 0, m.start()) + 1) for m in found), True)


def render(source: str, dot: Value | Mapping[str, Value]) -> str:
    import gotpl

    try:
        return _compile(source).render(dot.data if isinstance(dot, Value) else {k: v.data for k, v in dot.items()})
    except gotpl.TemplateExecutionError as error:
        raise TemplateError(error.message, error.line) from None


def render_data(shape: Any, variables: Mapping[str, Value]) -> Any:
    if isinstance(shape, dict):
        return {key: render_data(item, variables) for key, item in shape.items()}
    if isinstance(shape, list):
        return [render_data(item, variables) for item in shape]
    return render(shape, variables) if isinstance(shape, str) else shape


def render_data_text(source: str, variables: Mapping[str, Value]) -> str:
    return render(source, variables)

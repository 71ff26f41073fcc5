"""Go templates with the Sprig functions. Every failure is raised as a `TemplateError`.

A template goes through `parser` (syntax tree), `analysis` (name checks) and `interpreter`, which calls `functions` and
prints with `fmt`. `values` defines how Go's types are represented in Python.

The parser and the interpreter are our own. gotpl's public `Template`, tried with our functions plugged in, failed 152
of 835 tests, including 8 of the 245 cases recorded from Go. It has no hook for how an action prints a value, and a
missing key is either always an error or never one, so it cannot provide strict rendering. gotpl supplies only some
rarely used functions; see `functions.gotpl_adapter`.

The interpreter is imported on first use, because `chainwright validate` needs only the parser.
"""

from collections.abc import Mapping
from typing import Any

from ...schemas.values import Value
from .analysis import References, parse_template
from .errors import TemplateError

__all__ = ["References", "TemplateError", "check", "references", "render", "render_data", "render_data_text"]


def check(source: str) -> None:
    """Raise for bad syntax, and for a function, `$variable` or named template that does not exist."""
    if "{{" in source:
        parse_template(source).check_template_calls()


def references(source: str) -> References:
    """Return what the template reads when its dot is the run's variables."""
    return parse_template(source).references if "{{" in source else References()


def render(source: str, dot: Value | Mapping[str, Value], *, strict: bool = False, as_json: bool = False) -> str:
    """Render a text template with one value, or the run's variables, as dot.

    Pass `strict` for text that a task will work on: where Go would print `<no value>` or make up a result, that raises.
    With `as_json`, here and below, lists and dicts print as JSON.
    """
    from .interpreter import render_text

    return render_text(source, dot, "input" if strict else "message", as_json=as_json)


def render_data(shape: Any, variables: Mapping[str, Value], *, as_json: bool = False) -> Any:
    """Render each string inside `shape` as a data template, and return plain JSON data.

    If the whole shape is a single action whose value is a conversation, return that `Conversation`.
    """
    from .interpreter import render_shape

    return render_shape(shape, variables, as_json=as_json)


def render_data_text(source: str, variables: Mapping[str, Value], *, as_json: bool = False) -> str:
    """Render a data template as text, even if it is a single action."""
    from .interpreter import render_text

    return render_text(source, variables, "data", as_json=as_json)

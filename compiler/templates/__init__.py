"""Go templates with the Sprig functions. Every failure is a `TemplateError`.

gotpl supplies the parser and some of the functions. Evaluation is ours, because results depend on Go's types (`int`
against `int64`, null against missing), and because data templates and the limits reach into every step.

The parser and the interpreter are imported on first use, since checking a chain needs only the first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...schemas.values import Value
from .errors import TemplateError

__all__ = ["References", "TemplateError", "check", "references", "render", "render_data", "render_data_text"]


@dataclass(frozen=True)
class References:
    """What a template reads, when its dot is the variables."""

    names: frozenset[str] = frozenset()
    """The variables that it may read by name."""
    whole: bool = False
    """It uses the variables as a whole, so it may read any of them."""
    leading: tuple[tuple[str, int], ...] = ()
    """Name and line of each action that begins with `.name`."""
    impure: bool = False
    """It may read the clock or draw random numbers."""


def check(source: str) -> None:
    """Raise for bad syntax, and for a function, `$variable` or template that does not exist."""
    if "{{" in source:
        from .analysis import analyse

        analyse(source).require_templates()


def references(source: str) -> References:
    if "{{" not in source:
        return References()
    from .analysis import analyse

    found = analyse(source)
    return References(frozenset(found.names), found.whole, tuple(found.leading), found.impure)


def render(source: str, dot: Value | Mapping[str, Value], *, strict: bool = False) -> str:
    """Render text with one value, or the variables, as `dot`.

    Text that a task will work on is `strict`: where Go would print `<no value>` or make up a result, that is an error.
    """
    from . import entry

    return entry.render(source, dot, "input" if strict else "message")


def render_data(shape: Any, variables: Mapping[str, Value]) -> Any:
    """Render each string in `shape` as a data template, giving plain JSON data.

    A shape that is one action and yields a conversation gives the `Conversation`.
    """
    from . import entry

    return entry.render_shape(shape, variables)


def render_data_text(source: str, variables: Mapping[str, Value]) -> str:
    """Render a data template as text, even if it is a lone action."""
    from . import entry

    return entry.render(source, variables, "data")

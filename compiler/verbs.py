"""`Verb`, which gives a handler a short form, and `Expansion`, on which a verb builds the full task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..schemas.formats.short_task import ShortTask
from ..schemas.plan import Plan
from .source.positions import DataPath

Schema = dict[str, Any]


class Expansion(Protocol):
    """The full task that one short task becomes. Every path is relative to the short task."""

    fields: dict[str, Any]
    """Fields of the plan's `Task` that no key of a full task can set."""
    output: Schema | None
    """The JSON Schema of the task's output, if it is known. Later templates are checked against it."""

    def give(self, key: str, value: Any, *written: str | int) -> None:
        """Set a key of the full task, such as `execute_config.think`. Findings about it point at `written`."""
        ...

    def error(self, kind: str, path: DataPath, message: str) -> None: ...

    def warn(self, kind: str, path: DataPath, message: str) -> None: ...

    def template(self, path: DataPath, shape: Any) -> None:
        """Have the strings in this JSON checked as data templates."""
        ...

    def schema(self, path: DataPath, given: Any) -> Schema | None:
        """Return the JSON Schema that is given inline or as a file's path, or report why it cannot be used."""
        ...

    def tool_result(self, provider: str, name: str) -> Schema | None:
        """Return the JSON Schema of a tool's result, if its source declares one."""
        ...

    def branch(self, name: str, written: Any, path: DataPath) -> tuple[Plan | None, Schema | None]:
        """Compile one short task, or a list of them, that can read this chain's variables.

        Return the plan, which is `None` after an error, and the schema of its output. A lone task's id is `name`.
        """
        ...


@dataclass(frozen=True)
class Verb:
    """The short form of a handler."""

    name: str
    section: type[ShortTask]
    """The model of a task with this verb. It has a field called `name`, and one for each key that goes beside it."""
    expand: Callable[[Any, Expansion], None] | None = None
    """Given the task, sets what is particular to this verb. A verb whose value is the handler's config needs none."""
    shorthand: str | None = None
    """The key of the handler's config that a bare text stands for, as `workflow` does in `call: NAME`."""

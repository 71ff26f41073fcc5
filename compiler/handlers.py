"""What the compiler knows about handlers and branch operators.

The handlers themselves are in `activities/handlers`. The compiler gets their registry as an argument.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ..schemas.base import Section
from ..schemas.plan import ActivityKind, Operator, Task
from ..schemas.values import ValueType
from .source.positions import DataPath
from .verbs import Verb

Types = frozenset[ValueType]
"""The types that a value may have. `any` stands for a type that is known only at run time."""

UNKNOWN: Types = frozenset({"any"})
STRING: Types = frozenset({"string"})
HISTORY: Types = frozenset({"chat_history"})
JSON: Types = frozenset({"json"})
TEXTUAL: Types = frozenset({"string", "int", "chat_history"})

TEXT_OPERATORS: dict[Operator, Callable[[str, str], bool]] = {
    "equals": operator.eq,
    "contains": operator.contains,
    "starts_with": str.startswith,
    "ends_with": str.endswith,
}
NUMERIC_OPERATORS: dict[Operator, str] = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
COUNTER_OPERATOR: Operator = "edge_traversed_at_least"

MODEL_FIELDS = ("system_instruction", "execute_config.retry_policy", "execute_config.allow_truncated")
"""The keys of a task that every handler reads if it calls a model."""
TOOL_SCOPE_FIELDS = ("execute_config.tools", "execute_config.hide_tools", "tools.args")
"""The keys of a task that every handler reads if it offers tools to a model or runs a model's calls."""

TaskFields = dict[str, Any]
"""Keyword arguments for `Task`."""


class ConfigChecker(Protocol):
    """Reports mistakes in one handler's config in one task. Paths are relative to the config."""

    in_use: bool
    """False if the task has another handler, which ignores this config. Nothing can be missing from it then."""

    def error(self, kind: str, path: DataPath, message: str) -> None:
        """Report an error. `kind` is a stable name for it, and `message` says what is wrong and how to fix it."""
        ...

    def choice(self, kind: str, path: DataPath, word: str, choices: Collection[str]) -> None:
        """Report an error, which suggests the nearest choice, unless the word is one of the choices."""
        ...

    def load_schema(self, path: DataPath, file: str) -> dict[str, Any] | None:
        """Return the JSON Schema in a file of the project, or report why it cannot be used."""
        ...


@dataclass(frozen=True, kw_only=True)
class HandlerSpec:
    """What validation, lint, the JSON Schema and `graph` need to know about a handler."""

    name: str
    activity: ActivityKind = "local"
    config: type[Section] | None = None
    """The model of the handler's settings, which a task gives under a key with the handler's name."""
    check: Callable[[Any, ConfigChecker], TaskFields | None] | None = None
    """Reports mistakes in a config. It may return the `Task` fields to store; by default that is `Task.config`."""
    reads: tuple[str, ...] = ()
    """The keys of a task, apart from its config, that this handler reads and others ignore."""

    accepts: Types | None = None
    """The input types that the handler takes. `None` means any."""
    output: Types | None = None
    """The output types. `None` means that the handler passes its input on."""
    keeps_conversation: bool = False
    """A conversation comes out as a conversation, and `output` applies only to other input."""

    evals: tuple[str, ...] | None = None
    """The evals that the handler can give. `None` means any text."""
    tolerated_evals: tuple[str, ...] = ()
    """Evals that the handler never gives, but on which contenox accepts a branch."""
    rejects_dead_branches: bool = True
    """A text branch that can never match is an error, and not only a warning."""
    success_eval: str | None = None
    """If set, every other eval is a refusal or a failure, and stops the run unless the chain branches on it."""
    eval_field: str | None = None
    """The field of the output that repeats the eval, in upper case."""

    succeeds: bool = True
    needs_labels: bool = False
    needs_tool: bool = False
    side_effect: str | None = None
    """A description of the side effect that any attempt may have, apart from tool calls. `retry` will not repeat it."""
    label: Callable[[Task], str] | None = None
    """Returns the text that `graph` shows under a task's id. By default that is the handler's name."""
    in_chains: bool = True
    """False if only the compiler creates tasks with this handler, and authors cannot write it as a `handler`."""
    verb: Verb | None = None
    """The short form of a task with this handler, if it has one."""
    loops: bool = False
    """One attempt holds a whole conversation, whose turns are its steps. A further attempt continues it."""

    @property
    def uses_model(self) -> bool:
        return self.activity in ("model", "chat")

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of a task that this handler reads and others ignore, its config included."""
        return (*self.reads, self.name) if self.config else self.reads

    def written_name(self, task: Task) -> str:
        """Return the verb or the handler's name, whichever the task's author wrote."""
        return self.verb.name if task.short and self.verb else self.name

    def output_template(self, task: Task) -> str | None:
        """Return the task's `output_template`, if this handler renders one."""
        return task.output_template if "output_template" in self.reads else None

    def possible_evals(self, task: Task) -> tuple[str, ...] | None:
        """Return the evals that the task's branches can see. `None` means any text."""
        return None if task.eval_template or self.output_template(task) else self.evals


Handlers = Mapping[str, HandlerSpec]
"""A registry of handlers, by name."""


def configs_of(handlers: Handlers) -> dict[str, type[Section]]:
    return {name: handler.config for name, handler in handlers.items() if handler.config}


def verbs_of(handlers: Handlers) -> dict[str, Verb]:
    """Return the verbs, each under the name of its handler."""
    return {name: handler.verb for name, handler in handlers.items() if handler.verb}


def chain_handlers(handlers: Handlers) -> list[str]:
    """Return the names that an author can write as a task's `handler`."""
    return [name for name, handler in handlers.items() if handler.in_chains]

"""What is known of each handler and operator before a run. Checks consult these tables and name no handler."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from ..schemas.plan import Handler, Operator, Task
from ..schemas.values import ValueType

Types = frozenset[ValueType]
"""What a value may be. `any` stands for a type that only the run will tell."""

UNKNOWN: Types = frozenset({"any"})
STRING: Types = frozenset({"string"})
HISTORY: Types = frozenset({"chat_history"})
_JSON: Types = frozenset({"json"})
_TEXTUAL: Types = frozenset({"string", "int", "chat_history"})

TEXT_OPERATORS: dict[Operator, Callable[[str, str], bool]] = {
    "equals": operator.eq,
    "contains": operator.contains,
    "starts_with": str.startswith,
    "ends_with": str.endswith,
}
NUMERIC_OPERATORS: dict[Operator, str] = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
COUNTER_OPERATOR: Operator = "edge_traversed_at_least"


@dataclass(frozen=True)
class HandlerFacts:
    accepts: Types | None = None
    """`None` is anything."""
    output: Types | None = None
    """`None` is the task's own input."""
    keeps_conversation: bool = False
    """A conversation comes out as one, and `output` is about other input."""
    evals: tuple[str, ...] | None = None
    """`None` is any text."""
    tolerated_evals: tuple[str, ...] = ()
    """Never produced, but contenox accepts a branch on them."""
    go_ahead: str | None = None
    """The one eval that lets a chain go on without the author's word. The others are refusals or failures."""
    rejects_dead_text: bool = False
    """A text branch that cannot match is an error. Otherwise it is a warning."""
    succeeds: bool = True
    needs_labels: bool = False
    needs_tool: bool = False
    reads: tuple[str, ...] = ()
    """Of the fields that only some handlers read, this one's."""


_REQUEST_FIELDS = ("system_instruction", "execute_config.retry_policy", "execute_config.allow_truncated")
_MODEL_FIELDS = (*_REQUEST_FIELDS, "execute_config.shift")
_SCOPE_FIELDS = ("execute_config.tools", "execute_config.hide_tools", "tools.args")

HANDLERS: dict[Handler, HandlerFacts] = {
    "noop": HandlerFacts(evals=("noop",), rejects_dead_text=True),
    "raise_error": HandlerFacts(accepts=_TEXTUAL, output=frozenset(), evals=(), succeeds=False),
    "route": HandlerFacts(accepts=_TEXTUAL, needs_labels=True, reads=_MODEL_FIELDS),
    "chat_completion": HandlerFacts(
        accepts=STRING | HISTORY,
        output=HISTORY,
        evals=("tool_call", "executed"),
        rejects_dead_text=True,
        reads=(*_MODEL_FIELDS, *_SCOPE_FIELDS),
    ),
    "execute_tool_calls": HandlerFacts(
        accepts=HISTORY,
        output=HISTORY,
        evals=("tools_executed", "no_calls_found", "noop"),
        tolerated_evals=("failed",),
        rejects_dead_text=True,
        reads=_SCOPE_FIELDS,
    ),
    "tools": HandlerFacts(
        output=UNKNOWN,
        evals=("tools_executed",),
        needs_tool=True,
        reads=("tools.name", "tools.tool_name", "tools.args", "output_template", "transition.on_denied"),
    ),
    "approval": HandlerFacts(
        evals=("approved", "rejected", "expired"), go_ahead="approved", rejects_dead_text=True, reads=("approval",)
    ),
    "ask": HandlerFacts(
        output=UNKNOWN,
        keeps_conversation=True,
        evals=("answered", "expired"),
        go_ahead="answered",
        rejects_dead_text=True,
        reads=("ask",),
    ),
    "simulate": HandlerFacts(
        accepts=_JSON,
        output=_JSON,
        evals=("completed", "failed", "blocked", "cancelled"),
        go_ahead="completed",
        rejects_dead_text=True,
    ),
    "extract": HandlerFacts(
        output=UNKNOWN, evals=("extracted",), rejects_dead_text=True, reads=(*_REQUEST_FIELDS, "extract")
    ),
    "call": HandlerFacts(
        output=UNKNOWN, evals=("completed",), rejects_dead_text=True, reads=("call", "transition.on_denied")
    ),
    "map": HandlerFacts(
        accepts=_JSON,
        output=_JSON,
        evals=("ok", "partial"),
        rejects_dead_text=True,
        reads=("map", "transition.on_denied"),
    ),
    "tool_chain": HandlerFacts(output=UNKNOWN),
}


def output_template(task: Task) -> str | None:
    """The task's `output_template`, if its handler renders one."""
    return task.output_template if "output_template" in HANDLERS[task.handler].reads else None


def possible_evals(task: Task) -> tuple[str, ...] | None:
    """`None` is any text."""
    return None if task.eval_template or output_template(task) else HANDLERS[task.handler].evals

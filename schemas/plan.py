"""`Plan`: what every definition format compiles to, and the only thing that the engine interprets."""

from typing import Any, Literal

from pydantic import Field

from . import limits
from .base import Frozen

ChainHandler = Literal[
    "noop",
    "raise_error",
    "route",
    "chat_completion",
    "execute_tool_calls",
    "tools",
    "approval",
    "ask",
    "simulate",
    "extract",
    "call",
    "map",
]
Handler = Literal[ChainHandler, "tool_chain"]
"""`tool_chain` is a kerf workflow's, and cannot be written in a chain."""
Operator = Literal[
    "equals", "contains", "starts_with", "ends_with", "edge_traversed_at_least", "default", "gt", "ge", "lt", "le"
]
Think = Literal["off", "minimal", "low", "medium", "high", "xhigh"]

END = "end"
"""No task has this id."""
MODEL_HANDLERS: tuple[Handler, ...] = ("route", "chat_completion", "extract")


def edge_name(source: str, target: str) -> str:
    """The key of an edge's counter."""
    return f"{source}->{target}"


class Branch(Frozen):
    operator: Operator
    when: str = ""
    goto: str | None = None
    """`None` ends the run."""
    edge: str | None = None
    """An `edge_name`, for `edge_traversed_at_least`."""


class RetryRules(Frozen):
    """How one model call is retried. Times are in seconds."""

    max_attempts: int = 1
    initial_backoff: float = 0.5
    max_backoff: float | None = None
    jitter: float = 0
    rate_limit_min_wait: float = 0
    fallback_model: str | None = None
    fallback_after: int = 0

    @property
    def requests(self) -> int:
        return min(max(self.max_attempts, 1), limits.MODEL_REQUESTS)


class ModelUse(Frozen):
    """How a task uses a model. The text fields may hold macros until the run is pinned."""

    models: tuple[str, ...] = ()
    providers: tuple[str, ...] = ()
    temperature: float | None = None
    max_tokens: int | str | None = None
    think: str = ""
    shift: bool = False
    allow_truncated: bool = False
    retry: RetryRules = RetryRules()
    asks_once: bool = False
    """The author wrote `max_attempts: 1`, which `retry` alone cannot tell from no policy."""


class ToolScope(Frozen):
    """Which tools a task offers or may run, and what their providers receive."""

    selection: tuple[str, ...] | None = None
    """Provider names, `*` and `!name`. `None` (no list given) differs from an empty list when calls are executed."""
    hidden: tuple[str, ...] = ()
    client_tools: bool = False
    args: dict[str, str] = Field(default_factory=dict)
    policies: dict[str, dict[str, str]] = Field(default_factory=dict)


class ToolName(Frozen):
    provider: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.provider}.{self.name}" if self.name else self.provider


class DataTemplate(Frozen):
    """JSON whose strings are data templates. A record of its own, so that `null` differs from "not given"."""

    shape: Any
    spellings: tuple[tuple[tuple[str | int, ...], str], ...] = ()
    """The place and the text of each number that was written in a way that a number cannot keep, such as `1.10`."""


class Gate(Frozen):
    """Who may answer an ask, and until when."""

    approvers: tuple[str, ...] = ()
    """Empty means anyone."""
    quorum: int = 1
    authenticated: bool = False
    excluded: str | None = None
    """Someone who may not answer, such as the person who asks to spend."""
    expires: float | None = limits.ASK_SECONDS
    """Seconds; `None` is never."""


class Question(Frozen):
    """The block of an `approval` or an `ask` task."""

    text: str | None = None
    """A data template."""
    gate: Gate = Gate()
    answer_schema: dict[str, Any] | None = None
    editable: bool = True


class Extraction(Frozen):
    """The block of an `extract` task."""

    json_schema: dict[str, Any] | None = None
    """`None` takes any JSON."""
    asked_schema: dict[str, Any] | None = None
    """What the model is asked for, if that is more than its reply is held to."""
    objects_only: bool = False
    brief: str = ""
    """An instruction that is taken literally, whatever macros it seems to hold."""
    lends_mcp: bool = False
    """A model program that speaks MCP itself is given the project's `mcp.json`, as kerf does."""


class ToolStep(Frozen):
    """One step of a `tool_chain`."""

    tool: str
    condition: str = "always_true"
    params: dict[str, Any] = Field(default_factory=dict)


class Wrap(Frozen):
    """Makes the output of a `tool_chain` an object, with the value under `key`."""

    key: str
    variable: str | None = None
    """Gives the value, exactly as it is, in place of the task's input."""
    beside: dict[str, Any] = Field(default_factory=dict)


class Callee(Frozen):
    """The block of a `call` or a `map` task."""

    workflow: str
    """A key of the outermost plan's `callees`."""
    vars: dict[str, str] = Field(default_factory=dict)
    """Data templates."""
    concurrency: int = 8
    collects: bool = False
    """An item's failure goes into the output, and the others go on."""


class Task(Frozen):
    id: str
    handler: Handler
    description: str = ""

    input_var: str | None = None
    prompt_template: str | None = None
    input_template: DataTemplate | None = None
    """The chain format's `with`."""
    input_max_bytes: int | None = None

    instruction: str | None = None
    model: ModelUse = ModelUse()
    scope: ToolScope = ToolScope()
    tool: ToolName | None = None
    """What a `tools` task calls."""
    output_template: str | None = None
    question: Question = Question()
    extraction: Extraction = Extraction()
    steps: tuple[ToolStep, ...] = ()
    wrap: Wrap | None = None
    callee: Callee | None = None
    request: dict[str, Any] | None = None
    """For a `simulate` task that stands for a task file: the request, whose `inputs` the task's input overrides."""

    eval_template: str | None = None
    print_template: str | None = None
    branches: tuple[Branch, ...] = ()
    on_failure: str | None = None
    on_denied: str | None = None
    """A task's id, or `END`."""
    pauses: bool = False
    """A failure with no `on_failure` asks an operator."""

    retries: int = 0
    timeout: float | None = None
    """Seconds of working time for each attempt."""

    @property
    def labels(self) -> tuple[str, ...]:
        """What a `route` asks the model to choose from."""
        return tuple(branch.when for branch in self.branches if branch.operator == "equals" and branch.when.strip())


class CallSite(Frozen):
    """The `call` or `map` task that started a child workflow."""

    plan: str
    """Digest of the parent's `Plan`."""
    task: str


class Plan(Frozen):
    version: Literal[1]
    id: str
    description: str = ""
    debug: bool = False
    token_limit: int | None = None
    tasks: tuple[Task, ...]
    """The first is where a run begins."""
    origin: Literal["chain", "kerf", "task"] = "chain"
    """The format that it was written in. For commands that show a run; the engine does not read it."""
    fallback: str | None = None
    """A kerf workflow's, likewise only for showing."""
    callees: dict[str, "Plan"] = Field(default_factory=dict)
    """By name, every workflow that a run can come to call, at any depth. They have none of their own."""

"""`Plan`: what every definition format compiles to, and the only thing that the engine interprets."""

from typing import Any, Literal

from pydantic import Field

from . import limits
from .base import Frozen

ActivityKind = Literal["local", "model", "tool", "tool_calls", "chat"]
"""How the workflow schedules a handler's steps.

local       a local activity, for a step that calls nothing and is safe to repeat
model       one `call_model` activity
tool        one `call_tool` activity
tool_calls  one `call_tool` activity for each unanswered call in the input conversation
chat        as `tool_calls`, and then one `call_model` activity
"""
Operator = Literal[
    "equals", "contains", "starts_with", "ends_with", "edge_traversed_at_least", "default", "gt", "ge", "lt", "le"
]
Think = Literal["off", "minimal", "low", "medium", "high", "xhigh"]

END = "end"
"""The target that ends a run. No task has this id."""


START_UNDOS = "(undo)"
"""The id of the task that starts a run's undos."""


def undo_id(path: str) -> str:
    """Return the id of the task that undoes the task with this id, or with this `path_in_branch`."""
    return f"undo {path}"


def is_undo_id(task: str) -> bool:
    """Return whether this is the id of a task that undoes another."""
    return task.startswith(undo_id(""))


def path_in_branch(parallel: str, branch: str, task: str) -> str:
    """Return the name by which a chain knows a task of one of its branches. A lone task has its branch's name."""
    return f"{parallel}/{task}" if f"{task}/".startswith(f"{branch}/") else f"{parallel}/{branch}/{task}"


def edge_name(source: str, target: str) -> str:
    """Return the key of an edge's counter."""
    return f"{source}->{target}"


class Branch(Frozen):
    """A condition on a task's eval, and the task that follows if it holds."""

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
    asks_once: bool = False
    """The settings say `max_attempts = 1`, which also holds for short tasks."""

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
    """The author wrote `max_attempts: 1`. In `retry` alone, that looks the same as no policy."""


class ToolScope(Frozen):
    """Which tools a task offers or may run, and what their providers receive."""

    selection: tuple[str, ...] | None = None
    """Provider names, `*` and `!name`. When calls are executed, `None` allows all and an empty list allows none."""
    hidden: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    """Single tools, as `provider.tool`. The other tools of their providers are hidden."""
    client_tools: bool = False
    args: dict[str, str] = Field(default_factory=dict)
    policies: dict[str, dict[str, str]] = Field(default_factory=dict)


class ToolName(Frozen):
    """A tool, named by its provider and its name within that provider."""

    provider: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.provider}.{self.name}" if self.name else self.provider


class DataTemplate(Frozen):
    """JSON whose strings are data templates. It is a separate record so that `null` differs from "not given"."""

    shape: Any
    spellings: tuple[tuple[tuple[str | int, ...], str], ...] = ()
    """The path and source text of each number whose written form a float would lose, such as `1.10`."""


class Escalation(Frozen):
    """The people who are also asked once an ask has been open for `after` seconds."""

    after: float
    add: tuple[str, ...]


class ApprovalRules(Frozen):
    """Who may answer an ask, and until when."""

    approvers: tuple[str, ...] = ()
    """The people who may answer. If it is empty, anyone may."""
    quorum: int = 1
    authenticated: bool = False
    excluded: str | None = None
    """Someone who may not answer, such as the person who asks to spend."""
    expires: float | None = limits.ASK_SECONDS
    """The seconds until the ask expires. `None` means never."""
    remind: tuple[float, ...] = ()
    """The seconds from the ask's opening to each reminder, in order."""
    escalate: Escalation | None = None

    def escalated(self) -> "ApprovalRules":
        """Return the rules that hold after the escalation. An ask that anyone may answer stays so."""
        added = self.escalate.add if self.escalate and self.approvers else ()
        return self.replace(approvers=self.approvers + added, escalate=None)


class Question(Frozen):
    """The settings of an `approval` or an `ask` task."""

    text: str | None = None
    """A data template."""
    gate: ApprovalRules = ApprovalRules()
    answer_schema: dict[str, Any] | None = None
    editable: bool = True


class Extraction(Frozen):
    """The settings of an `extract` task."""

    json_schema: dict[str, Any] | None = None
    """The schema that the reply must fit. `None` accepts any JSON."""
    asked_schema: dict[str, Any] | None = None
    """The schema that the model is shown, if it is stricter than `json_schema`."""
    objects_only: bool = False
    brief: str = ""
    """An extra instruction, in which macros are not expanded."""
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
    """The variable whose value is used, unchanged, in place of the task's input."""
    beside: dict[str, Any] = Field(default_factory=dict)


class ChildSpec(Frozen):
    """The settings of a `call`, a `map` or a `parallel` task."""

    workflow: str
    """A key of the root plan's `callees`. A `parallel` has `branches` instead."""
    vars: dict[str, str] = Field(default_factory=dict)
    """Data templates."""
    concurrency: int = 8
    collects: bool = False
    """An item's failure becomes part of the output, and the other items continue."""
    branches: dict[str, str] = Field(default_factory=dict)
    """The key in `callees` of each branch, by its name."""
    unlinked: dict[str, "Plan"] = Field(default_factory=dict)
    """The branches' plans, until the compiler has moved them to `callees`."""

    @property
    def workflows(self) -> tuple[str, ...]:
        """The keys of all the plans that the task runs."""
        return tuple(self.branches.values()) or (self.workflow,)


class Task(Frozen):
    """One node of a plan."""

    id: str
    handler: str
    """The name of a handler in the registry."""
    description: str = ""

    input_var: str | None = None
    prompt_template: str | None = None
    input_template: DataTemplate | None = None
    """The chain format's `with`."""
    input_max_bytes: int | None = None

    instruction: str | None = None
    attach: tuple[str, ...] = ()
    """Data templates that give the files for the model."""
    model: ModelUse = ModelUse()
    scope: ToolScope = ToolScope()
    tool: ToolName | None = None
    """The tool that a `tools` task calls."""
    output_template: str | None = None
    question: Question = Question()
    extraction: Extraction = Extraction()
    steps: tuple[ToolStep, ...] = ()
    wrap: Wrap | None = None
    callee: ChildSpec | None = None
    request: dict[str, Any] | None = None
    """For a `simulate` task that stands for a task file: the request, whose `inputs` the task's input overrides."""
    config: dict[str, Any] | None = None
    """The task's settings for a handler that has no field of its own above. `StepContext.config` reads them."""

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

    short: bool = False
    """The author wrote a short task. Each of its texts is a data template that takes macros."""
    condition: str | None = None
    """A short task's `if`."""
    on_skipped: str | None = None
    """Where the run goes if the condition is false: a task's id or `END`, as is `on_expired`."""
    on_expired: str | None = None
    max_visits: int | None = None
    max_turns: int | None = None
    """How many replies an `agent` may ask for in one attempt."""
    undo: "Task | None" = None
    """The `tools` or `call` task that undoes a visit to this one."""
    undoes: str | None = None
    """Set in the copy of an `undo` that the compiler adds to the plan: the task that it undoes."""

    @property
    def is_undoing(self) -> bool:
        """Whether the task runs only after its run has stopped, so that no transition leads to it or from it."""
        return self.undoes is not None or self.handler == "undo"

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that a `route` asks the model to choose from."""
        return tuple(branch.when for branch in self.branches if branch.operator == "equals" and branch.when.strip())


class CallSite(Frozen):
    """The `call` or `map` task that started a child workflow."""

    plan: str
    """The digest of the parent's `Plan`."""
    task: str


class Plan(Frozen):
    """A compiled definition."""

    version: Literal[1]
    id: str
    description: str = ""
    debug: bool = False
    token_limit: int | None = None
    input_schema: dict[str, Any] | None = None
    tasks: tuple[Task, ...]
    """A run starts at the first task."""
    origin: Literal["chain", "kerf", "task"] = "chain"
    """The format of the definition. Only commands that show a run read this and `fallback`."""
    fallback: str | None = None
    """A kerf workflow's `fallback` setting."""
    branch_of: str | None = None
    """For a branch of a `parallel`: the id of the chain that it is written in."""
    callees: dict[str, "Plan"] = Field(default_factory=dict)
    """Every child workflow that a run can reach, at any depth, by name. Only the root plan has this filled in."""

    @property
    def workflows(self) -> set[str]:
        """The keys in `callees` of the plans that this one's tasks run."""
        return {name for task in self.tasks if task.callee for name in task.callee.workflows}


ACTIVITIES_PROVIDER = "activities"
"""The provider of a user's own activities. No file of the project defines it, so only the plugin's workers list it."""


class ToolSpec(Frozen):
    """A tool as its provider lists it, and as a run pins it."""

    provider: str
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    """A JSON Schema of the arguments."""
    repeatable: bool = False
    """Running a call twice does no harm, so the engine may repeat one whose outcome it does not know."""
    read_only: bool = False
    """The tool changes nothing, so an evaluation may call it. A repeatable tool may well change something."""
    gated: bool = False
    """A call needs approval if the project has no policy."""
    closed: bool = False
    """The tool receives only those of a task's `args` that `parameters` names."""

    @property
    def qualified(self) -> str:
        return f"{self.provider}.{self.name}"

"""What `show` gives: a run with a page of its steps, and each step with what it sent, received and decided."""

from datetime import datetime
from typing import Any, Literal

from .base import Frozen
from .budget import Usage
from .plan import Think
from .record import Ask, ErrorKind, RunListing
from .stored import ItemState
from .values import AttachedFile, Message, ValueType


class ValueView(Frozen):
    """An input, an output or a tool's result."""

    type: ValueType
    data: Any
    """Plain JSON data; a conversation is an object with `messages`."""
    abridged: bool = False
    """`data` is only the start of the text or of the JSON's text, or only the last message of the conversation."""


class OfferedTool(Frozen):
    """A tool as a model was told about it. A page of steps has only the name."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


class ModelCallView(Frozen):
    """One request to a model, and its reply or error."""

    kind: Literal["model"] = "model"
    model: str
    """The provider and the model, as in `openai/gpt-5`."""
    messages: tuple[Message, ...]
    """The instruction is the one with the role `system`."""
    earlier_messages: int
    """How many messages before these are left out. A page of steps has those since the model last spoke.

    A step that is read alone has them all, until its requests have repeated 4 million characters. From there on, each
    leaves out the first messages that it shares with the request before it.
    """
    tools: tuple[OfferedTool, ...]
    settings: dict[str, float | int | Think]
    """`temperature`, `max_tokens` and `think`, where the request set them."""
    reply_schema: dict[str, Any] | None
    reply: Message | None
    """The reply before any check or parsing, also if it failed the attempt. Null if the request failed."""
    finish_reason: str
    error: str | None
    seconds: float
    usage: Usage


class ToolCallView(Frozen):
    """One tool call, and its result or error."""

    kind: Literal["tool"] = "tool"
    tool: str
    arguments: ValueView
    """After an approver's edit, the edited ones."""
    fixed_args: dict[str, str]
    """The task's `tools.args`."""
    outcome: Literal["returned", "failed", "denied", "reused"]
    """`reused` is a side effect that an earlier attempt had made, so that it was not made again."""
    result: ValueView | None
    """For a model's call, the text that the model got."""
    error: str | None
    idempotency_key: str | None
    seconds: float


class ChildView(Frozen):
    """A child workflow that a step ran. `show` takes its `id`."""

    id: str
    name: str | None = None
    """Which of a task's several children it is, such as `item 3`."""
    state: ItemState | None = None
    error: str | None = None


class StepView(Frozen):
    """One attempt at a chain's task, or one stage of a simulation's round."""

    number: int
    """Counts from 1 through the run."""
    task: str
    handler: str | None
    """For a short task, its verb."""
    attempt: int
    """Counts from 0 on each visit."""
    state: Literal["succeeded", "failed", "skipped", "unfinished"]
    """Only a run's last step can be `unfinished`: it is under way, or the run was stopped in it."""
    input: ValueView | None
    asks: tuple[Ask, ...]
    calls: tuple[ModelCallView | ToolCallView, ...]
    earlier_calls: int
    """How many calls before these a page of steps leaves out."""
    children: tuple[ChildView, ...]
    more_children: int
    """How many children a page of steps leaves out."""
    output: ValueView | None
    error: str | None
    printed: str | None
    warnings: tuple[str, ...]
    eval: str | None
    branch: str | None
    """Why the run went to `next`, as `graph` labels it: `refund`, `otherwise`, `on failure`. Null for a sole branch."""
    next: str | None
    """The task that followed, or `end`. Null if the visit was not over, or if the run failed here."""
    seconds: float
    usage: Usage
    ended_at: datetime | None
    missing: str | None
    """What the step lacks, if an earlier release recorded it."""


class RunView(RunListing):
    """A run, with a page of its steps. Long values are abridged here, and whole in a step that is read alone."""

    url: str | None
    parent: str | None
    """The id of the parent workflow."""
    input: ValueView | None
    """It is never abridged. For a simulation task, its `inputs`."""
    attachments: tuple[AttachedFile, ...]
    """The files that the run was started with."""
    vars: dict[str, str]
    """Those that the caller gave."""
    output: ValueView | None
    error: str | None
    error_kind: ErrorKind | None
    notice: str | None
    progress: str | None
    warnings: tuple[str, ...]
    usage: Usage
    step_count: int
    steps: tuple[StepView, ...]

"""The keys that short tasks share. Each verb's model adds its own key to these, beside its handler."""

from typing import Any

from pydantic import ConfigDict, Field

from ..base import Section

ON_ERROR = ("fail", "pause")
ON_ERROR_HELP = "What a failure with no `on_failure` does: `fail` ends the run, and `pause` asks an operator."


class UndoSection(Section):
    """The call that undoes a visit to this task if the run later fails, is blocked or is cancelled."""

    model_config = ConfigDict(extra="forbid")

    tool: str = Field("", description="The tool that undoes it, written as `provider.name`.")
    call: str = Field("", description="The workflow that undoes it, in place of a tool.")
    with_: Any = Field(
        None,
        alias="with",
        description="The undo's input: any JSON with templates, rendered when the task succeeds. Without it, the "
        "task's output.",
    )


class ShortTask(Section):
    """A task with one verb and no `handler`."""

    # A misspelt `if` that was ignored would let the task run.
    model_config = ConfigDict(extra="forbid")

    id: str = Field("", description="Unique in the chain, and not `end`. Also names the variable with its output.")
    description: str = Field("", description="A note for readers.")
    if_: bool | str | None = Field(
        None, alias="if", description="A template that gives true or false. On false, the task is skipped."
    )
    next: str = Field("", description="The task that follows, or `end`. Without it, the next one in the file.")
    cases: dict[str, str] = Field(
        {}, description="The task that follows for each value of the output. Without a match, `next` applies."
    )
    switch: str = Field("", description="A template whose value `cases` compares in place of the output.")
    max_visits: int | None = Field(
        None, description="How often the task may run; one more visit fails it.", json_schema_extra={"minimum": 1}
    )
    on_failure: str = Field("", description="The task that takes over once every attempt has failed.")
    print: str = Field("", description="A template, shown once the task has succeeded.")
    timeout: str = Field("", description='The working time allowed to each attempt, such as "90s" or "1h30m".')
    retry_on_failure: int = Field(0, description="How many more attempts follow a failed one, whatever the error.")
    on_error: str = Field(
        "", description=f"{ON_ERROR_HELP} Overrides the chain's.", json_schema_extra={"enum": [*ON_ERROR, "", None]}
    )
    undo: UndoSection = Field(default_factory=UndoSection.model_construct)


class TakesInput(ShortTask):
    """A short task whose verb works on an input."""

    with_: Any = Field(
        None, alias="with", description="The input: any JSON with templates. Without it, the preceding output."
    )


class CanBeDenied(ShortTask):
    """A short task that a person or the policy can refuse."""

    on_denied: str = Field(
        "", description="The task, or `end`, that follows a denial or a rejection. Without it the run is BLOCKED."
    )


class CanExpire(ShortTask):
    """A short task that can wait in vain."""

    on_expired: str = Field(
        "", description="The task, or `end`, that follows an expiry. Without it the run is BLOCKED."
    )

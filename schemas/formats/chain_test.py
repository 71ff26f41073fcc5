"""The format of a project's chain tests, as authors write them. `docs/guides/testing.md` describes it."""

from typing import Any

from pydantic import Field

from .chain import Section

VERDICTS = ("approve", "reject", "answer", "retry", "done", "fail", "expire")
STATUSES = ("completed", "failed", "blocked")
TOOL_CHAIN = "tool_chain"
"""Under `tools`, the name for a kerf workflow's steps, which are one call if any of them is the project's own."""
DEFAULT_TIMEOUT_SECONDS = 60
"""How long one test may take unless the command says otherwise."""

_TEXT = "Text, or a matcher."
_VALUE = "The value, or a matcher."


class ScriptEntry(Section):
    """One entry of a script. A call gets the first entry that matches it and is not used up."""

    task: str = Field(default="", description="Only for the task with this id.")
    chain: str = Field(default="", description="Only for the chain with this id, such as a child workflow.")
    item: int | str | None = Field(
        default=None,
        description='Only for this item of a `map`, from 0, or this branch of a `parallel`; "2/0" in nested ones.',
    )
    when: str = Field(default="", description="Only if the request, the tool's input or the ask contains this text.")
    times: int = Field(default=1, description="How many calls this entry answers.")


class DelayedEntry(ScriptEntry):
    """An entry for a call, which can be slow or time out."""

    sleep: str = Field(default="", description='Really wait this long first, such as "200ms".')
    timeout: bool = Field(default=False, description="The call runs out of time, with no waiting.")


class ScriptedToolCall(Section):
    """A tool call in a model's reply."""

    name: str = Field(default="", description="provider.tool")
    arguments: Any = Field(default=None, description="An object, or the raw text that the model wrote.")


class ScriptedError(Section):
    """A failed model request."""

    status: int = Field(default=500, description="The HTTP status, which decides whether a `retry_policy` applies.")
    message: str = Field(default="", description="The whole text of the error.")


class ScriptedUsage(Section):
    """The tokens and the cost of one model request."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = Field(
        default=None, description="US dollars. Without it, the tokens are priced as in a real run."
    )


class ScriptedReply(DelayedEntry):
    """What a model answers to one request."""

    model: str = Field(default="", description="Only for this model. Without it, an error comes from every candidate.")
    content: Any = Field(default=None, description="The reply's text. Other data is sent as JSON text.")
    tool_calls: tuple[ScriptedToolCall, ...] = ()
    thinking: str = ""
    finish_reason: str = ""
    usage: ScriptedUsage = ScriptedUsage()
    error: ScriptedError | None = None


class ScriptedResult(DelayedEntry):
    """The result of one tool call."""

    result: Any = None
    error: str | None = Field(default=None, description="The tool fails with this message.")


class ScriptedVerdict(ScriptEntry):
    """A person's answer to an ask."""

    required = ("action",)

    action: str = Field(default="", json_schema_extra={"enum": list(VERDICTS)})
    value: Any = Field(
        default=None, description="The edit for `approve`, the answer for `answer`, the result for `done`."
    )
    by: tuple[str, ...] = Field(
        default=(), description="Who answers. Without it, as many allowed people as the ask needs."
    )
    reason: str = ""


class ScriptedEvent(ScriptEntry):
    """What a `wait` task gets: an event, or its expiry."""

    event: str = Field(default="", description="Only for a wait for the event with this name.")
    key: int | str = Field(default="", description="Only for a wait with this key.")
    value: Any = Field(default=None, description="The event's value.")
    expire: bool = Field(default=False, description="No event comes, and the wait expires at once.")


class CaseBudget(Section):
    """The run's budget. Each limit overrides the project's."""

    tokens: int | None = None
    cost: float | None = None
    model_calls: int | None = None
    tool_calls: int | None = None


class Expectation(Section):
    """A part of `expect`. Only the keys that are given are compared."""


class ExpectedStep(Expectation):
    """One attempt at a task."""

    task: Any = None
    attempt: Any = None
    eval: Any = None
    failed: Any = None


class ExpectedRequest(Expectation):
    """One model request."""

    task: Any = None
    model: Any = None
    provider: Any = None
    temperature: Any = None
    max_tokens: Any = None
    think: Any = None
    tools: Any = Field(default=None, description="The sorted names of the offered tools.")
    messages: Any = None
    text: Any = Field(default=None, description=f"All its messages, joined. {_TEXT}")


class ExpectedCall(Expectation):
    """One tool call."""

    task: Any = None
    tool: Any = Field(default=None, description="provider.tool")
    input: Any = None
    args: Any = None
    policy: Any = None
    vars: Any = Field(default=None, description="As `current_call()` gives them.")
    caller: Any = Field(default=None, description="The principal of `current_call().caller`, or null.")


class ExpectedAsk(Expectation):
    """One ask."""

    task: Any = None
    kind: Any = None
    tool: Any = None
    question: Any = None
    arguments: Any = None
    approvers: Any = None
    quorum: Any = None


class ExpectedWait(Expectation):
    """One visit to a `sleep` or a `wait`."""

    task: Any = None
    event: Any = None
    key: Any = None
    seconds: Any = Field(default=None, description="How long the sleep, or the wait until its expiry, would last.")


class ExpectedUsage(Expectation):
    """The run's total usage."""

    model_calls: Any = None
    tool_calls: Any = None
    denied_calls: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    cost: Any = None


class Expect(Expectation):
    """The expected result of the run. Only the keys that are given are compared, and `status` always."""

    status: str = Field(default="completed", json_schema_extra={"enum": list(STATUSES)})
    path: tuple[ExpectedStep | str, ...] = Field(
        default=(), description="Every attempt in order: a task's id, or an object."
    )
    output: Any = Field(default=None, description=_VALUE)
    output_type: Any = None
    reply: Any = Field(default=None, description=f"The last reply, if the output is a conversation. {_TEXT}")
    error: Any = Field(default=None, description=_TEXT)
    error_kind: Any = None
    prints: Any = Field(default=None, description="The rendered `print` texts.")
    requests: tuple[ExpectedRequest, ...] = Field(default=(), description="Every model request, retries included.")
    tool_calls: tuple[ExpectedCall, ...] = Field(default=(), description="Every tool call that was made.")
    asks: tuple[ExpectedAsk, ...] = Field(default=(), description="Every ask.")
    waits: tuple[ExpectedWait, ...] = Field(default=(), description="Every sleep, and every wait for an event.")
    usage: ExpectedUsage = ExpectedUsage()


class Case(Section):
    """One run of the chain, with everything outside it scripted."""

    required = ("name",)

    name: str = ""
    input: Any = ""
    input_type: str = Field(
        default="", description="string, int, json, chat_history or any. Without it, the value's own."
    )
    vars: dict[str, str] = Field(default_factory=dict)
    caller: str = Field(default="", description="The run is started as if with this principal's token.")
    attach: tuple[str, ...] = Field(default=(), description="The run's attachments, as paths from the project's root.")
    budget: CaseBudget = CaseBudget()
    replies: tuple[ScriptedReply, ...] = Field(default=(), description="One entry for each model request.")
    tools: dict[str, tuple[ScriptedResult, ...]] = Field(
        default_factory=dict, description="By provider.tool: one entry for each call. [] is a tool that is not called."
    )
    read_only: tuple[str, ...] = Field(default=(), description="The MCP tools that their server marks as read-only.")
    unavailable: tuple[str, ...] = Field(default=(), description="Tool providers that fail to start.")
    verdicts: tuple[ScriptedVerdict, ...] = Field(default=(), description="One entry for each ask.")
    events: tuple[ScriptedEvent, ...] = Field(default=(), description="One entry for each event that a wait gets.")
    expect: Expect = Expect()


class Suite(Section):
    """The tests of one chain."""

    required = ("chain", "tests")

    chain: str = Field(default="", description="A name in workflows/, or a file's path from the project's root.")
    tests: tuple[Case, ...] = ()


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema that `chainwright schema test` prints."""
    schema = Suite.model_json_schema()
    for described in (schema, *schema["$defs"].values()):
        described.pop("title")
        described["additionalProperties"] = False
        for field in described["properties"].values():
            field.pop("title", None)
            field.pop("default", None)
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Chainwright chain tests", **schema}

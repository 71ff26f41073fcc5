"""The task chain format, as authors write it.

A handler may add one key to a task, named like the handler. `chain_model` adds those from the registry.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

from pydantic import Field, create_model
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from ..base import Section
from ..plan import Operator
from .short_task import ON_ERROR, ON_ERROR_HELP, ShortTask

_DURATION = 'A duration such as "2s", or whole nanoseconds.'
SHORT_TASK = {"$ref": "#/$defs/ShortTask"}
"""The JSON Schema of a short task with any verb."""


class RetryPolicy(Section):
    """How a model call is repeated after a rate limit, a server error or a network timeout."""

    max_attempts: int = Field(0, description="Requests in all, the first included. Below 2, nothing is repeated.")
    initial_backoff: str | int = Field("", description=f"The first wait (500ms); each later one doubles. {_DURATION}")
    max_backoff: str | int = Field("", description=f"Where the doubling stops. {_DURATION}")
    jitter: float = Field(0, description="Lengthens each wait by a random part of itself, up to this share (0 to 1).")
    rate_limit_min_wait: str | int = Field("", description=f"The shortest wait after a rate limit. {_DURATION}")
    fallback_model_id: str = Field("", description="The model to switch to after `fallback_after` failed requests.")
    fallback_after: int = Field(0, description="How many failed requests bring on the fallback model; 0 is never.")


class ExecuteConfig(Section):
    """The model that a task asks and the tools that it may use."""

    model: str = Field("", description="The first choice of model. Takes macros. Without any, the default model.")
    models: tuple[str, ...] = Field((), description="Further models, tried in order after `model`.")
    provider: str = Field("", description="The first choice of model provider, such as `openai`. Takes macros.")
    providers: tuple[str, ...] = Field((), description="Further model providers, tried in order after `provider`.")
    temperature: float | None = Field(None, description="Sampling temperature. A `route` uses 0 unless it is given.")
    max_tokens: int | str = Field("", description="The longest reply, in tokens: a number, or text with a macro.")
    think: str = Field(
        "", description="Reasoning effort: auto, off, minimal, low, medium, high or xhigh. Takes macros."
    )
    shift: bool = Field(False, description="Over `token_limit`, drop the oldest messages rather than fail.")
    allow_truncated: bool = Field(
        False, description="Accept a reply that was cut off at `max_tokens`, instead of failing. Not in contenox."
    )
    tools: tuple[str, ...] | None = Field(
        None, description="Tool providers to offer or run: names, `*` for all, and `!name` to leave one out."
    )
    hide_tools: tuple[str, ...] = Field((), description="Single tools to withhold, each as `provider.tool`.")
    tools_policies: dict[str, dict[str, str]] = Field({}, description="Settings handed to tool providers, by provider.")
    pass_clients_tools: bool = Field(False, description="Accepted for compatibility; callers supply no tools.")
    retry_policy: RetryPolicy = Field(default_factory=RetryPolicy.model_construct)


class ToolCallSection(Section):
    """The tool that a `tools` task calls, and fixed arguments for any task that runs tools."""

    name: str = Field("", description="The tool's provider, such as `crm` for tools/crm.py.")
    tool_name: str = Field("", description="The tool's name within its provider.")
    args: dict[str, str] = Field({}, description="Fixed arguments, passed as written. Compute arguments with `with`.")


class BranchSection(Section):
    """A transition from a task that succeeded."""

    required = ("operator",)

    operator: str = Field(
        "",
        description="How the task's eval is tested. `default` is taken when no other branch matches.",
        json_schema_extra={"enum": list(get_args(Operator))},
    )
    when: str = Field("", description="What the eval is compared with; for `edge_traversed_at_least`, the count.")
    goto: str = Field("", description="The id of the next task. `end`, or nothing, ends the run.")
    edge: str = Field("", description="For `edge_traversed_at_least`: the move to count, as `from->to`.")


class Transition(Section):
    """Where the run goes after a task. With no branches, it ends."""

    branches: tuple[BranchSection, ...] = Field(
        (), description="Tested in order, `default` last; the first match is taken."
    )
    on_failure: str = Field("", description="The task that takes over once every attempt has failed.")
    on_denied: str = Field(
        "",
        description="For `tools`, `call` and `map`: the next task, or `end`, after a denial, a rejection or an expiry. "
        "Without it the run ends as BLOCKED. Not in contenox.",
    )


class TaskDefinition(Section):
    """A full task: one step of a chain, with a `handler` and its transitions."""

    required = ("id", "handler")

    id: str = Field("", description="Unique in the chain, and not `end`. Also names the variable with its output.")
    description: str = Field("", description="A note for readers.")
    handler: str = Field("", description="What the task does.")
    input_var: str = Field("", description="The variable to take as input, in place of the preceding task's output.")
    prompt_template: str = Field("", description="A template over the variables; its text becomes the input.")
    with_: Any = Field(
        None,
        alias="with",
        description="Any JSON whose strings are data templates; it becomes the input. "
        "Excludes `prompt_template` and `input_var`. Not in contenox.",
    )
    input_max_bytes: int = Field(0, description="Cuts a text or a conversation to this many bytes before the task.")
    system_instruction: str = Field("", description="The system message for the model. Takes macros; not a template.")
    execute_config: ExecuteConfig = Field(default_factory=ExecuteConfig.model_construct)
    tools: ToolCallSection = Field(default_factory=ToolCallSection.model_construct)
    output_template: str = Field(
        "", description="For `tools`: a template over the tool's result; its text becomes the output and the eval."
    )
    eval: str = Field("", description="A data template whose value the branches test. Not in contenox.")
    print: str = Field("", description="A template over the variables, shown once the task has succeeded.")
    transition: Transition = Field(default_factory=Transition.model_construct)
    timeout: str = Field("", description='The working time allowed to each attempt, such as "90s" or "1h30m".')
    retry_on_failure: int = Field(0, description="How many more attempts follow a failed one, whatever the error.")
    on_error: str = Field(
        "",
        description=f"{ON_ERROR_HELP} Overrides the chain's. Not in contenox.",
        json_schema_extra={"enum": [*ON_ERROR, "", None]},
    )


class Chain(Section):
    """A graph of tasks that call models and tools."""

    required = ("id", "tasks")

    id: str = Field("", description="The chain's name.")
    description: str = Field("", description="A note for readers.")
    input: Any = Field(
        None,
        description="A JSON Schema, or its file's path, that the run's input must fit. Not in contenox.",
        json_schema_extra={"type": ["object", "string"]},
    )
    debug: bool = Field(False, description="Keep each step's input and output in the run record.")
    token_limit: int = Field(0, description="The most estimated tokens in a model request; 0 sets no limit.")
    on_error: str = Field(
        "", description=f"{ON_ERROR_HELP} Not in contenox.", json_schema_extra={"enum": [*ON_ERROR, "", None]}
    )
    tasks: tuple[TaskDefinition, ...] = Field(
        (), description="A run starts at the first task and follows transitions.", json_schema_extra={"minItems": 1}
    )


def chain_model(configs: Mapping[str, type[Section]]) -> type[Chain]:
    """Return the format with one more key in a task for each handler's config."""
    return _chain_model(tuple(configs.items()))


@cache
def _chain_model(configs: tuple[tuple[str, type[Section]], ...]) -> type[Chain]:
    keys: dict[str, Any] = {name: (config, Field(default_factory=config.model_construct)) for name, config in configs}
    task = create_model("TaskDefinition", __base__=TaskDefinition, __doc__=TaskDefinition.__doc__, **keys)
    tasks: Any = (tuple[task, ...], Chain.model_fields["tasks"])
    return create_model("Chain", __base__=Chain, __doc__=Chain.__doc__, tasks=tasks)


class _SchemaGenerator(GenerateJsonSchema):
    """Leaves the suffix `Section` out of names in `$defs`. It only tells a section from a model of the same name."""

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).removesuffix("Section")


def json_schema(model: type[Chain], handlers: list[str], verbs: Mapping[str, type[ShortTask]]) -> dict[str, Any]:
    """Return the format as a JSON Schema for editors. It allows unknown keys and nulls where the compiler does."""
    models = [(each, "validation") for each in (model, *verbs.values())]
    references, whole = models_json_schema(models, schema_generator=_SchemaGenerator)  # pyright: ignore[reportArgumentType]
    parts = whole["$defs"]
    parts["TaskDefinition"]["properties"]["handler"]["enum"] = handlers
    for section in parts.values():
        section.pop("title")
        for key, field in section["properties"].items():
            field.pop("title", None)
            field.pop("default", None)
            if "description" not in field:
                field["description"] = parts[field["$ref"].rpartition("/")[2]]["description"]
            if key not in section.get("required", ()):
                _allow_null(field)
    choices = [{**references[section, "validation"], "required": [verb]} for verb, section in verbs.items()]
    parts["ShortTask"] = {"description": ShortTask.__doc__, "anyOf": choices}
    schema = parts.pop("Chain")
    tasks = schema["properties"]["tasks"]
    tasks["items"] = {"anyOf": [{**SHORT_TASK, "required": ["id"]}, tasks["items"]]}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Chainwright task chain"}
    return {**header, "$defs": parts, **schema}


def _allow_null(field: dict[str, Any]) -> None:
    null = {"type": "null"}
    if "type" in field:
        field["type"] = [*([field["type"]] if isinstance(field["type"], str) else field["type"]), "null"]
    elif "$ref" in field:
        field["anyOf"] = [{"$ref": field.pop("$ref")}, null]
    elif "anyOf" in field and null not in field["anyOf"]:
        field["anyOf"].append(null)

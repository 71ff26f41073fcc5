"""`llm` and `agent`: a new conversation that ends in a reply's text, or in JSON that fits a schema.

An attempt holds the whole conversation. Each request and each tool call is a step, which hands the conversation so far
to the next.
"""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from ...compiler import macros
from ...compiler.findings import quoted
from ...compiler.handlers import UNKNOWN
from ...compiler.source.positions import strings_in
from ...compiler.templates import TemplateError
from ...compiler.verbs import Expansion, Schema, Verb
from ...schemas import limits
from ...schemas.contracts import Continue, Wait
from ...schemas.formats.short_task import ShortTask
from ...schemas.plan import Extraction, Task, ToolScope, ToolSpec
from ...schemas.values import Conversation, Handle, Message, Value
from .. import tokens
from ..attachments.tasks import ATTACH_HELP, ATTACH_SCHEMA, BAD_ATTACH, attach_templates, files_of_task
from ..calls.model import ask_model
from ..context import Done, StepContext
from ..errors import AttemptError, FatalError
from ..models.types import ModelRequest
from .base import Handler
from .execute_tool_calls import answer_next_call, interrupted_next_call
from .extract import WRAPPER_KEY, correction_of, parse_reply

_CORRECTIONS = 2
_DEFINITIONS = ("$defs", "definitions")


class _ModelTask(ShortTask):
    system: str = Field("", description="The system message.")
    attach: Any = Field(None, description=ATTACH_HELP, json_schema_extra=ATTACH_SCHEMA)
    model: str = Field("", description="The model to ask, as `provider/model`. Without it, the default model.")
    schema_: Any = Field(
        None,
        alias="schema",
        description="A JSON Schema, or its file's path. The output is then JSON that fits it.",
        json_schema_extra={"type": ["object", "string"]},
    )
    max_tokens: int | str = Field("", description="The longest reply, in tokens.")
    temperature: float | None = Field(None, description="Sampling temperature.")
    think: str = Field("", description="Reasoning effort: auto, off, minimal, low, medium, high or xhigh.")


class LlmTask(_ModelTask):
    """Asks a model once."""

    llm: str = Field("", description="Sends this prompt to a model, in a new conversation. The output is its reply.")


class AgentTask(_ModelTask):
    """Lets a model call tools until it has an answer."""

    agent: str = Field("", description="Sends this prompt to a model, and runs its tool calls until it answers.")
    tools: tuple[str, ...] = Field(
        (), description="Providers or single tools, such as `crm` or `crm.lookup`. `*` is all of the project's own."
    )
    max_turns: int = Field(
        20,
        description="How many replies the model may give before the task fails; 20 unless given.",
        json_schema_extra={"minimum": 1, "maximum": limits.AGENT_TURNS},
    )


async def converse(ctx: StepContext) -> Done | Continue | Wait:
    task, step = ctx.task, ctx.step
    messages = (
        (await ctx.input()).data.messages if step.partial else await _with_earlier_turns(ctx, await _opening(ctx))
    )
    if step.pending_tool_call(ctx.handler.activity) is not None:
        answered = await answer_next_call(ctx, Conversation(messages=messages), carry_results=False)
        return Continue(answered) if isinstance(answered, Handle) else answered

    reply = await _ask(ctx, messages)
    # The id names the attempt, because each attempt at one conversation has its own turns and corrections.
    mark = f"{step.number}:"
    added = [reply.replace(id=mark + reply.id)]
    earlier = [each for each in messages if each.role == "assistant" and each.id.startswith(mark)]
    if reply.calls and task.max_turns is None:
        raise AttemptError(f"the model called {quoted(reply.calls[0].function.name)}; only an agent has tools")
    if reply.calls and len(earlier) + 1 >= (task.max_turns or 0):
        raise AttemptError(f"the model was still calling tools after its max_turns of {task.max_turns}")
    if not reply.calls:
        if task.extraction.json_schema is None:
            return Done(await ctx.values.save_text(reply.content.strip()), "answered")
        data, problem = await parse_reply(ctx, reply.content, task.extraction.asked_schema)
        if problem is None:
            return Done(await ctx.values.save(Value.of(data)), "answered")
        if sum(not each.calls for each in earlier) >= _CORRECTIONS:
            raise AttemptError(f"after {_CORRECTIONS} corrections, the model's reply {problem}")
        added.append(correction_of(problem))
    conversation = Value("chat_history", Conversation(messages=(*messages, *added)))
    return Continue(await ctx.values.save(conversation, step.partial))


async def _opening(ctx: StepContext) -> tuple[Message, ...]:
    """Return the system message, if there is one, and the prompt."""
    task, prompt = ctx.task, (await ctx.input()).data
    if not prompt.strip():
        raise AttemptError("its prompt is empty", final=True)
    try:
        system = [await ctx.render_data_text(task.instruction)] if task.instruction else []
    except TemplateError as error:
        raise FatalError(task.id, f"system: {error}") from None
    if (schema := task.extraction.asked_schema) is not None:
        when = "Once you need no more tools, answer" if task.max_turns else "Answer"
        fit = json.dumps(schema, ensure_ascii=False)
        system.append(f"{when} with JSON alone, and no other text. It must fit this JSON Schema:\n{fit}")
    text = "\n\n".join(system)
    question = Message(role="user", content=prompt, files=await files_of_task(ctx, f"{text}\n{prompt}"))
    return (Message(role="system", content=text), question) if text.strip() else (question,)


async def _with_earlier_turns(ctx: StepContext, opening: tuple[Message, ...]) -> tuple[Message, ...]:
    """Put the conversation that the task had in the run that this one continues before the prompt."""
    if (earlier := ctx.pin.conversations.get(ctx.task.id)) is None:
        return opening
    return (*opening[:-1], *(await ctx.values.load(earlier)).data.messages, opening[-1])


async def _ask(ctx: StepContext, messages: Sequence[Message]) -> Message:
    task, choice = ctx.task, ctx.pin.choices[ctx.task.id]
    # A server that enforces a schema leaves no room for tool calls. So an agent gets it only with a correction.
    corrects = messages[-1].role == "user" and ctx.step.partial is not None
    tools = [] if corrects else await _offered_tools(ctx)
    tokens.require_within(ctx.plan.token_limit, tokens.count_messages(messages) + tokens.count_tools(tools))
    request = ModelRequest(
        model="",
        messages=messages,
        tools=tools,
        known_tools=ctx.loaded.tools.names,
        temperature=task.model.temperature,
        max_tokens=choice.max_tokens,
        think=choice.think,
        schema=None if tools else task.extraction.asked_schema,
    )
    return (await ask_model(ctx, request)).message


async def _offered_tools(ctx: StepContext) -> list[ToolSpec]:
    """Return the task's tools. A model that lacked one would make up an answer, so that fails the task."""
    scope = ctx.task.scope
    pinned = {name for tool in ctx.pin.tools for name in (tool.provider, tool.qualified)}
    for name in (*scope.only, *(scope.selection or ())):
        if name not in pinned and not name.startswith(("*", "!")):
            provider, _, tool = name.partition(".")
            if why := await ctx.services.tools.why_missing(provider, tool):
                raise AttemptError(f"this run does not have {quoted(name)}, one of its tools: {why}", final=True)
    return ctx.loaded.tools.offered(scope)


def _expand(task: LlmTask | AgentTask, full: Expansion) -> None:
    verb = "llm" if isinstance(task, LlmTask) else "agent"
    if not (prompt := getattr(task, verb)).strip():
        full.error(
            "missing_prompt", (verb,), f"{verb} has no prompt; write one, and put in the input as {{{{.input}}}}"
        )
    full.give("prompt_template", prompt, verb)
    full.give("system_instruction", task.system, "system")
    if (attach := attach_templates(task.attach)) is None:
        full.error("bad_attach", ("attach",), BAD_ATTACH)
    full.fields["attach"] = attach or ()
    for key in ("model", "max_tokens", "temperature", "think"):
        full.give(f"execute_config.{key}", getattr(task, key), key)
    for key in ("model", "max_tokens"):
        if "{{" in macros.placeholders(str(getattr(task, key))):
            full.error("bad_template", (key,), f"{key} is settled when the run starts; pass it as {{{{var:name}}}}")
    if task.model and "{{" not in task.model and not all(task.model.strip().partition("/")):
        full.error("bad_model", ("model",), f"write the model as provider/model, not {quoted(task.model)}")
    full.output = {"type": "string"}
    if (schema := full.schema(("schema",), task.schema_)) is not None:
        full.output, full.fields["extraction"] = schema, Extraction(json_schema=schema, asked_schema=_as_object(schema))


def _expand_agent(task: AgentTask, full: Expansion) -> None:
    _expand(task, full)
    if not task.tools:
        full.error("missing_tools", ("tools",), "the agent has no tools; add tools: [provider], or use llm")
    if not 1 <= task.max_turns <= limits.AGENT_TURNS:
        message = f"max_turns must be from 1 to {limits.AGENT_TURNS:,}, not {task.max_turns}"
        full.error("bad_max_turns", ("max_turns",), message)
    hidden = [name for name in task.tools if name.startswith("!") and "." in name]
    listed = {name: name.partition(".")[0] for name in task.tools if name not in hidden}
    scope = ToolScope(selection=tuple(dict.fromkeys(listed.values())), hidden=tuple(name[1:] for name in hidden))
    full.give("execute_config.tools", scope.selection, "tools")
    only = tuple(name for name, provider in listed.items() if provider not in listed)
    full.fields["scope"] = scope.replace(only=only)
    full.fields["max_turns"] = task.max_turns


def _as_object(schema: Schema) -> Schema:
    """Return the schema that the model is asked for. Providers enforce only objects, so another value is put in one."""
    references = [text for path, text in strings_in(schema) if path[-1] == "$ref"]
    is_movable = all(each.startswith(tuple(f"#/{key}/" for key in _DEFINITIONS)) for each in references)
    if schema.get("type", "object" if "properties" in schema else None) == "object" or not is_movable:
        return schema
    shared = {key: schema[key] for key in (*_DEFINITIONS, "$schema") if key in schema}
    properties = {WRAPPER_KEY: {key: part for key, part in schema.items() if key not in shared}}
    return {
        "type": "object",
        "properties": properties,
        "required": [WRAPPER_KEY],
        "additionalProperties": False,
    } | shared


def _result_schema(task: Task) -> Schema:
    return {"type": "string"} if task.extraction.json_schema is None else task.extraction.json_schema


LLM = Handler(
    name="llm",
    run=converse,
    activity="model",
    output=UNKNOWN,
    evals=("answered",),
    in_chains=False,
    loops=True,
    result_schema=_result_schema,
    verb=Verb("llm", LlmTask, _expand),
)
AGENT = Handler(
    name="agent",
    run=converse,
    activity="chat",
    output=UNKNOWN,
    evals=("answered",),
    in_chains=False,
    loops=True,
    label=lambda task: f"agent {' · '.join(task.scope.selection or ())}",
    on_cancel=interrupted_next_call,
    result_schema=_result_schema,
    verb=Verb("agent", AgentTask, _expand_agent),
)

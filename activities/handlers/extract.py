"""The `extract` handler: one reply from a model, as JSON that fits a schema."""

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import Field

from ...compiler.handlers import MODEL_FIELDS, UNKNOWN, ConfigChecker, TaskFields
from ...compiler.json_schema import find_schema_error
from ...runtime.json_data import to_jsonable
from ...schemas.base import Section
from ...schemas.plan import Extraction, Task
from ...schemas.text import clip
from ...schemas.values import Message, Value, transcript
from .. import evaluation, tokens
from ..attachments.tasks import ATTACH_HELP, ATTACH_SCHEMA, BAD_ATTACH, attach_templates, files_of_task
from ..calls.model import ask_model, earlier_answer
from ..context import Done, StepContext
from ..errors import AttemptError
from ..models.types import ModelRequest
from ..tools.mcp.config import MCP_FILE, mcp_file_for_model
from .base import Handler

WRAPPER_KEY = "value"
"""The key under which a short task asks for a value that is not an object."""

# A provider's own mode constrains the reply, but not every provider shows the model the schema's descriptions.
_INSTRUCTION = "Answer with JSON alone, and no other text."
# Some providers refuse a message with no text.
_EMPTY = "(The input is empty.)"
_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)
_OPENING = re.compile(r"[{\[]")
# Where an object is wanted, a `[1]` or a `{name}` is part of the prose. A list of objects is still the wrong reply.
_OBJECT_OPENING = re.compile(r'\{\s*["}]|\[\s*\{')
# `int` refuses NaN and Infinity, and models put bare line breaks into strings.
_DECODER = json.JSONDecoder(parse_constant=int, strict=False)
_MOST_CANDIDATES = 50
_SHOWN_CHARS = 200


class Extract(Section):
    """What an `extract` task wants from the model. Not in contenox."""

    schema_: Any = Field(
        None,
        alias="schema",
        description="A JSON Schema that the reply must fit. Each `$ref` must point inside it.",
        json_schema_extra={"type": "object"},
    )
    schema_path: str = Field("", description="In place of `schema`: its file, from the project's root.")
    attach: Any = Field(None, description=ATTACH_HELP, json_schema_extra=ATTACH_SCHEMA)


async def extract(ctx: StepContext) -> Done:
    task = ctx.task
    choice, extraction = ctx.pin.choices[task.id], task.extraction
    schema = extraction.asked_schema or extraction.json_schema
    fit = f" It must fit this JSON Schema:\n{json.dumps(schema, ensure_ascii=False)}" if schema else ""
    value = await ctx.input()
    text, said = _as_text(value), value.data.messages if value.type == "chat_history" else ()
    images = tuple(image for message in said for image in message.images)
    files = await files_of_task(ctx, text, (file.id for message in said for file in message.files))
    messages = [
        Message(
            role="system", content="\n\n".join(filter(None, (ctx.instruction, extraction.brief, _INSTRUCTION + fit)))
        ),
        Message(role="user", content=text if text.strip() else _EMPTY, images=images, files=files),
    ]
    tokens.require_within(ctx.plan.token_limit, tokens.count_messages(messages))
    request = ModelRequest(
        model="",
        messages=messages,
        temperature=task.model.temperature,
        max_tokens=choice.max_tokens,
        think=choice.think,
        schema=schema,
        quoted=said,
        mcp_config=mcp_file_for_model(ctx.services.project.root) if extraction.lends_mcp else None,
    )
    if request.mcp_config and "claude-cli" in choice.providers:
        # The program calls the servers' tools itself, whichever they are.
        evaluation.refuse_unless_allowed(ctx, MCP_FILE)
    answer = await ask_model(ctx, await _with_correction(ctx, request))
    data, problem = await parse_reply(ctx, answer.message.content, schema)
    if problem:
        raise AttemptError(f"the model's reply {problem}")
    return Done(await ctx.values.save(Value.of(data)), "extracted")


async def _with_correction(ctx: StepContext, request: ModelRequest) -> ModelRequest:
    """Add the last attempt's reply and what is wrong with it, if the token limit has room for them."""
    if (earlier := await earlier_answer(ctx, request)) is None:
        return request
    _, problem = await parse_reply(ctx, earlier, request.schema)
    messages = [*request.messages, Message(role="assistant", content=earlier), correction_of(str(problem))]
    limit = ctx.plan.token_limit
    fits = limit is None or tokens.count_messages(messages) <= limit
    return replace(request, messages=messages) if problem and fits else request


def correction_of(problem: str) -> Message:
    return Message(role="user", content=f"That reply {problem}\n\nCorrect it. {_INSTRUCTION}")


async def parse_reply(ctx: StepContext, reply: str, schema: dict[str, Any] | None) -> tuple[Any, str | None]:
    """Return the reply's data, or else what is wrong with the reply."""
    reply = reply.strip()
    problem, wants_object = None, ctx.task.extraction.objects_only or (schema or {}).get("type") == "object"
    fitting = []
    is_wrapped = ctx.task.short and schema != ctx.task.extraction.json_schema
    for found in await asyncio.to_thread(lambda: list(_json_values(reply, wants_object))):
        data = found[WRAPPER_KEY] if is_wrapped and isinstance(found, dict) and [*found] == [WRAPPER_KEY] else found
        if mismatch := await _schema_problem(ctx, data):
            problem = problem or f"does not fit the schema: {mismatch}"
        elif data not in fitting:
            fitting.append(data)
    if len(fitting) > 1:
        # One of them may be a draft that the model later corrected.
        return None, f"holds {len(fitting)} different JSON values, and must hold only the final one"
    if fitting:
        return fitting[0], None
    return None, problem or f"is not JSON: {json.dumps(clip(reply, _SHOWN_CHARS), ensure_ascii=False)}"


def _as_text(value: Value) -> str:
    if value.type == "chat_history":
        return transcript(value.data.messages)
    if value.type == "nil":
        return ""
    return value.data if isinstance(value.data, str) else json.dumps(value.data, ensure_ascii=False)


async def _schema_problem(ctx: StepContext, data: Any) -> str | None:
    extraction = ctx.task.extraction
    if extraction.objects_only and not isinstance(data, dict):
        return "it must be an object"
    schema = extraction.json_schema
    return await ctx.services.renderer.schema_problem(data, schema) if schema else None


def _json_values(text: str, objects_only: bool) -> Iterator[Any]:
    """Yield the JSON in a reply: the whole reply, else each fenced block, else each value amid its prose."""
    with suppress(ValueError, RecursionError):
        yield to_jsonable(_DECODER.decode(text))
        return
    found = False
    for block in _FENCE.split(text, _MOST_CANDIDATES)[1::2]:
        with suppress(ValueError, RecursionError):
            yield to_jsonable(_DECODER.decode(block.strip()))
            found = True
    # The search ends at a value that is broken or cut off, since a later bracket may open a piece of it.
    with suppress(ValueError, RecursionError):
        end = 0
        for _ in range(0 if found else _MOST_CANDIDATES):
            if not (opening := (_OBJECT_OPENING if objects_only else _OPENING).search(text, end)):
                return
            data, end = _DECODER.raw_decode(text, opening.start())
            yield to_jsonable(data)


def _check(config: Extract, checker: ConfigChecker) -> TaskFields | None:
    schema, file = config.schema_, config.schema_path
    if schema is not None and (found := find_schema_error(schema)):
        checker.error("bad_schema", ("schema", *found[0]), f"extract.schema {found[1]}")
        schema = {}
    if (attach := attach_templates(config.attach)) is None:
        checker.error("bad_attach", ("attach",), BAD_ATTACH)
    if not checker.in_use:
        return None
    if file and schema is not None:
        checker.error("bad_schema", (), "extract has both schema and schema_path; keep one")
    elif not file and schema is None:
        examples = '{"schema": {…}} or {"schema_path": "schemas/NAME.json"}'
        checker.error("bad_schema", (), f'extract needs a schema; add "extract": {examples}')
    extraction = Extraction(json_schema=checker.load_schema(("schema_path",), file) if file else schema)
    return {"extraction": extraction, "attach": attach or ()}


def _label(task: Task) -> str:
    fields = (task.extraction.json_schema or {}).get("properties")
    return f"extract {' · '.join(fields)}" if fields and isinstance(fields, dict) else "extract"


EXTRACT = Handler(
    name="extract",
    run=extract,
    activity="model",
    config=Extract,
    check=_check,
    reads=MODEL_FIELDS,
    output=UNKNOWN,
    evals=("extracted",),
    label=_label,
    result_schema=lambda task: task.extraction.json_schema,
)

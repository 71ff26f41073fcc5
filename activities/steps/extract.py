"""The `extract` handler: one reply from a model, as JSON that fits a schema."""

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...runtime.plain_json import plain
from ...schemas.conversation import Message
from ...schemas.text import clip
from ...schemas.values import Value
from ..kerf.lending import lent_servers
from ..models.exchange import ModelRequest
from . import tokens
from .errors import AttemptError
from .requesting import ask_model, earlier_answer
from .scene import Done, Work

# A provider's own mode constrains the reply, but not every provider shows the model the schema's descriptions.
_DEMAND = "Answer with JSON alone, and no other text."
# Some providers refuse a message with no text.
_EMPTY = "(The input is empty.)"
_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)
_OPENING = re.compile(r"[{\[]")
# Where an object is wanted, a `[1]` or a `{name}` is part of the prose. A list of objects is still the wrong reply.
_OBJECT_OPENING = re.compile(r'\{\s*["}]|\[\s*\{')
# `int` refuses NaN and Infinity, and models put bare line breaks into strings.
_DECODER = json.JSONDecoder(parse_constant=int, strict=False)
_MOST_PLACES = 50
_SHOWN_CHARS = 200


async def extract(work: Work) -> Done:
    scene, task = work.scene, work.scene.task
    choice, extraction = scene.pinned.pin.choices[task.id], task.extraction
    schema = extraction.asked_schema or extraction.json_schema
    fit = f" It must fit this JSON Schema:\n{json.dumps(schema, ensure_ascii=False)}" if schema else ""
    value = await work.load()
    text, said = _as_text(value), value.data.messages if value.type == "chat_history" else ()
    images = tuple(image for message in said for image in message.images)
    messages = [
        Message(role="system", content="\n\n".join(filter(None, (scene.instruction, extraction.brief, _DEMAND + fit)))),
        Message(role="user", content=text if text.strip() else _EMPTY, images=images),
    ]
    tokens.require_within(scene.pinned.plan.token_limit, tokens.count_messages(messages))
    request = ModelRequest(
        model="",
        messages=messages,
        temperature=task.model.temperature,
        max_tokens=choice.max_tokens,
        think=choice.think,
        schema=schema,
        mcp_config=lent_servers(scene.services.project.root) if extraction.lends_mcp else None,
    )
    answer = await ask_model(work, await _with_correction(work, request))
    data, problem = await _read(work, answer.message.content, schema)
    if problem:
        raise AttemptError(f"the model's reply {problem}")
    return Done(await scene.values.save(Value.of(data)), "extracted")


async def _with_correction(work: Work, request: ModelRequest) -> ModelRequest:
    """Add the last attempt's reply and what is wrong with it, if the token limit has room for them."""
    if (earlier := await earlier_answer(work, request)) is None:
        return request
    _, problem = await _read(work, earlier, request.schema)
    correction = Message(role="user", content=f"That reply {problem}\n\nCorrect it. {_DEMAND}")
    messages = [*request.messages, Message(role="assistant", content=earlier), correction]
    limit = work.scene.pinned.plan.token_limit
    fits = limit is None or tokens.count_messages(messages) <= limit
    return replace(request, messages=messages) if problem and fits else request


async def _read(work: Work, reply: str, schema: dict[str, Any] | None) -> tuple[Any, str | None]:
    """Return the reply's data, or else what is wrong with the reply."""
    reply = reply.strip()
    problem, wants_object = None, work.scene.task.extraction.objects_only or (schema or {}).get("type") == "object"
    fitting = []
    for data in await asyncio.to_thread(lambda: list(_readings(reply, wants_object))):
        if fault := await _fault(work, data):
            problem = problem or f"does not fit the schema: {fault}"
        elif data not in fitting:
            fitting.append(data)
    if len(fitting) > 1:
        # One of them may be a draft that the model went on to correct.
        return None, f"holds {len(fitting)} different JSON values, and must hold only the final one"
    if fitting:
        return fitting[0], None
    return None, problem or f"is not JSON: {json.dumps(clip(reply, _SHOWN_CHARS), ensure_ascii=False)}"


def _as_text(value: Value) -> str:
    if value.type == "chat_history":
        return "\n".join(f"{message.role}: {message.content.strip()}" for message in value.data.messages)
    if value.type == "nil":
        return ""
    return value.data if isinstance(value.data, str) else json.dumps(value.data, ensure_ascii=False)


async def _fault(work: Work, data: Any) -> str | None:
    extraction = work.scene.task.extraction
    if extraction.objects_only and not isinstance(data, dict):
        return "it must be an object"
    schema = extraction.json_schema
    return await work.scene.services.renderer.schema_problem(data, schema) if schema else None


def _readings(text: str, objects_only: bool) -> Iterator[Any]:
    """What the reply could mean: the whole of it, else each fenced block, else each value amid its prose."""
    with suppress(ValueError, RecursionError):
        yield plain(_DECODER.decode(text))
        return
    found = False
    for block in _FENCE.split(text, _MOST_PLACES)[1::2]:
        with suppress(ValueError, RecursionError):
            yield plain(_DECODER.decode(block.strip()))
            found = True
    # The search ends at a value that is broken or cut off, since a later bracket may open a piece of it.
    with suppress(ValueError, RecursionError):
        end = 0
        for _ in range(0 if found else _MOST_PLACES):
            if not (opening := (_OBJECT_OPENING if objects_only else _OPENING).search(text, end)):
                return
            data, end = _DECODER.raw_decode(text, opening.start())
            yield plain(data)

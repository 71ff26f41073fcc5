"""The `route` handler."""

from dataclasses import replace

from ...schemas.conversation import Message
from ...schemas.text import clip
from ..models.exchange import ModelRequest
from ..models.labels import label_in_json, label_of, mentions_a_label
from . import tokens
from .errors import AttemptError
from .requesting import Reply, ask_model
from .scene import Done, Work

_DEMAND = "Answer with just one label from this list, and with no other text: "
_NO_LABEL = "(none of these)"
# Room for the JSON around the label, under a max_tokens that was meant for the label alone.
_JSON_TOKENS = 32
_SHOWN_CHARS = 100


async def route(work: Work) -> Done:
    scene, task = work.scene, work.scene.task
    value = await work.load("string", "int", "chat_history")
    choice, limit = scene.pinned.pin.choices[task.id], scene.pinned.plan.token_limit
    system = "\n\n".join(filter(None, (scene.instruction, _DEMAND + ", ".join(task.labels))))

    if value.type == "chat_history":
        messages = value.data.messages
        if limit is not None and task.model.shift:
            budget = limit - tokens.count(system) - tokens.reply_reserve(limit, choice.max_tokens)
            messages = tokens.shifted(messages, budget) if budget > 0 and messages else messages
            if messages is None:
                raise AttemptError(
                    f"shift cannot keep the system messages, the user's latest and the newest within {budget:,} tokens"
                )
        prompt = "\n".join(f"{message.role}: {message.content.strip()}" for message in messages)
    else:
        prompt = str(value.data)
    if not prompt:
        raise AttemptError("there is nothing to route: the input is empty")
    tokens.require_within(limit, tokens.count(f"{system}\n{prompt}"))

    request = ModelRequest(
        model="",
        messages=_messages(system, prompt),
        temperature=task.model.temperature or 0,
        max_tokens=choice.max_tokens,
        think=choice.think,
    )
    reply = await ask_model(work, request)
    answer = reply.message.content.strip()
    if (label := label_of(answer, task.labels)) is None and mentions_a_label(answer, task.labels):
        label = await _ask_by_schema(work, request, reply)
    return Done(work.attempt.input, answer if label is None else label)


async def _ask_by_schema(work: Work, request: ModelRequest, first: Reply) -> str:
    """Return the label, or else an empty eval: a `contains` branch must not guess from words that mention labels."""
    labels = work.scene.task.labels
    # A model that had to choose among the labels alone would guess.
    choices = list(dict.fromkeys((*labels, _NO_LABEL)))
    demand = f'Answer with JSON, {{"label": "…"}}, and a label from this list: {", ".join(choices)}'
    system = "\n\n".join(filter(None, (work.scene.instruction, demand)))
    properties = {"label": {"type": "string", "enum": choices}}
    again = replace(
        request,
        messages=_messages(system, request.messages[-1].content),
        max_tokens=request.max_tokens and request.max_tokens + _JSON_TOKENS,
        schema={"type": "object", "properties": properties, "required": ["label"], "additionalProperties": False},
    )
    second = await ask_model(work, again, after=first)
    if (label := label_in_json(second.message.content, labels)) is None:
        said = " and then ".join(f'"{clip(each.message.content.strip(), _SHOWN_CHARS)}"' for each in (first, second))
        work.warn(f"the model chose no label: it answered {said}")
    return label or ""


def _messages(system: str, prompt: str) -> list[Message]:
    return [Message(role="system", content=system), Message(role="user", content=prompt)]

"""The `route` handler: a model chooses one of the task's branch labels, and the input passes on unchanged."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...compiler.handlers import MODEL_FIELDS, TEXTUAL
from ...schemas.plan import Task
from ...schemas.text import clip
from ...schemas.values import Handle, Message, transcript
from .. import tokens
from ..calls.model import ModelAnswer, ask_model
from ..context import Done, StepContext
from ..errors import AttemptError
from ..models.types import ModelRequest
from .base import Handler

_INSTRUCTION = "Answer with just one label from this list, and with no other text: "
_NO_LABEL = "(none of these)"
# Room for the JSON around the label, under a max_tokens that was meant for the label alone.
_JSON_TOKENS = 32
_SHOWN_CHARS = 100

_FENCED = re.compile(r"```(?:\w*\n)?(.*)```", re.DOTALL)
_LIST_OR_HEADING = re.compile(r"^(?:[-+>](?! *\d)|•|#+)\s+")
_MARKS = " \t\r\n*_`\"'“”‘’„‚«»‹›「」『』()[]"  # noqa: RUF001 - quotation marks
_STOPS = ".,:;!?…。、，！？।"  # noqa: RUF001 - other scripts' punctuation
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s\\_-]+(?=[^\W_])")


async def route(ctx: StepContext) -> Done:
    task = ctx.task
    value = await ctx.input("string", "int", "chat_history")
    choice, limit = ctx.pin.choices[task.id], ctx.plan.token_limit
    system = "\n\n".join(filter(None, (ctx.instruction, _INSTRUCTION + ", ".join(task.labels))))

    messages: Sequence[Message] = ()
    if value.type == "chat_history":
        messages = value.data.messages
        if limit is not None and task.model.shift:
            budget = limit - tokens.count(system) - tokens.reply_reserve(limit, choice.max_tokens)
            if (kept := tokens.shifted(messages, budget) if budget > 0 and messages else messages) is None:
                raise AttemptError(
                    f"shift cannot keep the system messages, the user's latest and the newest within {budget:,} tokens"
                )
            messages = kept
        prompt = transcript(messages)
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
        quoted=messages,
    )
    reply = await ask_model(ctx, request)
    answer = reply.message.content.strip()
    if (label := label_of(answer, task.labels)) is None and mentions_a_label(answer, task.labels):
        label = await _ask_by_schema(ctx, request, reply)
    return Done(ctx.step.input, answer if label is None else label)


async def _ask_by_schema(ctx: StepContext, request: ModelRequest, first: ModelAnswer) -> str:
    """Return the label, or else an empty eval: a `contains` branch must not guess from words that mention labels."""
    labels = ctx.task.labels
    # A model that had to choose among the labels alone would guess.
    choices = list(dict.fromkeys((*labels, _NO_LABEL)))
    instruction = f'Answer with JSON, {{"label": "…"}}, and a label from this list: {", ".join(choices)}'
    system = "\n\n".join(filter(None, (ctx.instruction, instruction)))
    properties = {"label": {"type": "string", "enum": choices}}
    again = replace(
        request,
        messages=_messages(system, request.messages[-1].content),
        max_tokens=request.max_tokens and request.max_tokens + _JSON_TOKENS,
        schema={"type": "object", "properties": properties, "required": ["label"], "additionalProperties": False},
    )
    second = await ask_model(ctx, again, after=first)
    if (label := label_in_json(second.message.content, labels)) is None:
        said = " and then ".join(f'"{clip(each.message.content.strip(), _SHOWN_CHARS)}"' for each in (first, second))
        ctx.warn(f"the model chose no label: it answered {said}")
    return label or ""


def _messages(system: str, prompt: str) -> list[Message]:
    return [Message(role="system", content=system), Message(role="user", content=prompt)]


def label_of(answer: str, labels: Sequence[str]) -> str | None:
    """Return the one label that is the whole answer, apart from case, quotes, punctuation and Markdown."""
    for normalized in (str.strip, lambda text: text.strip().casefold(), _bare):
        if said := normalized(answer):
            matches = {label for label in labels if normalized(label) == said}
            if len(matches) == 1:
                return matches.pop()
    return None


def label_in_json(answer: str, labels: Sequence[str]) -> str | None:
    """Return the label in an answer that may be an object with the label as its only value."""
    with suppress(ValueError, RecursionError, AttributeError):
        (value,) = json.loads(_unfenced(answer)).values()
        answer = value if isinstance(value, str) else json.dumps(value)
    return label_of(answer, labels)


def mentions_a_label(answer: str, labels: Sequence[str]) -> bool:
    said = _BETWEEN_WORDS.sub(" ", answer.casefold())
    return any((_bare(label) or label) in said for label in labels)


def _bare(text: str) -> str:
    # Signs that tell labels apart stay: those of `C++`, `C#`, `-1`, `<5` and `.5`.
    text = _LIST_OR_HEADING.sub("", _unfenced(text)).lstrip(_MARKS + "¡¿").rstrip(_MARKS + _STOPS)
    text = text[1:-1] if text.startswith("<") and text.endswith(">") else text
    return _BETWEEN_WORDS.sub(" ", text.casefold())


def _unfenced(text: str) -> str:
    fenced = _FENCED.fullmatch(text.strip())
    return (fenced[1] if fenced else text).strip()


async def _use_result(ctx: StepContext, result: Handle) -> Done:
    return Done(ctx.step.input, (await ctx.values.load(result)).data)


def _result_schema(task: Task) -> dict[str, Any]:
    # With only `equals` branches, any other text would end the run that the operator meant to save.
    only_labels = all(branch.operator == "equals" for branch in task.branches)
    return {"enum": list(task.labels)} if only_labels else {"type": "string"}


ROUTE = Handler(
    name="route",
    run=route,
    activity="model",
    reads=(*MODEL_FIELDS, "execute_config.shift"),
    accepts=TEXTUAL,
    needs_labels=True,
    use_result=_use_result,
    result_schema=_result_schema,
)

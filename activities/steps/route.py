"""The `route` handler."""

from collections.abc import Sequence

from ...schemas.conversation import Message
from ..models.exchange import ModelRequest
from . import tokens
from .errors import AttemptError
from .requesting import ask_model
from .scene import Done, Work

_DEMAND = "Answer with just one label from this list, and with no other text: "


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
                raise AttemptError(f"shift cannot keep the system messages and the newest one within {budget:,} tokens")
        prompt = "\n".join(f"{message.role}: {message.content.strip()}" for message in messages)
    else:
        prompt = str(value.data)
    if not prompt:
        raise AttemptError("there is nothing to route: the input is empty")
    tokens.require_within(limit, tokens.count(f"{system}\n{prompt}"))

    answer = await ask_model(
        work,
        ModelRequest(
            model="",
            messages=[Message(role="system", content=system), Message(role="user", content=prompt)],
            temperature=task.model.temperature or 0,
            max_tokens=choice.max_tokens,
            think=choice.think,
        ),
    )
    return Done(work.attempt.input, _label(answer.message.content.strip(), task.labels))


def _label(answer: str, labels: Sequence[str]) -> str:
    folded = answer.lower()
    exact = (label for label in labels if label.lower() == folded)
    contained = (label for label in labels if label.lower() in folded)
    return next(exact, None) or next(contained, answer)

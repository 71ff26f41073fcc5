"""The `approval` and `ask` handlers. Each runs twice: to draw up its ask, and to go on from the answer."""

from ...compiler.go_json import to_json
from ...compiler.templates import TemplateError
from ...schemas.asks import AskDetail
from ...schemas.conversation import Message, timestamp
from ...schemas.values import Value
from .asks import draw_up, who_and_why
from .clearance import refusal
from .errors import FatalError, MustAskError, StopError
from .scene import Done, Work

_FIRST = "Approve this?"
_AGAIN = "Approve it as it is now?"


async def approval(work: Work) -> Done:
    settled = work.attempt.approval
    subject = (settled and settled.value) or work.attempt.input
    if settled is None or settled.outcome == "edited":
        # The author's question is rendered from the variables, which do not have the edit.
        text = f"This was edited{who_and_why(settled)}\n{_AGAIN}" if settled else await _question(work)
        block = work.scene.task.question
        request = await draw_up(work, "approval", block.gate, AskDetail(question=text or _FIRST, arguments=subject))
        raise MustAskError(request.model_copy(update={"takes_value": block.editable}))
    if settled.outcome == "approved":
        return Done(subject, "approved")
    return Done(work.attempt.input, settled.outcome, unless_routed=StopError(refusal(settled), "blocked"))


async def question(work: Work) -> Done:
    scene, settled = work.scene, work.attempt.approval
    given = await work.load()
    if settled is None:
        text = await _question(work) or _last_reply(given)
        detail = AskDetail(
            question=text or "What is your answer?",
            arguments=None if text else work.attempt.input,
            value_schema=scene.task.question.answer_schema,
        )
        raise MustAskError(await draw_up(work, "question", scene.task.question.gate, detail))
    if settled.value is None or settled.vote is None:
        return Done(work.attempt.input, "expired", unless_routed=StopError("nobody answered in time", "blocked"))
    if given.type != "chat_history":
        return Done(settled.value, "answered")
    answer = (await scene.values.load(settled.value)).data
    content = answer if isinstance(answer, str) else to_json(answer)
    turn = Message(role="user", content=content, timestamp=timestamp(settled.vote.at))
    conversation = Value("chat_history", given.data.with_messages((*given.data.messages, turn)))
    return Done(await scene.values.save(conversation, work.attempt.input), "answered")


async def _question(work: Work) -> str:
    task = work.scene.task
    try:
        return await work.scene.render_data_text(task.question.text) if task.question.text else ""
    except TemplateError as error:
        raise FatalError(task.id, f"question: {error}") from None


def _last_reply(value: Value) -> str:
    if value.type != "chat_history":
        return value.data if value.type == "string" else ""
    return next((each.content for each in reversed(value.data.messages) if each.role == "assistant"), "")

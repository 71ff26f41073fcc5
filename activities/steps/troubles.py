"""Asking an operator about an attempt that failed or keeps losing its worker, and doing as they say."""

from typing import Any

from ...compiler.go_json import to_json
from ...schemas import limits
from ...schemas.asks import AskDetail, AskKind, Request, Settlement
from ...schemas.conversation import Conversation, Message, timestamp
from ...schemas.plan import END, MODEL_HANDLERS, Task
from ...schemas.values import Value
from .asks import UNTIL_ANSWERED, draw_up, who_and_why
from .errors import AttemptError, FatalError
from .pairing import answer, paired
from .scene import Done, Work
from .tool_task import with_result

_CHOICES = "Try again, give its result, or fail it?"
_EVALS = {"simulate": "completed", "call": "completed", "map": "ok", "extract": "extracted"}


async def about_failure(work: Work, error: str) -> Request:
    return await _draw_up(work, "failure", f"{error}\n{_CHOICES}")


async def about_losses(work: Work) -> Request:
    problem = f'A call of task "{work.attempt.task}" lost its worker {limits.LOSSES} times, and may be what kills it.'
    return await _draw_up(work, "lost_worker", f"{problem} The worker's log may say. {_CHOICES}")


async def _draw_up(work: Work, kind: AskKind, question: str) -> Request:
    task, given = work.scene.task, work.attempt.input
    detail = AskDetail(
        question=question,
        arguments=None if given.type == "chat_history" else given,
        value_schema=_result_schema(task),
    )
    return await draw_up(work, kind, UNTIL_ANSWERED, detail)


def _result_schema(task: Task) -> dict[str, Any] | None:
    if task.handler == "route" and all(branch.operator == "equals" for branch in task.branches):
        # Any other text would match no branch, and end the run that the operator meant to save.
        return {"enum": list(task.labels)}
    if task.handler == "extract":
        return task.extraction.json_schema
    return {"type": "string"} if task.handler in MODEL_HANDLERS else None


async def as_resolved(work: Work, resolution: Settlement) -> Done:
    """The given result stands for what the task's call would have returned."""
    scene, task = work.scene, work.scene.task
    if resolution.outcome == "failed" and resolution.kind == "failure":
        raise FatalError(task.id, f"given up{who_and_why(resolution)}\n{scene.state.latest_error}", "task")
    if resolution.outcome == "failed":
        raise AttemptError(f"its call kept losing its worker, and was given up{who_and_why(resolution)}")
    handle = resolution.value or await scene.values.save(Value.of(None))
    result = (await scene.values.load(handle)).data
    if task.handler == "tools":
        return await with_result(work, handle)
    if task.handler == "route":
        return Done(work.attempt.input, result)
    if task.handler == "raise_error":
        # Its branches are never followed, so nothing has checked them.
        return Done(handle, "", detour=END)
    if task.handler not in ("chat_completion", "execute_tool_calls"):
        return Done(handle, _EVALS.get(task.handler, "noop"))

    value = await work.load()
    said = () if value.type != "string" else (Message(role="user", content=value.data),)
    conversation: Conversation = value.data if value.type == "chat_history" else Conversation(messages=said)
    text, then = (
        result if isinstance(result, str) else to_json(result),
        timestamp(resolution.vote.at) if resolution.vote else "",
    )
    if task.handler == "chat_completion":
        added, evaluated = [Message(role="assistant", content=text, timestamp=then)], "executed"
    else:
        added, evaluated = [answer(call, text, then) for _, call in conversation.open_calls()[:1]], "tools_executed"
    extended = conversation.with_messages(paired((*conversation.messages, *added)))
    return Done(await scene.values.save(Value("chat_history", extended), work.attempt.value), evaluated)

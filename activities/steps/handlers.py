"""Which code does the next piece of an attempt."""

from ...schemas.contracts import Failure
from ...schemas.plan import ToolName
from .calling import call
from .catalogue import RefusedCallError
from .chat import chat
from .errors import AttemptError, MustAskError
from .extract import extract
from .questions import approval, question
from .route import route
from .scene import Done, Partial, Work
from .side_effects import CallId, cancelled_call
from .simulating import simulate
from .tool_calls import answer_next_call, nothing_to_answer
from .tool_chain import cancelled_steps, run_tool_chain
from .tool_task import run_tool
from .troubles import about_losses, as_resolved


async def without_call(work: Work) -> Done:
    handler = work.scene.task.handler
    if work.attempt.resolution is not None:
        return await as_resolved(work, work.attempt.resolution)
    if handler in ("approval", "ask"):
        return await (approval(work) if handler == "approval" else question(work))
    if (callee := work.scene.task.callee) is not None:
        return await call(work, callee)
    if handler == "tool_chain":
        return await run_tool_chain(work)
    if handler == "simulate":
        return await simulate(work)
    if handler == "execute_tool_calls":
        return await nothing_to_answer(work)
    if handler == "raise_error":
        value = await work.load("string", "int", "chat_history")
        if value.type != "chat_history":
            raise AttemptError(str(value.data))
        raise AttemptError(value.data.messages[-1].content if value.data.messages else "the conversation is empty")
    return Done(work.attempt.input, "noop")


async def with_model(work: Work) -> Done:
    return await {"route": route, "extract": extract}.get(work.scene.task.handler, chat)(work)


async def with_tool(work: Work) -> Done | Partial:
    task = work.scene.task
    if task.handler == "tool_chain":
        return await run_tool_chain(work)
    return await (run_tool(work, task.tool) if task.handler == "tools" and task.tool else answer_next_call(work))


async def after_losses(work: Work) -> Done:
    raise MustAskError(await about_losses(work))


async def after_cancel(work: Work) -> Failure | None:
    """Describe the side effect that a cancel has interrupted, if the present tool call is one."""
    task, catalogue, position = work.scene.task, work.scene.pinned.catalogue, None
    if task.handler == "tool_chain":
        return await cancelled_steps(work)
    if task.tool:
        tool = catalogue.completed(task.tool, task.scope.args)
    else:
        position, called = (await work.load()).data.open_calls()[0]
        try:
            spec = catalogue.admit(called.function.name, task.scope)
        except RefusedCallError:
            return None
        tool = ToolName(provider=spec.provider, name=spec.name)
    if catalogue.repeatable(tool):
        return None
    call_id = CallId.of(work, position, repeatable=False)
    return await cancelled_call(work, tool, call_id.key, call_id.claim())

"""Chooses a task's branch, and checks that a chain does not ignore a refusal."""

import unicodedata
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation

from ..compiler.chain.approvals import branches_on_verdict, verdict_readers
from ..compiler.chain.graph import TaskGraph
from ..compiler.handlers import TEXT_OPERATORS
from ..compiler.policy.conditions import COMPARISONS
from ..compiler.templates import TemplateError
from ..schemas.plan import Branch, Task
from ..schemas.text import DECIMAL_NUMBER, clip
from ..schemas.values import Handle, Value
from .context import Done, TaskContext
from .errors import FatalError

_SHOWN_CHARS = 500


def next_task(task: Task, evaluated: str, counters: Mapping[str, int]) -> str | None:
    """Return the id of the task that follows this eval, or `None` if the run ends."""
    if not task.branches:
        return None
    for branch in sorted(task.branches, key=lambda branch: branch.operator == "default"):
        if _matches(task, branch, evaluated, counters):
            return branch.goto
    if task.short:
        raise FatalError(task.id, f'no case matches "{clip(evaluated, _SHOWN_CHARS)}"; add a case, or next')
    raise FatalError(task.id, f'no branch matches the eval "{clip(evaluated, _SHOWN_CHARS)}"; add a default branch')


async def as_case(ctx: TaskContext, evaluated: str) -> str:
    """Return a short task's eval as its `cases` spell it, such as `1.0` for 1 or `True` for true. Text is unchanged."""
    cases = [branch.when for branch in ctx.task.branches if branch.operator == "equals"]
    if (scalar := _scalar(evaluated)) is None or evaluated in cases:
        return evaluated
    if (same := next((case for case in cases if _scalar(case) == scalar), None)) is None:
        return evaluated
    return same if isinstance(await ctx.render_data(ctx.task.eval_template), int | float | None) else evaluated


def _scalar(text: str) -> Decimal | str | None:
    """Return the number, or the keyword in lower case, that this text stands for."""
    return text.lower() if text.lower() in ("true", "false", "null") else _number(text)


def _matches(task: Task, branch: Branch, evaluated: str, counters: Mapping[str, int]) -> bool:
    if branch.operator in TEXT_OPERATORS:
        # A template in a YAML block ends in a line break, and "é" may be saved as one character or as two.
        texts = (evaluated, evaluated.strip()) if task.eval_template or task.output_template else (evaluated,)
        when = unicodedata.normalize("NFC", branch.when)
        return any(TEXT_OPERATORS[branch.operator](unicodedata.normalize("NFC", text), when) for text in texts)
    if branch.operator in COMPARISONS:
        if (number := _number(evaluated)) is None:
            shown = clip(evaluated, _SHOWN_CHARS)
            raise FatalError(task.id, f'the eval "{shown}" is not a number, so "{branch.operator}" cannot compare it')
        return COMPARISONS[branch.operator](number, Decimal(branch.when.strip()))
    if branch.operator == "edge_traversed_at_least":
        return counters.get(branch.edge or "", 0) >= int(branch.when)
    return True


def _number(text: str) -> Decimal | None:
    try:
        return Decimal(text.strip()) if DECIMAL_NUMBER.fullmatch(text.strip()) else None
    except InvalidOperation:
        return None


async def is_routed(ctx: TaskContext, done: Done) -> bool:
    """Return whether the chain treats this verdict differently from the handler's success eval."""
    task, graph = ctx.task, TaskGraph(ctx.plan, ctx.services.handlers)
    if task.eval_template is not None:
        # The verdict is not kept under `<task id>_eval`, so this template is the last that can read it.
        return branches_on_verdict(graph, task, task) and await _tells_apart(ctx, done, task)
    if await _tells_apart(ctx, done, task):
        return True
    try:
        target = next_task(task, done.eval, ctx.state.counters)
    except FatalError:
        return False
    readers = verdict_readers(graph, task, target)
    return readers is not None and all([await _tells_apart(ctx, done, reader) for reader in readers])


async def _tells_apart(ctx: TaskContext, done: Done, reader: Task) -> bool:
    """Return whether the reader's branches name the verdict, or lead it elsewhere than they would a success."""
    counters, success = ctx.state.counters, ctx.handler.success_eval or ""
    try:
        refused = await _eval_of(ctx, reader, done.output, done.eval)
        accepted = await _eval_of(ctx, reader, await _as_if(ctx, done.output, success), success)
    except TemplateError:
        # The template reads what only a later step or a good result sets, so the two cannot be compared here.
        return True
    try:
        target = next_task(reader, refused, counters)
    except FatalError:
        return False
    named = any(
        matches(refused, branch.when) and not matches(accepted, branch.when)
        for branch in reader.branches
        if branch.goto == target and (matches := TEXT_OPERATORS.get(branch.operator))
    )
    try:
        return named or target != next_task(reader, accepted, counters)
    except FatalError:
        return True


async def _eval_of(ctx: TaskContext, reader: Task, output: Handle, verdict: str) -> str:
    if reader.eval_template is None:
        return verdict
    state = ctx.state.with_result(ctx.task.id, output, Handle(type="string", inline=verdict))
    return (await ctx.at(state).render_data_text(reader.eval_template)).strip()


async def _as_if(ctx: TaskContext, output: Handle, verdict: str) -> Handle:
    """Return the output as it would be with another verdict."""
    if (field := ctx.handler.eval_field) is None:
        return output
    return await ctx.values.save(Value("json", (await ctx.values.load(output)).data | {field: verdict.upper()}))

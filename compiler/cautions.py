"""Warnings: what a chain may do, but its author is unlikely to mean."""

import re
from collections.abc import Collection, Iterator
from operator import attrgetter

from ..schemas.chain import Chain, Section, TaskDefinition
from ..schemas.plan import Plan, Task, edge_name
from . import macros
from .flow import Flow, Move, variable_names
from .handlers import COUNTER_OPERATOR, HANDLERS
from .loops import unbounded_loops
from .places import DataPath
from .report import Report, listed, quoted, shortened

_SELECTIVE_FIELDS = sorted({field for facts in HANDLERS.values() for field in facts.reads})
_VARIABLE = re.compile(r"\{\{-?\s*+\.(\w+)")
_SHOWN_TASKS = 8

_Idle = Iterator[tuple[DataPath, str]]
_Doubts = Iterator[tuple[str, DataPath, str]]


def caution(chain: Chain, plan: Plan, flow: Flow, report: Report) -> None:
    variables = set(variable_names(plan))
    for index, (written, task) in enumerate(zip(chain.tasks, plan.tasks, strict=True)):
        if task.id not in flow.reachable:
            message = "no run can reach this task; name it in a goto or an on_failure, or remove it"
            report.warn("unreachable_task", ("tasks", index), message, task.id)
        idle = (*_idle_fields(written, task), *_idle_branches(written), *_idle_expiry(task))
        for path, message in (*idle, *_idle_text(task, variables)):
            report.warn("no_effect", ("tasks", index, *path), message, task.id)
        for kind, path, message in _sure_failures(task):
            report.warn(kind, ("tasks", index, *path), message, task.id)
    indexes = {task.id: index for index, task in enumerate(plan.tasks)}
    for cycle in unbounded_loops(plan, flow.moves):
        first = cycle[0]
        exit_key = "on_denied" if first.denied else "on_failure"
        field = (exit_key,) if first.branch is None else ("branches", first.branch, "goto")
        path = ("tasks", indexes[first.source], "transition", *field)
        report.warn("unbounded_cycle", path, _describe(cycle), first.source)


def _describe(cycle: list[Move]) -> str:
    tasks = [shortened(move.source) for move in cycle]
    route = " -> ".join([*tasks[:_SHOWN_TASKS], *(["…"] if len(tasks) > _SHOWN_TASKS else []), tasks[0]])
    # A task that fails or is denied never reads its branches, so the counter must go on one that succeeds.
    move = next((move for move in cycle if move.branch is not None), None)
    if move is None:
        fix = "put a noop task with an edge_traversed_at_least branch on it, or use retry_on_failure"
    else:
        edge = quoted(edge_name(move.source, move.target), length=300)
        branch = f'{{"operator": "{COUNTER_OPERATOR}", "edge": {edge}, "when": "10", "goto": "end"}}'
        fix = f"give {quoted(move.source)} a first branch such as {branch}"
    return f"no counter ends the loop {route}, so it may go on until a budget or the step limit stops it; {fix}"


def _sure_failures(task: Task) -> _Doubts:
    cap = task.model.max_tokens
    if isinstance(cap, str) and not macros.has_macro(cap):
        message = f"max_tokens {quoted(cap)} is not a number of tokens, so the run will fail before its first step"
        yield "bad_max_tokens", ("execute_config", "max_tokens"), f"{message}; use a whole number, or 0 for no limit"


def _idle_fields(written: TaskDefinition, task: Task) -> _Idle:
    facts = HANDLERS[task.handler]
    for field in _SELECTIVE_FIELDS:
        if field not in facts.reads and _is_given(attrgetter(field)(written)):
            readers = listed(name for name, other in HANDLERS.items() if field in other.reads)
            yield tuple(field.split(".")), f"{task.handler} ignores {field}; remove it, or use the handler {readers}"
    if task.callee and task.timeout is not None:
        yield ("timeout",), f"{task.handler} ignores timeout; give the tasks of its workflow one"
    if written.on_error == "pause" and task.on_failure:
        yield ("on_error",), "a failure goes to on_failure, so the task never pauses; remove one of them"
    if not facts.succeeds:
        leads_on = any(branch.goto for branch in task.branches)
        for path, given in ((("print",), written.print), (("eval",), written.eval), (("transition",), leads_on)):
            if given:
                unread = "branches are" if path == ("transition",) else f"{path[0]} is"
                yield path, f"{task.handler} always fails, so its {unread} never read; only on_failure leads on"


def _is_given(value: object) -> bool:
    if isinstance(value, Section):
        return any(getattr(value, name) for name in value.model_fields_set)
    return bool(value)


def _idle_branches(task: TaskDefinition) -> _Idle:
    has_default = False
    for index, branch in enumerate(task.transition.branches):
        path = ("transition", "branches", index)
        if branch.edge and branch.operator != COUNTER_OPERATOR:
            yield (*path, "edge"), f"{branch.operator} ignores edge; remove it, or use {COUNTER_OPERATOR}"
        if has_default and branch.operator == "default":
            yield path, "only the first default branch is ever taken; remove this one"
        has_default = has_default or branch.operator == "default"


def _idle_expiry(task: Task) -> _Idle:
    if task.question.gate.expires is None and not task.eval_template:
        for index, branch in enumerate(task.branches):
            if (branch.operator, branch.when) == ("equals", "expired"):
                yield (
                    ("transition", "branches", index),
                    "the question never expires; remove this branch, or set expires",
                )


def _idle_text(task: Task, variables: Collection[str]) -> _Idle:
    def names_variable(text: str) -> bool:
        return any(match[1] in variables for match in _VARIABLE.finditer(text))

    if task.instruction and names_variable(task.instruction):
        yield ("system_instruction",), "system_instruction is not a template; use variables in prompt_template"
    for key, text in task.scope.args.items():
        if names_variable(text) or macros.has_macro(text):
            yield ("tools", "args", key), "args are passed as written; compute a tool's arguments in with"

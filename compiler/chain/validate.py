"""Finds the mistakes that keep a chain from becoming a `Plan`. Every task is checked, and none is reported twice."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, get_args

from ...schemas import limits
from ...schemas.formats.chain import BranchSection
from ...schemas.formats.short_task import ON_ERROR
from ...schemas.plan import END, Operator
from ...schemas.text import DECIMAL_NUMBER
from .. import macros
from ..durations import parse_duration
from ..findings import Findings, listed, quoted, shortened
from ..handlers import COUNTER_OPERATOR, NUMERIC_OPERATORS, Handlers, TaskFields, chain_handlers
from ..source.positions import DataPath
from .read import Draft, describe_field

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_BACKOFFS = ("initial_backoff", "max_backoff", "rate_limit_min_wait")

_SchemaLoader = Callable[[str], dict[str, Any]]


def validate(draft: Draft, findings: Findings, handlers: Handlers, schema_in: _SchemaLoader) -> list[TaskFields]:
    """Report the chain's mistakes, and return for each task the `Task` fields that its config and its verb give."""
    chain = draft.chain
    if not chain.id.strip() and draft.is_intact(("id",)):
        findings.error("missing_chain_id", ("id",), 'the chain has no id; name it, as in "id": "triage"')
    if not chain.tasks and draft.is_intact(("tasks",)):
        findings.error("no_tasks", ("tasks",), 'the chain has no tasks; list at least one under "tasks"')
    if chain.on_error and chain.on_error not in ON_ERROR:
        findings.error("unknown_on_error", ("on_error",), _not_a_choice(findings, "on_error", chain.on_error, ON_ERROR))
    first_uses: dict[str, int] = {}
    for index, task in enumerate(chain.tasks):
        first_uses.setdefault(task.id, index)
    return [
        _TaskCheck(draft, findings, index, first_uses).run(handlers, schema_in) for index in range(len(chain.tasks))
    ]


class _TaskCheck:
    def __init__(self, draft: Draft, findings: Findings, index: int, first_uses: dict[str, int]) -> None:
        self._draft = draft
        self._findings = findings
        self._index = index
        self._first_uses = first_uses
        self._task = draft.chain.tasks[index]
        self._short = draft.expansions.get(index)

    def run(self, handlers: Handlers, schema_in: _SchemaLoader) -> TaskFields:
        task = self._task
        self._id()
        if not self._short:
            self.choice("unknown_handler", ("handler",), task.handler, chain_handlers(handlers))
        if not (task.tools.name or self._short) and task.handler in handlers and handlers[task.handler].needs_tool:
            message = 'it calls no tool; add "tools": {"name": "<provider>", "tool_name": "<tool>"}'
            self.error("missing_tools", ("tools", "name"), message)
        if task.with_ not in (None, "") and (task.prompt_template or task.input_var):
            other = "prompt_template" if task.prompt_template else "input_var"
            self.error("conflicting_input", ("with",), f"with and {other} both set the input; keep one")
        self._settings()
        fields = self._configs(handlers, schema_in)
        self._on_failure()
        if task.transition.on_denied:
            self._target("unknown_on_denied", ("transition", "on_denied"), task.transition.on_denied, END)
        if task.on_error:
            self.choice("unknown_on_error", ("on_error",), task.on_error, ON_ERROR)
        for number, branch in enumerate(task.transition.branches):
            self._branch(branch, ("transition", "branches", number))
        if self._short and (target := self._short.fields.get("on_expired")):
            self._target("unknown_on_expired", ("on_expired",), target, END)
        return fields | (self._short.fields if self._short else {})

    def _configs(self, handlers: Handlers, schema_in: _SchemaLoader) -> TaskFields:
        """Check the config of the task's handler, and any other that the author gave. Return the first's fields."""
        fields: TaskFields = {}
        for name, handler in handlers.items():
            in_use = name == self._task.handler
            if handler.config and (in_use or name in self._task.model_fields_set):
                config = getattr(self._task, name)
                checked = handler.check and handler.check(config, _ConfigChecker(self, name, in_use, schema_in))
                if in_use:
                    fields = checked or {"config": config.model_dump()}
        return fields

    def _id(self) -> None:
        name, which = self._task.id, f"task {self._index + 1}"
        if not name:
            self.error("empty_id", ("id",), f"{which} has no id; give it one", named=False)
        elif name == END:
            self.error("reserved_id", ("id",), f'{which} is called "end", which ends a run; rename it', named=False)
        elif len(name) > limits.TASK_ID_CHARS:
            self.error("too_large", ("id",), f"an id may have up to {limits.TASK_ID_CHARS} characters; shorten it")
        elif (first := self._first_uses[name]) != self._index:
            position = self._findings.document.locate(("tasks", first, "id"))
            other = f"the task on line {position.line}" if position else f"task {first + 1}"
            self.error("duplicate_id", ("id",), f"{other} has the same id; rename one")

    def _settings(self) -> None:
        task, config = self._task, self._task.execute_config
        if problem := _parse_problem(parse_duration, task.timeout):
            self.error("bad_timeout", ("timeout",), f"timeout: {problem}")
        if (problem := _parse_problem(macros.parse_think, config.think)) and not macros.has_macro(config.think):
            self.error("bad_think", ("execute_config", "think"), f"think: {problem}")
        for key in _BACKOFFS:
            if problem := _parse_problem(parse_duration, getattr(config.retry_policy, key)):
                path = ("execute_config", "retry_policy", key)
                field = describe_field(self._findings.document.data, ("tasks", self._index, *path))
                self.error("malformed", path, f"{field}: {problem}", named=False)

    def _on_failure(self) -> None:
        target, path = self._task.transition.on_failure, ("transition", "on_failure")
        if target == END and END not in self._first_uses:
            other = "a set task" if self._short else "a noop task"
            message = f'on_failure cannot be "end"; remove it to let the run fail, or name {other} to let it complete'
            self.error("unknown_on_failure", path, message)
        elif target:
            self._target("unknown_on_failure", path, target)

    def _branch(self, branch: BranchSection, path: DataPath) -> None:
        self.choice("unknown_operator", (*path, "operator"), branch.operator, get_args(Operator))
        if branch.goto:
            self._target("unknown_goto", (*path, "goto"), branch.goto, END)
        when = branch.when.strip()
        if branch.operator == COUNTER_OPERATOR and not branch.edge and not when:
            self.error("bad_edge", (*path, "edge"), f'{COUNTER_OPERATOR} needs an edge, "from->to", and a when')
        elif branch.operator == COUNTER_OPERATOR:
            self._edge(branch.edge, (*path, "edge"))
            if not (_INTEGER.fullmatch(when) and -(2**63) <= int(when) < 2**63):
                message = f'when must be a whole number of moves, such as "3", not {quoted(branch.when)}'
                self.error("bad_threshold", (*path, "when"), message)
        elif branch.operator in NUMERIC_OPERATORS and not (
            DECIMAL_NUMBER.fullmatch(when) and math.isfinite(float(when))
        ):
            message = f'{branch.operator} needs a number in when, such as "0.5", not {quoted(branch.when)}'
            self.error("bad_number", (*path, "when"), message)

    def _edge(self, text: str, path: DataPath) -> None:
        if edge := macros.parse_edge(text):
            self._target("bad_edge", path, edge[0])
            self._target("bad_edge", path, edge[1], END)
        else:
            problem = f"edge {quoted(text)} is not a move" if text else f"{COUNTER_OPERATOR} needs an edge to count"
            self.error("bad_edge", path, f'{problem}; write "edge": "from->to", with two task ids')

    def choice(self, kind: str, path: DataPath, word: str, choices: Collection[str]) -> None:
        if word not in choices:
            self.error(kind, path, _not_a_choice(self._findings, str(path[-1]), word, choices))

    def _target(self, kind: str, path: DataPath, name: str, *also: str) -> None:
        if name in self._first_uses or name in also:
            return
        advice = self._findings.suggest(name, (*self._first_uses, *also), "")
        # A task whose id is missing or malformed may be the one that is meant.
        if advice or "" not in self._first_uses:
            advice = advice or f"name {listed(('a task of this chain', *map(quoted, also)))}"
            key = self._findings.written(("tasks", self._index, *path))[2] if self._short else path[-1]
            self.error(kind, path, f"{key} names {quoted(name)}, which is not a task; {advice}")

    def error(self, kind: str, path: DataPath, message: str, *, named: bool = True) -> None:
        path = ("tasks", self._index, *path)
        if self._draft.is_intact(self._findings.written(path)):
            task = shortened(self._task.id, limits.TASK_ID_CHARS) if named else None
            self._findings.error(kind, path, message, task or None)


@dataclass
class _ConfigChecker:
    """The `ConfigChecker` that a handler's `check` is given."""

    task: _TaskCheck
    key: str
    in_use: bool
    schema_in: _SchemaLoader

    def error(self, kind: str, path: DataPath, message: str) -> None:
        self.task.error(kind, (self.key, *path), message)

    def choice(self, kind: str, path: DataPath, word: str, choices: Collection[str]) -> None:
        self.task.choice(kind, (self.key, *path), word, choices)

    def load_schema(self, path: DataPath, file: str) -> dict[str, Any] | None:
        try:
            return self.schema_in(file)
        except ValueError as error:
            self.error("bad_schema", path, str(error))
            return None


def _not_a_choice(findings: Findings, key: str, word: str, choices: Collection[str]) -> str:
    problem = f"unknown {key} {quoted(word)}" if word else f"{key} is missing"
    return f"{problem}; {findings.suggest(word, choices, f'use {listed(choices)}')}"


def _parse_problem(parse: Callable[[str], Any], value: str | int) -> str | None:
    try:
        if value and isinstance(value, str):
            parse(value)
    except ValueError as error:
        return shortened(str(error), 300)
    return None

"""Validation: whatever stands between a chain and a `Plan`. Every task is checked, and nothing is reported twice."""

import math
import re
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Any, get_args

from ..schemas import limits
from ..schemas.chain import ON_ERROR, ON_ITEM_ERROR, Approval, Branch, TaskDefinition
from ..schemas.plan import END, ChainHandler, Operator
from ..schemas.text import same_person
from . import macros
from .durations import parse_duration
from .handlers import COUNTER_OPERATOR, HANDLERS, NUMERIC_OPERATORS
from .json_schemas import schema_fault
from .lowering import parse_expiry
from .places import DataPath, Position
from .reading import Draft, describe
from .report import Report, listed, quoted, shortened

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_NUMBER = re.compile(r"[+-]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_BACKOFFS = ("initial_backoff", "max_backoff", "rate_limit_min_wait")


class ChainReport(Report):
    """An unknown key is an error where ignoring it could let anyone approve."""

    def warn(self, kind: str, place: DataPath | Position, message: str, task: str | None = None) -> None:
        if kind == "unknown_key" and not isinstance(place, Position) and self._guards_approval(place):
            message = message.replace('" is ignored;', '" could weaken this approval;')
            self.error(kind, self.document.locate(place, key=True) or place, message, task)
        else:
            super().warn(kind, place, message, task)

    def _guards_approval(self, path: DataPath) -> bool:
        match path:
            case ("tasks", _, "approval", _):
                return True
            case ("tasks", index, str(key)) if self.document.data["tasks"][index].get("handler") == "approval":
                return bool(get_close_matches(key[:200].casefold(), ["approval", *Approval.model_fields], cutoff=0.75))
            case _:
                return False


def validate(draft: Draft, report: Report) -> None:
    chain = draft.chain
    if not chain.id.strip() and draft.is_intact(("id",)):
        report.error("missing_chain_id", ("id",), 'the chain has no id; name it, as in "id": "triage"')
    if not chain.tasks and draft.is_intact(("tasks",)):
        report.error("no_tasks", ("tasks",), 'the chain has no tasks; list at least one under "tasks"')
    if chain.on_error and chain.on_error not in ON_ERROR:
        report.error("unknown_on_error", ("on_error",), _not_a_choice(report, "on_error", chain.on_error, ON_ERROR))
    first_uses: dict[str, int] = {}
    for index, task in enumerate(chain.tasks):
        first_uses.setdefault(task.id, index)
    for index in range(len(chain.tasks)):
        _TaskCheck(draft, report, index, first_uses).run()


class _TaskCheck:
    def __init__(self, draft: Draft, report: Report, index: int, first_uses: dict[str, int]) -> None:
        self._draft = draft
        self._report = report
        self._index = index
        self._first_uses = first_uses
        self._task: TaskDefinition = draft.chain.tasks[index]

    def run(self) -> None:
        task = self._task
        self._id()
        self._choice("unknown_handler", ("handler",), task.handler, get_args(ChainHandler))
        if not task.tools.name and any(facts.needs_tool for name, facts in HANDLERS.items() if name == task.handler):
            message = 'it calls no tool; add "tools": {"name": "<provider>", "tool_name": "<tool>"}'
            self._error("missing_tools", ("tools", "name"), message)
        if task.with_ not in (None, "") and (task.prompt_template or task.input_var):
            other = "prompt_template" if task.prompt_template else "input_var"
            self._error("conflicting_input", ("with",), f"with and {other} both set the input; keep one")
        self._settings()
        self._approval()
        self._ask()
        self._extract()
        self._callee()
        self._on_failure()
        if task.transition.on_denied:
            self._target("unknown_on_denied", ("transition", "on_denied"), task.transition.on_denied, END)
        if task.on_error:
            self._choice("unknown_on_error", ("on_error",), task.on_error, ON_ERROR)
        for number, branch in enumerate(task.transition.branches):
            self._branch(branch, ("transition", "branches", number))

    def _id(self) -> None:
        name, which = self._task.id, f"task {self._index + 1}"
        if not name:
            self._error("empty_id", ("id",), f"{which} has no id; give it one", named=False)
        elif name == END:
            self._error("reserved_id", ("id",), f'{which} is called "end", which ends a run; rename it', named=False)
        elif len(name) > limits.TASK_ID_CHARS:
            self._error("too_large", ("id",), f"an id may have up to {limits.TASK_ID_CHARS} characters; shorten it")
        elif (first := self._first_uses[name]) != self._index:
            position = self._report.document.locate(("tasks", first, "id"))
            other = f"the task on line {position.line}" if position else f"task {first + 1}"
            self._error("duplicate_id", ("id",), f"{other} has the same id; rename one")

    def _settings(self) -> None:
        task, config = self._task, self._task.execute_config
        if fault := _fault(parse_duration, task.timeout):
            self._error("bad_timeout", ("timeout",), f"timeout: {fault}")
        if (fault := _fault(macros.parse_think, config.think)) and not macros.has_macro(config.think):
            self._error("bad_think", ("execute_config", "think"), f"think: {fault}")
        for key in _BACKOFFS:
            if fault := _fault(parse_duration, getattr(config.retry_policy, key)):
                path = ("execute_config", "retry_policy", key)
                field = describe(self._report.document.data, ("tasks", self._index, *path))
                self._error("malformed", path, f"{field}: {fault}", named=False)

    def _approval(self) -> None:
        approvers, quorum = self._task.approval.approvers, self._task.approval.quorum
        self._expires("approval", self._task.approval.expires)
        if len(approvers) > limits.APPROVERS:
            message = f"an approval may have up to {limits.APPROVERS} approvers, and this one has {len(approvers):,}"
            self._error("too_large", ("approval", "approvers"), f"{message}; list fewer")
        else:
            self._approvers(approvers)
        if not 1 <= quorum <= limits.QUORUM:
            self._error("bad_quorum", ("approval", "quorum"), f"quorum must be from 1 to {limits.QUORUM}, not {quorum}")
        elif approvers and quorum > len(approvers):
            message = f"quorum is {quorum}, but approvers lists only {len(approvers)}; lower it, or add approvers"
            self._error("bad_quorum", ("approval", "quorum"), message)

    def _approvers(self, names: tuple[str, ...]) -> None:
        people: dict[str, str] = {}
        for index, name in enumerate(names):
            path = ("approval", "approvers", index)
            if len(name) > limits.NAME_CHARS:
                self._error("too_large", path, f"a name may have up to {limits.NAME_CHARS} characters; shorten it")
            elif not (person := same_person(name)):
                self._error("bad_approver", path, "an approver's name is blank; fill it in, or remove it")
            elif person in people:
                message = f"{quoted(name)} and {quoted(people[person])} are one approver; keep one"
                self._error("bad_approver", path, message)
            else:
                people[person] = name

    def _ask(self) -> None:
        ask = self._task.ask
        self._expires("ask", ask.expires)
        if ask.schema_ is not None and (found := schema_fault(ask.schema_)):
            self._error("bad_schema", ("ask", "schema", *found[0]), f"ask.schema {found[1]}")

    def _extract(self) -> None:
        block = self._task.extract
        if block.schema_ is not None and (found := schema_fault(block.schema_)):
            self._error("bad_schema", ("extract", "schema", *found[0]), f"extract.schema {found[1]}")
        if self._task.handler == "extract" and (block.schema_ is None) == (not block.schema_path):
            fault = (
                "has both schema and schema_path; keep one" if block.schema_path else 'needs a schema; add "extract"'
            )
            example = "" if block.schema_path else ': {"schema": {…}} or {"schema_path": "schemas/NAME.json"}'
            self._error("bad_schema", ("extract",), f"extract {fault}{example}")

    def _callee(self) -> None:
        handler, block = self._task.handler, self._task.map
        if handler in ("call", "map") and not getattr(self._task, handler).workflow.strip():
            message = f'it names no workflow; add "{handler}": {{"workflow": "<a name in workflows/>"}}'
            self._error("missing_workflow", (handler, "workflow"), message)
        if not 1 <= block.concurrency <= limits.MAP_CONCURRENCY:
            message = f"concurrency must be from 1 to {limits.MAP_CONCURRENCY}, not {block.concurrency}"
            self._error("bad_concurrency", ("map", "concurrency"), message)
        if block.on_item_error:
            self._choice("unknown_on_item_error", ("map", "on_item_error"), block.on_item_error, ON_ITEM_ERROR)

    def _expires(self, block: str, text: str) -> None:
        if fault := _fault(parse_expiry, text):
            self._error("bad_expires", (block, "expires"), f"expires: {fault}")

    def _on_failure(self) -> None:
        target, path = self._task.transition.on_failure, ("transition", "on_failure")
        if target == END and END not in self._first_uses:
            message = (
                'on_failure cannot be "end"; remove it to let the run fail, or name a noop task to let it complete'
            )
            self._error("unknown_on_failure", path, message)
        elif target:
            self._target("unknown_on_failure", path, target)

    def _branch(self, branch: Branch, path: DataPath) -> None:
        self._choice("unknown_operator", (*path, "operator"), branch.operator, get_args(Operator))
        if branch.goto:
            self._target("unknown_goto", (*path, "goto"), branch.goto, END)
        when = branch.when.strip()
        if branch.operator == COUNTER_OPERATOR and not branch.edge and not when:
            self._error("bad_edge", (*path, "edge"), f'{COUNTER_OPERATOR} needs an edge, "from->to", and a when')
        elif branch.operator == COUNTER_OPERATOR:
            self._edge(branch.edge, (*path, "edge"))
            if not (_INTEGER.fullmatch(when) and -(2**63) <= int(when) < 2**63):
                message = f'when must be a whole number of moves, such as "3", not {quoted(branch.when)}'
                self._error("bad_threshold", (*path, "when"), message)
        elif branch.operator in NUMERIC_OPERATORS and not (_NUMBER.fullmatch(when) and math.isfinite(float(when))):
            message = f'{branch.operator} needs a number in when, such as "0.5", not {quoted(branch.when)}'
            self._error("bad_number", (*path, "when"), message)

    def _edge(self, text: str, path: DataPath) -> None:
        if edge := macros.parse_edge(text):
            self._target("bad_edge", path, edge[0])
            self._target("bad_edge", path, edge[1], END)
        else:
            fault = f"edge {quoted(text)} is not a move" if text else f"{COUNTER_OPERATOR} needs an edge to count"
            self._error("bad_edge", path, f'{fault}; write "edge": "from->to", with two task ids')

    def _choice(self, kind: str, path: DataPath, word: str, choices: Collection[str]) -> None:
        if word not in choices:
            self._error(kind, path, _not_a_choice(self._report, str(path[-1]), word, choices))

    def _target(self, kind: str, path: DataPath, name: str, *also: str) -> None:
        if name in self._first_uses or name in also:
            return
        advice = self._report.suggest(name, (*self._first_uses, *also), "")
        # A task whose id is missing or malformed may be the one that is meant.
        if advice or "" not in self._first_uses:
            advice = advice or f"name {listed(('a task of this chain', *map(quoted, also)))}"
            self._error(kind, path, f"{path[-1]} names {quoted(name)}, which is not a task; {advice}")

    def _error(self, kind: str, path: DataPath, message: str, *, named: bool = True) -> None:
        path = ("tasks", self._index, *path)
        if self._draft.is_intact(path):
            task = shortened(self._task.id, limits.TASK_ID_CHARS) if named else None
            self._report.error(kind, path, message, task or None)


def _not_a_choice(report: Report, key: str, word: str, choices: Collection[str]) -> str:
    fault = f"unknown {key} {quoted(word)}" if word else f"{key} is missing"
    return f"{fault}; {report.suggest(word, choices, f'use {listed(choices)}')}"


def _fault(parse: Callable[[str], Any], value: str | int) -> str | None:
    try:
        if value and isinstance(value, str):
            parse(value)
    except ValueError as error:
        return shortened(str(error), 300)
    return None

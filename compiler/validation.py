"""Validation: whatever stands between a chain and a `Plan`. Every task is checked, and nothing is reported twice."""

import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, get_args

from ..schemas import limits
from ..schemas.chain import ON_ERROR, Approval, Branch, TaskDefinition
from ..schemas.plan import END, Operator
from ..schemas.text import same_person
from . import macros
from .durations import parse_duration
from .handlers import COUNTER_OPERATOR, HANDLERS, NUMERIC_OPERATORS
from .lowering import parse_expiry
from .places import DataPath, Position
from .reading import Draft, describe
from .report import Report, listed, quoted, shortened

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_NUMBER = re.compile(r"[+-]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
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
        self._choice("unknown_handler", ("handler",), task.handler, HANDLERS)
        if not task.tools.name and any(facts.needs_tool for name, facts in HANDLERS.items() if name == task.handler):
            message = 'it calls no tool; add "tools": {"name": "<provider>", "tool_name": "<tool>"}'
            self._error("missing_tools", ("tools", "name"), message)
        if task.with_ not in (None, "") and (task.prompt_template or task.input_var):
            other = "prompt_template" if task.prompt_template else "input_var"
            self._error("conflicting_input", ("with",), f"with and {other} both set the input; keep one")
        self._settings()
        self._approval()
        self._ask()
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
        if ask.schema_ is not None and (found := _schema_fault(ask.schema_)):
            self._error("bad_schema", ("ask", "schema", *found[0]), f"ask.schema {found[1]}")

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


def _schema_fault(schema: Any) -> tuple[DataPath, str] | None:
    """Where and why answers could not be checked against the schema."""
    if not isinstance(schema, dict):
        return (), 'must be an object, such as {"type": "integer"}'
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    try:
        dialect = validator_for(schema, default=Draft202012Validator)
        dialect.check_schema(schema)
        if fault := _reference_fault(schema, dialect):
            return (), fault
    except SchemaError as error:
        return tuple(error.absolute_path), f"is not a valid JSON Schema: {shortened(error.message, 300)}"
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError):
        # The libraries take these parts on trust.
        return (), "is not a valid JSON Schema; check its $schema, $id, $ref and patterns, or nest it less deeply"
    return None


def _reference_fault(schema: dict[str, Any], dialect: "type[Validator]") -> str | None:
    """Follows every reference. The registry holds only this document, so nothing is fetched."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(dialect.META_SCHEMA["$schema"])
    root = specification.create_resource(schema)
    registry = Registry().with_resource(root.id() or "", root).crawl()
    pending = deque([(root, registry.resolver(root.id() or ""), True)])
    applies: dict[int, list[int]] = {}
    while pending:
        resource, resolver, is_checked = pending.pop()
        part = resource.contents
        if not isinstance(part, dict) or id(part) in applies:
            continue
        if not is_checked:
            # A pointer can make a schema of any part of the document, such as a `default`.
            dialect.check_schema(part)
        applies[id(part)] = [id(inner) for inner in _applied_in_place(part)]
        pending += ((inner, resolver.in_subresource(inner), True) for inner in resource.subresources())
        for reference in (part[key] for key in _REFERENCES if key in part):
            try:
                target = resolver.lookup(reference)
            except Unresolvable:
                target = None
            if target is None or not isinstance(target.contents, dict | bool):
                return f"refers to {quoted(reference)}, which is no schema inside it; put that schema under $defs"
            applies[id(part)].append(id(target.contents))
            pending.appendleft((Resource.from_contents(target.contents, specification), target.resolver, False))
    try:
        TopologicalSorter(applies).prepare()
    except CycleError:
        return "has a $ref that leads back to itself, so a check would never end; recur only under properties or items"
    return None


def _applied_in_place(schema: dict[str, Any]) -> Iterator[Any]:
    """The parts that test the same value as the schema itself."""
    for key in ("allOf", "anyOf", "oneOf", "not", "if", "then", "else"):
        part = schema.get(key, [])
        yield from part if isinstance(part, list) else [part]
    yield from schema.get("dependentSchemas", {}).values()


def _fault(parse: Callable[[str], Any], value: str | int) -> str | None:
    try:
        if value and isinstance(value, str):
            parse(value)
    except ValueError as error:
        return shortened(str(error), 300)
    return None

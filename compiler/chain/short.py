"""Expands a short task to the one full task that it stands for.

No task is added, so ids and indexes stay the author's. Each key of the full task is traced to the place where it was
written, so that validation and lint, which see only full tasks, report there.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...schemas.base import Section
from ...schemas.formats.chain import BranchSection, TaskDefinition
from ...schemas.formats.short_task import CanBeDenied, CanExpire, ShortTask, TakesInput
from ...schemas.plan import END, ChildSpec, DataTemplate, Plan, Task, ToolName, undo_id
from ..findings import Findings, quoted, shortened
from ..go_json import to_json
from ..handlers import HandlerSpec
from ..json_schema import find_schema_error
from ..section_reader import fields_of, is_intact
from ..source.document import Document
from ..source.positions import DataPath, SourceMap, SourcePosition, strings_in
from ..verbs import Schema

Variables = Mapping[str, Schema | None]
"""The ids of a chain's tasks and `input`, each with the schema of its value if that is known."""

_SAME_IN_BOTH_FORMS = ("id", "description", "print", "timeout", "retry_on_failure", "on_error")


@dataclass(frozen=True)
class Surroundings:
    """What the short tasks of one chain need from the rest of the compiler."""

    load_schema: Callable[[str], Schema]
    tool_result: Callable[[str, str], Schema | None]
    compile_branch: Callable[[Findings, Variables], tuple[Plan | None, Variables]]
    outer: Variables | None = None
    """For a branch: the variables of the chain around it."""


@dataclass
class TaskExpansion:
    """The `Expansion` of the task at `path`."""

    findings: Findings
    around: Surroundings
    variables: Variables
    path: DataPath
    malformed: set[DataPath]
    task: TaskDefinition
    fields: dict[str, Any] = field(default_factory=lambda: {"short": True})
    output: Schema | None = None
    templates: list[tuple[DataPath, str]] = field(default_factory=list)
    """The templates that are in no key of a full task."""

    def expand(self, short: ShortTask, handler: HandlerSpec, below: str) -> None:
        """Fill in the full task. `below` is the id of the next task in the file, or `end`."""
        verb = handler.verb
        assert verb is not None, "the reader found the handler by its verb"
        self.task = self.task.replace(**{key: getattr(short, key) for key in _SAME_IN_BOTH_FORMS})
        self.give("handler", handler.name, verb.name)
        self._transitions(short, below if handler.succeeds else END)
        self._guards(short, below)
        if "undo" in short.model_fields_set:
            self._undo(short, handler)
        if isinstance(short, TakesInput):
            self.give("with", short.with_, "with")
        value = getattr(short, verb.name)
        if verb.shorthand and isinstance(value, str):
            self.give(f"{handler.name}.{verb.shorthand}", value, verb.name)
        elif handler.config and isinstance(value, handler.config):
            self.give(handler.name, value, verb.name)
        if verb.expand:
            verb.expand(short, self)

    def _transitions(self, short: ShortTask, below: str) -> None:
        exits = [(_branch("equals", goto, when), when) for when, goto in short.cases.items()]
        for number, (branch, when) in enumerate(exits):
            self._trace(("transition", "branches", number), ("cases", when), "when", "goto")
            if not branch.goto:
                self.error("unknown_goto", ("cases", when), "this case names no task; give a task's id, or end")
        branches = [branch for branch, _ in exits]
        if short.next or not short.cases:
            self._trace(("transition", "branches", len(branches)), ("next",) if short.next else (), "goto")
            branches.append(_branch("default", short.next or below))
        self.give("transition.branches", tuple(branches), "cases")
        self._trace(("transition",), ("cases" if short.cases else "next",))
        if short.cases:
            self.give("eval", short.switch or f"{{{{index . {to_json(short.id)}}}}}", "switch")
        elif short.switch:
            self.error("missing_cases", ("switch",), "switch has nothing to choose from; add cases: {VALUE: task}")
        self.give("transition.on_failure", short.on_failure, "on_failure")
        if isinstance(short, CanBeDenied) and short.on_denied:
            self.give("transition.on_denied", short.on_denied, "on_denied")
            self.fields["on_denied"] = short.on_denied
        if isinstance(short, CanExpire) and short.on_expired:
            self.fields["on_expired"] = short.on_expired

    def _guards(self, short: ShortTask, below: str) -> None:
        if short.if_ is not None:
            condition = short.if_ if isinstance(short.if_, str) else to_json(short.if_)
            self.fields |= {"condition": condition, "on_skipped": below or END}
            self.template(("if",), condition)
        if short.max_visits is not None and short.max_visits < 1:
            self.error("bad_max_visits", ("max_visits",), f"max_visits must be 1 or more, not {short.max_visits}")
        self.fields["max_visits"] = short.max_visits

    def _undo(self, short: ShortTask, handler: HandlerSpec) -> None:
        undo = short.undo
        provider, _, name = undo.tool.strip().partition(".")
        if not handler.succeeds:
            self.error("bad_undo", ("undo",), "this task never succeeds, so it has nothing to undo; remove undo")
        elif bool(undo.tool) == bool(undo.call.strip()):
            self.error("bad_undo", ("undo",), "undo takes either tool: provider.name or call: NAME, with its with")
        elif undo.tool and (not (provider and name) or "{{" in undo.tool):
            message = (
                f"tool must be a fixed provider.name, such as crm.refund for tools/crm.py, not {quoted(undo.tool)}"
            )
            self.error("missing_tools", ("undo", "tool"), message)
        self.template(("undo", "with"), undo.with_)
        self.fields["undo"] = Task(
            id=undo_id(short.id),
            handler="tools" if undo.tool else "call",
            short=True,
            tool=ToolName(provider=provider, name=name) if undo.tool else None,
            callee=None if undo.tool else ChildSpec(workflow=undo.call),
            input_template=None if undo.with_ is None else DataTemplate(shape=undo.with_),
        )

    def give(self, key: str, value: Any, *written: str | int) -> None:
        steps = key.split(".")
        self.task = _with_value(self.task, steps, value)
        self._trace(tuple(steps), written)

    def _trace(self, full: DataPath, written: DataPath, *parts: str) -> None:
        for each in (full, *((*full, part) for part in parts)):
            self.findings.moved[(*self.path, *each)] = (*self.path, *written)

    def error(self, kind: str, path: DataPath, message: str) -> None:
        if is_intact(place := (*self.path, *path), self.malformed):
            self.findings.error(kind, self.findings.document.locate(place) or place, message, self.task.id or None)

    def warn(self, kind: str, path: DataPath, message: str) -> None:
        place = (*self.path, *path)
        self.findings.warn(kind, self.findings.document.locate(place) or place, message, self.task.id or None)

    def template(self, path: DataPath, shape: Any) -> None:
        self.templates += strings_in(shape, path)

    def schema(self, path: DataPath, given: Any) -> Schema | None:
        try:
            return read_schema(given, self.around.load_schema)
        except BadSchemaError as error:
            return self.error("bad_schema", (*path, *error.path), str(error))

    def tool_result(self, provider: str, name: str) -> Schema | None:
        return self.around.tool_result(provider, name)

    def branch(self, name: str, written: Any, path: DataPath) -> tuple[Plan | None, Schema | None]:
        is_lone = isinstance(written, dict)
        tasks = [{"id": name, **written}] if is_lone else written
        if not (isinstance(tasks, list) and tasks):
            self.error("malformed", path, f"the branch {shortened(name)} must be a short task, or a list of them")
            return None, None
        document = self.findings.document
        places = document.source_map and _BranchMap(document.source_map, (*self.path, *path), is_lone)
        findings = self.findings.of_part(Document(document.name, {"id": name, "tasks": tasks}, places))
        plan, variables = self.around.compile_branch(findings, self.variables)
        is_one_task = plan is not None and len(plan.tasks) == 1 and plan.tasks[0].condition is None
        return plan, variables[plan.tasks[0].id] if plan and is_one_task else None


class BadSchemaError(ValueError):
    """A JSON Schema cannot be used. `path` leads to the mistake in an inline one."""

    def __init__(self, message: str, path: DataPath = ()) -> None:
        super().__init__(message)
        self.path = path


def read_schema(given: Any, load: Callable[[str], Schema]) -> Schema | None:
    """Return the JSON Schema that is given inline or as a file's path, if any. Raises `BadSchemaError`."""
    if isinstance(given, str):
        try:
            return load(given)
        except ValueError as error:
            raise BadSchemaError(str(error)) from None
    if given is not None and (found := find_schema_error(given)):
        raise BadSchemaError(f"the schema {found[1]}", found[0])
    return given


def _branch(operator: str, goto: str, when: str = "") -> BranchSection:
    return BranchSection(operator=operator, when=when, goto=goto, edge="")


def _with_value(section: Any, steps: list[str], value: Any) -> Any:
    assert isinstance(section, Section)
    name, _ = fields_of(type(section))[steps[0]]
    return section.replace(**{name: _with_value(getattr(section, name), steps[1:], value) if steps[1:] else value})


@dataclass(frozen=True)
class _BranchMap:
    """The `SourceMap` of a branch that is compiled as a chain of its own."""

    whole: SourceMap
    path: DataPath
    is_lone: bool
    # The whole document's have been reported.
    duplicates = ()
    missing_quotes = ()

    def locate(self, path: DataPath, *, key: bool = False) -> SourcePosition:
        return self.whole.locate(self._in_whole(path), key=key)

    def literal(self, path: DataPath) -> str | None:
        return self.whole.literal(self._in_whole(path))

    def _in_whole(self, path: DataPath) -> DataPath:
        return (*self.path, *path[2 if self.is_lone else 1 :])

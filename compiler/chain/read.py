"""Reads a document into the chain format's models, reporting wrong types and unknown keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from ...schemas import limits
from ...schemas.base import Section
from ...schemas.formats.chain import Chain, TaskDefinition, chain_model
from ...schemas.formats.short_task import ShortTask, TakesInput
from ...schemas.plan import END
from ..findings import Findings, format_path, listed, quoted, shortened
from ..handlers import Handlers, configs_of, verbs_of
from ..section_reader import SectionReader, fields_of, is_intact, is_section, report_ambiguities
from ..source.positions import DataPath
from ..verbs import Schema
from .short import BadSchemaError, Surroundings, TaskExpansion, Variables, read_schema


@dataclass(frozen=True)
class Draft:
    """A chain that may have mistakes. A value of the wrong type has been reported and left out."""

    chain: Chain
    """Each short task has been expanded to a full one."""
    malformed: frozenset[DataPath]
    expansions: Mapping[int, TaskExpansion]
    """The expansion of each short task, by its index."""
    variables: Variables
    input_schema: Schema | None

    def is_intact(self, path: DataPath) -> bool:
        """Return whether the chain holds what the author wrote at this path."""
        return is_intact(path, self.malformed)


def read_chain(findings: Findings, handlers: Handlers, around: Surroundings) -> Draft:
    reader = _ChainReader(findings, handlers, around)
    report_ambiguities(findings)
    chain = reader.read(reader.model, findings.document.data, ())
    chain = chain or Chain.model_construct()
    return Draft(chain, frozenset(reader.malformed), reader.expansions, reader.variables, reader.input_schema)


def describe_field(chain_data: Any, path: DataPath) -> str:
    """Name a field for a finding that carries no task id, as in `tools.args.n of task "send"`."""
    owner = ""
    if len(path) > 1 and path[0] == "tasks":
        task = _task_id(chain_data, path)
        owner, path = f"task {quoted(task) if task else int(path[1]) + 1}", path[2:]
    return " of ".join(filter(None, (format_path(path), owner))) or "a chain"


class _ChainReader(SectionReader):
    outline = 'with "id" and "tasks"'

    def __init__(self, findings: Findings, handlers: Handlers, around: Surroundings) -> None:
        super().__init__(findings)
        configs = configs_of(handlers)
        self.model = chain_model(configs)
        self.expansions: dict[int, TaskExpansion] = {}
        self.variables: dict[str, Schema | None] = dict(around.outer or {})
        self.input_schema: Schema | None = None
        self._around = around
        self._task_model: type[TaskDefinition] = get_args(self.model.model_fields["tasks"].annotation)[0]
        self._verbs = {verb.name: (verb, handlers[name]) for name, verb in verbs_of(handlers).items()}
        self._closed = {
            name: config for name, config in configs.items() if config.model_config.get("extra") == "forbid"
        }

    def describe(self, path: DataPath) -> str:
        return describe_field(self.document.data, path)

    def read_section(self, section: type[Section], given: dict[str, Any], path: DataPath) -> Section:
        if section is self.model:
            self._read_variables(given)
        elif section is self._task_model and self._is_short(given):
            return self._read_short(given, path)
        return super().read_section(section, given, path)

    def _read_variables(self, chain: dict[str, Any]) -> None:
        tasks = chain.get("tasks")
        self.variables |= dict.fromkeys(
            filter(None, map(self._id_at, range(len(tasks) if isinstance(tasks, list) else 0)))
        )
        try:
            if self._around.outer is None:
                self.input_schema = read_schema(chain.get("input"), self._around.load_schema)
        except BadSchemaError as error:
            self.findings.error("bad_schema", ("input", *error.path), f"input: {error}")
        self.variables.setdefault("input", self.input_schema)

    def _id_at(self, index: int) -> str:
        """Return a task's id as it will be read, or "" if it has none."""
        task, places = self.document.data["tasks"][index], self.document.source_map
        name = task.get("id") if isinstance(task, dict) else None
        if isinstance(name, int | float) and places:
            name = places.literal(("tasks", index, "id"))
        return name if isinstance(name, str) else ""

    def _is_short(self, task: dict[str, Any]) -> bool:
        if self._around.outer is not None:
            return True
        # A task with a transition and no verb is a full one whose handler is missing.
        return "handler" not in task and ("transition" not in task or not task.keys().isdisjoint(self._verbs))

    def _read_short(self, given: dict[str, Any], path: DataPath) -> TaskDefinition:
        index, empty = int(path[1]), self._task_model.model_construct()
        name, verbs = self._id_at(index), [key for key in given if key in self._verbs]
        if len(verbs) != 1:
            self._report_verbs(given, verbs, path)
            self.malformed.add((*path, "handler"))
            return empty.replace(id=name)
        verb, handler = self._verbs[verbs[0]]
        short = super().read_section(verb.section, given, path)
        assert isinstance(short, ShortTask)
        expansion = TaskExpansion(self.findings, self._around, self.variables, path, self.malformed, empty)
        if given.get("if", True) is None:
            expansion.error("bad_if", ("if",), "if is empty; give it a template that is true or false, or remove it")
        is_last = index + 1 == len(self.document.data["tasks"])
        expansion.expand(short, handler, END if is_last else self._id_at(index + 1))
        # After a failure or an expiry, the task's variable holds its input.
        may_hold_input = isinstance(short, TakesInput) and (short.on_failure or "on_expired" in expansion.fields)
        self.expansions[index] = expansion
        self.variables[name] = None if may_hold_input or name == "input" else expansion.output
        return expansion.task

    def _report_verbs(self, given: dict[str, Any], verbs: list[str], path: DataPath) -> None:
        if verbs:
            message = f"a task has one verb, and this has {verbs[0]} and {verbs[1]}; give each a task of its own"
            return self._key_error("two_verbs", (*path, verbs[1]), message)
        if "handler" in given:
            message = "a branch takes short tasks only; use a verb, or put this task in a workflow and call that"
            return self._key_error("unknown_verb", (*path, "handler"), message)
        known = {key for verb, _ in self._verbs.values() for key in fields_of(verb.section)}
        for key in (key for key in given if key not in known or key == "tools"):
            if near := self.findings.nearest(key, [*self._verbs, "handler"]):
                return self._key_error(
                    "unknown_verb", (*path, key), f'unknown verb {quoted(key)}; did you mean "{near}"?'
                )
        message = f"it has no verb and no handler; add one of {listed(self._verbs)}"
        return self.findings.error("unknown_verb", path, message, _task_id(self.document.data, path))

    def _key_error(self, kind: str, place: DataPath, message: str) -> None:
        at = self.document.locate(place, key=True) or place
        self.findings.error(kind, at, message, _task_id(self.document.data, place))

    def _unknown_in_short(self, section: type[Section], key: str, path: DataPath) -> None:
        owners = [name for name, (verb, _) in self._verbs.items() if key in fields_of(verb.section)]
        if owners:
            advice = f"it goes beside {listed(owners)}"
        elif len(path) == 2 and key in fields_of(self._task_model):
            advice = "it belongs to a full task, which has a handler in place of a verb"
        else:
            advice = self.findings.suggest(key, fields_of(section), "remove it")
        self._key_error("unknown_key", (*path, key), f"unknown key {quoted(key)}; {advice}")

    def unknown_key(self, section: type[Section], key: str, path: DataPath) -> None:
        if key == "$schema":
            return
        if path and self._is_short(self.document.data["tasks"][path[1]]):
            self._unknown_in_short(section, key, path)
            return
        if path and (parts := _parts_with_key(key, self._task_model)):
            advice = f"it belongs in {listed(parts)}"
        else:
            advice = self.findings.suggest(key, fields_of(section), "remove it")
        place, task = (*path, key), _task_id(self.document.data, path)
        if handler := self._closed_config_at(place):
            message = f"unknown key {quoted(key)} could weaken this {handler}; {advice}"
            self._key_error("unknown_key", place, message)
        else:
            self.findings.warn("unknown_key", place, f"unknown key {quoted(key)} is ignored; {advice}", task)

    def _closed_config_at(self, path: DataPath) -> str | None:
        """Return the handler whose config forbids unknown keys, if this key is in it or looks meant for it."""
        match path:
            case ("tasks", _, str(name), _) if name in self._closed:
                return name
            case ("tasks", index, str(key)):
                written = self.document.data["tasks"][index].get("handler")
                for name, config in self._closed.items():
                    keys = [name, *config.model_fields]
                    if name == written and get_close_matches(key[:200].casefold(), keys, cutoff=0.75):
                        return name
        return None


def _task_id(chain_data: Any, path: DataPath) -> str | None:
    if path[:1] != ("tasks",) or len(path) < 2:
        return None
    task = chain_data["tasks"][path[1]]
    name = task.get("id") if isinstance(task, dict) else None
    return shortened(name, limits.TASK_ID_CHARS) if name and isinstance(name, str) else None


def _parts_with_key(key: str, section: type[Section], prefix: str = "") -> list[str]:
    """Return the parts of a task in which this key is valid."""
    found = [prefix or "the task itself"] if key in fields_of(section) else []
    for name, (_, annotation) in fields_of(section).items():
        inner = get_args(annotation)[0] if get_origin(annotation) is tuple else annotation
        if is_section(inner):
            found += _parts_with_key(key, inner, f"{prefix}.{name}".removeprefix("."))
    return found

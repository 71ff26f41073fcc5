"""Reads a document into the chain format's models, reporting wrong types and unknown keys."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from ...schemas import limits
from ...schemas.base import Section
from ...schemas.formats.chain import Chain, chain_model
from ..findings import Findings, format_path, listed, quoted, shortened
from ..handlers import Handlers, configs_of
from ..section_reader import SectionReader, fields_of, is_intact, is_section, report_ambiguities
from ..source.positions import DataPath


@dataclass(frozen=True)
class Draft:
    """A chain that may have mistakes. A value of the wrong type has been reported and left out."""

    chain: Chain
    malformed: frozenset[DataPath]

    def is_intact(self, path: DataPath) -> bool:
        """Return whether the chain holds what the author wrote at this path."""
        return is_intact(path, self.malformed)


def read_chain(findings: Findings, handlers: Handlers) -> Draft:
    reader = _ChainReader(findings, configs_of(handlers))
    report_ambiguities(findings)
    chain = reader.read(reader.model, findings.document.data, ())
    return Draft(chain or Chain.model_construct(), frozenset(reader.malformed))


def describe_field(chain_data: Any, path: DataPath) -> str:
    """Name a field for a finding that carries no task id, as in `tools.args.n of task "send"`."""
    owner = ""
    if len(path) > 1 and path[0] == "tasks":
        task = _task_id(chain_data, path)
        owner, path = f"task {quoted(task) if task else int(path[1]) + 1}", path[2:]
    return " of ".join(filter(None, (format_path(path), owner))) or "a chain"


class _ChainReader(SectionReader):
    outline = 'with "id" and "tasks"'

    def __init__(self, findings: Findings, configs: dict[str, type[Section]]) -> None:
        super().__init__(findings)
        self.model = chain_model(configs)
        self._closed = {
            name: config for name, config in configs.items() if config.model_config.get("extra") == "forbid"
        }

    def describe(self, path: DataPath) -> str:
        return describe_field(self.document.data, path)

    def unknown_key(self, section: type[Section], key: str, path: DataPath) -> None:
        if key == "$schema":
            return
        task_model = get_args(self.model.model_fields["tasks"].annotation)[0]
        if path and (parts := _parts_with_key(key, task_model)):
            advice = f"it belongs in {listed(parts)}"
        else:
            advice = self.findings.suggest(key, fields_of(section), "remove it")
        place, task = (*path, key), _task_id(self.document.data, path)
        if handler := self._closed_config_at(place):
            message = f"unknown key {quoted(key)} could weaken this {handler}; {advice}"
            self.findings.error("unknown_key", self.document.locate(place, key=True) or place, message, task)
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

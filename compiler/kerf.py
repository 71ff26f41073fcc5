"""kerf workflows: telling one from a chain, and checking it."""

import difflib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..schemas import limits
from ..schemas.formats.kerf import FALLBACKS, NEEDED_PARAM, TASK_TYPES, Fallback, KerfWorkflow, TaskType
from ..schemas.plan import Branch, Extraction, Plan, Task, ToolStep, Wrap
from ..schemas.text import NotTextError, decode_text
from .findings import Compiled, Findings, TooManyFindingsError, listed, quoted
from .kerf_params import CONDITIONS, PARAMS, REGEX_FLAGS, ROUTES, find_param_error
from .source.document import Document
from .source.json_schema import load_schema
from .source.positions import DataPath
from .source.reader import report_ambiguities, report_odd_numbers

_KEYS = tuple(KerfWorkflow.model_fields)
_STEP_KEYS = tuple(ToolStep.model_fields)
_EXAMPLES = {"categories": "bug, question", "fields": "name, email"}


def is_kerf(data: Any, *, in_kerf_project: bool) -> bool:
    """Every key of a kerf workflow is optional, so in its own project whatever is no attempt at a chain is one."""
    if not isinstance(data, dict) or "tasks" in data:
        return False
    if not data or not data.keys().isdisjoint(_KEYS):
        return True
    keys = set(_keys_within(data))
    misspelt = difflib.get_close_matches("tasks", [key.lower() for key in data if isinstance(data[key], list)], 1, 0.7)
    return not misspelt and keys.isdisjoint(("handler", "tasks")) and (in_kerf_project or "tool" in keys)


def _keys_within(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        yield from data
    for inner in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _keys_within(inner)


def compile_kerf(document: Document, *, strict: bool, root: Path | None, fallback: Fallback = "retry") -> Compiled:
    """`fallback` is for a workflow that names none."""
    report = Findings(document, strict=strict)
    plan = None
    with suppress(TooManyFindingsError):
        plan = _Check(report, root).plan(fallback)
    findings = report.all
    return Compiled(None if any(finding.severity == "error" for finding in findings) else plan, findings)


class _Check:
    def __init__(self, report: Findings, root: Path | None) -> None:
        self._report = report
        self._root = root
        self._data: dict[str, Any] = report.document.data

    def plan(self, fallback: Fallback) -> Plan | None:
        report, data = self._report, self._data
        report_ambiguities(report)
        report_odd_numbers(report, data, ())
        self._keys((), data, _KEYS, spare=("$schema",))
        if not data and not (self._root and (self._root / ".kerf").exists()):
            message = 'this is empty, so it returns its input; give "tasks" for a chain, or kerf\'s "tool_chain"'
            report.warn("no_effect", (), message)
        self._choice("fallback", FALLBACKS)
        if data.get("task_type") is not None:
            self._choice("task_type", TASK_TYPES)
        self._template_params()
        schema = self._schema()
        self._steps(data.get("tool_chain", []))
        if report.has_errors:
            return None
        return lower_kerf(self._name(), KerfWorkflow.model_validate({"fallback": fallback, **data}), schema)

    def _name(self) -> str:
        """As `run` and `logs --workflow` know it."""
        if self._report.document.source_map is None:
            return "kerf"
        file, folder = Path(os.path.abspath(self._report.document.name)), (self._root or Path()) / "workflows"  # noqa: PTH100
        return (file.relative_to(folder) if file.is_relative_to(folder) else Path(file.name)).with_suffix("").as_posix()

    def _keys(self, path: DataPath, given: Iterable[str], known: Collection[str], spare: Collection[str] = ()) -> None:
        for key in given:
            if key not in known and key not in spare:
                advice = self._report.suggest(key, known, f"use {listed(known)}" if known else "it takes none")
                self._report.warn("unknown_key", (*path, key), f"the key {quoted(key)} is ignored; {advice}")

    def _choice(self, key: str, choices: tuple[str, ...]) -> None:
        if (value := self._data.get(key, choices[0])) in choices:
            return
        advice = f"use {listed(map(quoted, choices))}"
        if isinstance(value, str):
            advice = self._report.suggest(value, choices, advice)
        what = f"there is no {key} {quoted(value)}" if isinstance(value, str) else f"{key} must be text"
        self._report.error("bad_value", (key,), f"{what}; {advice}")

    def _template_params(self) -> None:
        params, kind = self._data.get("template_params", {}), self._data.get("task_type")
        if not isinstance(params, dict):
            self._report.error("malformed", ("template_params",), 'template_params must be an object, {"name": value}')
        elif kind in TASK_TYPES and (needed := NEEDED_PARAM.get(kind)) and params.get(needed) in (None, "", [], {}):
            near = self._report.nearest(needed, params.keys() - {needed})
            advice = (
                f"rename {quoted(near)}" if near else f'add "template_params": {{"{needed}": "{_EXAMPLES[needed]}"}}'
            )
            place = ("template_params",) if "template_params" in self._data else ("task_type",)
            self._report.error("missing_param", place, f'{kind} needs the template param "{needed}"; {advice}')

    def _schema(self) -> dict[str, Any] | None:
        path, place = self._data.get("schema_path"), ("schema_path",)
        if not isinstance(path, str | None):
            self._report.error("malformed", place, 'schema_path must be a path, such as "schemas/reply.json", or null')
        elif path and self._data.get("task_type") is None:
            self._report.warn(
                "no_effect", place, "a schema checks only a model's reply; give a task_type, or delete it"
            )
        elif path:
            try:
                return load_schema(self._root, path)
            except ValueError as error:
                self._report.error("bad_schema", place, str(error))
        return None

    def _steps(self, steps: Any) -> None:
        if not isinstance(steps, list):
            self._report.error(
                "malformed", ("tool_chain",), 'tool_chain must be a list, such as [{"tool": "lowercase"}]'
            )
        elif len(steps) > limits.TASKS:
            self._report.error("too_large", ("tool_chain",), f"a tool_chain may have up to {limits.TASKS:,} steps")
        else:
            for index, step in enumerate(steps):
                if self._is_step(("tool_chain", index), step):
                    self._names_and_params(("tool_chain", index), ToolStep.model_validate(step))

    def _is_step(self, path: DataPath, step: Any) -> bool:
        if not isinstance(step, dict):
            example = quoted(step) if isinstance(step, str) else '"lowercase"'
            self._report.error("malformed", path, f'a step must be an object, such as {{"tool": {example}}}')
            return False
        self._keys(path, step, _STEP_KEYS)
        faults = {
            "tool": not isinstance(step.get("tool"), str) and 'a step needs the name of a tool, as "tool": "lowercase"',
            "condition": not isinstance(step.get("condition", ""), str) and 'a condition is a name, such as "has_html"',
            "params": not isinstance(step.get("params", {}), dict) and 'params must be an object, {"name": value}',
        }
        for key, fault in faults.items():
            if isinstance(fault, str):
                self._report.error("malformed", (*path, key), fault)
        return not any(faults.values())

    def _names_and_params(self, path: DataPath, step: ToolStep) -> None:
        report = self._report
        for key, name, known in (("tool", step.tool, PARAMS), ("condition", step.condition, CONDITIONS)):
            # Only a warning: a file may build the name, and a cluster's workers have tools of their own.
            if name not in known and name not in self._tools_source:
                advice = report.suggest(name, known, "register it there")
                message = f"no {key} {quoted(name)} is built in, and no file in tools/ has that name in it; {advice}"
                report.warn(f"unknown_{key}", (*path, key), message)
        # The project may replace a built-in tool by one that takes other params.
        if step.tool not in PARAMS or step.tool in self._tools_source:
            return
        path, params = (*path, "params"), step.params
        self._keys(path, params, PARAMS[step.tool])
        if fault := find_param_error(step.tool, params):
            # A step that may be skipped fails only the runs that reach it.
            tell = report.error if step.condition == "always_true" else report.warn
            tell("bad_param", (*path, fault[0]), f"{step.tool}: {fault[1]}")
        elif step.tool == "route_by_length":
            self._keys((*path, "routes"), params["routes"], ROUTES)
        elif step.tool == "regex_replace":
            for flag in sorted({*params.get("flags", "")} - REGEX_FLAGS.keys()):
                advice = report.suggest(flag, REGEX_FLAGS, f"use {listed(REGEX_FLAGS)}")
                report.warn("bad_param", (*path, "flags"), f"the flag {quoted(flag)} is ignored; {advice}")

    @cached_property
    def _tools_source(self) -> str:
        """The project's code as text. Checking a workflow runs none of it."""
        texts = []
        for file in sorted((self._root / "tools").glob("*.py")) if self._root else ():
            with suppress(OSError, NotTextError):
                texts.append(decode_text(file.read_bytes()))
        return "\n".join(texts)


TOOL_CHAIN = "tool_chain"
"""The id of the task that runs the steps."""

_INSTRUCTIONS: dict[TaskType, str] = {
    "summarization": (
        "Summarize the user's text in one to three sentences. Keep what matters and leave out the rest. "
        'Give the summary under the key "summary".'
    ),
    "classification": (
        "Put the user's text into exactly one of these categories: {}\n"
        'Give the category under the key "category", and under "confidence" how sure you are: high, medium or low.'
    ),
    "structured_extraction": (
        "Find these fields in the user's text: {}\n"
        "Give each under exactly its name, with null for one that the text does not have."
    ),
}
_FALLBACKS: dict[Fallback, tuple[str, Wrap]] = {
    "retry": ("retry_exhausted", Wrap(key="error", variable="last_error", beside={"fallback": "retry_exhausted"})),
    # After a failure, the previous output is the input of the task that failed.
    "deterministic": ("deterministic", Wrap(key="fallback_output", variable="previous_output")),
    "flag": ("flag", Wrap(key="error", variable="last_error", beside={"flagged": True})),
}
_EXPLAINED = re.compile(r"[()\[\];|=]|:\s|\s[-\u2013\u2014/]\s|\s(?:or|and)\s|\betc\b|\.\.\.|\u2026")
_THOUSANDS = re.compile(r"[0-9],[0-9]{3}")
# Spelt out, since llama.cpp takes an empty schema to mean an object.
_ANY = {"type": ["string", "number", "boolean", "array", "object", "null"]}


def lower_kerf(name: str, workflow: KerfWorkflow, schema: dict[str, Any] | None) -> Plan:
    """`schema` is the one at the workflow's `schema_path`."""
    steps, kind = workflow.tool_chain, workflow.task_type
    if kind is None:
        tasks = [Task(id=TOOL_CHAIN, handler="tool_chain", steps=steps, wrap=Wrap(key="output"))]
    else:
        given = workflow.template_params.get(NEEDED_PARAM.get(kind, ""))
        fallback, wrap = _FALLBACKS[workflow.fallback]
        ask = Task(
            id=kind,
            handler="extract",
            extraction=_extraction(kind, given, schema),
            retries=int(workflow.fallback == "retry"),
            on_failure=fallback,
        )
        first = Task(
            id=TOOL_CHAIN, handler="tool_chain", steps=steps, branches=(Branch(operator="default", goto=kind),)
        )
        tasks = [*([first] if steps else []), ask, Task(id=fallback, handler="tool_chain", wrap=wrap)]
    return Plan(version=1, id=name, tasks=tuple(tasks), origin="kerf", fallback=workflow.fallback)


def _extraction(kind: TaskType, param: Any, schema: dict[str, Any] | None) -> Extraction:
    asked = None
    if schema is None:
        schema = _shape(kind, _names_in(param))
        # A category is of use without its confidence.
        if kind == "classification":
            asked, schema = schema, {**schema, "required": ["category"]}
    brief = _INSTRUCTIONS[kind].format(_spelt(param))
    return Extraction(json_schema=schema, asked_schema=asked, objects_only=True, brief=brief, lends_mcp=True)


def _names_in(param: Any) -> list[str] | None:
    """The categories or fields, if the param is a plain list of them.

    kerf only pastes it into a prompt, so it may be prose, as in `bug (a crash, say) or question`. No reply can be held
    to a guess at what that names.
    """
    if isinstance(param, dict):
        return list(param) or None
    if isinstance(param, str):
        if _THOUSANDS.search(param):
            return None
        # Only the full stop at the very end is punctuation: ".NET" and "Inc." are names.
        items = re.split(r"[,\n]", param.strip().removesuffix("."))
        param = [re.sub(r"^(?:or|and|[-*])\s+", "", item.strip()).strip("\"'`") for item in items]
        param = list(filter(None, param))
        if len(param) == 1 and not re.fullmatch(r"[\w-]+", param[0]):
            return None
    if not isinstance(param, list) or not all(isinstance(item, str) and not _EXPLAINED.search(item) for item in param):
        return None
    return list(dict.fromkeys(param)) or None


def _spelt(param: Any) -> str:
    if isinstance(param, list) and all(isinstance(item, str) and "," not in item for item in param):
        return ", ".join(param)
    return param if isinstance(param, str) else json.dumps(param, ensure_ascii=False)


def _shape(kind: TaskType, names: list[str] | None) -> dict[str, Any]:
    properties: dict[str, Any] = {"summary": {"type": "string"}}
    if kind == "classification":
        category = {"type": "string", "enum": names} if names else {"type": ["string", "number"]}
        properties = {"category": category, "confidence": {"type": "string", "enum": ["high", "medium", "low"]}}
    elif kind == "structured_extraction":
        properties = dict.fromkeys(names or (), _ANY)
    return {"type": "object", **({"properties": properties, "required": list(properties)} if properties else {})}

"""Recognizes, checks and compiles kerf workflows.

A workflow becomes a `Plan` of at most three tasks: the tool chain, the model's task, and that task's fallback.
"""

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
from ..schemas.formats.kerf import FALLBACKS, TASK_TYPES, Fallback, KerfWorkflow, TaskType
from ..schemas.plan import Branch, Extraction, Plan, Task, ToolStep, Wrap
from ..schemas.text import NotTextError, decode_text
from .findings import Compiled, Findings, TooManyFindingsError, listed, quoted
from .json_schema import load_schema
from .kerf_params import CONDITIONS, PARAMS, REGEX_FLAGS, ROUTES, find_param_error
from .section_reader import non_finite_numbers, report_ambiguities, report_odd_numbers
from .source.document import Document
from .source.positions import DataPath

TOOL_CHAIN = "tool_chain"
"""The id of the task that runs the steps."""

_KEYS = tuple(KerfWorkflow.model_fields)
_REQUIRED_PARAM: dict[TaskType, str] = {"classification": "categories", "structured_extraction": "fields"}
_PARAM_EXAMPLES = {"categories": "bug, question", "fields": "name, email"}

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
_FALLBACK_TASKS: dict[Fallback, tuple[str, Wrap]] = {
    "retry": ("retry_exhausted", Wrap(key="error", variable="last_error", beside={"fallback": "retry_exhausted"})),
    # After a failure, the previous output is the input of the task that failed.
    "deterministic": ("deterministic", Wrap(key="fallback_output", variable="previous_output")),
    "flag": ("flag", Wrap(key="error", variable="last_error", beside={"flagged": True})),
}
_PROSE = re.compile(r"[()\[\];|=]|:\s|\s[-\u2013\u2014/]\s|\s(?:or|and)\s|\betc\b|\.\.\.|\u2026")
_THOUSANDS = re.compile(r"[0-9],[0-9]{3}")
# llama.cpp takes an empty schema to mean an object, so every type is listed.
_ANY_VALUE = {"type": ["string", "number", "boolean", "array", "object", "null"]}


def is_kerf(data: Any, *, in_kerf_project: bool) -> bool:
    """Return whether a definition is a kerf workflow.

    All of kerf's keys are optional, so in a kerf project any object counts unless it looks like a mistyped chain.
    """
    if not isinstance(data, dict) or "tasks" in data:
        return False
    if not data or not data.keys().isdisjoint(_KEYS):
        return True
    keys = set(_nested_keys(data))
    misspelt = difflib.get_close_matches("tasks", [key.lower() for key in data if isinstance(data[key], list)], 1, 0.7)
    return not misspelt and keys.isdisjoint(("handler", "tasks")) and (in_kerf_project or "tool" in keys)


def _nested_keys(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        yield from data
    for inner in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _nested_keys(inner)


def compile_kerf(document: Document, *, strict: bool, root: Path | None, fallback: Fallback = "retry") -> Compiled:
    """Compile a kerf workflow of the project at `root`. `fallback` applies if the workflow names none."""
    findings, plan = Findings(document, strict=strict), None
    with suppress(TooManyFindingsError):
        schema = _KerfChecker(findings, root).check()
        if not findings.has_errors:
            workflow = KerfWorkflow.model_validate({"fallback": fallback, **document.data})
            plan = _lower(_workflow_name(document, root), workflow, schema)
    return Compiled(findings.if_valid(plan), findings.all)


def _workflow_name(document: Document, root: Path | None) -> str:
    """Return the name by which `run` and `logs --workflow` know the workflow."""
    if document.source_map is None:
        return "kerf"
    file, folder = Path(os.path.abspath(document.name)), (root or Path()) / "workflows"  # noqa: PTH100
    return (file.relative_to(folder) if file.is_relative_to(folder) else Path(file.name)).with_suffix("").as_posix()


class _KerfChecker:
    """Reports the mistakes in a kerf workflow."""

    def __init__(self, findings: Findings, root: Path | None) -> None:
        self._findings = findings
        self._root = root
        self._data: dict[str, Any] = findings.document.data

    def check(self) -> dict[str, Any] | None:
        """Check the whole workflow, and return the schema at its `schema_path`."""
        findings, data = self._findings, self._data
        report_ambiguities(findings)
        report_odd_numbers(findings, data, ())
        self._check_keys((), (key for key in data if key != "$schema"), _KEYS)
        if not data and not (self._root and (self._root / ".kerf").exists()):
            message = 'this is empty, so it returns its input; give "tasks" for a chain, or kerf\'s "tool_chain"'
            findings.warn("no_effect", (), message)
        self._check_choice("fallback", FALLBACKS)
        if data.get("task_type") is not None:
            self._check_choice("task_type", TASK_TYPES)
        self._check_template_params()
        schema = self._load_schema()
        steps, path = data.get("tool_chain", []), ("tool_chain",)
        if not isinstance(steps, list):
            findings.error("malformed", path, 'tool_chain must be a list, such as [{"tool": "lowercase"}]')
        elif len(steps) > limits.TASKS:
            findings.error("too_large", path, f"a tool_chain may have up to {limits.TASKS:,} steps")
        else:
            for index, step in enumerate(steps):
                if self._check_step_types((*path, index), step):
                    self._check_step((*path, index), ToolStep.model_validate(step))
        return schema

    def _check_keys(self, path: DataPath, given: Iterable[str], known: Collection[str]) -> None:
        for key in given:
            if key not in known:
                advice = self._findings.suggest(key, known, f"use {listed(known)}" if known else "it takes none")
                self._findings.warn("unknown_key", (*path, key), f"the key {quoted(key)} is ignored; {advice}")

    def _check_choice(self, key: str, choices: tuple[str, ...]) -> None:
        value, advice = self._data.get(key, choices[0]), f"use {listed(map(quoted, choices))}"
        if not isinstance(value, str):
            self._findings.error("bad_value", (key,), f"{key} must be text; {advice}")
        elif value not in choices:
            advice = self._findings.suggest(value, choices, advice)
            self._findings.error("bad_value", (key,), f"there is no {key} {quoted(value)}; {advice}")

    def _check_template_params(self) -> None:
        params, kind, path = self._data.get("template_params", {}), self._data.get("task_type"), ("template_params",)
        if not isinstance(params, dict):
            self._findings.error("malformed", path, 'template_params must be an object, {"name": value}')
        elif kind in TASK_TYPES and (name := _REQUIRED_PARAM.get(kind)) and params.get(name) in (None, "", [], {}):
            advice = f'add "template_params": {{"{name}": "{_PARAM_EXAMPLES[name]}"}}'
            if nearest := self._findings.nearest(name, params.keys() - {name}):
                advice = f"rename {quoted(nearest)}"
            place = path if "template_params" in self._data else ("task_type",)
            self._findings.error("missing_param", place, f'{kind} needs the template param "{name}"; {advice}')

    def _load_schema(self) -> dict[str, Any] | None:
        file, path, findings = self._data.get("schema_path"), ("schema_path",), self._findings
        if not isinstance(file, str | None):
            findings.error("malformed", path, 'schema_path must be a path, such as "schemas/reply.json", or null')
        elif file and self._data.get("task_type") is None:
            findings.warn("no_effect", path, "a schema checks only a model's reply; give a task_type, or delete it")
        elif file:
            try:
                return load_schema(self._root, file)
            except ValueError as error:
                findings.error("bad_schema", path, str(error))
        return None

    def _check_step_types(self, path: DataPath, step: Any) -> bool:
        """Return whether the step and its fields have the right types."""
        if not isinstance(step, dict):
            example = quoted(step) if isinstance(step, str) else '"lowercase"'
            self._findings.error("malformed", path, f'a step must be an object, such as {{"tool": {example}}}')
            return False
        self._check_keys(path, step, ToolStep.model_fields)
        is_valid = True
        for key, expected, default, message in (
            ("tool", str, None, 'a step needs the name of a tool, as "tool": "lowercase"'),
            ("condition", str, "", 'a condition is a name, such as "has_html"'),
            ("params", dict, {}, 'params must be an object, {"name": value}'),
        ):
            if not isinstance(step.get(key, default), expected):
                self._findings.error("malformed", (*path, key), message)
                is_valid = False
        return is_valid

    def _check_step(self, path: DataPath, step: ToolStep) -> None:
        findings = self._findings
        for place in non_finite_numbers(step.params, (*path, "params")):
            findings.error("malformed", place, "this is not a number that JSON can carry; put it in quotes")
        for key, name, known in (("tool", step.tool, PARAMS), ("condition", step.condition, CONDITIONS)):
            # This is only a warning, since code may compute the name and a cluster's workers have their own tools.
            if name not in known and name not in self._tools_source:
                advice = findings.suggest(name, known, "register it there")
                message = f"no {key} {quoted(name)} is built in, and no file in tools/ has that name in it; {advice}"
                findings.warn(f"unknown_{key}", (*path, key), message)
        # The project may replace a built-in tool with one that takes other params.
        if step.tool not in PARAMS or step.tool in self._tools_source:
            return
        path, params = (*path, "params"), step.params
        self._check_keys(path, params, PARAMS[step.tool])
        if found := find_param_error(step.tool, params):
            # A conditional step fails only the runs that reach it.
            report = findings.error if step.condition == "always_true" else findings.warn
            report("bad_param", (*path, found[0]), f"{step.tool}: {found[1]}")
        elif step.tool == "route_by_length":
            self._check_keys((*path, "routes"), params["routes"], ROUTES)
        elif step.tool == "regex_replace":
            for flag in sorted({*params.get("flags", "")} - REGEX_FLAGS.keys()):
                advice = findings.suggest(flag, REGEX_FLAGS, f"use {listed(REGEX_FLAGS)}")
                findings.warn("bad_param", (*path, "flags"), f"the flag {quoted(flag)} is ignored; {advice}")

    @cached_property
    def _tools_source(self) -> str:
        """The text of the project's tool files. It is searched for names, because compiling must not run it."""
        texts = []
        for file in sorted((self._root / "tools").glob("*.py")) if self._root else ():
            with suppress(OSError, NotTextError):
                texts.append(decode_text(file.read_bytes()))
        return "\n".join(texts)


def _lower(name: str, workflow: KerfWorkflow, schema: dict[str, Any] | None) -> Plan:
    """Convert a valid workflow to a plan. `schema` is the content of its `schema_path`."""
    tools, kind = Task(id=TOOL_CHAIN, handler="tool_chain", steps=workflow.tool_chain), workflow.task_type
    if kind is None:
        tasks = [tools.replace(wrap=Wrap(key="output"))]
    else:
        param = workflow.template_params.get(_REQUIRED_PARAM.get(kind, ""))
        fallback, wrap = _FALLBACK_TASKS[workflow.fallback]
        extraction, retries = _extraction(kind, param, schema), int(workflow.fallback == "retry")
        tasks = [tools.replace(branches=(Branch(operator="default", goto=kind),))] if tools.steps else []
        tasks.append(Task(id=kind, handler="extract", extraction=extraction, retries=retries, on_failure=fallback))
        tasks.append(Task(id=fallback, handler="tool_chain", wrap=wrap))
    return Plan(version=1, id=name, tasks=tuple(tasks), origin="kerf", fallback=workflow.fallback)


def _extraction(kind: TaskType, param: Any, schema: dict[str, Any] | None) -> Extraction:
    asked = None
    if schema is None:
        schema = _default_schema(kind, _listed_names(param))
        # The model is asked for its confidence, but a category is useful without it.
        if kind == "classification":
            asked, schema = schema, {**schema, "required": ["category"]}
    if isinstance(param, list) and all(isinstance(item, str) and "," not in item for item in param):
        param = ", ".join(param)
    brief = _INSTRUCTIONS[kind].format(param if isinstance(param, str) else json.dumps(param, ensure_ascii=False))
    return Extraction(json_schema=schema, asked_schema=asked, objects_only=True, brief=brief, lends_mcp=True)


def _listed_names(param: Any) -> list[str] | None:
    """Return the categories or fields, if the template param is a plain list of them.

    kerf only pastes the param into a prompt, so it may be prose, as in `bug (a crash, say) or question`. A reply must
    not be rejected because of a guess at which names such prose means.
    """
    if isinstance(param, dict):
        return list(param) or None
    if isinstance(param, str):
        if _THOUSANDS.search(param):
            return None
        # Only a full stop at the very end is punctuation: ".NET" and "Inc." are names.
        items = re.split(r"[,\n]", param.strip().removesuffix("."))
        param = [name for item in items if (name := re.sub(r"^(?:or|and|[-*])\s+", "", item.strip()).strip("\"'`"))]
        if len(param) == 1 and not re.fullmatch(r"[\w-]+", param[0]):
            return None
    if not isinstance(param, list) or not all(isinstance(item, str) and not _PROSE.search(item) for item in param):
        return None
    return list(dict.fromkeys(param)) or None


def _default_schema(kind: TaskType, names: list[str] | None) -> dict[str, Any]:
    properties: dict[str, Any] = {"summary": {"type": "string"}}
    if kind == "classification":
        category = {"type": "string", "enum": names} if names else {"type": ["string", "number"]}
        properties = {"category": category, "confidence": {"type": "string", "enum": ["high", "medium", "low"]}}
    elif kind == "structured_extraction":
        properties = dict.fromkeys(names or (), _ANY_VALUE)
    return {"type": "object", **({"properties": properties, "required": list(properties)} if properties else {})}

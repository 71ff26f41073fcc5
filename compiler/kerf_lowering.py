"""From a kerf workflow to a `Plan` of at most three tasks: the tool chain, the model's task, and its fallback."""

import json
import re
from typing import Any

from ..schemas.formats.kerf import NEEDED_PARAM, Fallback, KerfWorkflow, TaskType
from ..schemas.plan import Branch, Extraction, Plan, Task, Wrap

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

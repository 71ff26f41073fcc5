"""Compiles a document to a simulation request. What depends on the adapter is checked when it is submitted."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..schemas import limits
from ..schemas.errors import Finding, InvalidChainError
from ..schemas.formats.simulation_task import (
    EvidenceRequirements,
    ExecutionPolicy,
    ResourceBudget,
    SimulationRequest,
)
from ..schemas.formats.study import STUDY_FORMATS, Constraints, constraints_format
from ..schemas.simulation import DISCOVERY_LOOP
from .findings import MOST_FINDINGS, Findings, TooManyFindingsError, format_path, quoted
from .source.document import Document
from .source.positions import DataPath

_SECTIONS = {
    (): SimulationRequest,
    ("evidence_requirements",): EvidenceRequirements,
    ("resource_budget",): ResourceBudget,
    ("execution_policy",): ExecutionPolicy,
}
_SECTION_OF = {
    key: path[0] if path else "the top level" for path, model in _SECTIONS.items() for key in model.model_fields
}
_SECTION_OF["max_iterations"] = "constraints"
_STUDY_KEYS = {key for model in STUDY_FORMATS.values() for key in model.model_fields}
# A key with one of these stems is taken for a short form of the field, or for something that belongs in it.
_STEMS = {"approval_requirements": "approv", "resource_budget": "budget"}
_LIMIT_NAME = re.compile(r"toler|^(max|min)(imum)?_", re.IGNORECASE)
_LABELS = ("objective", "protocol_version")
"""The only fields that can be ignored without changing what is computed, checked or approved."""
_EXAMPLES = {"objective": "Find the temperature after 100 s", "domain": "SCIENTIFIC_DISCOVERY"}
_REQUIREMENTS = {
    "string_type": "be text",
    "int_type": "be a whole number",
    "float_type": "be a number",
    "dict_type": "be an object",
    "model_type": "be an object",
    "tuple_type": "be a list",
    "list_type": "be a list",
    "bool_type": "be true or false",
    "greater_than": "be above {gt:,g}",
    "too_short": "have at least {min_length} entries",
    "null": "have a value or be left out",
    "literal_error": "be {expected}",
    "greater_than_equal": "be at least {ge:,g}",
    "less_than_equal": "be at most {le:,g}",
    "string_too_short": "have at least one character",
    "string_too_long": "have at most {max_length:,} characters",
    "too_long": "have at most {max_length} entries",
    "string_pattern_mismatch": "be 2 to 61 capital letters and underscores that begin with a letter, as in ROBOTICS",
}


@dataclass(frozen=True)
class CompiledSimulation:
    """The result of compiling a simulation request."""

    request: SimulationRequest | None
    """The request, or `None` if any finding is an error."""
    findings: tuple[Finding, ...]

    def require(self) -> SimulationRequest:
        """Return the request, or raise `InvalidChainError` with all findings, since a warning may explain an error."""
        if self.request is None:
            raise InvalidChainError(self.findings)
        return self.request


def is_simulation(data: Any) -> bool:
    """Return whether the data is meant as a simulation request, valid or not."""
    keys = ("objective", "domain", "protocol_version")
    return isinstance(data, Mapping) and "tasks" not in data and any(key in data for key in keys)


def compile_simulation(document: Document, *, strict: bool = False) -> CompiledSimulation:
    """Validate a simulation request, and collect all its findings. `strict` makes every warning an error."""
    findings = Findings(document, strict=strict)
    request = None
    with suppress(TooManyFindingsError):
        request = _parse(findings)
        if isinstance(document.data, dict):
            _check_keys(findings)
            _check_loop(findings)
            _check_constraints(findings)
    return CompiledSimulation(findings.if_valid(request), findings.all)


def _parse(findings: Findings) -> SimulationRequest | None:
    data = findings.document.data
    try:
        request, errors = SimulationRequest.from_document(data), []
    except ValidationError as error:
        request, errors = None, error.errors()
    for error in errors:
        if error["type"] not in ("extra_forbidden", "finite_number"):
            _report_error(findings, error)
    for key in ("inputs", "constraints", "resource_budget"):
        _check_finite(findings, _lookup(data, key), (key,))
    return request


def _report_error(findings: Findings, error: ErrorDetails) -> None:
    path = error["loc"]
    if error["type"] == "value_error":
        findings.error("bad_field", path, f"{_field_name(path)} {error['msg'].removeprefix('Value error, ')}")
    elif error["type"] == "missing":
        findings.error(
            "missing_field", path, f'{path[0]} is missing; add it, as in "{path[0]}": "{_EXAMPLES[str(path[0])]}"'
        )
    else:
        requirement = _REQUIREMENTS.get(error["type"], "be valid").format_map(error.get("ctx", {}))
        requirement = requirement.replace("least 1 entries", "least one entry")
        findings.error(
            "bad_field", path, f"{_field_name(path)} must {requirement}, and it is {_format_value(error['input'])}"
        )


def _check_constraints(findings: Findings) -> None:
    """Check the shape of `require` and of a study's constraints. Their names are checked against the adapter."""
    data = findings.document.data
    if not isinstance(constraints := data.get("constraints"), dict):
        return
    model = constraints_format(data.get("task_type"), constraints)
    # Any other key with a number may be the adapter's tolerance.
    for key in () if model is Constraints else constraints:
        if key not in model.model_fields and not isinstance(constraints[key], int | float):
            _report_unknown_constraint(findings, model, (key,))
    try:
        model.model_validate(constraints)
    except ValidationError as invalid:
        for error in invalid.errors():
            if error["type"] == "extra_forbidden":
                _report_unknown_constraint(findings, model, error["loc"])
            elif error["type"] != "finite_number":
                _report_error(findings, {**error, "loc": ("constraints", *error["loc"])})


def _report_unknown_constraint(findings: Findings, model: type[BaseModel], path: DataPath) -> None:
    known = _keys_of(model.model_fields[str(path[0])].annotation) if path[1:] else list(model.model_fields)
    *section, key = place = ("constraints", *path)
    advice = findings.suggest(str(key), known, f"it takes {', '.join(known)}")
    message = f"{format_path(tuple(section))} has no key {quoted(str(key))}; {advice}"
    findings.error("unknown_key", findings.document.locate(place, key=True) or place, message)


def _keys_of(annotation: Any) -> list[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return list(annotation.model_fields)
    return [key for argument in get_args(annotation) for key in _keys_of(argument)]


def _check_finite(findings: Findings, value: Any, path: DataPath) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        findings.error(
            "bad_field", path, f"{_field_name(path)} must be a finite number, and it is {_format_value(value)}"
        )
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_finite(findings, item, (*path, step))


def _check_keys(findings: Findings) -> None:
    source_map = findings.document.source_map
    for duplicate in islice(source_map.duplicates if source_map else (), MOST_FINDINGS):
        message = f"{quoted(duplicate.key)} was given on line {duplicate.first.line}, and this replaces it; keep one"
        (findings.warn if duplicate.key in _LABELS else findings.error)("duplicate_key", duplicate.again, message)
    for path, model in _SECTIONS.items():
        if isinstance(section := _lookup(findings.document.data, *path), dict):
            for key in section:
                if key not in model.model_fields and (*path, key) != ("$schema",):
                    _report_unknown_key(findings, path, key)


def _report_unknown_key(findings: Findings, section: DataPath, key: str) -> None:
    if key in _STUDY_KEYS and not section:
        position = findings.document.locate((key,), key=True) or (key,)
        findings.error("unknown_key", position, f"{quoted(key)} would have no effect here; it belongs in constraints")
        return
    meant = key if key in _SECTION_OF else findings.nearest(key, _SECTION_OF)
    meant = meant or next((name for name, stem in _STEMS.items() if stem in key.casefold()), None)
    # An unknown key that holds a number was meant as an input or a limit, so ignoring it would change the result.
    value = _lookup(findings.document.data, *section, key)
    is_limit = meant is None and (_LIMIT_NAME.search(key) is not None or _contains_number(value))
    if meant is None:
        advice = "a tolerance belongs in constraints, and an adapter's input in inputs" if is_limit else "remove it"
    elif _SECTION_OF[meant] == (section[0] if section else "the top level"):
        advice = f"did you mean {quoted(meant)}?"
    else:
        advice = f"{quoted(meant)} belongs in {_SECTION_OF[meant]}"
    path = (*section, key)
    position = findings.document.locate(path, key=True) or path
    if section == ("resource_budget",):
        findings.error("unknown_key", position, f"resource_budget has no key {quoted(key)}; {advice}")
    elif is_limit or meant not in (None, *_LABELS):
        findings.error("unknown_key", position, f"unknown key {quoted(key)} would have no effect; {advice}")
    else:
        findings.warn("unknown_key", position, f"unknown key {quoted(key)} is ignored; {advice}")


def _contains_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_contains_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def _check_loop(findings: Findings) -> None:
    """Check the conditions that the format sets for the discovery loop."""
    data = findings.document.data
    if data.get("task_type") != DISCOVERY_LOOP:
        return
    for path, needed in (
        (("domain",), "SCIENTIFIC_DISCOVERY"),
        (("execution_policy", "mode"), "SIMULATION"),
        (("resource_budget", "max_external_usd"), 0),
    ):
        if (value := _lookup(data, *path)) not in (None, needed):
            message = f"{DISCOVERY_LOOP} needs {_field_name(path)} to be {needed}, and it is {_format_value(value)}"
            findings.error("bad_loop", path, f"{message}; change it, or remove task_type to run once")
    constraints = data.get("constraints")
    rounds = constraints.get("max_iterations", 1) if isinstance(constraints, dict) else 1
    if isinstance(rounds, bool) or rounds not in range(1, limits.ROUNDS + 1):
        message = f"constraints.max_iterations must be a whole number from 1 to {limits.ROUNDS}"
        findings.error("bad_loop", ("constraints", "max_iterations"), f"{message}, and it is {_format_value(rounds)}")


def _lookup(data: Any, *path: str | int) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _field_name(path: DataPath) -> str:
    return format_path(path) or "a task"


def _format_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else f"a list of {len(value):,}"
    if isinstance(value, int) and value.bit_length() > 200:
        return "far too large"
    return quoted(value) if isinstance(value, str) else json.dumps(value)

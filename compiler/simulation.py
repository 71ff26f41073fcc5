"""From a document to a simulation task's request. What depends on the adapter is checked when the task is submitted."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..schemas import limits
from ..schemas.errors import Finding, InvalidChainError
from ..schemas.formats.simulation_task import (
    DISCOVERY_LOOP,
    EvidenceRequirements,
    ExecutionPolicy,
    ResourceBudget,
    SimulationRequest,
)
from .findings import MOST_FINDINGS, Findings, TooManyFindingsError, quoted, shortened
from .source.document import Document
from .source.positions import DataPath

_SECTIONS = {
    (): SimulationRequest,
    ("evidence_requirements",): EvidenceRequirements,
    ("resource_budget",): ResourceBudget,
    ("execution_policy",): ExecutionPolicy,
}
_HOMES = {key: path[0] if path else "the top level" for path, model in _SECTIONS.items() for key in model.model_fields}
_HOMES["max_iterations"] = "constraints"
# A key with one of these stems is taken for a short form of the field, or for something that belongs in it.
_STEMS = {"approval_requirements": "approv", "resource_budget": "budget"}
_LIMIT = re.compile(r"toler|^(max|min)(imum)?_", re.IGNORECASE)
_LABELS = ("objective", "protocol_version")
"""The only fields that can be lost without changing what is computed, checked or approved."""
_EXAMPLES = {"objective": "Find the temperature after 100 s", "domain": "SCIENTIFIC_DISCOVERY"}
_DEMANDS = {
    "string_type": "be text",
    "int_type": "be a whole number",
    "float_type": "be a number",
    "dict_type": "be an object",
    "model_type": "be an object",
    "tuple_type": "be a list",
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
    request: SimulationRequest | None
    """`None` if any finding is an error."""
    findings: tuple[Finding, ...]

    def require(self) -> SimulationRequest:
        """The request. Raises `InvalidChainError`, with the warnings too: a misspelt key often explains an error."""
        if self.request is None:
            raise InvalidChainError(self.findings)
        return self.request


def is_simulation(data: Any) -> bool:
    """Whether the data is meant as a task request, right or wrong."""
    marks = ("objective", "domain", "protocol_version")
    return isinstance(data, Mapping) and "tasks" not in data and any(key in data for key in marks)


def compile_simulation(document: Document, *, strict: bool = False) -> CompiledSimulation:
    """`strict` makes every warning an error."""
    report = Findings(document, strict=strict)
    request = None
    with suppress(TooManyFindingsError):
        request = _read(report)
        if isinstance(document.data, dict):
            _check_keys(report)
            _check_loop(report)
    findings = report.all
    return CompiledSimulation(None if any(finding.severity == "error" for finding in findings) else request, findings)


def _read(report: Findings) -> SimulationRequest | None:
    data = report.document.data
    try:
        request, errors = SimulationRequest.from_document(data), []
    except ValidationError as error:
        request, errors = None, error.errors()
    for error in errors:
        if error["type"] not in ("extra_forbidden", "finite_number"):
            _report_error(report, error)
    for key in ("inputs", "constraints", "resource_budget"):
        _check_finite(report, _at(data, key), (key,))
    return request


def _report_error(report: Findings, error: ErrorDetails) -> None:
    path = error["loc"]
    if error["type"] == "missing":
        report.error(
            "missing_field", path, f'{path[0]} is missing; add it, as in "{path[0]}": "{_EXAMPLES[str(path[0])]}"'
        )
    else:
        demand = _DEMANDS.get(error["type"], "be valid").format_map(error.get("ctx", {}))
        report.error("bad_field", path, f"{_field(path)} must {demand}, and it is {_shown(error['input'])}")


def _check_finite(report: Findings, value: Any, path: DataPath) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        report.error("bad_field", path, f"{_field(path)} must be a finite number, and it is {_shown(value)}")
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_finite(report, item, (*path, step))


def _check_keys(report: Findings) -> None:
    layout = report.document.source_map
    for duplicate in islice(layout.duplicates if layout else (), MOST_FINDINGS):
        message = f"{quoted(duplicate.key)} was given on line {duplicate.first.line}, and this replaces it; keep one"
        (report.warn if duplicate.key in _LABELS else report.error)("duplicate_key", duplicate.again, message)
    for path, model in _SECTIONS.items():
        if isinstance(section := _at(report.document.data, *path), dict):
            for key in section:
                if key not in model.model_fields and (*path, key) != ("$schema",):
                    _unknown_key(report, path, key)


def _unknown_key(report: Findings, section: DataPath, key: str) -> None:
    meant = key if key in _HOMES else report.nearest(key, _HOMES)
    meant = meant or next((name for name, stem in _STEMS.items() if stem in key.casefold()), None)
    # A number that is passed over was meant as an input or a limit.
    value = _at(report.document.data, *section, key)
    limits_something = meant is None and (_LIMIT.search(key) is not None or _holds_a_number(value))
    if meant is None:
        advice = (
            "a tolerance belongs in constraints, and an adapter's input in inputs" if limits_something else "remove it"
        )
    elif _HOMES[meant] == (section[0] if section else "the top level"):
        advice = f"did you mean {quoted(meant)}?"
    else:
        advice = f"{quoted(meant)} belongs in {_HOMES[meant]}"
    path = (*section, key)
    place = report.document.locate(path, key=True) or path
    if section == ("resource_budget",):
        report.error("unknown_key", place, f"resource_budget has no key {quoted(key)}; {advice}")
    elif limits_something or meant not in (None, *_LABELS):
        report.error("unknown_key", place, f"unknown key {quoted(key)} would have no effect; {advice}")
    else:
        report.warn("unknown_key", place, f"unknown key {quoted(key)} is ignored; {advice}")


def _holds_a_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_a_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def _check_loop(report: Findings) -> None:
    data = report.document.data
    if data.get("task_type") != DISCOVERY_LOOP:
        return
    for path, needed in (
        (("domain",), "SCIENTIFIC_DISCOVERY"),
        (("execution_policy", "mode"), "SIMULATION"),
        (("resource_budget", "max_external_usd"), 0),
    ):
        if (value := _at(data, *path)) not in (None, needed):
            message = f"{DISCOVERY_LOOP} needs {_field(path)} to be {needed}, and it is {_shown(value)}"
            report.error("bad_loop", path, f"{message}; change it, or remove task_type to run once")
    constraints = data.get("constraints")
    rounds = constraints.get("max_iterations", 1) if isinstance(constraints, dict) else 1
    if isinstance(rounds, bool) or rounds not in range(1, limits.ROUNDS + 1):
        message = f"constraints.max_iterations must be a whole number from 1 to {limits.ROUNDS}"
        report.error("bad_loop", ("constraints", "max_iterations"), f"{message}, and it is {_shown(rounds)}")


def _at(data: Any, *path: str | int) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _field(path: DataPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{shortened(step)}" for step in path)
    return "".join(steps).removeprefix(".") or "a task"


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else f"a list of {len(value):,}"
    if isinstance(value, int) and value.bit_length() > 200:
        return "far too large"
    return quoted(value) if isinstance(value, str) else json.dumps(value)

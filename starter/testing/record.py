"""`chainwright test --record`: writes a real run as a chain test.

`Transcript` reads back what models, tools and people answered. `record_test` adds what to expect, and writes the file.
"""

import io
import json
import os
import re
from collections.abc import Collection
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString

from ...activities.attachments.store import FILE_ID
from ...activities.services import Services
from ...compiler.chain.resolve import with_model_vars
from ...compiler.source.document import parse_document
from ...compiler.suites import is_matcher
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.temporal.converter import payload_data
from ...schemas import limits
from ...schemas.budget import Budget, limits_of
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ...schemas.stored import RunConfig
from ...schemas.summary import RunSummary
from ...schemas.values import Value
from ..runs.reader import RunReader
from ..runs.start import open_runs
from .runner import FOLDER, actual_outcome, task_path
from .transcript import Transcript


async def record_test(project: Project, settings: Settings, run_id: str, file: Path | None) -> Path:
    """Write the run as a test in a new file, and return the path. An existing file is never overwritten."""
    reader, _ = open_runs(project, settings)
    # These services make no call. They load the run's steps as the worker did.
    async with aclosing(Services(project, settings, {})) as services:
        with reader.connection.translate_errors():
            suite = await _build_suite(services, reader, run_id)
    stem = re.sub(r"[^\w.-]+", "-", run_id)[:100].strip("-.") or "run"
    file = file or Path(os.path.relpath(project.root / FOLDER / f"{stem}.yaml"))  # noqa: ASYNC240 - it reads no file
    _write_suite(file, suite)
    return file


async def _build_suite(services: Services, reader: RunReader, run_id: str) -> dict[str, Any]:
    """Return the data of a test file whose one case repeats the run."""
    snapshot, record = await reader.read(run_id)
    summary, values = snapshot.summary, reader.values
    if why := _why_not_recordable(record, summary):
        raise RefusedError(f'"{run_id}" cannot be recorded: {why}')
    entries = [entry for _, entry in await services.journal.entries(summary.journal or "")]
    executions, resumed = await _executions(reader, run_id)
    if resumed or entries[0].inherits:
        raise RefusedError(f'"{run_id}" is a retry or a fork, and a test runs from the start; record a whole run')

    budget = summary.position.rules.budget if summary.position else Budget()
    transcript = Transcript(services, reader, run_id, with_usage=budget.tokens is not None or budget.cost is not None)
    await transcript.read(run_id, executions)
    pin = await values.load_record(RunConfig, summary.pin or "")
    plan = await values.load_record(Plan, pin.plan)
    given = await values.load(entries[0].output) if entries[0].output else Value.of("")
    if entries[0].attachments or FILE_ID.search(json.dumps([given.as_json(), transcript.tools])):
        raise RefusedError(f'"{run_id}" has attachments, which a test file cannot hold; write a case with attach')

    registry = services.tools
    called = {call["name"] for reply in transcript.replies for call in reply.get("tool_calls", ())}
    own = tuple(f"{name}." for name in registry.providers())
    tools = {name: [] for name in sorted(called & transcript.offered) if name.startswith(own)} | transcript.tools
    guarded = tuple(f"{name}." for name in registry.providers() if registry.guards(name))
    optional = {
        "input_type": given.type != Value.of(given.as_json()).type and given.type,
        "vars": _own_vars(pin, plan),
        "budget": limits_of(budget),
        "replies": transcript.replies,
        "tools": tools,
        "read_only": [name for name in tools if name in transcript.ungated and name.startswith(guarded)],
        "verdicts": transcript.verdicts,
        "events": transcript.events,
    }
    case = {"name": f"as run {run_id}", "input": given.as_json(), **{k: v for k, v in optional.items() if v}}
    return {
        "chain": _chain_reference(services.project, pin, plan),
        "tests": [case | {"expect": _build_expect(record, transcript)}],
    }


def _why_not_recordable(record: RunRecord, summary: RunSummary) -> str | None:
    if summary.simulation:
        return "it is a simulation task, which has nothing to script"
    if record.status not in (Status.COMPLETED, Status.FAILED, Status.BLOCKED):
        return f"it is {record.status}, and a test is made from a run that has completed, failed or been blocked"
    if summary.pin is None or summary.journal is None:
        return "it ended before its first task; run the chain again"
    return None


async def _executions(reader: RunReader, run_id: str) -> tuple[list[str], bool]:
    """Return the ids of the run's executions, oldest first, and whether the first one is a retry of an ended run."""
    client, found = await reader.connection.client(), [(await reader.describe(run_id)).run_id]
    while True:
        events = client.get_workflow_handle(run_id, run_id=found[0]).fetch_history_events(page_size=1)
        started = (await anext(events)).workflow_execution_started_event_attributes
        request = json.loads(payload_data(started.input.payloads[0]))
        if not request.get("position"):
            return found, bool(request.get("resume"))
        found.insert(0, started.continued_execution_run_id)


def _chain_reference(project: Project, pin: RunConfig, plan: Plan) -> str:
    """Return the chain's name in workflows/ if that finds it, or else its path."""
    if pin.source is None:
        return plan.id
    name = Path(pin.source).with_suffix("").as_posix().removeprefix(f"{project.workflows.name}/")
    with suppress(RefusedError):
        if project.definition(name) == project.root / pin.source:
            return name
    return pin.source


def _own_vars(pin: RunConfig, plan: Plan) -> dict[str, str]:
    """Return the run's vars, without those that only name the default model, unless the chain reads them."""
    defaults = with_model_vars({}, f"{pin.vars.get('default_provider')}/{pin.vars.get('default_model')}")
    written = plan.model_dump_json(exclude_defaults=True).replace("-", "_")
    return {name: value for name, value in pin.vars.items() if defaults.get(name) != value or f"var:{name}" in written}


def _build_expect(record: RunRecord, transcript: Transcript) -> dict[str, Any]:
    outcome = actual_outcome(record) | {"tool_calls": transcript.tool_calls}
    result = "output" if outcome["reply"] is None else "reply"
    names = [result] if record.status is Status.COMPLETED else ["status", "error_kind", "error"]
    # A budget error has figures and a retry command that are specific to the real run.
    names = names[:-1] if record.error_kind == "budget" else names
    names += [name for name in ("prints", "tool_calls") if outcome[name]]
    return {"path": task_path(record)} | {name: _expectation_for(outcome[name], transcript.run_ids) for name in names}


def _expectation_for(value: Any, run_ids: Collection[str]) -> Any:
    """Return an expectation that a repeat of the run meets, although its child workflows have other ids."""
    if is_matcher(value):
        return {"equals": value}
    if isinstance(value, dict):
        return {key: _expectation_for(item, run_ids) for key, item in value.items()}
    if isinstance(value, list):
        return [_expectation_for(item, run_ids) for item in value]
    if isinstance(value, str) and len(run_ids) > 1:
        root = re.escape(next(iter(run_ids)))
        if len(pieces := re.split(rf"{root}(?:\.(?:\w+-)?[0-9a-f]{{6,}})+", value)) > 1:
            return {"contains": pieces}
    return value


def _write_suite(file: Path, suite: dict[str, Any]) -> None:
    text = json.dumps(suite, ensure_ascii=False, indent=2) + "\n"
    if file.suffix.lower() not in (".json", ".jsonc"):
        text = _as_yaml(suite) or text
    if len(text.encode()) > limits.DEFINITION_BYTES:
        most = limits.DEFINITION_BYTES // limits.MIB
        raise RefusedError(f"the test would be above the {most} MiB that a file may take; record a smaller run")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise RefusedError(f"{file} is there already; remove it, or name a new file after --record ID") from None
    except OSError as error:
        raise RefusedError(f"cannot write {file}: {error.strerror}") from None


def _as_yaml(suite: dict[str, Any]) -> str | None:
    """Return the test as YAML, or `None` if that would not read back as the same data."""
    yaml, stream = YAML(), io.StringIO()
    yaml.width = 1_000_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_styled(suite), stream)
    with suppress(InvalidChainError):
        if json.dumps(parse_document(stream.getvalue(), "test.yaml").data) == json.dumps(suite):
            return stream.getvalue()
    return None


def _styled(value: Any) -> Any:
    """Mark lists of names for flow style, and multi-line text for block style."""
    if isinstance(value, dict):
        return {key: _styled(item) for key, item in value.items()}
    if isinstance(value, list):
        items = CommentedSeq(map(_styled, value))
        if all(isinstance(item, str) and re.fullmatch(r"[\w.-]+", item) for item in value):
            items.fa.set_flow_style()
        return items
    is_block = isinstance(value, str) and "\n" in value.strip() and value.replace("\n", "").isprintable()
    return LiteralScalarString(value) if is_block and not value[0].isspace() else value

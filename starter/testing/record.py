"""Writing a real run down as a chain test."""

import io
import json
import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString

from ...activities.tools.registry import ToolRegistry
from ...compiler.chain.resolve import with_model_vars
from ...compiler.matching import is_matcher
from ...compiler.source.document import parse_document
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store.journal import Journal
from ...runtime.temporal.converter import payload_data
from ...schemas import limits
from ...schemas.budget import Budget, limits_of
from ...schemas.contracts import RunSummary
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ...schemas.stored import RunConfig
from ...schemas.values import Value
from ..runs.reader import RunReader
from ..runs.start import open_runs
from .assertions import outcome_of, path_of
from .runner import FOLDER
from .transcript import Transcript

_log = logging.getLogger("chainwright")


async def record_test(project: Project, settings: Settings, run_id: str, file: Path | None) -> Path:
    """The file that it wrote, which was not there before."""
    lookout, _ = open_runs(project, settings)
    with lookout.connection.translate_errors():
        suite = await _suite_of(project, settings, lookout, run_id)
    stem = re.sub(r"[^\w.-]+", "-", run_id)[:100].strip("-.") or "run"
    file = file or Path(os.path.relpath(project.root / FOLDER / f"{stem}.yaml"))  # noqa: ASYNC240 - it reads no file
    _write(file, suite)
    return file


async def _suite_of(project: Project, settings: Settings, lookout: RunReader, run_id: str) -> dict[str, Any]:
    sighting, record = await lookout.read(run_id)
    summary, values = sighting.summary, lookout.values
    if why := _why_not(record, summary):
        raise RefusedError(f'"{run_id}" cannot be recorded: {why}')
    entries = [entry for _, entry in await Journal(values).entries(summary.journal or "")]
    executions, resumed = await _executions(lookout, run_id)
    if resumed or entries[0].inherits:
        raise RefusedError(f'"{run_id}" is a retry or a fork, and a test runs from the start; record a whole run')

    budget = summary.position.rules.budget if summary.position else Budget()
    transcript = Transcript(lookout, run_id, with_usage=budget.tokens is not None or budget.cost is not None)
    await transcript.read(run_id, executions)
    pinned = await transcript.pinned(summary.pin or "")
    given = await values.load(entries[0].output) if entries[0].output else Value.of("")

    toolbox = ToolRegistry(project, settings, {})
    called = {call["name"] for reply in transcript.replies for call in reply.get("tool_calls", ())}
    own = tuple(f"{name}." for name in toolbox.providers())
    tools = {name: [] for name in sorted(called & transcript.offered) if name.startswith(own)} | transcript.tools
    guarded = tuple(f"{name}." for name in toolbox.providers() if toolbox.guards(name))
    optional = {
        "input_type": given.type != Value.of(given.as_json()).type and given.type,
        "vars": _own_vars(pinned.pin, pinned.plan),
        "budget": limits_of(budget),
        "replies": transcript.replies,
        "tools": tools,
        "read_only": [name for name in tools if name in transcript.ungated and name.startswith(guarded)],
        "verdicts": transcript.verdicts,
    }
    case = {"name": f"as run {run_id}", "input": given.as_json(), **{k: v for k, v in optional.items() if v}}
    return {
        "chain": _chain(project, pinned.pin, pinned.plan),
        "tests": [case | {"expect": _expect(record, transcript)}],
    }


def _why_not(record: RunRecord, summary: RunSummary) -> str | None:
    if summary.simulation:
        return "it is a simulation task, which has nothing to script"
    if record.status not in (Status.COMPLETED, Status.FAILED, Status.BLOCKED):
        return f"it is {record.status}, and a test is made from a run that has completed, failed or been blocked"
    if summary.pin is None or summary.journal is None:
        return "it ended before its first task, or an earlier release ran it; run the chain again"
    return None


async def _executions(lookout: RunReader, run_id: str) -> tuple[list[str], bool]:
    """Oldest first, and whether the first of them took up a run that had ended."""
    client, found = await lookout.connection.client(), [(await lookout.describe(run_id)).run_id]
    while True:
        events = client.get_workflow_handle(run_id, run_id=found[0]).fetch_history_events(page_size=1)
        started = (await anext(events)).workflow_execution_started_event_attributes
        request = json.loads(payload_data(started.input.payloads[0]))
        if not request.get("position"):
            return found, bool(request.get("resume"))
        found.insert(0, started.continued_execution_run_id)


def _chain(project: Project, pin: RunConfig, plan: Plan) -> str:
    if pin.source is None:
        return plan.id
    name = Path(pin.source).with_suffix("").as_posix().removeprefix(f"{project.workflows.name}/")
    with suppress(RefusedError):
        if project.definition(name) == project.root / pin.source:
            return name
    return pin.source


def _own_vars(pin: RunConfig, plan: Plan) -> dict[str, str]:
    """Without those that only name the run's default model, unless the chain reads them."""
    defaults = with_model_vars({}, f"{pin.vars.get('default_provider')}/{pin.vars.get('default_model')}")
    written = plan.model_dump_json(exclude_defaults=True).replace("-", "_")
    return {name: value for name, value in pin.vars.items() if defaults.get(name) != value or f"var:{name}" in written}


def _expect(record: RunRecord, transcript: Transcript) -> dict[str, Any]:
    outcome = outcome_of(record) | {"tool_calls": transcript.tool_calls}
    result = "output" if outcome["reply"] is None else "reply"
    names = [result] if record.status is Status.COMPLETED else ["status", "error_kind", "error"]
    # Their figures and the command to go on with are the real run's alone.
    names = names[:-1] if record.error_kind == "budget" else names
    names += [name for name in ("prints", "tool_calls") if outcome[name]]
    return {"path": path_of(record)} | {name: _expected(outcome[name], transcript.runs) for name in names}


def _expected(value: Any, runs: Collection[str]) -> Any:
    """What the same run meets when it is made again, under other ids."""
    if is_matcher(value):
        return {"equals": value}
    if isinstance(value, dict):
        return {key: _expected(item, runs) for key, item in value.items()}
    if isinstance(value, list):
        return [_expected(item, runs) for item in value]
    if isinstance(value, str) and len(runs) > 1:
        root = re.escape(next(iter(runs)))
        if len(pieces := re.split(rf"{root}(?:\.(?:[0-9]+-)?[0-9a-f]{{6,}})+", value)) > 1:
            return {"contains": pieces}
    return value


def _write(file: Path, suite: dict[str, Any]) -> None:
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
    """None if it would not be read back as it is."""
    yaml, stream = YAML(), io.StringIO()
    yaml.width = 1_000_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_styled(suite), stream)
    with suppress(InvalidChainError):
        if json.dumps(parse_document(stream.getvalue(), "test.yaml").data) == json.dumps(suite):
            return stream.getvalue()
    return None


def _styled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _styled(item) for key, item in value.items()}
    if isinstance(value, list):
        items = CommentedSeq(map(_styled, value))
        if all(isinstance(item, str) and re.fullmatch(r"[\w.-]+", item) for item in value):
            items.fa.set_flow_style()
        return items
    is_block = isinstance(value, str) and "\n" in value.strip() and value.replace("\n", "").isprintable()
    return LiteralScalarString(value) if is_block and not value[0].isspace() else value

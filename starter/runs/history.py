"""Reading a project's ended runs as log entries in kerf's format: our own runs, and the files kerf left in `logs/`."""

import json
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from pydantic_core import from_json

from ...runtime.json_data import to_jsonable
from ...runtime.store import DamagedValueError
from ...runtime.store.journal import Journal
from ...runtime.store.values import Values
from ...schemas import limits
from ...schemas.budget import Usage
from ...schemas.plan import Plan
from ...schemas.record import RunListing, Status
from ...schemas.stored import JournalEntry, RunConfig
from ...schemas.summary import RunSummary
from ...schemas.text import decode_text
from ...schemas.values import Handle
from .checks import request_digest
from .reader import RunReader

PREVIEW_CHARS = 200
_PREFIX_BYTES = 16_384
_PAGE_SIZE = 200
_CACHED_PINS = 256

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class PastRun:
    """An ended run, as `logs`, `stats` and `flagged` see it."""

    id: str
    """A run's id, or the name of kerf's log file."""
    ended: datetime
    log: dict[str, Any]
    """The run in the format of kerf's log entries."""
    usage: Usage = Usage()  # noqa: RUF009 - immutable
    steps: dict[str, Usage] = field(default_factory=dict)
    failed: bool = False
    """Whether the run has no result, or has a kerf result that holds an error."""
    flagged: bool = False
    input: Handle | None = None
    scope: str | None = None
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def workflow(self) -> str:
        return str(self.log.get("workflow", "unknown"))


def kerf_logs(folder: Path, workflow: str | None) -> Iterator[PastRun]:
    """Yield kerf's log files, newest first by modification time. A damaged file is skipped with a warning."""
    times: dict[Path, float] = {}
    for file in folder.glob("*.json"):
        with suppress(OSError):
            times[file] = file.stat().st_mtime
    for file in sorted(times, key=times.__getitem__, reverse=True):
        if (log := _read_log(file)) is None:
            _log.warning("skipped logs/%s, which is not a whole log entry", file.name)
        elif workflow in (None, log.get("workflow")):
            ended, result = datetime.fromtimestamp(times[file], UTC), log.get("result")
            yield PastRun(file.name, ended, log, failed=_has_error(result), flagged=_is_flagged(result))


def _read_log(file: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, RecursionError):
        # An entry can hold a value twice, and JSON escapes can double it again.
        if file.is_file() and file.stat().st_size <= 4 * limits.VALUE_BYTES:
            log = json.loads(decode_text(file.read_bytes()), parse_constant=lambda _: None)
            return (
                {to_jsonable(key): to_jsonable(value) for key, value in log.items()} if isinstance(log, dict) else None
            )
    return None


def _has_error(result: Any) -> bool:
    return isinstance(result, dict) and "error" in result


def _is_flagged(result: Any) -> bool:
    return _has_error(result) and result.get("flagged") is True


def gave_up(result: Any) -> bool:
    """Return whether a kerf workflow's result is an error in place of the model's answer."""
    return _is_flagged(result) or (_has_error(result) and result.get("fallback") == "retry_exhausted")


def rerun_id(run_id: str) -> str:
    """Return the id for a rerun. It is derived from the run's, so an interrupted rerun is not paid for twice."""
    return f"rerun-{request_digest(run_id)[:16]}"


class PastRunReader:
    """Reads ended runs. Without `full_results`, only the start of a long result is loaded."""

    def __init__(self, reader: RunReader, *, full_results: bool) -> None:
        self._reader, self._full_results = reader, full_results
        self._pins: LRUCache[str, tuple[Plan, str, bool]] = LRUCache(_CACHED_PINS)

    async def listed(self) -> AsyncGenerator[tuple[RunListing, RunSummary], None]:
        """Yield this project's unfinished runs, then the ended ones, newest first."""
        async with aclosing(self._reader.list("ExecutionStatus != 'ContinuedAsNew'", _PAGE_SIZE)) as runs:
            async for run, summary in runs:
                # Projects may share a namespace.
                if summary.store == self._reader.values.store.id:
                    yield run, summary

    async def ended(self, workflow: str | None) -> AsyncGenerator[PastRun, None]:
        """Yield the ended runs, newest first. A child workflow counts as part of its parent."""
        async with aclosing(self.listed()) as runs:
            async for run, summary in runs:
                wanted = run.status.finished and summary.parent is None and workflow in (None, run.chain)
                if wanted and (past := await self.read(run, summary)):
                    yield past

    async def read(self, run: RunListing, summary: RunSummary) -> PastRun | None:
        """Return an ended run, or None if it is part of an evaluation or, with a warning, if it is damaged."""
        try:
            return await self._read(self._reader.values, run, summary)
        except DamagedValueError as error:
            _log.warning('skipped run "%s": %s', run.id, error)
            return None

    async def _read(self, values: Values, run: RunListing, summary: RunSummary) -> PastRun | None:
        plan, scope, in_evaluation = await self._pinned(values, summary.pin) if summary.pin else (None, None, False)
        if in_evaluation:
            # Its cases would distort the rates of real runs, and `flagged --rerun` would give them side effects.
            return None
        if summary.was_terminated:
            snapshot, record = await self._reader.read(run.id)
            summary = snapshot.summary.replace(usage=record.usage)
        entries = [entry for _, entry in await Journal(values).entries(summary.journal)] if summary.journal else []
        run_input = entries[0].output if entries else None
        completed, ended = run.status is Status.COMPLETED, run.ended_at or run.started_at
        error = summary.failure.message if summary.failure else "the run was cancelled"
        result = await self._load(summary.output) if completed else {"error": error}
        log: dict[str, Any] = {
            "workflow": run.chain,
            "timestamp": ended.astimezone(UTC).isoformat(),
            "input_preview": await _preview(values, run_input) if run_input else "",
            "task_type": None,
            "tool_chain": [],
            "fallback_policy": None,
            "fallback_triggered": False,
            "preprocessed": None,
            "result": result,
        }
        is_kerf = plan is not None and plan.origin == "kerf"
        if plan is not None and is_kerf:
            log |= await self._kerf_fields(plan, entries, run_input)
        log |= {"id": run.id, "status": run.status.value, "usage": summary.usage.model_dump()}
        failed = not completed or (is_kerf and _has_error(result))
        flagged = is_kerf and _is_flagged(result)
        steps = _usage_by_task(entries)
        return PastRun(run.id, ended, log, summary.usage, steps, failed, flagged, run_input, scope, run.labels)

    async def _kerf_fields(self, plan: Plan, entries: list[JournalEntry], run_input: Handle | None) -> dict[str, Any]:
        """Return the fields of a log entry that only a kerf workflow has values for."""
        first = plan.tasks[0]
        task_type = next((task.id for task in plan.tasks if task.handler == "extract"), None)
        outputs = (entry.output for entry in reversed(entries) if entry.task == first.id)
        preprocessed = await self._load(next(outputs, None) if first.handler == "tool_chain" else run_input)
        if first.wrap and isinstance(preprocessed, dict):
            preprocessed = preprocessed[first.wrap.key]
        return {
            "task_type": task_type,
            "tool_chain": [step.tool for step in first.steps],
            "fallback_policy": plan.fallback,
            "fallback_triggered": task_type is not None and any(e.task == task_type and e.error for e in entries),
            "preprocessed": preprocessed,
        }

    async def _load(self, handle: Handle | None) -> Any:
        """Return a value as JSON, or only the start of a long one unless `full_results` is set."""
        if handle is None:
            return None
        values = self._reader.values
        prefix = None if self._full_results else await read_prefix(values, handle)
        # A result that may be one of kerf's errors is loaded in full, so that it is counted as an error.
        if prefix is None or (handle.type != "string" and '"error":' in prefix):
            return (await values.load(handle)).as_json()
        return f"{prefix[:PREVIEW_CHARS]}… (`chainwright logs --json` gives it all)"

    async def _pinned(self, values: Values, digest: str) -> tuple[Plan, str, bool]:
        """Return a run's plan, its caller's scope, and whether it is part of an evaluation."""
        if digest not in self._pins:
            config = await values.load_record(RunConfig, digest)
            plan = await values.load_record(Plan, config.plan)
            self._pins[digest] = plan, config.caller.scope, config.evaluation is not None
        return self._pins[digest]


async def _preview(values: Values, handle: Handle) -> str:
    value = await read_prefix(values, handle) or (await values.load(handle)).as_json()
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:PREVIEW_CHARS]


async def read_prefix(values: Values, handle: Handle) -> str | None:
    """Return the start of a long value's text or JSON, or None for a short value or a conversation."""
    if handle.digest is None or handle.type == "chat_history":
        return None
    if len(start := await values.store.get_prefix(handle.digest, _PREFIX_BYTES)) < _PREFIX_BYTES:
        return None
    text = start.decode(errors="ignore")
    return from_json(text, allow_partial="trailing-strings") if text.startswith('"') else text


def _usage_by_task(entries: list[JournalEntry]) -> dict[str, Usage]:
    steps: dict[str, Usage] = {}
    for entry in entries:
        if entry.task is not None and entry.usage.model_calls:
            steps[entry.task] = steps.get(entry.task, Usage()) + entry.usage
    return steps

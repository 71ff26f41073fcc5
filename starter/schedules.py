"""Recurring runs, on Temporal Schedules. Each run starts by name, so it uses the workflow's file as it is then."""

import asyncio
import difflib
import logging
import os
import re
import zoneinfo
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import Field
from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleCalendarSpec,
    ScheduleDescription,
    ScheduleHandle,
    ScheduleIntervalSpec,
    ScheduleListDescription,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
)
from temporalio.common import TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

from ..compiler.chain.resolve import PinError
from ..compiler.durations import parse_duration
from ..compiler.findings import quoted
from ..runtime.errors import MissingKeyError
from ..runtime.inputs import checked_vars, typed_input
from ..runtime.project import Project
from ..runtime.settings import Settings
from ..runtime.temporal.client import RPC_TIMEOUT, is_not_found
from ..runtime.temporal.converter import payload_data
from ..schemas import limits
from ..schemas.base import Frozen
from ..schemas.budget import Budget, with_overrides
from ..schemas.contracts import CHAIN_WORKFLOW
from ..schemas.errors import RefusedError
from ..schemas.plan import Plan
from ..schemas.record import Status
from ..schemas.run_state import RunRequest
from ..schemas.stored import Caller
from ..schemas.summary import MEMO_CURRENT, MEMO_SCOPE, MEMO_SUMMARY, RunSummary
from ..schemas.text import as_markdown
from ..schemas.values import ValueType
from .connection import Connection, LazyStore
from .runs import checks
from .runs.labels import label_attributes, labels_memo
from .runs.start import WORKFLOW_TASK_TIMEOUT, RunStarter

_MEMO_KEY = "chainwright_schedule"
_ID = re.compile(r"\w[\w.-]{0,99}")
_CRON_MACROS = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")
_CRON_HELP = 'write minute, hour, day of month, month and day of week, as in "30 9 * * MON-FRI"'
# Without this, a server that was down for a week would start all of that week's runs at once.
_CATCH_UP_WITH_OVERLAP = timedelta(minutes=1)
_LISTED_WITHIN_SECONDS = 5
_DAY = timedelta(days=1)
_MINUTE = timedelta(minutes=1)
# Long enough for a change of the clocks to fall on every day of the month that it can.
_DAYS_AHEAD = 12 * 366

_log = logging.getLogger("chainwright")


class Timing(Frozen):
    """When a schedule runs, as the user wrote it. Temporal keeps a cron expression only as a parsed calendar."""

    cron: str | None = None
    every: str | None = None
    timezone: str = "UTC"
    overlap: bool = False


class _ScheduleMemo(Timing):
    """What we store in a schedule's memo. The task queue tells which project it belongs to."""

    chain: str
    task_queue: str
    labels: dict[str, str] = Field(default_factory=dict)


class ScheduleListing(Timing):
    """A schedule as `schedule list` shows it."""

    id: str
    chain: str
    labels: dict[str, str]
    input: Any = None
    """Null in a copied project that has not been adopted, as are the other fields with a default."""
    vars: dict[str, str] | None = None
    budget: Budget | None = None
    paused: bool
    next_at: datetime | None = None
    runs: int | None = None
    skipped: int | None = None
    """How many starts were missed, or skipped because the previous run had not ended."""
    last_run: str | None


class Schedules:
    """Adds, lists, pauses, resumes and removes a project's schedules."""

    def __init__(self, project: Project, settings: Settings) -> None:
        self._project = project
        self._settings = settings
        self._connection = Connection(project, settings)
        self._store = LazyStore(project, settings)

    async def add(
        self,
        request: RunRequest,
        timing: Timing,
        *,
        schedule_id: str | None = None,
        strict: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> ScheduleListing:
        """Check the request and the timing, and create the schedule. Its id defaults to the workflow's name."""
        spec, name = _schedule_spec(timing), request.chain
        schedule_id = schedule_id if schedule_id is not None else re.sub(r"[^\w.-]+", "-", name)[:100].strip("-.")
        if not _ID.fullmatch(schedule_id):
            raise RefusedError("a schedule's id is up to 100 letters, digits, _, . and -; choose one with --id")
        await self._check(request, strict)
        summary = RunSummary(chain=name, store=self._store.values.store.id, status=Status.EXECUTING)
        run_memo = {MEMO_SUMMARY: summary, MEMO_SCOPE: self._settings.network_scope, MEMO_CURRENT: True}
        run_memo |= labels_memo(labels)
        client = await self._connection.client(refresh_worker=True)
        # These are encoded here, because the SDK would seal them for the schedule's id, and each run has another.
        given, *fields = await client.data_converter.encode([request, *run_memo.values()])
        action = ScheduleActionStartWorkflow(
            CHAIN_WORKFLOW,
            given,
            id=schedule_id,
            task_queue=self._settings.task_queue,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            memo=dict(zip(run_memo, fields, strict=True)),
            typed_search_attributes=TypedSearchAttributes(await label_attributes(self._connection, labels or {})),
            static_summary=as_markdown(name),
        )
        policy = SchedulePolicy()
        if timing.overlap:
            policy = SchedulePolicy(overlap=ScheduleOverlapPolicy.ALLOW_ALL, catchup_window=_CATCH_UP_WITH_OVERLAP)
        memo = {
            _MEMO_KEY: _ScheduleMemo(
                **dict(timing), chain=name, task_queue=self._settings.task_queue, labels=dict(labels or {})
            )
        }
        with self._connection.translate_errors():
            try:
                handle = await client.create_schedule(
                    schedule_id, Schedule(action, spec, policy), memo=memo, rpc_timeout=RPC_TIMEOUT
                )
            except ScheduleAlreadyRunningError:
                raise RefusedError(
                    f'there is a schedule "{schedule_id}" already; remove it, or give another --id'
                ) from None
            except RPCError as error:
                if error.status != RPCStatusCode.INVALID_ARGUMENT:
                    raise
                raise RefusedError(f"{error.message}; {_CRON_HELP}" if timing.cron else error.message) from None
            described = await handle.describe(rpc_timeout=RPC_TIMEOUT)
            # Only Temporal knows how it reads a cron expression.
            if problem := _timing_error(timing, described):
                await handle.delete(rpc_timeout=RPC_TIMEOUT)
                raise RefusedError(problem)
            added = await self._listing(described)
            # Wait for Temporal's index, which lags, because users often run `schedule list` next.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LISTED_WITHIN_SECONDS):
                    while all(each.id != schedule_id for each in await self._listed()):  # noqa: ASYNC110
                        await asyncio.sleep(0.1)
        return added

    async def list(self) -> list[ScheduleListing]:
        with self._connection.translate_errors():
            listed = await self._listed()
            # Only the server's scheduler can describe a schedule, and it is turned off in a copied project.
            if self._connection.on_hold:
                return [await _partial_listing(each) for each in listed]
            found = [await self._describe(each.id) for each in listed]
            return [await self._listing(each) for each in found if each]

    async def pause(self, schedule_id: str) -> None:
        with self._connection.translate_errors():
            await (await self._handle(schedule_id)).pause(rpc_timeout=RPC_TIMEOUT)

    async def resume(self, schedule_id: str) -> None:
        with self._connection.translate_errors():
            await (await self._handle(schedule_id)).unpause(rpc_timeout=RPC_TIMEOUT)

    async def remove(self, schedule_id: str) -> None:
        """Delete a schedule. Its runs are kept, and unfinished ones continue."""
        with self._connection.translate_errors():
            await (await self._handle(schedule_id)).delete(rpc_timeout=RPC_TIMEOUT)

    async def _check(self, request: RunRequest, strict: bool) -> None:
        """Refuse now what would make every run fail later, unattended."""
        if len(request.encode()) > limits.SCHEDULE_BYTES:
            most = limits.SCHEDULE_BYTES // limits.KIB
            raise RefusedError(f"a schedule's input and vars may take up to {most} KiB; have a tool read the data")
        if (file := self._project.definition(request.chain)) is None:
            advice = self._project.suggest_definition(request.chain)
            raise RefusedError(f"a schedule runs a name in workflows/, and {quoted(request.chain)} is none; {advice}")
        starter = RunStarter(self._connection, self._store, self._project, self._settings)
        compiled = await starter.compile(Path(os.path.relpath(file)), strict=strict)  # noqa: ASYNC240 - no file is read
        caller = Caller(principal="unknown", scope=self._settings.network_scope)
        compiled.check_budget(request.budget)
        compiled.check_input(typed_input(request.input, request.input_type))
        if isinstance(definition := compiled.definition, Plan):
            # On a cluster, the workers may have a default model that this process does not know.
            model = self._settings.model or (None if self._connection.embedded else "any/any")
            try:
                checks.preview_models(definition, request.vars, model)
            except PinError as error:
                raise RefusedError(str(error)) from None
            if self._connection.embedded:
                budget = with_overrides(self._settings.budget, request.budget)
                checks.require_model(definition, request.vars, self._settings, budget)
        elif request.vars:
            raise RefusedError("a simulation task takes no vars; give its inputs as the schedule's input")
        else:
            await checks.accept_simulation(
                self._project, checks.with_inputs(definition, request.input, None)[0], caller
            )

    async def _listed(self) -> "list[ScheduleListDescription]":
        if self._connection.never_ran:
            return []
        listed = await (await self._connection.client()).list_schedules(rpc_timeout=RPC_TIMEOUT)
        return sorted([each async for each in listed if await self._is_ours(each)], key=lambda each: each.id)

    async def _is_ours(self, schedule: ScheduleDescription | ScheduleListDescription) -> bool:
        """Return whether this project made the schedule. Other projects and programs may share the namespace."""
        try:
            memo = await schedule.memo_value(_MEMO_KEY, None)
        except MissingKeyError as error:
            _log.warning("the schedule %s is left out: %s", quoted(schedule.id), error)
            return False
        return isinstance(memo, dict) and memo.get("task_queue") == self._settings.task_queue

    async def _describe(self, schedule_id: str) -> ScheduleDescription | None:
        if self._connection.never_ran or not _ID.fullmatch(schedule_id):
            return None
        client = await self._connection.writable_client()
        try:
            found = await client.get_schedule_handle(schedule_id).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if not is_not_found(error):
                raise
            return None
        return found if await self._is_ours(found) else None

    async def _handle(self, schedule_id: str) -> ScheduleHandle:
        if await self._describe(schedule_id) is None:
            raise RefusedError(f"there is no schedule {quoted(schedule_id)}; `chainwright schedule list` shows them")
        return (await self._connection.client()).get_schedule_handle(schedule_id)

    async def _listing(self, found: ScheduleDescription) -> ScheduleListing:
        memo, info, raw = await found.memo_value(_MEMO_KEY, type_hint=_ScheduleMemo), found.info, found.raw_description
        request = RunRequest.model_validate_json(payload_data(raw.schedule.action.start_workflow.input.payloads[0]))
        paused, recent = found.schedule.state.paused, raw.info.recent_actions
        return ScheduleListing(
            **memo.model_dump(exclude={"task_queue"}),
            id=found.id,
            input=request.input,
            vars=request.vars,
            budget=request.budget,
            paused=paused,
            next_at=None if paused else next(iter(info.next_action_times), None),
            runs=info.num_actions,
            skipped=info.num_actions_skipped_overlap + info.num_actions_missed_catchup_window,
            last_run=recent[-1].start_workflow_result.workflow_id if recent else None,
        )


async def _partial_listing(listed: ScheduleListDescription) -> ScheduleListing:
    """Return what Temporal's list entry says about a schedule that cannot be described."""
    memo, info = await listed.memo_value(_MEMO_KEY, type_hint=_ScheduleMemo), listed.raw_entry.info
    last_run = info.recent_actions[-1].start_workflow_result.workflow_id if info.recent_actions else None
    return ScheduleListing(
        **memo.model_dump(exclude={"task_queue"}), id=listed.id, paused=info.paused, last_run=last_run
    )


def request_for(
    chain: str, value: Any, kind: ValueType | None, variables: Mapping[str, str], budget: Budget
) -> RunRequest:
    """Return the request that each of a schedule's runs starts with."""
    if not 0 < len(chain) <= limits.CHAIN_NAME_CHARS:
        raise RefusedError(f"give the name of a workflow, of up to {limits.CHAIN_NAME_CHARS} characters")
    data = typed_input(value, kind).as_json()
    return RunRequest(chain=chain, input=data, input_type=kind, vars=checked_vars(variables), budget=budget)


def _schedule_spec(timing: Timing) -> ScheduleSpec:
    """Validate a timing and return it as Temporal's schedule spec."""
    if (timing.cron is None) == (timing.every is None):
        raise RefusedError('say when, with either --cron "30 9 * * MON-FRI" or --every 15m')
    if timing.every is not None:
        if timing.timezone != "UTC":
            raise RefusedError("--timezone goes with --cron; an interval is the same everywhere")
        try:
            seconds, rest = divmod(parse_duration(timing.every), 10**9)
        except ValueError as error:
            raise RefusedError(f"--every: {error}") from None
        if rest or seconds < 1:
            raise RefusedError("--every takes whole seconds, and at least one, as in 30s, 15m or 24h")
        return ScheduleSpec(intervals=[ScheduleIntervalSpec(every=timedelta(seconds=seconds))])
    cron, zones = (timing.cron or "").strip(), zoneinfo.available_timezones() - {"localtime"}
    if timing.timezone not in {"UTC", *zones}:
        names = {part.lower(): zone for zone in sorted(zones) for part in (zone.rpartition("/")[2], zone)}
        near = difflib.get_close_matches(timing.timezone.lower()[:100], names, n=1)
        advice = f'did you mean "{names[near[0]]}"?' if near else "name one such as Europe/Berlin"
        raise RefusedError(f"there is no time zone {quoted(timing.timezone)}; {advice}")
    # Six fields are refused: Temporal reads the sixth as the year, while other programs put seconds first.
    if cron not in _CRON_MACROS and (len(cron.split()) != 5 or not re.fullmatch(r"[\w*,/\s-]+", cron, re.ASCII)):
        raise RefusedError(f"--cron {quoted(cron)}: {_CRON_HELP}")
    if cron not in _CRON_MACROS and "*" not in (cron.split()[2], cron.split()[4]):
        _log.warning("a run needs both the day of month and the day of week to fit, where Unix cron needs either")
    return ScheduleSpec(cron_expressions=[cron], time_zone_name=timing.timezone)


def _timing_error(timing: Timing, described: ScheduleDescription) -> str | None:
    """Return an error message if the schedule never runs, or if daylight saving would skip or repeat a run."""
    cron = (timing.cron or "").strip()
    if not described.info.next_action_times:
        return f"the time {quoted(cron)} never comes; {_CRON_HELP}"
    # A schedule that runs throughout the day loses nothing when an hour is skipped or repeated.
    if timing.timezone == "UTC" or cron == "@hourly" or (cron not in _CRON_MACROS and cron.split()[1].startswith("*")):
        return None
    if conflict := first_dst_conflict(described.schedule.spec.calendars[0], zoneinfo.ZoneInfo(timing.timezone)):
        return f"in {timing.timezone}, {conflict}, because of daylight saving; choose another hour, or UTC"
    return None


def first_dst_conflict(calendar: ScheduleCalendarSpec, zone: ZoneInfo) -> str | None:
    """Describe the calendar's next time that daylight saving skips or repeats, if there is one.

    Temporal starts no run in a skipped hour, and two in a repeated one.
    """
    for moment, repeated in _dst_minutes(zone):
        fields = (
            (calendar.minute, moment.minute),
            (calendar.hour, moment.hour),
            (calendar.day_of_month, moment.day),
            (calendar.month, moment.month),
            (calendar.day_of_week, moment.isoweekday() % 7),
        )
        if all(any(value in range(r.start, r.end + 1, r.step) for r in ranges) for ranges, value in fields):
            return f"{moment:%H:%M} {'comes twice' if repeated else 'does not come'} on {moment:%Y-%m-%d}"
    return None


def _dst_minutes(zone: ZoneInfo) -> Iterator[tuple[datetime, bool]]:
    """Yield each local minute that is repeated or skipped, and whether it is repeated."""
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=zone)
    for day in (today + number * _DAY for number in range(_DAYS_AHEAD)):
        if day.utcoffset() != (day + _DAY).replace(fold=1).utcoffset():
            for moment in (day + number * _MINUTE for number in range(_DAY // _MINUTE)):
                before, after = moment.utcoffset(), moment.replace(fold=1).utcoffset()
                if before is not None and after is not None and before != after:
                    yield moment, before > after

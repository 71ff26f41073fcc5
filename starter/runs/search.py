"""The filter of `runs`. Temporal's index narrows the search, and each run's memo decides whether it matches."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from ...compiler.durations import parse_duration
from ...schemas.contracts import SIMULATION_WORKFLOW
from ...schemas.errors import RefusedError
from ...schemas.record import RunListing, Status
from ...schemas.summary import CHAIN_ATTRIBUTE
from ...schemas.text import clip
from ..connection import Connection
from .labels import QUERY_SAFE, checked_labels, label_conditions

# Temporal's own status needs no search attribute, and is right for a run that was terminated.
_EXECUTION_STATUSES = {
    Status.COMPLETED: "'Completed'",
    Status.FAILED: "'Failed'",
    Status.BLOCKED: "'Failed'",
    Status.CANCELLED: "'Canceled', 'Terminated', 'TimedOut'",
}
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class RunFilter:
    """The conditions that a listed run must all meet. `run_filter` makes one from what a user gives."""

    labels: Mapping[str, str] = field(default_factory=dict)
    chain: str | None = None
    status: Status | None = None
    since: datetime | None = None
    """The run started at this time or later."""
    children: bool = False
    """The child workflows of `call` and `map` are listed too."""

    def matches(self, run: RunListing) -> bool:
        return (
            self.labels.items() <= run.labels.items()
            and self.chain in (None, run.chain)
            and self.status in (None, run.status)
            and (self.since is None or run.started_at >= self.since)
        )

    async def query(self, connection: Connection) -> str:
        """Return a Temporal list filter that every matching run meets."""
        conditions = ["ExecutionStatus != 'ContinuedAsNew'", *await label_conditions(connection, self.labels)]
        if not self.children:
            conditions.append(f"(ParentWorkflowId IS NULL OR WorkflowType = '{SIMULATION_WORKFLOW}')")
        if self.status:
            conditions.append(f"ExecutionStatus IN ({_EXECUTION_STATUSES.get(self.status, repr('Running'))})")
        if self.since:
            conditions.append(f"StartTime >= '{self.since.isoformat()}'")
        if QUERY_SAFE.fullmatch(self.chain or "") and await connection.is_searchable(await connection.client()):
            # A run that no client started gets the attribute only when a worker takes it up.
            conditions.append(f"({CHAIN_ATTRIBUTE} = '{self.chain}' OR {CHAIN_ATTRIBUTE} IS NULL)")
        return " AND ".join(conditions)


def run_filter(
    labels: Mapping[str, str] | None = None,
    chain: str | None = None,
    status: str | None = None,
    since: datetime | timedelta | str | None = None,
    *,
    children: bool = False,
) -> RunFilter:
    """Return the filter, or raise `RefusedError`. An empty text is no condition."""
    if status and status.upper() not in Status.__members__:
        raise RefusedError(f'there is no status "{clip(status, 50)}"; choose from {", ".join(Status).lower()}')
    return RunFilter(
        labels=checked_labels(labels),
        chain=chain or None,
        status=Status[status.upper()] if status else None,
        since=None if since is None or since == "" else _moment(since),
        children=children,
    )


def _moment(since: datetime | timedelta | str) -> datetime:
    """Return the time that an age, a date or a time means. One without a zone is local."""
    given = since
    with suppress(ValueError):
        given = timedelta(microseconds=parse_duration(since) // 1000) if isinstance(since, str) else since
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(given) if isinstance(given, str) else given
        moment = datetime.now(UTC) - moment if isinstance(moment, timedelta) else moment.astimezone(UTC)
        if moment <= datetime.now(UTC):
            return max(moment, _EPOCH)
    raise RefusedError(
        f'"{clip(str(since), 50)}" is not a time in the past; write an age such as 90m or 2d, a date such as '
        "2026-01-31, or a time such as 2026-01-31T09:30"
    )

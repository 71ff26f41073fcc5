"""What a chaos session's tools, model and operator logged. Only `RunEnding` comes from the engine."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field

import obstore

from support.stored import query

RECEIPT = re.compile(r"#[0-9a-f]{12}")
ROUNDS = 2
TRIP_STEPS = {"hold": "main", "room": "hotel", "car": "ride", "seat": "ride", "deposit": "money", "rest": "money"}
"""The side effects of a trip, each with its branch. The undo of `hold` is `unhold`, and so on."""
TRIP_ENDINGS = {
    "completes": "COMPLETED",
    "fails": "FAILED",
    "is cancelled in a call": "CANCELLED",
    "fails in a branch": "FAILED",
    "is cancelled": "CANCELLED",
}
SLEEP_SECONDS = 1
SIDE_EFFECTS = ("pay", "note", "reserve", "label", "book", "unbook", *TRIP_STEPS, *(f"un{each}" for each in TRIP_STEPS))
FAILURES = (
    *(f"{how} {when}" for how in ("timeout", "crash", "freeze") for when in ("before", "after")),
    "dropped connection after",
    "gateway timeout after",
)
"""The ways in which a side effect gives no answer while its worker lives, before or after it has taken effect."""
QUICK, HANDED_OVER, MOVED = CALL_PATHS = (
    "calls finished in a local activity",
    "calls handed over to an ordinary activity",
    "calls handed over to another worker",
)


@dataclass(frozen=True)
class LoggedCall:
    """One request that reached a tool or the model server."""

    kind: str
    ref: str
    """Its place, as in `run-7/2/task/pay`: the run, the round, who asked for it, and what. A repeat has the same."""
    amount: int
    worker: str
    receipt: str
    """Random, and the first thing in its result, so a result tells which request it came from."""
    at: float
    ticket: str | None = None
    """In an order, the value of its random template."""
    undoes: str | None = None
    """For an undo, the result of the call that it undoes."""

    @property
    def run(self):
        return self.ref.partition("/")[0]

    @property
    def trip(self):
        """Its run without the branch, which a trip's calls have after a colon."""
        return self.run.partition(":")[0]


@dataclass
class Trip:
    """What a run of the `trip` chain was sent."""

    id: str
    ending: str
    payments: tuple[int, int]
    """The values of its two events, in the order of their sending."""
    started: float = 0
    events: list[tuple[str, float]] = field(default_factory=list)
    """The id of each event that was acknowledged, and when."""
    cancelled: float | None = None


@dataclass(frozen=True)
class SentAnswer:
    ask: str
    run: str
    kind: str
    ref: str | None
    action: str
    amount: int | None
    """The amount that an approval is for."""
    edited: bool
    at: float
    """When it was first sent."""
    acknowledged: bool
    workers_up: int


@dataclass(frozen=True)
class Kill:
    kind: str
    workers: tuple[str, ...]
    at: float
    runs_in_flight: int


@dataclass(frozen=True)
class Partition:
    """A time in which a worker could not reach the server, and which it survived."""

    worker: str
    at: float
    healed: float


@dataclass(frozen=True)
class RunEnding:
    """How a run ended, according to its record and its history."""

    status: str
    output: str | None
    repeated_calls: int
    outcomes: dict[str, str | None]
    executions: int
    tool_calls: Counter = field(default_factory=Counter)
    """How many of its tool calls went each of the ways in `CALL_PATHS`."""


@dataclass
class SessionLog:
    amounts: dict[str, int] = field(default_factory=dict)
    """The input of each run of the `rounds` chain that was started."""
    orders: list[str] = field(default_factory=list)
    """The id of each run of the `order` chain that was started."""
    trips: list[Trip] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """The injected failures, by the receipt of the call that had each."""
    starts: list[LoggedCall] = field(default_factory=list)
    effects: list[LoggedCall] = field(default_factory=list)
    answers: list[SentAnswer] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    partitions: list[Partition] = field(default_factory=list)
    stored: set[str] = field(default_factory=set)
    """The receipts that the store's results held after any kill, or at the end."""
    endings: dict[str, RunEnding] = field(default_factory=dict)


def read_calls(log):
    return [LoggedCall(**json.loads(line)) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def count_call_paths(histories):
    """Count how the tool calls that started as local activities ended."""
    counts, worker, handed_over_by, taken_by = Counter(), None, None, None
    for event in (event for history in histories for event in history.events):
        worker = event.workflow_task_completed_event_attributes.identity or worker
        if event.HasField("marker_recorded_event_attributes"):
            details = event.marker_recorded_event_attributes.details
            if "result" in details and b'"call_tool ' in details["data"].payloads[0].data:
                finished = details["result"].payloads[0].data not in (b"", b"null")
                counts[QUICK if finished else HANDED_OVER] += 1
                handed_over_by = None if finished else worker
        elif event.HasField("activity_task_started_event_attributes"):
            taken_by = event.activity_task_started_event_attributes.identity
        elif event.HasField("activity_task_completed_event_attributes") or event.HasField(
            "activity_task_failed_event_attributes"
        ):
            counts[MOVED] += handed_over_by not in (None, taken_by)
            handed_over_by = None
    return counts


class FolderResults:
    """Reads results from the store's database, with none of the engine's code."""

    def __init__(self, place):
        self._place = place
        self._seen = set()

    def new_receipts(self):
        found = set()
        for name, version in self._versions():
            if "." in name or "/step-" in name or "/event-" in name or (name, version) in self._seen:
                continue
            self._seen.add((name, version))
            text = self._text(name).partition("\n")[2]
            if digest := json.loads(text).get("message"):
                text = self._text(f"values/{digest[:2]}/{digest}")
            found.update(RECEIPT.findall(text)[:1])
        return found

    def _versions(self):
        return query(self._place, "SELECT name, modified FROM files WHERE name GLOB 'calls/*' AND content NOT NULL")

    def _text(self, name):
        return query(self._place, "SELECT content FROM files WHERE name = ?", name)[0][0].decode()


class BucketResults(FolderResults):
    def _versions(self):
        return [(each["path"], each["e_tag"]) for each in obstore.list(self._place, "calls").collect()]

    def _text(self, name):
        return bytes(obstore.get(self._place, name).bytes()).decode()

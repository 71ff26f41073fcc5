"""What a chaos session's tools, model and operator logged. Only `RunEnding` comes from the engine."""

import json
import re
from dataclasses import dataclass, field

import obstore

RECEIPT = re.compile(r"#[0-9a-f]{12}")
ROUNDS = 2
SIDE_EFFECTS = ("pay", "note", "book", "unbook")
FAILURES = (
    *(f"{how} {when}" for how in ("timeout", "crash", "freeze") for when in ("before", "after")),
    "dropped connection after",
    "gateway timeout after",
)
"""The ways in which a side effect gives no answer while its worker lives, before or after it has taken effect."""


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

    @property
    def run(self):
        return self.ref.partition("/")[0]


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
class RunEnding:
    """How a run ended, according to its record."""

    status: str
    output: str | None
    repeated_calls: int
    outcomes: dict[str, str | None]
    executions: int


@dataclass
class SessionLog:
    amounts: dict[str, int] = field(default_factory=dict)
    """The input of each run of the `rounds` chain that was started."""
    orders: list[str] = field(default_factory=list)
    """The id of each run of the `order` chain that was started."""
    failures: dict[str, str] = field(default_factory=dict)
    """The injected failures, by the receipt of the call that had each."""
    starts: list[LoggedCall] = field(default_factory=list)
    effects: list[LoggedCall] = field(default_factory=list)
    answers: list[SentAnswer] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    stored: set[str] = field(default_factory=set)
    """The receipts that the store's results held after any kill, or at the end."""
    endings: dict[str, RunEnding] = field(default_factory=dict)


def read_calls(log):
    return [LoggedCall(**json.loads(line)) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


class FolderResults:
    """Reads results from the store's files, with none of the engine's code."""

    def __init__(self, place):
        self._place = place
        self._seen = set()

    def new_receipts(self):
        found = set()
        for name, version in self._versions():
            if "." in name or (name, version) in self._seen:
                continue
            self._seen.add((name, version))
            text = self._text(name).partition("\n")[2]
            if digest := json.loads(text).get("message"):
                text = self._text(f"values/{digest[:2]}/{digest}")
            found.update(RECEIPT.findall(text)[:1])
        return found

    def _versions(self):
        results = (path for path in self._place.glob("calls/*/*") if not path.suffix)
        return [(str(path.relative_to(self._place)), path.stat().st_mtime_ns) for path in results]

    def _text(self, name):
        return (self._place / name).read_text()


class BucketResults(FolderResults):
    def _versions(self):
        return [(each["path"], each["e_tag"]) for each in obstore.list(self._place, "calls").collect()]

    def _text(self, name):
        return bytes(obstore.get(self._place, name).bytes()).decode()

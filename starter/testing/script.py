"""One test's script as it is played: which entry answers which call, and what the run has asked for."""

import asyncio
import json
import re
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from ...compiler.findings import quoted
from ...compiler.matching import Difference, shown
from ...compiler.source.positions import DataPath
from ...compiler.suites import entries_of, place_name
from ...schemas.formats.chain_test import Case, ScriptedReply, ScriptEntry

E = TypeVar("E", bound=ScriptEntry)

_ITEM = re.compile(r"\.([0-9]+)-[0-9a-f]+(?=\.|$)")


class Script:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.runs: dict[str, None] = {}
        """The ids of the run and of its children, in the order in which they began."""
        self.requests: list[dict[str, Any]] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.asks: list[dict[str, Any]] = []
        self.fault: Difference | None = None
        """Why the run could not be played to its end."""
        self.stopped = asyncio.Event()
        self._left = {path: entry.times for path, entry in entries_of(case)}

    @property
    def unused(self) -> list[Difference]:
        entries = dict(entries_of(self.case))
        return [
            (path, "was not used" if left == times else f"was used {times - left} of {times} times")
            for path, left in self._left.items()
            for times in [entries[path].times]
            if left
        ]

    def stop(self, path: DataPath, why: str) -> None:
        """A chain's `on_failure` could hide a call that nobody scripted, so such a call ends the test instead."""
        self.fault = self.fault or (path, why)
        self.stopped.set()

    def take(
        self, path: DataPath, entries: Sequence[E], cue: "ScriptContext", what: str, text: str
    ) -> tuple[DataPath, E] | None:
        """The first entry that fits and is not used up, with its place. If there is none, the test is stopped."""
        passed_over = ""
        for index, entry in enumerate(entries):
            if self._left[place := (*path, index)]:
                if (misfit := _misfit(entry, cue, text)) is None:
                    self._left[place] -= 1
                    return place, entry
                passed_over = passed_over or f"; {place_name(place)} is for {misfit}"
        self.stop(path, f"no entry is left for {what} {cue.place}{passed_over}. It was about {shown(text[-200:])}")
        return None


@dataclass
class ScriptContext:
    """Where in a test's run an activity works."""

    script: Script
    run_id: str
    chain: str = ""
    task: str = ""
    model: str = ""
    input_type: str = ""
    refusal: ScriptedReply | None = None
    """The error that the further candidates of this activity's model request get too."""

    @property
    def item(self) -> str:
        return item_of(self.run_id)

    @property
    def place(self) -> str:
        callee = f" of {quoted(self.chain)}" if "." in self.run_id else ""
        return f"in task {quoted(self.task)}{callee}" + (f", item {self.item}" if self.item else "")


CONTEXT: ContextVar[ScriptContext] = ContextVar("cue")


def item_of(run_id: str) -> str:
    """The index of a callee's item in each `map` above it, which its id tells."""
    return "/".join(_ITEM.findall(run_id))


def as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _misfit(entry: ScriptEntry, cue: ScriptContext, text: str) -> str | None:
    wanted = {"task": entry.task, "chain": entry.chain, "item": "" if entry.item is None else str(entry.item)}
    for name, value in (wanted | {"model": entry.model if isinstance(entry, ScriptedReply) else ""}).items():
        if value and value != getattr(cue, name):
            return f"the {name} {quoted(value)}"
    return None if entry.when in text else f"one that contains {quoted(entry.when)}"

"""The state of one running test: which entries of its script are left, and which calls the run has made."""

import asyncio
import json
import re
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from ...compiler.findings import quoted
from ...compiler.matching import Difference, format_value
from ...compiler.source.positions import DataPath
from ...compiler.suites import entries_of, place_name
from ...schemas.formats.chain_test import Case, ScriptedReply, ScriptEntry

E = TypeVar("E", bound=ScriptEntry)

_ITEM = re.compile(r"\.([0-9]+)-[0-9a-f]+(?=\.|$)")


class Script:
    """Hands out a test case's entries, and logs the calls that the run makes."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.run_ids: dict[str, None] = {}
        """The ids of the run and of its children, in the order in which they started."""
        self.requests: list[dict[str, Any]] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.asks: list[dict[str, Any]] = []
        self.error: Difference | None = None
        """Why the test was stopped before its run ended."""
        self.stopped = asyncio.Event()
        self._left = {path: entry.times for path, entry in entries_of(case)}

    @property
    def unused(self) -> list[Difference]:
        """A difference for each entry that was not used up."""
        return [
            (path, "was not used" if left == entry.times else f"was used {entry.times - left} of {entry.times} times")
            for path, entry in entries_of(self.case)
            if (left := self._left[path])
        ]

    def stop(self, path: DataPath, why: str) -> None:
        """End the test. Only failing the call would let the chain's `on_failure` hide the problem."""
        self.error = self.error or (path, why)
        self.stopped.set()

    def next_entry(
        self, path: DataPath, entries: Sequence[E], context: "ScriptContext", what: str, text: str
    ) -> tuple[DataPath, E] | None:
        """Use up and return the first entry that matches the call, with its path. If there is none, stop the test."""
        hint = ""
        for index, entry in enumerate(entries):
            if self._left[entry_path := (*path, index)]:
                if (restriction := _unmet_restriction(entry, context, text)) is None:
                    self._left[entry_path] -= 1
                    return entry_path, entry
                hint = hint or f"; {place_name(entry_path)} is for {restriction}"
        self.stop(
            path, f"no entry is left for {what} {context.location}{hint}. It was about {format_value(text[-200:])}"
        )
        return None


@dataclass
class ScriptContext:
    """The test, run and task that the current activity works for."""

    script: Script
    run_id: str
    chain: str = ""
    task: str = ""
    model: str = ""
    input_type: str = ""
    shared_error: ScriptedReply | None = None
    """An error entry that also answers the remaining candidate models of this activity's request."""

    @property
    def item(self) -> str:
        return map_item(self.run_id)

    @property
    def location(self) -> str:
        """The task, child workflow and item, as words for a message."""
        child = f" of {quoted(self.chain)}" if "." in self.run_id else ""
        return f"in task {quoted(self.task)}{child}" + (f", item {self.item}" if self.item else "")


CONTEXT: ContextVar[ScriptContext] = ContextVar("script_context")


def map_item(run_id: str) -> str:
    """Return a child workflow's index in each `map` above it, such as "2/0". Its id has them."""
    return "/".join(_ITEM.findall(run_id))


def as_text(data: Any) -> str:
    """Return text as it is, and other data as JSON."""
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _unmet_restriction(entry: ScriptEntry, context: ScriptContext, text: str) -> str | None:
    """Return the kind of call that the entry is restricted to, unless this call is one."""
    wanted = {"task": entry.task, "chain": entry.chain, "item": "" if entry.item is None else str(entry.item)}
    for name, value in (wanted | {"model": entry.model if isinstance(entry, ScriptedReply) else ""}).items():
        if value and value != getattr(context, name):
            return f"the {name} {quoted(value)}"
    return None if entry.when in text else f"one that contains {quoted(entry.when)}"

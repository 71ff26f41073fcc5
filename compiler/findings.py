"""Collects findings, places them in their document, and suggests fixes for typos."""

import difflib
import json
import unicodedata
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeVar

from ..schemas.errors import Finding, InvalidChainError
from ..schemas.plan import Plan
from .source.document import Document
from .source.positions import DataPath, SourcePosition

MOST_FINDINGS = 1_000
_MOST_SUGGESTIONS = 100
_SHOWN_CHARS = 60

T = TypeVar("T")


@dataclass(frozen=True)
class Compiled:
    """The result of compiling a chain or a kerf workflow."""

    plan: Plan | None
    """`None` if any finding is an error."""
    findings: tuple[Finding, ...]

    def require(self) -> Plan:
        """Return the plan, or raise `InvalidChainError` with all findings, since a warning often explains an error."""
        if self.plan is None:
            raise InvalidChainError(self.findings)
        return self.plan


class TooManyFindingsError(Exception):
    """There are so many errors that looking for more would only delay the answer."""


class Findings:
    """The errors and warnings found in one document."""

    def __init__(self, document: Document, *, strict: bool) -> None:
        self.document = document
        self._strict = strict
        self._findings: dict[Finding, None] = {}
        self._counts = {"error": 0, "warning": 0}
        self._suggestions = 0
        self.has_own_errors = False
        """Whether there is an error outside the parts that are compiled by themselves."""
        self.moved: dict[DataPath, DataPath] = {}
        """Where the author wrote each part of a full task that a short one was expanded to."""

    def written(self, path: DataPath) -> DataPath:
        """Return the path of what the author wrote for this part of a chain."""
        for length in range(len(path), 0, -1):
            if (found := self.moved.get(path[:length])) is not None:
                return (*found, *path[length:])
        return path

    def of_part(self, part: Document) -> "Findings":
        """Return a view of these findings for a part of the document that is compiled by itself."""
        view = copy(self)
        view.document, view.moved, view.has_own_errors = part, {}, False
        return view

    @property
    def has_errors(self) -> bool:
        """Whether there is an error. Warnings do not count even under `strict`, so that later checks still run."""
        return self._counts["error"] > 0

    @property
    def all(self) -> tuple[Finding, ...]:
        """The errors and then the warnings, each in the order of the file."""
        found = sorted(self._findings, key=lambda one: (one.severity, one.line or 0, one.column or 0))
        return tuple(one.replace(severity="error") if self._strict else one for one in found)

    def if_valid(self, result: T) -> T | None:
        """Return the result, or `None` if any finding is an error. Under `strict`, a warning is one too."""
        return None if self.has_errors or (self._strict and self._findings) else result

    def error(self, kind: str, place: DataPath | SourcePosition, message: str, task: str | None = None) -> None:
        if self._counts["error"] == MOST_FINDINGS:
            self._add("error", "too_large", None, f"stopped after {MOST_FINDINGS:,} errors; fix them first", None)
            raise TooManyFindingsError
        self.has_own_errors = True
        self._add("error", kind, self._locate(place, key=False), message, task)

    def warn(self, kind: str, place: DataPath | SourcePosition, message: str, task: str | None = None) -> None:
        """Add a warning. It is about a whole field, so it points at the key."""
        if self._counts["warning"] < MOST_FINDINGS:
            self._add("warning", kind, self._locate(place, key=True), message, task)

    def _locate(self, place: DataPath | SourcePosition, *, key: bool) -> SourcePosition | None:
        return place if isinstance(place, SourcePosition) else self.document.locate(self.written(place), key=key)

    def suggest(self, word: str, choices: Iterable[str], otherwise: str) -> str:
        """Return a question that offers the nearest choice, or `otherwise` if none is near."""
        found = self.nearest(word, choices)
        return otherwise if found is None else f"did you mean {quoted(found)}?"

    def nearest(self, word: str, choices: Iterable[str]) -> str | None:
        self._suggestions += 1
        if self._suggestions > _MOST_SUGGESTIONS:
            return None
        word = _folded(word)
        folded = {_folded(choice): choice for choice in choices}
        # difflib is slow on a thousand ids, so it sees only those with the most pairs of letters in common.
        pairs = _letter_pairs(word)
        likely = sorted(folded, key=lambda choice: len(pairs ^ _letter_pairs(choice)))[:10]
        found = difflib.get_close_matches(word, likely, n=1, cutoff=0.65)
        return folded[found[0]] if found else None

    def _add(
        self,
        severity: Literal["error", "warning"],
        kind: str,
        at: SourcePosition | None,
        message: str,
        task: str | None,
    ) -> None:
        line, column = at or (None, None)
        file = self.document.name
        message = printable(message)
        finding = Finding(severity=severity, kind=kind, message=message, file=file, line=line, column=column, task=task)
        self._findings[finding] = None
        self._counts[severity] += 1


def quoted(text: str, length: int = _SHOWN_CHARS) -> str:
    """Return an author's text, shortened and in quotes."""
    return json.dumps(shortened(text, length), ensure_ascii=False)


def shortened(text: str, length: int = _SHOWN_CHARS) -> str:
    return text if len(text) <= length else text[:length] + "…"


def format_path(path: DataPath) -> str:
    """Return a path as an author would write it, such as `expect.path[2]`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{shortened(step)}" for step in path).removeprefix(".")


def printable(text: str) -> str:
    """Escape invisible characters, which may be the mistake and which a terminal could interpret."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def listed(words: Iterable[str]) -> str:
    """Return the words as `a, b or c`."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word[:200]).strip().casefold()


@lru_cache(maxsize=4096)
def _letter_pairs(word: str) -> frozenset[tuple[str, str]]:
    return frozenset(zip(f" {word}", f"{word} ", strict=True))

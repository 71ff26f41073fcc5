"""Keeping the server's folders out of the errors that callers see, those inside a run's record included."""

import re
import sys
from pathlib import Path
from typing import Any

from ...runtime.project import Project
from ...runtime.settings import Settings
from ...schemas.evidence import ChainOutcome, Evidence
from ...schemas.record import Ask, RunRecord


class Redactor:
    """A path in the project becomes relative, and any other loses its start."""

    def __init__(self, project: Project, settings: Settings) -> None:
        store = [project.root / settings.store.expanduser()] if isinstance(settings.store, Path) else []
        others = (*store, Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix), Path("~").expanduser())
        self._root = str(project.root)
        folders = sorted({self._root, *map(str, others)} - {"/"}, key=len, reverse=True)
        self._folders = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, folders))})(/|(?![\w-]|\.\w))")
        # A worker or a tool may name any folder. Its first part tells such a path from a URL's or a JSON pointer.
        tops = "|".join(re.escape(path.name) for path in Path("/").iterdir())
        self._others = re.compile(rf"(?<![\w.…/-])/(?:{tops})/(?:[^\s/'\"]+/)*")

    def __call__(self, text: str) -> str:
        return self._others.sub("…/", self._folders.sub(self._replace, text))

    def _replace(self, match: re.Match[str]) -> str:
        if match[1] != self._root:
            return f"…{match[2]}"
        return "" if match[2] else "the project"

    def record(self, record: RunRecord) -> RunRecord:
        changes = {
            "error": record.error and self(record.error),
            "notice": record.notice and self(record.notice),
            "warnings": tuple(map(self, record.warnings)),
            "steps": tuple(
                step.model_copy(update={"error": self(step.error)}) if step.error else step for step in record.steps
            ),
            "approvals": tuple(map(self.ask, record.approvals)),
            "envelope": record.envelope and self._envelope(record.envelope),
        }
        return record.model_copy(update=changes)

    def ask(self, ask: Ask) -> Ask:
        # What a person approves is shown exactly. The other kinds quote an error.
        exact = ask.kind in ("approval", "question")
        return ask if exact else ask.model_copy(update={"question": self(ask.question)})

    def evidence(self, evidence: Evidence) -> Evidence:
        changes = {
            "envelope": self._envelope(evidence.envelope),
            "timeline": tuple(each.model_copy(update={"reason": self(each.reason)}) for each in evidence.timeline),
            "approvals": tuple(map(self.ask, evidence.approvals)),
            "chains": tuple(map(self._chain, evidence.chains)),
        }
        return evidence.model_copy(update=changes)

    def _chain(self, chain: ChainOutcome) -> ChainOutcome:
        changes = {"error": chain.error and self(chain.error), "approvals": tuple(map(self.ask, chain.approvals))}
        return chain.model_copy(update=changes)

    def _envelope(self, envelope: dict[str, Any]) -> dict[str, Any]:
        return {**envelope, "reason": self(envelope["reason"])}

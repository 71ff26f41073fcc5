"""Removing the server's paths from the errors that callers see, including those inside a run's record."""

import re
import sys
from pathlib import Path
from typing import Any

from ...runtime.project import Project
from ...runtime.settings import Settings
from ...schemas.evidence import ChainOutcome, Evidence
from ...schemas.record import Ask, RunRecord


class Redactor:
    """Makes paths in the project relative, and replaces the leading folders of any other path with an ellipsis."""

    def __init__(self, project: Project, settings: Settings) -> None:
        store = [project.root / settings.store.expanduser()] if isinstance(settings.store, Path) else []
        others = (*store, Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix), Path("~").expanduser())
        self._root = str(project.root)
        folders = sorted({self._root, *map(str, others)} - {"/"}, key=len, reverse=True)
        self._folders = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, folders))})(/|(?![\w-]|\.\w))")
        # A worker or tool may name any folder. A real top-level folder tells a path from a URL or a JSON pointer.
        tops = "|".join(re.escape(path.name) for path in Path("/").iterdir())
        self._others = re.compile(rf"(?<![\w.…/-])/(?:{tops})/(?:[^\s/'\"]+/)*")

    def __call__(self, text: str) -> str:
        return self._others.sub("…/", self._folders.sub(self._replace, text))

    def _replace(self, match: re.Match[str]) -> str:
        if match[1] != self._root:
            return f"…{match[2]}"
        return "" if match[2] else "the project"

    def record(self, record: RunRecord) -> RunRecord:
        return record.replace(
            error=record.error and self(record.error),
            notice=record.notice and self(record.notice),
            warnings=tuple(map(self, record.warnings)),
            steps=tuple(step.replace(error=self(step.error)) if step.error else step for step in record.steps),
            approvals=tuple(map(self.ask, record.approvals)),
            envelope=record.envelope and self._envelope(record.envelope),
        )

    def ask(self, ask: Ask) -> Ask:
        # A person must see exactly what they approve or answer. The other kinds of ask quote an error.
        return ask if ask.kind in ("approval", "question") else ask.replace(question=self(ask.question))

    def evidence(self, evidence: Evidence) -> Evidence:
        return evidence.replace(
            envelope=self._envelope(evidence.envelope),
            timeline=tuple(each.replace(reason=self(each.reason)) for each in evidence.timeline),
            approvals=tuple(map(self.ask, evidence.approvals)),
            chains=tuple(map(self._chain, evidence.chains)),
        )

    def _chain(self, chain: ChainOutcome) -> ChainOutcome:
        return chain.replace(error=chain.error and self(chain.error), approvals=tuple(map(self.ask, chain.approvals)))

    def _envelope(self, envelope: dict[str, Any]) -> dict[str, Any]:
        return {**envelope, "reason": self(envelope["reason"])}

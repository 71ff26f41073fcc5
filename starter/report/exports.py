"""Reads evidence back from the JSON or the page that `chainwright report` wrote."""

import json
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...compiler.findings import printable, shortened
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.errors import RefusedError
from ...schemas.evidence import Evidence
from ...schemas.record import Status
from ...schemas.text import decode_text

_MAX_BYTES = 256 * limits.MIB


class Envelope(Frozen):
    """The fields of an envelope that the page and the check rely on."""

    task_id: str
    trace_id: str
    originator: str
    network_scope: str
    created_at: str
    objective: str
    domain: str
    task_type: str
    status: Status
    reason: str
    inputs: dict[str, Any]
    constraints: dict[str, Any]
    resource_budget: dict[str, Any]
    execution_policy: dict[str, Any]
    evidence_requirements: dict[str, Any]
    approval_requirements: tuple[str, ...]
    result_references: tuple[str, ...]
    notes: tuple[str, ...] | None = None
    warnings: tuple[str, ...] = ()


class ParsedPage(HTMLParser):
    """The words and images that a report shows, and the JSON embedded in it."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.words: list[str] = []
        self.images: list[str | None] = []
        self.drawn_by: str | None = None
        self.data = ""
        self._inside = ""
        self.feed(html)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._inside, attributes = tag, dict(attrs)
        if tag == "img":
            self.images.append(attributes.get("src"))
        elif attributes.get("name") == "generator":
            self.drawn_by = attributes.get("content")
        elif tag == "script" and attributes.get("id") == "evidence":
            self._inside = "evidence"

    def handle_endtag(self, tag: str) -> None:
        self._inside = ""

    def handle_data(self, data: str) -> None:
        if self._inside == "evidence":
            self.data += data
        elif self._inside != "style":
            self.words += data.split()


@dataclass(frozen=True)
class Export:
    """Exported evidence, with its page unless it was exported as JSON."""

    evidence: Evidence
    page: ParsedPage | None = None


def read_export(path: Path) -> Export:
    """Read an exported file. Raises `RefusedError` if it is not evidence."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise RefusedError(f"cannot read {path}: {getattr(error, 'strerror', error)}; check the path") from None
    prefix = ""
    try:
        if len(raw) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES // limits.MIB} MB")
        text = decode_text(raw)
        page = ParsedPage(text) if text.lstrip().startswith("<") else None
        if page and not page.data:
            raise ValueError("the page has no data in it")
        evidence = Evidence.model_validate_json(page.data if page else text, strict=True)
        prefix = "envelope."
        for task in evidence.tasks:
            Envelope.model_validate(task.envelope)
        if any(task.others for task in evidence.others):
            raise ValueError("one of its `others` has others of its own")
        json.dumps(evidence.model_dump(), allow_nan=False, default=str)
        return Export(evidence, page)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{prefix}{shortened('.'.join(map(str, first['loc'])), 100)}: {first['msg']}".removeprefix(": ")
    except ValueError as error:
        problem = str(error)
    advice = "give a file written by `chainwright report ID` or `chainwright report ID --json`"
    raise RefusedError(printable(f"{path} is not an evidence file ({problem}); {advice}"))

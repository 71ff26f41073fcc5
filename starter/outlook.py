"""What a retry will come to, down through the callees that it takes up again."""

from dataclasses import dataclass, field

from ..runtime.map_state import MapStates
from ..runtime.values import Values
from ..schemas.contracts import ResumePoint


@dataclass
class Outlook:
    stuck: list[str] = field(default_factory=list)
    """The ids of the callees that would fail in the same way."""
    has_hope: bool = False
    """Something will be tried that can end otherwise."""


async def outlook_of(values: Values, resume: str) -> Outlook:
    outlook, waiting = Outlook(), [resume]
    while waiting:
        resumption = await values.load_record(ResumePoint, waiting.pop())
        attempt = resumption.position.attempt
        items = (await MapStates(values).take(attempt.ledger)).items.values() if attempt.ledger else ()
        due = [item for item in items if item.state != "done" and not item.failed_in(attempt.number)]
        outlook.stuck += [item.run for item in due if item.prospect == "none"]
        waiting += [item.resume for item in due if item.resume]
        outlook.has_hope |= not due or any(
            item.state != "failed" or (item.resume is None and item.prospect != "none") for item in due
        )
    return outlook

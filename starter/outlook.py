"""What a retry will come to, down through the callees that it takes up again."""

from collections import Counter
from dataclasses import dataclass, field

from ..runtime.journal import Journal
from ..runtime.ledgers import Ledgers
from ..runtime.values import Values
from ..schemas.contracts import Resumption
from ..schemas.pin import Pin
from .side_effects import counted


@dataclass
class Outlook:
    repeated: Counter[str] = field(default_factory=Counter)
    """The side effects that it goes back over."""
    stuck: list[str] = field(default_factory=list)
    """The ids of the callees that would fail in the same way."""
    has_hope: bool = False
    """Something will be tried that can end otherwise."""


async def outlook_of(values: Values, resume: str) -> Outlook:
    outlook, waiting = Outlook(), [resume]
    while waiting:
        resumption = await values.load_record(Resumption, waiting.pop())
        attempt = resumption.position.attempt
        if resumption.rewind is not None:
            course = [entry for _, entry in await Journal(values).course(attempt.journal, inherited=False)]
            first = next(index for index, entry in enumerate(course) if entry.parent == resumption.rewind)
            # A `call` or a `map` that it goes back to keeps what it had finished.
            redone = course[first + 1 :] if attempt.ledger else course[first:]
            outlook.repeated += await counted(values, await values.load_record(Pin, attempt.run.pin), redone)
        items = (await Ledgers(values).take(attempt.ledger)).items.values() if attempt.ledger else ()
        due = [item for item in items if item.state != "done" and not item.failed_in(attempt.number)]
        outlook.stuck += [item.run for item in due if item.prospect == "none"]
        waiting += [item.resume for item in due if item.resume]
        outlook.has_hope |= not due or any(
            item.state != "failed" or (item.resume is None and item.prospect != "none") for item in due
        )
    return outlook

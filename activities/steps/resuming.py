"""The start of a retry: the position at which a run goes on, under its new budget."""

from datetime import UTC, datetime

from ...compiler.pinning import PinError
from ...schemas.budget import Budget, overlaid
from ...schemas.contracts import Begun, Failure, Position, Resumption
from ...schemas.journal import Entry
from .errors import FatalError
from .flow import enter
from .pricing import require_prices
from .scene import Scene, Services


async def resume(services: Services, digest: str, budget: Budget) -> Begun:
    resumption = await services.values.load_record(Resumption, digest)
    position = resumption.position
    rules = position.rules.model_copy(update={"budget": overlaid(position.rules.budget, budget)})
    try:
        if budget.cost is not None:
            pinned = await services.pinned(position.attempt.run)
            require_prices(services.backends, pinned.plan, pinned.pin.choices)
        if resumption.rewind is not None:
            position = await _rewound(services, position, resumption.rewind)
    except PinError as error:
        return Begun(failure=Failure(kind="setup", task=error.task, message=str(error)))
    except FatalError as error:
        return Begun(failure=error.failure)
    return Begun(position=position.model_copy(update={"rules": rules}))


async def _rewound(services: Services, position: Position, entry: str) -> Position:
    attempt = position.attempt
    pinned = await services.pinned(attempt.run)
    head, state = await services.journal.append(
        Entry(parent=attempt.journal, rewind=entry, next=attempt.task, at=datetime.now(UTC))
    )
    entrance = await enter(Scene(services, attempt.run, pinned, pinned.tasks[attempt.task], state), state.incoming)
    attempt = attempt.model_copy(update={"journal": head, "input": entrance.input})
    return position.model_copy(update={"task": entrance.task, "attempt": attempt})

"""The start of a retry: the position at which a run goes on, under its new budget."""

from datetime import UTC, datetime

from ...compiler.pinning import PinError, choose_models
from ...schemas.budget import Budget, overlaid
from ...schemas.contracts import Begun, Failure, Position, Resumption, RunRef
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
            await _require_all_prices(services, position.attempt.run)
        if resumption.rewind is not None:
            position = await _rewound(services, position, resumption.rewind)
    except PinError as error:
        return Begun(failure=Failure(kind="setup", task=error.task, message=str(error)))
    except FatalError as error:
        return Begun(failure=error.failure)
    return Begun(position=position.model_copy(update={"rules": rules, "reported": position.usage}))


async def _require_all_prices(services: Services, run: RunRef) -> None:
    pinned = await services.pinned(run)
    require_prices(services.backends, pinned.plan, pinned.pin.choices)
    for name, callee in pinned.plan.callees.items():
        library = await services.library(pinned.pin.library or "")
        try:
            choices = choose_models(callee, pinned.pin, run.started, library.model, lambda _: None)
        except PinError:
            # Its models depend on the vars that it is called with, and it checks them itself.
            continue
        try:
            require_prices(services.backends, callee, choices)
        except PinError as error:
            caller = next(task.id for task in pinned.plan.tasks if task.callee)
            raise PinError(caller, f'the workflow "{name}" cannot run: {error}') from None


async def _rewound(services: Services, position: Position, entry: str) -> Position:
    attempt = position.attempt
    pinned = await services.pinned(attempt.run)
    head, state = await services.journal.append(
        Entry(parent=attempt.journal, rewind=entry, next=attempt.task, at=datetime.now(UTC))
    )
    entrance = await enter(Scene(services, attempt.run, pinned, pinned.tasks[attempt.task], state), state.incoming)
    attempt = attempt.model_copy(update={"journal": head, "input": entrance.input, "warnings": entrance.warnings})
    return position.model_copy(update={"task": entrance.task, "attempt": attempt})

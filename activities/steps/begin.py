"""The start of a run: pinning everything that it depends on, and preparing its first task."""

from datetime import UTC, datetime

from ...compiler import macros
from ...compiler.pinning import PinError, choose_models, providers_used, with_model_vars
from ...runtime.settings import Settings
from ...schemas import limits
from ...schemas.contracts import Beginning, Begun, Failure, Position, Rules, RunRef
from ...schemas.journal import Entry
from ...schemas.pin import Launch, Pin
from ...schemas.plan import Plan
from ...schemas.text import clip
from .errors import FatalError
from .flow import enter
from .scene import Pinned, Scene, Services


async def begin(services: Services, settings: Settings, beginning: Beginning) -> Begun:
    values = services.values
    launch = await values.load_record(Launch, beginning.request.launch)
    plan = await values.load_record(Plan, launch.plan)
    listing = await services.toolbox.list(providers_used(plan, services.toolbox.providers()))
    warnings = tuple(
        clip(f'the tools of "{provider}" are left out: {why}', limits.ERROR_CHARS)
        for provider, why in listing.unavailable.items()
    )
    head, state = await services.journal.append(Entry(output=launch.input, warnings=warnings, at=datetime.now(UTC)))

    default_model = launch.model or settings.model
    system, arch = macros.host()
    pin = Pin(
        plan=launch.plan,
        vars=with_model_vars(launch.vars, default_model),
        tools=listing.tools,
        os=system,
        arch=arch,
        call_timeout=settings.call_timeout_seconds,
    )
    try:
        choices = choose_models(plan, pin, beginning.started, default_model, services.backends.problem)
        needs = {name: services.backends.variables(name) for choice in choices.values() for name in choice.providers}
        pin = pin.model_copy(update={"choices": choices, "needs": needs})
        run = RunRef(
            key=beginning.key, store=values.store.id, pin=await values.save_record(pin), started=beginning.started
        )
        entrance = await enter(Scene(services, run, Pinned(pin, plan), plan.tasks[0], state), launch.input)
    except PinError as error:
        message = clip(str(error), limits.ERROR_CHARS)
        return Begun(journal=head, failure=Failure(kind="setup", task=error.task, message=message))
    except FatalError as error:
        return Begun(journal=head, failure=error.failure)

    rules = Rules(
        max_steps=launch.max_steps or settings.max_steps,
        call_timeout=settings.call_timeout_seconds,
        history_events=settings.history_events,
    )
    return Begun(position=Position(run=run, rules=rules, journal=head, at=entrance))

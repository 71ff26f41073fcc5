"""`sleep` is a durable timer. It runs twice: to work out when it ends, and once the workflow's timer has fired."""

from datetime import UTC, datetime, timedelta

from pydantic import ConfigDict, Field

from ...compiler.durations import parse_delay
from ...compiler.findings import quoted
from ...compiler.templates import TemplateError
from ...compiler.verbs import Expansion, Verb
from ...schemas import limits
from ...schemas.base import Section
from ...schemas.contracts import WaitUntil
from ...schemas.events import WaitState
from ...schemas.formats.short_task import TakesInput
from ...schemas.text import utc_time
from ..context import Done, StepContext
from ..errors import AttemptError, FatalError
from .base import Handler


class Until(Section):
    """The time at which a sleep ends."""

    model_config = ConfigDict(extra="forbid")
    required = ("until",)

    until: str = Field("", description='A time with its zone, such as "2030-01-31T09:00:00+01:00". A template.')


class SleepTask(TakesInput):
    """Waits for a time, with no process held."""

    sleep: Until | str = Field(
        "", description='Waits this long, such as "90s" or "1d12h", or `{until: TIME}`. It passes its input on.'
    )


async def sleep(ctx: StepContext) -> Done | WaitUntil:
    if wait := ctx.step.wait:
        return Done(ctx.step.input, "slept") if wait.is_due else WaitUntil(wait)
    ((field, template),) = (ctx.task.config or {}).items()
    now = datetime.now(UTC)
    try:
        until = _end(field, await ctx.render_data_text(template), now)
    except TemplateError as error:
        raise FatalError(ctx.task.id, f"{field}: {error}") from None
    except ValueError as error:
        raise AttemptError(f"{field}: {error}", final=True) from None
    if until > now:
        return WaitUntil(WaitState(since=now, until=until))
    # A run may come here late because its worker was down, and that must not fail it.
    if field == "until":
        ctx.warn(f'task "{ctx.task.id}" did not sleep, since {utc_time(until)} had passed')
    return Done(ctx.step.input, "slept")


def _end(field: str, text: str, now: datetime) -> datetime:
    """Return when the sleep ends, given its `until` or its duration. Raises `ValueError`."""
    if field != "until":
        return now + parse_delay(text)
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{quoted(text)} is not a time; write one such as 2030-01-31T09:00:00Z") from None
    if moment.tzinfo is None:
        raise ValueError(f"{quoted(text)} has no time zone; write it as in 2030-01-31T09:00:00Z or …T09:00:00+01:00")
    if moment - now > timedelta(days=limits.WAIT_DAYS) or moment.year == 1:
        raise ValueError(f"{quoted(text)} is more than {limits.WAIT_DAYS} days away")
    return moment.astimezone(UTC)


def _expand(task: SleepTask, full: Expansion) -> None:
    path, text = (("sleep",), task.sleep) if isinstance(task.sleep, str) else (("sleep", "until"), task.sleep.until)
    field, now = path[-1], datetime.now(UTC)
    full.fields["config"] = {field: text}
    full.template(path, text)
    try:
        if "{{" not in text and _end(field, text, now) < now:
            full.warn("past_time", path, f"{quoted(text)} has passed, so the task will not sleep; give a later time")
    except ValueError as error:
        full.error("bad_sleep", path, f"{field}: {error}")


SLEEP = Handler(
    name="sleep",
    run=sleep,
    evals=("slept",),
    in_chains=False,
    verb=Verb("sleep", SleepTask, _expand),
    label=lambda task: " ".join(
        f"sleep {'until ' * (key == 'until')}{each}" for key, each in (task.config or {}).items()
    ),
)

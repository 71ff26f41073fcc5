"""`wait` takes one event. It runs again whenever the run is woken, and once more at the deadline."""

from datetime import UTC, datetime
from typing import Any

from pydantic import ConfigDict, Field

from ...compiler.durations import parse_delay
from ...compiler.handlers import UNKNOWN
from ...compiler.templates import TemplateError
from ...compiler.verbs import Expansion, Verb
from ...schemas import limits
from ...schemas.base import Section
from ...schemas.contracts import WaitUntil
from ...schemas.events import WaitState, describe_event
from ...schemas.formats.short_task import CanExpire
from ...schemas.values import Value
from .. import evaluation
from ..context import Done, StepContext
from ..errors import AttemptError, FatalError, StopError
from .base import Handler

NOT_IN_TIME = "did not come in time"
_TEXTS = ("event", "key", "expires")


class WaitSection(Section):
    """The event that a task waits for."""

    # With a misspelt `key` that was ignored, the task would take an event that was meant for another run.
    model_config = ConfigDict(extra="forbid")
    required = ("event",)

    event: str = Field("", description="The name of the event.")
    key: str | None = Field(None, description="A template for the key that the event must have, such as an order's id.")
    expires: str = Field(
        "7d", description='How long to wait, such as "90m" or "14d", or `never`. Seven days by default.'
    )
    schema_: Any = Field(
        None,
        alias="schema",
        description="A JSON Schema, inline or as a file's path. An event whose value does not fit it is refused.",
        json_schema_extra={"type": ["object", "string"]},
    )


class WaitTask(CanExpire):
    """Waits for an event, with no process held."""

    wait: WaitSection | str = Field(
        "", description="Waits for an event, whose value is the output: a name, or a block."
    )


async def wait(ctx: StepContext) -> Done | WaitUntil:
    evaluation.refuse(ctx, "wait for an event")
    config = ctx.config(WaitSection)
    event, state = await ctx.services.events.take(ctx, ctx.step.wait or await _begin(ctx, config), config.schema_)
    if event is not None:
        return Done(await ctx.values.save(Value.of(event.value)), "received")
    if not state.is_due:
        return WaitUntil(state)
    why = f"the {describe_event(state.event or '', state.key)} {NOT_IN_TIME}"
    return Done(ctx.step.input, "expired", unless_routed=StopError(why, "blocked"))


async def _begin(ctx: StepContext, config: WaitSection) -> WaitState:
    texts = {}
    for field, template in _texts(config).items():
        try:
            texts[field] = (await ctx.render_data_text(template)).strip()
        except TemplateError as error:
            raise FatalError(ctx.task.id, f"wait.{field}: {error}") from None
        # Every run that lacks the value would share the key "null", and could take another's event.
        if texts[field] == "null" and await ctx.render_data(template) is None:
            raise AttemptError(f"wait.{field} is null; it must be text or a number", final=True)
        if problem := _problem(field, texts[field]):
            raise AttemptError(problem, final=True)
    now = datetime.now(UTC)
    return WaitState(
        since=now,
        until=None if texts["expires"] == "never" else now + parse_delay(texts["expires"]),
        event=texts["event"],
        key=texts.get("key", ""),
        ancestors=await _ancestors(ctx),
    )


async def _ancestors(ctx: StepContext) -> tuple[str, ...]:
    runs = [ctx.services.activity.workflow_id]
    while ctx.pin.depth and (found := await ctx.services.activity.describe(runs[-1])) and found[1].parent:
        runs.append(found[1].parent)
    return tuple(runs[1:])


def _texts(config: WaitSection) -> dict[str, str]:
    return {field: text for field in _TEXTS if (text := getattr(config, field)) is not None}


def _problem(field: str, text: str) -> str | None:
    """Return what is wrong with the text of one of the `_TEXTS`."""
    if field != "expires":
        fits = 0 < len(text) <= limits.EVENT_NAME_CHARS
        return None if fits else f"wait.{field} must have 1 to {limits.EVENT_NAME_CHARS} characters, not {len(text):,}"
    try:
        if text != "never":
            parse_delay(text)
    except ValueError as error:
        return f'wait.expires: {error}; for no deadline, write "never"'
    return None


def _expand(task: WaitTask, full: Expansion) -> None:
    config = WaitSection.model_validate({"event": task.wait}) if isinstance(task.wait, str) else task.wait
    for field, text in _texts(config).items():
        path = ("wait",) if isinstance(task.wait, str) else ("wait", field)
        full.template(path, text)
        if "{{" not in text and (problem := _problem(field, text.strip())):
            full.error("bad_wait", path, problem)
    if config.expires == "never" and task.on_expired:
        full.warn("no_effect", ("on_expired",), "the wait never expires; remove on_expired, or set expires")
    if task.timeout:
        full.warn("no_effect", ("timeout",), "a timeout does not count waiting; write it as wait.expires")
    schema = full.schema(("wait", "schema"), config.schema_)
    # After an expiry, the task's variable holds its input.
    full.output = None if task.on_expired else schema
    full.fields["config"] = {**_texts(config), "schema": schema}


WAIT = Handler(
    name="wait",
    run=wait,
    output=UNKNOWN,
    evals=("received", "expired"),
    success_eval="received",
    side_effect="a wait for an event",
    in_chains=False,
    verb=Verb("wait", WaitTask, _expand),
    label=lambda task: f"wait for {(task.config or {})['event']}",
)

"""Events, and the state of a run that sleeps or waits for one. `runtime/store/events.py` describes their delivery."""

from datetime import datetime
from typing import Any, Literal

from pydantic import ConfigDict, Field

from . import limits
from .base import Frozen
from .text import utc_time

EVENT_SIGNAL = "event"
WAKE_SIGNAL = "wake"
"""Makes a waiting run look for events in the store. It decides nothing, so one too many does no harm."""


class Event(Frozen):
    """A message for a `wait` task. It is the body of `POST /events`, and the payload of the signal `event`."""

    # With a misspelt `key`, the event would go to a wait that it was not meant for.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    name: str = Field(min_length=1, max_length=limits.EVENT_NAME_CHARS, description="The `event` of the wait.")
    key: str = Field("", max_length=limits.EVENT_NAME_CHARS, description="The `key` of the wait, if it has one.")
    value: Any = Field(None, description="Any JSON. It becomes the output of the wait.")
    id: str = Field("", max_length=limits.EVENT_NAME_CHARS, description="Sending the same id again changes nothing.")


class EventReceipt(Frozen):
    """What became of an event that was sent."""

    state: Literal["taken", "kept", "duplicate", "refused"]
    """In order: a run has it, it is stored for one, its id was seen before, or it had no effect."""
    message: str
    run_id: str | None = None
    """The run whose wait took or refused it."""


class WaitState(Frozen):
    """The progress of a `sleep` or a `wait`. It is part of the input of the task's next step."""

    since: datetime
    until: datetime | None = None
    event: str | None = None
    """The name of the event. A `sleep` has none."""
    key: str = ""
    ancestors: tuple[str, ...] = ()
    """The ids of the run's parent, of that one's parent, and so on. An event that is sent to one of them counts too."""
    examined: int = 0
    """The number of events that the wait has refused, or lost to another."""
    refusals: tuple[str, ...] = ()
    """The reasons for which the last step refused events."""
    woken_at: datetime | None = None
    """Gives each step another input, so that none is answered from the checkpoint of an earlier one."""
    is_due: bool = False
    """The timer for `until` has fired."""


class Wait(Frozen):
    """What a `WAITING` run, or one of its child workflows, is waiting for."""

    run_id: str
    task: str
    event: str | None
    """The name of the event, or null for a `sleep`."""
    key: str
    since: datetime
    until: datetime | None
    """When the sleep ends or the wait expires. Null means never."""


def describe_event(name: str, key: str) -> str:
    return f'event "{name}"' + (f' with the key "{key}"' if key else "")


def describe_wait(wait: Wait | WaitState) -> str:
    """Return a phrase such as `waits for the event "paid" until 2030-01-31 12:00:00 UTC`."""
    what = "sleeps" if wait.event is None else f"waits for the {describe_event(wait.event, wait.key)}"
    return what + (f" until {utc_time(wait.until)}" if wait.until else ", with no deadline")

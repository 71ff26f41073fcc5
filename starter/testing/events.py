"""The `sleep` and `wait` tasks of a run under test: time is skipped, and events come from the script."""

from datetime import timedelta
from functools import partial

from temporalio import activity

from ...activities.events import wake
from ...runtime.inputs import checked_event
from ...runtime.store import Store
from ...runtime.store.events import Topic, to_run
from ...runtime.temporal.client import namespace_id
from ...schemas.errors import RefusedError
from ...schemas.events import WaitState, describe_event
from .fakes import ScriptContext

_LONGER_THAN_ANY_TEST = timedelta(days=1)


class ScriptedEvents:
    """Sends each wait its event through the real mailbox, so that its `schema` is checked as in any run."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._expires: dict[tuple[str, str, int], bool] = {}

    async def answer(self, wait: WaitState, journal: str, context: ScriptContext) -> WaitState:
        """Return the wait, set to end at once if it is a sleep or the script has it expire."""
        # A step runs again if its workflow task is lost, or its run is woken for no reason.
        if (turn := (context.run_id, journal, wait.examined)) not in self._expires:
            if not wait.examined:
                seconds = wait.until and (wait.until - wait.since).total_seconds()
                context.script.waits.append(
                    {"task": context.task, "event": wait.event, "key": wait.key, "seconds": seconds}
                )
            self._expires[turn] = wait.event is None or await self._send_or_expire(wait, context, str(turn))
        return wait.replace(
            until=wait.since if self._expires[turn] else wait.until and wait.since + _LONGER_THAN_ANY_TEST
        )

    async def _send_or_expire(self, wait: WaitState, context: ScriptContext, identity: str) -> bool:
        """Send the script's next event for this wait. Return whether the wait is to expire instead."""
        script, context.event, context.key = context.script, wait.event or "", wait.key
        about = describe_event(context.event, wait.key)
        if not (taken := script.next_entry(("events",), script.case.events, context, "a wait", about)):
            return False
        path, entry = taken
        if entry.expire:
            if wait.until is None:
                script.stop(path, f"the wait {context.location} never expires")
            return True
        client = activity.client()
        topic = Topic(self._store, await namespace_id(client), context.event, wait.key)
        try:
            event = checked_event({"name": context.event, "key": wait.key, "value": entry.value})
            await topic.post(to_run(context.run_id), event, identity, partial(wake, client))
        except RefusedError as error:
            script.stop(path, str(error))
        return False

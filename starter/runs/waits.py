"""What runs are waiting for. A parent is shown as waiting if one of its child workflows is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TypeVar

from ...schemas.events import Wait
from ...schemas.record import RunListing, Status
from ...schemas.summary import RunSummary

_LONG = timedelta(minutes=1)
_MOST_WAITS = 32

Listing = TypeVar("Listing", bound=RunListing)


def waits_of(run_id: str, summary: RunSummary) -> tuple[Wait, ...]:
    """Return the run's own wait, if it has one."""
    if summary.status is not Status.WAITING or (wait := summary.wait) is None:
        return ()
    task = summary.task or ""
    return (Wait(run_id=run_id, task=task, event=wait.event, key=wait.key, since=wait.since, until=wait.until),)


def with_waits(run: Listing, descendants: Sequence[RunListing]) -> Listing:
    """Return an unfinished run with the waits of its child workflows, and the status that follows from them."""
    statuses = {each.status for each in (run, *descendants)}
    status = next((each for each in (Status.WAITING_APPROVAL, Status.WAITING) if each in statuses), run.status)
    waits = [wait for each in (run, *descendants) for wait in each.waits]
    return run.replace(status=status, waits=tuple(waits[:_MOST_WAITS]))


def by_ancestor(children: Sequence[tuple[RunListing, RunSummary]]) -> Mapping[str, Sequence[RunListing]]:
    """Return the child workflows below each run, at any depth."""
    parents, below = {child.id: summary.parent for child, summary in children}, defaultdict(list)
    for child, _ in children:
        ancestor = child.id
        while ancestor := parents.get(ancestor):
            below[ancestor].append(child)
    return below


def waits_long(run: RunListing) -> bool:
    """Return whether a run waits for a person, or may wait for so long that a batch should go on without it."""
    is_long = any(wait.until is None or wait.until - wait.since > _LONG for wait in run.waits)
    return is_long or run.status is Status.WAITING_APPROVAL

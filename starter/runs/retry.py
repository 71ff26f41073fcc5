"""`retry`: going on with a run that has ended, under the same id."""

import logging
import shlex
from dataclasses import dataclass, field

from ...activities.handlers import HANDLERS
from ...activities.resume import ResumeRules, Rewind
from ...runtime.store.map_state import MapStates
from ...runtime.store.values import Values
from ...runtime.temporal.client import summary_of
from ...schemas.budget import Budget, flag_of, format_amount, reached_limit, with_overrides
from ...schemas.contracts import CHAIN_WORKFLOW, MEMO_SUMMARY, ResumePoint, RunRequest, RunSummary
from ...schemas.errors import RefusedError
from ...schemas.record import Status
from .reader import RunReader
from .record import RecordBuilder
from .start import RunStarter

_log = logging.getLogger("chainwright")


async def can_retry(values: Values, summary: RunSummary) -> bool:
    """Whether `retry` would take the run, given enough budget."""
    if (
        summary.simulation
        or summary.parent
        or (resume := await ResumeRules(values, HANDLERS).resume_point(summary)) is None
    ):
        return False
    return _is_interrupted(summary) or (await preview_retry(values, resume)).has_hope


def _is_interrupted(summary: RunSummary) -> bool:
    return summary.status is Status.CANCELLED or bool(summary.failure and summary.failure.limit)


async def retry(lookout: RunReader, launcher: RunStarter, run_id: str, budget: Budget) -> None:
    description = await lookout.describe(run_id)
    summary, values = summary_of(description), lookout.values
    if not summary.status.finished:
        raise RefusedError(f'"{run_id}" has not ended; `chainwright result {shlex.quote(run_id)}` follows it')
    if description.workflow_type != CHAIN_WORKFLOW:
        raise RefusedError(f'"{run_id}" is a simulation task, which cannot be retried; run it again')
    if summary.parent:
        raise RefusedError(f'"{run_id}" is a callee; retry its caller, "{summary.parent}", which takes it up again')
    RecordBuilder.check_store(values, run_id, summary)
    if (resume := await ResumeRules(values, HANDLERS).resume_point(summary)) is None:
        raise RefusedError(_why_not(run_id, summary, await ResumeRules(values, HANDLERS).rewind(summary)))
    _check_raised(summary, budget)
    _tell(run_id, summary, await preview_retry(values, resume))

    waiting = {"status": Status.EXECUTING, "resume": resume, "waiting": (), "refusals": ()}
    cleared = dict.fromkeys(("output", "failure", "position", "child", "progress"))
    memo = {**await description.memo(), MEMO_SUMMARY: summary.model_copy(update=waiting | cleared)}
    request = RunRequest(chain=summary.chain, resume=resume, budget=budget, store=summary.store)
    await launcher.resume(run_id, request, memo)


def _tell(run_id: str, summary: RunSummary, outlook: "RetryPreview") -> None:
    if stuck := outlook.stuck:
        which = f'the callee "{stuck[0]}"' + (f" and {len(stuck) - 1:,} more" if len(stuck) > 1 else "")
        same = f"{which} would fail in the same way, since a retry keeps the chain and its results"
        if not (outlook.has_hope or _is_interrupted(summary)):
            raise RefusedError(f"{same}; {_fork_advice(run_id)}, as it is now")
        _log.warning("%s", same)


def _check_raised(summary: RunSummary, budget: Budget) -> None:
    limit, position = summary.failure and summary.failure.limit, summary.position
    if limit and position and reached_limit(with_overrides(position.rules.budget, budget), position.usage, (limit,)):
        used = format_amount(limit, getattr(position.usage, limit))
        raise RefusedError(f"the run has used {used}, and would stop again at once; give a higher {flag_of(limit)}")


def _fork_advice(run_id: str) -> str:
    return f"`chainwright fork {shlex.quote(run_id)} --from TASK` starts a new run from one of its tasks"


def _why_not(run_id: str, summary: RunSummary, rewind: Rewind | None) -> str:
    if rewind and rewind.obstacle:
        command = f"chainwright fork {shlex.quote(run_id)} --from {shlex.quote(rewind.fork_from or '')}"
        return (
            f'"{run_id}" cannot go back to "{rewind.entry.task}", because it has since called {rewind.obstacle}, which '
            f"a retry could repeat or which may have undone earlier work; `{command}` does the work again in a new run"
        )
    fork = _fork_advice(run_id)
    if summary.status is Status.COMPLETED:
        return f'"{run_id}" completed with no failed item of its own, so there is nothing to retry; {fork}'
    if summary.failure and summary.failure.kind == "setup" and summary.position is None:
        return f'"{run_id}" never began; mend what its error names, and run it again'
    if summary.position is None:
        return f'"{run_id}" ended without a record of where it stood, so it cannot go on; {fork}'
    return f'"{run_id}" would fail in the same way, since a retry keeps its chain and its results; {fork}, as it is now'


@dataclass
class RetryPreview:
    stuck: list[str] = field(default_factory=list)
    """The ids of the callees that would fail in the same way."""
    has_hope: bool = False
    """Something will be tried that can end otherwise."""


async def preview_retry(values: Values, resume: str) -> RetryPreview:
    outlook, waiting = RetryPreview(), [resume]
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

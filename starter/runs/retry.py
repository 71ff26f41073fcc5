"""`retry`: resuming a run that has ended, under the same id. `activities/resume.py` decides where it resumes."""

import logging
import shlex
from dataclasses import dataclass, field

from ...activities.handlers import HANDLERS
from ...activities.resume import ResumeRules, Rewind, repeats_warning
from ...runtime.store.map_state import MapStates
from ...runtime.store.values import Values
from ...runtime.temporal.client import memo_data
from ...schemas.budget import Budget, flag_of, format_amount, reached_limit, with_overrides
from ...schemas.contracts import CHAIN_WORKFLOW
from ...schemas.errors import RefusedError
from ...schemas.record import Status
from ...schemas.run_state import ResumePoint, RunRequest
from ...schemas.summary import MEMO_SUMMARY, RunSummary
from .reader import RunReader
from .record import check_store
from .retry_study import has_concluded, resumed_study
from .start import RunStarter

_log = logging.getLogger("chainwright")


@dataclass
class RetryPreview:
    """What a retry would do, including in the child workflows that it would resume."""

    stuck: list[str] = field(default_factory=list)
    """The ids of the child workflows that would fail in the same way."""
    can_progress: bool = False
    """Whether the retry would try anything that can end differently."""


async def retry(
    reader: RunReader, starter: RunStarter, run_id: str, budget: Budget, max_evaluations: int | None = None
) -> None:
    """Resume an ended run, or raise `RefusedError` with the reason why that cannot help."""
    with reader.connection.translate_errors():
        description = await reader.describe(run_id)
        summary, values = (await reader.snapshot(description)).summary, reader.values
    if not summary.status.finished:
        raise RefusedError(f'"{run_id}" has not ended; `chainwright result {shlex.quote(run_id)}` follows it')
    is_study = summary.simulation is not None and summary.simulation.study is not None
    if description.workflow_type != CHAIN_WORKFLOW and not is_study:
        raise RefusedError(
            f'"{run_id}" is a simulation task, which cannot be retried unless it is a study that began; run it again'
        )
    if summary.parent:
        raise RefusedError(f'"{run_id}" is a child workflow; retry its parent, "{summary.parent}", which resumes it')
    check_store(values, run_id, summary)
    memo = {name: value for name, value in (await description.memo()).items() if memo_data(description, name)}
    if is_study:
        start, resumed = await resumed_study(starter.project, values, summary, budget, max_evaluations)
        await starter.resume(run_id, start, memo | {MEMO_SUMMARY: resumed})
        return
    if max_evaluations is not None:
        raise RefusedError(f'--max-evaluations is for a study, and "{run_id}" is a chain')
    rules = ResumeRules(values, HANDLERS)
    if (resume := await rules.resume_point(summary)) is None:
        raise RefusedError(_why_not(run_id, summary, await rules.rewind(summary)))
    _require_budget(summary, budget)
    _check_children(run_id, summary, await preview_retry(values, resume))
    if (point := await values.load_record(ResumePoint, resume)).repeats:
        _log.warning("%s", repeats_warning(point.position.task.id, point.repeats))

    cleared = dict.fromkeys(("output", "failure", "position", "child", "progress"))
    resumed = summary.replace(status=Status.EXECUTING, resume=resume, waiting=(), refusals=(), **cleared)
    request = RunRequest(chain=summary.chain, resume=resume, budget=budget, store=summary.store)
    await starter.resume(run_id, request, memo | {MEMO_SUMMARY: resumed})


async def can_retry(values: Values, summary: RunSummary) -> bool:
    """Return whether `retry` would accept the run, given enough budget."""
    if summary.parent:
        return False
    if summary.simulation:
        return summary.simulation.study is not None and not has_concluded(summary)
    if (resume := await ResumeRules(values, HANDLERS).resume_point(summary)) is None:
        return False
    return _was_interrupted(summary) or (await preview_retry(values, resume)).can_progress


async def preview_retry(values: Values, resume: str) -> RetryPreview:
    """Walk a stored resume point and those of its unfinished child workflows, and return what a retry would do."""
    preview, pending = RetryPreview(), [resume]
    while pending:
        attempt = (await values.load_record(ResumePoint, pending.pop())).position.attempt
        items = (await MapStates(values).take(attempt.ledger)).items.values() if attempt.ledger else ()
        due = [item for item in items if item.state != "done" and not item.failed_in(attempt.number)]
        preview.stuck += [item.run for item in due if item.prospect == "none"]
        pending += [item.resume for item in due if item.resume]
        preview.can_progress |= not due or any(
            item.state != "failed" or (item.resume is None and item.prospect != "none") for item in due
        )
    return preview


def _was_interrupted(summary: RunSummary) -> bool:
    return summary.status is Status.CANCELLED or bool(summary.failure and summary.failure.limit)


def _require_budget(summary: RunSummary, budget: Budget) -> None:
    """Refuse to resume a run that would at once reach the same limit again."""
    limit, position = summary.failure and summary.failure.limit, summary.position
    if limit and position and reached_limit(with_overrides(position.rules.budget, budget), position.usage, (limit,)):
        used = format_amount(limit, getattr(position.usage, limit))
        raise RefusedError(f"the run has used {used}, and would stop again at once; give a higher {flag_of(limit)}")


def _check_children(run_id: str, summary: RunSummary, preview: RetryPreview) -> None:
    """Warn about child workflows that would fail again, and refuse the retry if nothing else is left to try."""
    if stuck := preview.stuck:
        which = f'the child workflow "{stuck[0]}"' + (f" and {len(stuck) - 1:,} more" if len(stuck) > 1 else "")
        message = f"{which} would fail in the same way, since a retry keeps the chain and its results"
        if not (preview.can_progress or _was_interrupted(summary)):
            raise RefusedError(f"{message}; {_fork_advice(run_id)}, as it is now")
        _log.warning("%s", message)


def _fork_advice(run_id: str) -> str:
    return f"`chainwright fork {shlex.quote(run_id)} --from TASK` starts a new run from one of its tasks"


def _why_not(run_id: str, summary: RunSummary, rewind: Rewind | None) -> str:
    """Return the reason why a run has no resume point, with what to do instead."""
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
        return f'"{run_id}" never started; fix what its error names, and run it again'
    if summary.position is None:
        return f'"{run_id}" ended without a record of where it stood, so it cannot be resumed; {fork}'
    return f'"{run_id}" would fail in the same way, since a retry keeps its chain and its results; {fork}, as it is now'

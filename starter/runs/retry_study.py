"""`retry` of a study: it goes on from the trials that it has, if need be with more evaluations or a higher budget."""

from contextlib import aclosing
from datetime import UTC, datetime

from ...activities.simulation.study_request import check_size
from ...runtime.project import Project
from ...runtime.store.values import Values
from ...schemas import limits
from ...schemas.budget import Budget, flag_of, format_amount, limits_of, reached_limit, with_overrides
from ...schemas.contracts import SimulationStart
from ...schemas.errors import RefusedError
from ...schemas.record import Status, StatusChange
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.summary import RunSummary


def has_concluded(summary: RunSummary) -> bool:
    """Return whether the study ran all the trials that it wanted, so that only more could change its end."""
    if (failure := summary.failure) is None:
        return summary.status is Status.COMPLETED
    return failure.kind in ("unreachable", "verification") or failure.task == "reproduction"


async def resumed_study(
    project: Project, values: Values, summary: RunSummary, budget: Budget, max_evaluations: int | None
) -> tuple[SimulationStart, RunSummary]:
    """Return the input and the summary of the study's next execution, or raise `RefusedError`."""
    progress = summary.simulation
    assert progress is not None
    assert progress.study is not None
    accepted, state = await values.load_record(AcceptedRequest, progress.order), progress.study
    if max_evaluations is not None:
        accepted = _with_evaluations(accepted, max_evaluations, state.trials)
    elif has_concluded(summary):
        raise RefusedError(f"the study ended after {state.trials:,} trials; to go on, give a higher --max-evaluations")
    if limits_of(budget) and accepted.request.proposer is None:
        raise RefusedError("this study has no proposer, so it calls no model and no tool; leave the budget out")
    budget = with_overrides(accepted.proposer.budget, budget)
    if (limit := summary.failure and summary.failure.limit) and reached_limit(budget, state.usage, (limit,)):
        used = format_amount(limit, getattr(state.usage, limit))
        raise RefusedError(
            f"the proposer has used {used}, and would stop again at once; give a higher {flag_of(limit)}"
        )

    await _require_same_adapter(project, accepted)

    order = await values.save_record(accepted.replace(proposer=accepted.proposer.replace(budget=budget)))
    retried = StatusChange(status=Status.EXECUTING, at=datetime.now(UTC), reason="retried")
    progress = progress.replace(
        order=order, timeline=(*progress.timeline, retried), reported=None, study=state.replace(idle_rounds=0)
    )
    resumed = summary.replace(
        status=Status.EXECUTING, task="trials", failure=None, waiting=(), refusals=(), simulation=progress
    )
    return SimulationStart(name=summary.chain, order=order, store=summary.store, resumes=True), resumed


async def _require_same_adapter(project: Project, accepted: AcceptedRequest) -> None:
    """Refuse to resume with an edited adapter. The study would fail at once, and a completed one lose its answer."""
    from ...activities.simulation.registry import AdapterRegistry

    then = accepted.adapter
    assert then is not None
    async with aclosing(AdapterRegistry(project)) as adapters:
        now = await adapters.spec(then.domain)
    if now and (why := then.why_study_cannot_go_on(now)):
        raise RefusedError(why)


def _with_evaluations(accepted: AcceptedRequest, count: int, done: int) -> AcceptedRequest:
    assert accepted.study is not None
    least = max(accepted.study.max_evaluations, done + 1)
    if not least <= count <= limits.TRIALS:
        raise RefusedError(
            f"--max-evaluations counts the {done:,} trials so far, and cannot lower the study's own; "
            f"give at least {least:,}, and at most {limits.TRIALS:,}"
        )
    check_size(study := accepted.study.replace(max_evaluations=count))
    counts = {"max_evaluations": count} | ({"samples": count} if study.kind == "UNCERTAINTY" else {})
    request = accepted.request.replace(constraints=accepted.request.constraints | counts)
    return accepted.replace(study=study, request=request)

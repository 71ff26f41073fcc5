"""The part of `report --check` that is a study's own: its request, its trials, and the answer that they give."""

import asyncio
import random
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from time import monotonic

from pydantic import ValidationError

from ...activities.simulation.adapter import AdapterError, InputError
from ...activities.simulation.names import value_at
from ...activities.simulation.registry import AdapterRegistry
from ...activities.simulation.request import accept_request
from ...activities.simulation_task.trials import compute_trial
from ...activities.study.methods import conclude
from ...runtime.json_data import to_jsonable
from ...schemas.errors import RefusedError
from ...schemas.evidence import Evidence, StudyEvidence
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.record import Status
from ...schemas.simulation import Result
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.stored import Caller
from ...schemas.study import Candidate, Trial, Uncertainty
from .exports import Envelope
from .recompute import CheckOutcome, Recomputation, Tolerance, compare

# Another processor's linear algebra rounds differently, and a fit magnifies that by its condition number.
_CONCLUSION_TOLERANCE = Tolerance(relative=1e-8, absolute=0)
_SUMMARY_CHARS = 700
_PROBLEMS = 5


async def check_study(
    evidence: Evidence, envelope: Envelope, adapters: AdapterRegistry, obstacle: str, seconds: float
) -> list[CheckOutcome]:
    """Return the outcomes of the answer and the trials. `obstacle` says why the adapter cannot be run, if it cannot."""
    study = evidence.study
    assert study is not None
    problems = (*_conclusion_problems(study, evidence.shown), *_status_problems(evidence, study, envelope))
    outcomes = [CheckOutcome("answer", problems, "it follows from the trials")]
    if not study.trials:
        return outcomes
    if obstacle:
        return [*outcomes, CheckOutcome("trials", (obstacle,))]
    if result := evidence.shown:
        found = [] if result.matches_digest else ["its digest is not that of its inputs and outputs"]
        found = found or await Recomputation(adapters, evidence, len(evidence.results), seconds).problems()
        outcomes.append(CheckOutcome(f"trial {result.round}", tuple(found), "reproduced and verified"))
    return [*outcomes, await _check_trials(evidence, study, envelope, adapters, seconds)]


def _conclusion_problems(study: StudyEvidence, result: Result | None) -> list[str]:
    recorded, trials = study.conclusion, study.trials
    if [trial.number for trial in trials] != list(range(1, len(trials) + 1)):
        return ["the trials are not numbered in order from 1"]
    if len(trials) > study.question.max_evaluations:
        return ["it has more trials than its constraints allow"]
    try:
        fresh = conclude(study.question, trials)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return ["the trials do not have the inputs and outputs of this study"]
    output = to_jsonable(fresh.output)
    if result and "best" in output:
        output["best"]["outputs"] = result.outputs
    # Without trials, the summary says why there are none.
    fresh = fresh.replace(output=output, summary=fresh.summary if trials else recorded.summary)
    problems = compare("conclusion", recorded.model_dump(), fresh.model_dump(), _CONCLUSION_TOLERANCE)
    if (result.round if result else None) != fresh.trial:
        problems.append("its result is not that of the trial on which the answer rests")
    elif result and any(value_at(result.inputs, name) != at for name, at in trials[result.round - 1].inputs.items()):
        problems.append(f"its result does not have the inputs of trial {result.round}")
    return problems


def _status_problems(evidence: Evidence, study: StudyEvidence, envelope: Envelope) -> Iterator[str]:
    if len(evidence.results) > 1:
        yield "it has more than one result"
    if envelope.status is not Status.COMPLETED:
        return
    acts = evidence.adapter is not None and evidence.adapter.has_side_effects
    level = "NUMERICAL_SIMULATION" if acts else "REPRODUCED_NUMERICAL_RESULT"
    if study.conclusion.failed or evidence.shown is None or evidence.shown.level != level:
        yield "it is COMPLETED, but has no answer that is verified and reproduced"
    elif isinstance(study.question, Uncertainty) and len(study.trials) < study.question.max_evaluations:
        yield "it is COMPLETED, but some of its samples are missing"
    elif study.conclusion.summary[:_SUMMARY_CHARS].rstrip(".") not in envelope.reason:
        yield "the envelope's reason is not the study's conclusion"


async def _check_trials(
    evidence: Evidence, study: StudyEvidence, envelope: Envelope, adapters: AdapterRegistry, seconds: float
) -> CheckOutcome:
    """Compute the trials again for up to `seconds`, in an order that whoever made the file cannot know."""
    try:
        accepted = await _accept_again(envelope, adapters, seconds)
    except (RefusedError, ValidationError) as error:
        return CheckOutcome("trials", (f"not recomputed: its request is refused: {error}",))
    # A retry may have raised the number of evaluations.
    asked = accepted.study and accepted.study.replace(max_evaluations=study.question.max_evaluations)
    if asked != study.question or accepted.tolerance != evidence.tolerance:
        return CheckOutcome("trials", ("the study's data, ranges or limits are not those of the envelope",))
    verified = [trial for trial in study.trials if trial.outputs is not None]
    order = sorted(verified, key=lambda trial: (trial.number != study.conclusion.trial, random.random()))
    deadline, problems, done = monotonic() + seconds, [], 0
    for trial in order:
        recorded = evidence.shown if trial.number == study.conclusion.trial else None
        problems += await _trial_problems(adapters, accepted, trial, recorded)
        done += 1
        if len(problems) >= _PROBLEMS or monotonic() > deadline:
            break
    remark = f"all {done:,} verified trials were computed again"
    if done < len(verified):
        remark = f"ONLY {done:,} of {len(verified):,} verified trials were computed again in {seconds:g} s, at random"
    return CheckOutcome("trials", tuple(problems), remark)


async def _accept_again(envelope: Envelope, adapters: AdapterRegistry, seconds: float) -> AcceptedRequest:
    fields = envelope.model_dump(include={"objective", "domain", "task_type", "inputs", "constraints"})
    request = SimulationRequest.model_validate(fields)
    budget = request.resource_budget.replace(max_runtime_ms=round(seconds * 1000))
    draft = AcceptedRequest(
        request=request.replace(resource_budget=budget),
        caller=Caller(principal=envelope.originator, scope=envelope.network_scope),
        task_id=envelope.task_id,
        trace_id=envelope.trace_id,
        created_at=datetime.now(UTC),
    )
    return await accept_request(adapters, draft)


async def _trial_problems(
    adapters: AdapterRegistry, accepted: AcceptedRequest, trial: Trial, recorded: Result | None
) -> list[str]:
    name = f"trial {trial.number}"
    candidate = Candidate(number=trial.number, round=trial.round, method=trial.method, inputs=trial.inputs)
    try:
        fresh, result = await compute_trial(adapters, accepted, candidate, partial(asyncio.sleep, 0), "")
        if fresh.outputs is None or result is None:
            return [f"{name} is recorded as verified, and fails: {fresh.error}"]
        tolerance = Tolerance.of(await adapters.reproduction_tolerance(result.domain, result.inputs), result)
    except (AdapterError, InputError, LookupError, TypeError) as error:
        return [f"{name} was not recomputed: {error}"]
    problems = compare(f"{name} outputs", trial.outputs, fresh.outputs, tolerance)
    return problems + (compare(f"{name} inputs", recorded.inputs, result.inputs, tolerance) if recorded else [])

"""`report --check`: tests whether exported evidence holds.

Anyone can recompute a digest, so every number is computed again.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from jinja2 import TemplateError

from ...activities.simulation.names import unmet_requirements
from ...activities.simulation.registry import AdapterRegistry
from ...compiler.findings import quoted
from ...schemas import limits
from ...schemas.evidence import Evidence
from ...schemas.record import Status
from ...schemas.simulation import AdapterSpec, Result
from .exports import Envelope, Export, ParsedPage
from .recompute import NUMBER, CheckOutcome, Recomputation

# The deadline for one computation is twice the largest budget of a request, since this machine may be slower.
_SECONDS = 60
_QUOTED_ERROR = re.compile(rf"(?:verified, error|the least error,) {NUMBER.pattern}")


async def check_export(
    export: Export, adapters: AdapterRegistry, *, seconds: float | None = None
) -> list[CheckOutcome]:
    """Return an outcome for each part of each simulation, and for the page if there is one."""
    evidence, outcomes = export.evidence, []
    for task in evidence.tasks:
        prefix = f"{task.run_id}, " if evidence.others else ""
        found = await _check_task(task, adapters, seconds)
        outcomes += [replace(outcome, subject=prefix + outcome.subject) for outcome in found]
    return [*outcomes, _check_page(export.page, evidence)] if export.page else outcomes


async def _check_task(evidence: Evidence, adapters: AdapterRegistry, seconds: float | None) -> list[CheckOutcome]:
    envelope = Envelope.model_validate(evidence.envelope)
    if (rounds := len(evidence.results)) > limits.ROUNDS:
        return [CheckOutcome("task", (f"it has {rounds:,} rounds, and none has more than {limits.ROUNDS}",))]
    spec = await adapters.spec(envelope.domain) if rounds or evidence.study else None
    seconds = seconds or max(_SECONDS, 2 * ((spec and spec.max_runtime_ms) or 0) / 1000)
    obstacle = ""
    if spec is None:
        obstacle = f"not recomputed: no adapter here has the domain {envelope.domain}; check it in its own project"
    elif spec.has_side_effects:
        obstacle = f"not recomputed: {spec.name} acts on the world, so only the digest could be checked"
    problems = [*_envelope_problems(evidence, envelope), *_adapter_problems(evidence, spec)]
    outcomes = []
    if evidence.study:
        from .check_study import check_study  # It loads SciPy and the engine, which other evidence does not need.

        outcomes = await check_study(evidence, envelope, adapters, obstacle, seconds)
    else:
        for number in range(1, rounds + 1):
            found = [*_record_problems(envelope, evidence.results[:number]), *filter(None, [obstacle])]
            found = found or await Recomputation(adapters, evidence, number, seconds).problems()
            outcomes.append(
                CheckOutcome(f"round {number}", tuple(found), _describe_round(evidence.results[number - 1]))
            )
        problems += _goal_problems(evidence, envelope, spec)
    remark = f"{envelope.status} agrees with the {'trials' if evidence.study else 'rounds'}"
    if spec and evidence.adapter and spec.source_digest != evidence.adapter.source_digest:
        remark += "; the adapter's source here is NOT the one on record"
    return [*outcomes, CheckOutcome("task", tuple(problems), remark)]


def _adapter_problems(evidence: Evidence, spec: AdapterSpec | None) -> Iterator[str]:
    if evidence.digest != evidence.with_digest().digest:
        yield "its digest is not that of its adapter, data, requirements and trials"
    if spec and evidence.adapter:
        for name, unit in evidence.adapter.units.items():
            if unit != spec.units.get(name):
                yield f"the adapter here does not give {quoted(name)} the unit {quoted(unit)}"


def _describe_round(result: Result) -> str:
    if result.verification is None:
        return "reproduced; it has no verification on record"
    if not result.verification.holds:
        return "reproduced; it fails verification, as recorded"
    weaker = " by step halving (weaker evidence)" if result.verification.weak else ""
    return f"reproduced and verified{weaker}" + ("" if result.error is None else f", error {result.error:.3g}")


def _record_problems(envelope: Envelope, rounds: Sequence[Result]) -> Iterator[str]:
    """Check the last of `rounds` against its digest, and its inputs against the envelope or the round before."""
    *before, result = rounds
    if not result.matches_digest:
        yield "its digest is not that of its inputs and outputs"
    if (result.round, result.domain) != (len(rounds), envelope.domain):
        yield f"it calls itself round {result.round} of {result.domain}"
    if not before:
        if result.inputs != envelope.inputs:
            yield "its inputs are not those of the envelope"
    elif before[-1].feedback is None or result.inputs != {**before[-1].inputs, **before[-1].feedback.changes}:
        yield "its inputs are not those that the round before it chose"


def _envelope_problems(evidence: Evidence, envelope: Envelope) -> Iterator[str]:
    """Check what the envelope and the timeline say against the rounds and approvals."""
    results, ids = evidence.results, tuple(result.id for result in evidence.results)
    if envelope.result_references != ids or len(set(ids)) != len(ids):
        yield "result_references does not list the rounds"
    if not evidence.timeline or evidence.timeline[-1].status != envelope.status:
        yield f"the timeline does not end in {envelope.status}"
    errors = {f"{result.error:.3g}" for result in results if result.error is not None}
    for reason in dict.fromkeys((envelope.reason, *(change.reason for change in evidence.timeline[-1:]))):
        if not errors.issuperset(_QUOTED_ERROR.findall(reason)):
            yield f"no round has the error in the reason {quoted(reason, 120)}"
    granted = {ask.task for ask in evidence.approvals if ask.outcome == "approved"}
    if results and (lacking := [name for name in envelope.approval_requirements if name not in granted]):
        yield f"it ran without the approval {quoted(lacking[0])}"
    shown = next((result for result in results if result.id == evidence.reported), results[-1] if results else None)
    if envelope.notes not in (None, shown.notes if shown else ()):
        yield "the envelope's notes are not those of its result"
    if evidence.reported not in (None, *ids):
        yield "the reported result is none of the rounds"
    elif evidence.reported and envelope.status is not Status.COMPLETED:
        reported = results[ids.index(evidence.reported)]
        # A round that was cut short before its reproduction is not yet trusted.
        trusted = [result.error or 0 for result in results if result.level == "REPRODUCED_NUMERICAL_RESULT"]
        if trusted and (not reported.level or (reported.error or 0) > min(trusted)):
            yield "the reported result is not that of the best round"


def _goal_problems(evidence: Evidence, envelope: Envelope, spec: AdapterSpec | None) -> Iterator[str]:
    """Check the rounds against the constraints, and that a completed simulation met them."""
    results, tolerance = evidence.results, evidence.tolerance
    if spec:
        if tolerance != (envelope.constraints.get(spec.loop.tolerance) if spec.loop else None):
            yield "the tolerance is not that of the envelope's constraints"
        loops = spec.loop is not None and spec.loop.task_type == envelope.task_type
        allowed = envelope.constraints.get("max_iterations") if loops else 1
        if not isinstance(allowed, int | float) or len(results) > allowed or (loops and tolerance is None):
            yield "the rounds are not within the envelope's constraints"
    if envelope.status is not Status.COMPLETED:
        return
    if not results or evidence.reported != results[-1].id:
        yield "it is COMPLETED, but does not report its last round"
    elif results[-1].level is None:
        yield "it is COMPLETED, but its result is not verified"
    elif results[-1].level not in ("REPRODUCED_NUMERICAL_RESULT", envelope.evidence_requirements.get("minimum_level")):
        yield "it is COMPLETED, but below the level of evidence that was asked for"
    elif not results[-1].meets(tolerance):
        yield f"it is COMPLETED, but its error is not within the tolerance of {tolerance:g}"
    elif unmet := unmet_requirements(evidence.require, results[-1].outputs):
        yield f"it is COMPLETED, but {unmet}"


def _check_page(page: ParsedPage, evidence: Evidence) -> CheckOutcome:
    # This is imported here, so that checking JSON does not wait for matplotlib.
    from .page import render

    try:
        fresh = ParsedPage(render(evidence))
    except (ArithmeticError, AttributeError, LookupError, TemplateError, TypeError, ValueError):
        return CheckOutcome("page", ("its data is inconsistent, and gives no page",))
    for index, (shown, expected) in enumerate(zip_longest(page.words, fresh.words)):
        if shown != expected:
            was, now = (quoted(" ".join(each.words[max(index - 2, 0) : index + 3]), 120) for each in (page, fresh))
            return CheckOutcome(
                "page", (f"it shows {was} where its data gives {now}: edited, or from another release",)
            )
    if page.images == fresh.images:
        return CheckOutcome("page", (), "its text and plots are those of its data")
    if page.drawn_by == fresh.drawn_by:
        return CheckOutcome("page", ("its plots are not those of its data",))
    return CheckOutcome(
        "page", (), f"its text is that of its data; the plots are NOT checked, as this is {fresh.drawn_by}"
    )

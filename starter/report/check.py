"""`report --check`: tests whether exported evidence holds.

Anyone can recompute a digest, so every number is computed again. Another machine gives slightly different numbers,
so they are compared within the adapter's `reproduction_tolerance`, which is never read from the evidence itself.
"""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

from ...activities.simulation.adapter import ROUNDING_TOLERANCE, AdapterError, InputError
from ...activities.simulation.registry import AdapterProcess, AdapterRegistry
from ...activities.simulation.results import IDENTICAL, ReproductionTolerance
from ...compiler.findings import quoted, shortened
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.evidence import Evidence
from ...schemas.record import Status
from ...schemas.simulation import AdapterSpec, Check, Result, Verification
from .exports import Envelope, Export, ParsedPage

# The deadline for one computation is twice the largest budget of a request, since this machine may be slower.
_SECONDS = 60
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)")
_QUOTED_ERROR = re.compile(rf"(?:verified, error|the least error,) {_NUMBER.pattern}")


@dataclass(frozen=True)
class CheckOutcome:
    """What is wrong with one part of the evidence, such as `round 2`, or a remark on it if nothing is."""

    subject: str
    problems: tuple[str, ...]
    remark: str = ""

    @property
    def holds(self) -> bool:
        return not self.problems


async def check_export(
    export: Export, adapters: AdapterRegistry, *, seconds: float | None = None
) -> list[CheckOutcome]:
    """Return an outcome for each round, for the simulation as a whole, and for the page if there is one."""
    evidence = export.evidence
    envelope = Envelope.model_validate(evidence.envelope)
    if (rounds := len(evidence.results)) > limits.ROUNDS:
        return [CheckOutcome("task", (f"it has {rounds:,} rounds, and none has more than {limits.ROUNDS}",))]
    spec = await adapters.spec(envelope.domain) if rounds else None
    seconds = seconds or max(_SECONDS, 2 * ((spec and spec.max_runtime_ms) or 0) / 1000)
    outcomes = []
    for number, result in enumerate(evidence.results, 1):
        problems = list(_record_problems(envelope, evidence.results[:number]))
        if spec is None:
            problem = f"no adapter here has the domain {envelope.domain}; check it in its own project"
            problems.append(f"not recomputed: {problem}")
        elif spec.has_side_effects:
            problems.append(f"not recomputed: {spec.name} acts on the world, so only the digest could be checked")
        elif not problems:
            problems = await _Recomputation(adapters, evidence, number, seconds).problems()
        outcomes.append(CheckOutcome(f"round {number}", tuple(problems), _describe_round(result)))
    problems = (*_envelope_problems(evidence, envelope), *_goal_problems(evidence, envelope, spec))
    outcomes.append(CheckOutcome("task", problems, f"{envelope.status} agrees with the rounds"))
    return [*outcomes, _check_page(export.page, evidence)] if export.page else outcomes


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


class _Recomputation:
    """Computes each stage of one round again, and compares it with the record."""

    _tolerance: "_Tolerance"

    def __init__(self, adapters: AdapterRegistry, evidence: Evidence, number: int, seconds: float) -> None:
        self._adapters = adapters
        *self._earlier, self._result = evidence.results[:number]
        self._goal = evidence.tolerance or 0
        self._seconds = seconds

    async def problems(self) -> list[str]:
        try:
            declared = await self._adapters.reproduction_tolerance(self._result.domain, self._result.inputs)
            self._tolerance = _Tolerance.of(declared, self._result)
            return await self._experiment() or [*await self._verification(), *await self._feedback()]
        except TimeoutError:
            return [f"not recomputed: a computation was stopped after {self._seconds:g} s"]
        except (AdapterError, InputError) as error:
            return [f"not recomputed: {error}"]

    async def _experiment(self) -> list[str]:
        result = self._result
        async with self._process() as process:
            reproduction = await process.reproduce(result)
        if not reproduction.passed and reproduction.limit is None:
            return [f"not reproduced: {reproduction.note}"]
        # Unlike a reproduction, this compares the notes too, and can say what the numbers should be.
        async with self._process() as process:
            experiment = await process.run(result.inputs, result.experiment)
        if problems := self._compare("experiment", result.experiment, experiment):
            return problems
        if not reproduction.passed:
            return [f"not reproduced: {reproduction.note}"]
        if result.reproduction and not _is_plausible(result.reproduction, reproduction):
            return ["it can be reproduced, but not with the outcome on record"]
        return []

    async def _verification(self) -> list[str]:
        result, recorded = self._result, self._result.verification
        if recorded is None:
            return []
        async with self._process() as process:
            fresh = await process.verify(result.inputs, result.experiment, recorded=recorded)
        if recorded.revision < fresh.revision:
            return self._earlier_verification(recorded, fresh)
        return self._compare("verification", recorded, fresh)

    def _earlier_verification(self, recorded: Verification, fresh: Verification) -> list[str]:
        """Check a revision that made fewer checks. What it recorded must still be true, and today's must pass too."""
        if recorded.holds and not fresh.holds:
            failed = [f"{check.name}: {check.note}" for check in fresh.checks if not check.passed]
            return [f"it passed an earlier release's checks, but fails today's: {each}" for each in failed]
        if recorded.weak and fresh.weak:
            # Its step halving made only one run, so it has other numbers.
            understated = recorded.holds and (fresh.error or 0) > (recorded.error or 0) + self._tolerance.absolute
            return [f"its error is understated: today's step halving finds {fresh.error:.3g}"] if understated else []
        names = {check.name for check in recorded.checks}
        common_part = fresh.replace(
            checks=tuple(check.replace(at_least=False) for check in fresh.checks if check.name in names),
            outputs={name: value for name, value in fresh.outputs.items() if name in recorded.outputs},
            notes=fresh.notes[: len(recorded.notes)],
            summary="",
            revision=recorded.revision,
        )
        return self._compare("verification", recorded, common_part)

    async def _feedback(self) -> list[str]:
        result = self._result
        if result.feedback is None:
            return []
        if result.meets(self._goal):
            stated = set(_NUMBER.findall(result.feedback.why))
            ends = not result.feedback.changes and stated <= {f"{result.error:.3g}", f"{self._goal:g}"}
            return [] if ends else ["its feedback does not agree with its error and the tolerance"]
        async with self._process() as process:
            fresh = await process.feedback([*self._earlier, result.replace(feedback=None)], self._goal)
        return self._compare("feedback", result.feedback, fresh)

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[AdapterProcess]:
        async with self._adapters.reserve(self._result.domain) as process, asyncio.timeout(self._seconds):
            yield process

    def _compare(self, part: str, recorded: Frozen, fresh: Frozen | None) -> list[str]:
        found = list(_mismatches(recorded.model_dump(), fresh and fresh.model_dump(), part, self._tolerance))
        return found if len(found) <= 4 else [*found[:3], f"{len(found) - 3:,} more values of the {part} differ"]


@dataclass(frozen=True)
class _Tolerance:
    """How far a recomputed value may be from the recorded one."""

    relative: float
    absolute: float

    @classmethod
    def of(cls, declared: ReproductionTolerance, result: Result) -> Self:
        # An error is a difference of outputs, so it carries their rounding, however small it is itself.
        sizes = [abs(value) for value in result.experiment.outputs.values() if isinstance(value, float)]
        return cls(declared.relative, max(declared.absolute, 1e-12 * min(max(sizes, default=0), 100)))

    def is_noise(self, check: dict[str, Any]) -> bool:
        """Return whether this is a check that measured only its solver's noise, which differs between machines."""
        measured, limit = check.get("measured"), check.get("limit")
        # That is under 1e-5 of the limit for rounding, and up to 1% of it for a less accurate solver.
        share = min(1e-5 * self.relative / ROUNDING_TOLERANCE, 0.01)
        return isinstance(measured, float) and isinstance(limit, float) and abs(measured) < share * limit

    def accepts(self, recorded: Any, fresh: Any) -> bool:
        """Return whether two values agree. Texts may differ only in their numbers."""
        if isinstance(recorded, float) and isinstance(fresh, float):
            return math.isclose(recorded, fresh, rel_tol=self.relative, abs_tol=self.absolute)
        if isinstance(recorded, str) and isinstance(fresh, str) and recorded != fresh:
            one, other = _NUMBER.split(recorded), _NUMBER.split(fresh)
            numbers = zip(one[1::2], other[1::2], strict=False)
            return one[::2] == other[::2] and all(self.accepts(float(was), float(now)) for was, now in numbers)
        return recorded == fresh


def _mismatches(recorded: Any, fresh: Any, path: str, tolerance: _Tolerance) -> Iterator[str]:
    if isinstance(recorded, dict) and isinstance(fresh, dict) and recorded.keys() == fresh.keys():
        exempt = "measured" if tolerance.is_noise(recorded) and tolerance.is_noise(fresh) else None
        for key in (key for key in recorded if key != exempt):
            yield from _mismatches(recorded[key], fresh[key], f"{path}.{key}", tolerance)
    elif isinstance(recorded, list | tuple) and isinstance(fresh, list | tuple) and len(recorded) == len(fresh):
        # A curve does not agree to many digits where it crosses zero, so its largest number sets the scale.
        largest = max((abs(each) for each in fresh if isinstance(each, float)), default=0)
        tolerance = _Tolerance(tolerance.relative, max(tolerance.absolute, tolerance.relative * largest))
        for index, pair in enumerate(zip(recorded, fresh, strict=True)):
            yield from _mismatches(*pair, f"{path}[{index}]", tolerance)
    elif not tolerance.accepts(recorded, fresh):
        was, now = (shortened(json.dumps(each, ensure_ascii=False), 120) for each in (recorded, fresh))
        yield f"{path} is recorded as {was}, and comes out as {now}"


def _is_plausible(recorded: Check, fresh: Check) -> bool:
    """Return whether a recorded reproduction is consistent. Its difference depends on which two workers ran it."""
    measured, limit = recorded.measured or 0, recorded.limit or 0
    # A record may be older than its adapter's own tolerance.
    known_limit = limit in (fresh.limit, ROUNDING_TOLERANCE)
    return (
        recorded.passed and known_limit and 0 <= measured <= limit and (measured == 0) == (recorded.note == IDENTICAL)
    )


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


def _check_page(page: ParsedPage, evidence: Evidence) -> CheckOutcome:
    # This is imported here, so that checking JSON does not wait for matplotlib.
    from .page import render

    fresh = ParsedPage(render(evidence))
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

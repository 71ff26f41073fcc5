"""Whether exported evidence still holds. Anyone can recompute a digest, so every number is computed again."""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

from ...activities.simulation.adapter import AdapterError, InputError
from ...activities.simulation.registry import AdapterProcess, AdapterRegistry
from ...compiler.findings import quoted, shortened
from ...schemas import limits
from ...schemas.evidence import Evidence
from ...schemas.record import Status
from ...schemas.simulation import AdapterSpec, Result, Verification, result_digest
from .exports import Envelope, Export, ParsedPage

T = TypeVar("T")

SECONDS = 60
"""For one computation: twice the largest budget of a request, since this machine may be slower."""

_RELATIVE = 1e-9
_ROUNDING = 1e-12
_NEGLIGIBLE = 1e-5
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)")
_QUOTED_ERROR = re.compile(rf"(?:verified, error|the least error,) {_NUMBER.pattern}")


@dataclass(frozen=True)
class CheckOutcome:
    subject: str
    """Such as `round 2`."""
    faults: tuple[str, ...]
    remark: str = ""

    @property
    def holds(self) -> bool:
        return not self.faults


async def check_export(
    export: Export, laboratory: AdapterRegistry, *, seconds: float | None = None
) -> list[CheckOutcome]:
    """A verdict on each round, on the task, and on the page if there is one."""
    evidence = export.evidence
    task = Envelope.model_validate(evidence.envelope)
    spec = await laboratory.spec(task.domain) if evidence.results else None
    if len(evidence.results) > limits.ROUNDS:
        return [
            CheckOutcome("task", (f"it has {len(evidence.results):,} rounds, and none has more than {limits.ROUNDS}",))
        ]
    seconds = seconds or max(SECONDS, 2 * ((spec and spec.max_runtime_ms) or 0) / 1000)
    verdicts = []
    for number, result in enumerate(evidence.results, 1):
        faults = [*_record_faults(task, evidence.results[:number])]
        if spec is None:
            faults.append(f"not recomputed: no adapter here has the domain {task.domain}; check it in its own project")
        elif spec.acts_on_the_world:
            faults.append(f"not recomputed: {spec.name} acts on the world, so only the digest could be checked")
        elif not faults:
            faults = await _Rerun(laboratory, evidence, number, seconds).faults()
        verdicts.append(CheckOutcome(f"round {number}", tuple(faults), _standing(result)))
    faults = (*_task_faults(evidence, task), *_goal_faults(evidence, task, spec))
    verdicts.append(CheckOutcome("task", faults, f"{task.status} agrees with the rounds"))
    return [*verdicts, _page_verdict(export.page, evidence)] if export.page else verdicts


def _standing(result: Result) -> str:
    if result.verification is None:
        return "reproduced; it has no verification on record"
    if not result.verification.holds:
        return "reproduced; it fails verification, as recorded"
    weaker = " by step halving (weaker evidence)" if result.verification.weak else ""
    return f"reproduced and verified{weaker}" + ("" if result.error is None else f", error {result.error:.3g}")


def _record_faults(task: Envelope, rounds: Sequence[Result]) -> Iterator[str]:
    *before, result = rounds
    made_by = (result.domain, result.adapter, result.adapter_version)
    if result_digest(*made_by, result.inputs, result.experiment) != result.digest:
        yield "its digest is not that of its inputs and outputs"
    if (result.round, result.domain) != (len(rounds), task.domain):
        yield f"it calls itself round {result.round} of {result.domain}"
    if not before:
        if result.inputs != task.inputs:
            yield "its inputs are not those of the envelope"
    elif before[-1].feedback is None or result.inputs != {**before[-1].inputs, **before[-1].feedback.changes}:
        yield "its inputs are not those that the round before it chose"


class _Rerun:
    def __init__(self, laboratory: AdapterRegistry, evidence: Evidence, number: int, seconds: float) -> None:
        self._laboratory = laboratory
        *self._before, self._result = evidence.results[:number]
        self._tolerance = evidence.tolerance or 0
        self._seconds = seconds
        # An error is a difference of outputs, so it carries their rounding, which differs between machines.
        sizes = [abs(value) for value in self._result.experiment.outputs.values() if isinstance(value, float)]
        self._noise = _ROUNDING * min(max(sizes, default=0), 100)

    async def faults(self) -> list[str]:
        try:
            return await self._experiment() or [*await self._verification(), *await self._feedback()]
        except TimeoutError:
            return [f"not recomputed: a computation was stopped after {self._seconds:g} s"]
        except (AdapterError, InputError) as error:
            return [f"not recomputed: {error}"]

    async def _experiment(self) -> list[str]:
        result, recorded = self._result, self._result.reproduction
        reproduction = await self._compute(lambda bench: bench.reproduce(result))
        if not reproduction.passed and reproduction.limit is None:
            return [f"not reproduced: {reproduction.note}"]
        # Unlike a reproduction, this compares the notes too, and can say what the numbers should be.
        experiment = await self._compute(lambda bench: bench.run(result.inputs, result.experiment))
        if faults := self._compare("experiment", result.experiment.model_dump(), experiment.model_dump()):
            return faults
        if not reproduction.passed:
            return [f"not reproduced: {reproduction.note}"]
        if recorded is None:
            return []
        allowed = (reproduction.measured or 0) + _ROUNDING
        same = recorded.passed and recorded.limit == reproduction.limit and 0 <= (recorded.measured or 0) <= allowed
        return [] if same else ["it can be reproduced, but not with the outcome on record"]

    async def _verification(self) -> list[str]:
        result, recorded = self._result, self._result.verification
        if recorded is None:
            return []
        afresh = await self._compute(lambda bench: bench.verify(result.inputs, result.experiment, recorded=recorded))
        if recorded.revision < afresh.revision:
            return self._earlier_verification(recorded, afresh)
        return self._compare("verification", recorded.model_dump(), afresh.model_dump())

    def _earlier_verification(self, recorded: Verification, afresh: Verification) -> list[str]:
        """An earlier release made fewer checks. What it recorded must still be so, and today's checks must pass too."""
        if recorded.holds and not afresh.holds:
            failed = [check for check in afresh.checks if not check.passed]
            return [
                f"it passed an earlier release's checks, but fails today's: {each.name}: {each.note}" for each in failed
            ]
        if recorded.weak and afresh.weak:
            # Its step halving made one run, so it has other numbers.
            understated = recorded.holds and (afresh.error or 0) > (recorded.error or 0) + self._noise
            return [f"its error is understated: today's step halving finds {afresh.error:.3g}"] if understated else []
        names = {check.name for check in recorded.checks}
        same_parts = {
            "checks": tuple(
                each.model_copy(update={"at_least": False}) for each in afresh.checks if each.name in names
            ),
            "outputs": {name: value for name, value in afresh.outputs.items() if name in recorded.outputs},
            "notes": afresh.notes[: len(recorded.notes)],
            "summary": "",
            "revision": recorded.revision,
        }
        return self._compare("verification", recorded.model_dump(), afresh.model_copy(update=same_parts).model_dump())

    async def _feedback(self) -> list[str]:
        result = self._result
        if result.feedback is None:
            return []
        if result.meets(self._tolerance):
            said = set(_NUMBER.findall(result.feedback.why))
            ends = not result.feedback.changes and said <= {f"{result.error:.3g}", f"{self._tolerance:g}"}
            return [] if ends else ["its feedback does not agree with its error and the tolerance"]
        rounds = [*self._before, result.model_copy(update={"feedback": None})]
        afresh = await self._compute(lambda bench: bench.feedback(rounds, self._tolerance))
        return self._compare("feedback", result.feedback.model_dump(), afresh and afresh.model_dump())

    async def _compute(self, work: Callable[[AdapterProcess], Awaitable[T]]) -> T:
        async with self._laboratory.reserve(self._result.domain) as bench, asyncio.timeout(self._seconds):
            return await work(bench)

    def _compare(self, part: str, recorded: Any, afresh: Any) -> list[str]:
        found = list(_differences(recorded, afresh, part, self._noise))
        return found if len(found) <= 4 else [*found[:3], f"{len(found) - 3:,} more values of the {part} differ"]


def _differences(recorded: Any, afresh: Any, place: str, noise: float) -> Iterator[str]:
    if isinstance(recorded, dict) and isinstance(afresh, dict) and recorded.keys() == afresh.keys():
        exempt = "measured" if _negligible(recorded) and _negligible(afresh) else None
        for key in (key for key in recorded if key != exempt):
            yield from _differences(recorded[key], afresh[key], f"{place}.{key}", noise)
    elif isinstance(recorded, list | tuple) and isinstance(afresh, list | tuple) and len(recorded) == len(afresh):
        # A curve that crosses zero does not agree to many digits there.
        noise = max([noise, *(_RELATIVE * abs(each) for each in afresh if isinstance(each, float))])
        for index, pair in enumerate(zip(recorded, afresh, strict=True)):
            yield from _differences(*pair, f"{place}[{index}]", noise)
    elif not _same(recorded, afresh, noise):
        was, now = (shortened(json.dumps(each, ensure_ascii=False), 120) for each in (recorded, afresh))
        yield f"{place} is recorded as {was}, and comes out as {now}"


def _negligible(check: dict[str, Any]) -> bool:
    """Whether this is a check that measured only a solver's own noise, which differs between machines."""
    measured, limit = check.get("measured"), check.get("limit")
    return isinstance(measured, float) and isinstance(limit, float) and abs(measured) < _NEGLIGIBLE * limit


def _same(recorded: Any, afresh: Any, noise: float) -> bool:
    if isinstance(recorded, float) and isinstance(afresh, float):
        return math.isclose(recorded, afresh, rel_tol=_RELATIVE, abs_tol=noise)
    if isinstance(recorded, str) and isinstance(afresh, str) and recorded != afresh:
        one, other = _NUMBER.split(recorded), _NUMBER.split(afresh)
        numbers = zip(one[1::2], other[1::2], strict=False)
        return one[::2] == other[::2] and all(_same(float(was), float(now), noise) for was, now in numbers)
    return recorded == afresh


def _task_faults(evidence: Evidence, task: Envelope) -> Iterator[str]:
    results, ids = evidence.results, tuple(result.id for result in evidence.results)
    if task.result_references != ids or len(set(ids)) != len(ids):
        yield "result_references does not list the rounds"
    if not evidence.timeline or evidence.timeline[-1].status != task.status:
        yield f"the timeline does not end in {task.status}"
    errors = {f"{result.error:.3g}" for result in results if result.error is not None}
    for reason in dict.fromkeys((task.reason, *(change.reason for change in evidence.timeline[-1:]))):
        if not errors.issuperset(_QUOTED_ERROR.findall(reason)):
            yield f"no round has the error in the reason {quoted(reason, 120)}"
    granted = {ask.task for ask in evidence.approvals if ask.outcome == "approved"}
    if results and (lacking := [name for name in task.approval_requirements if name not in granted]):
        yield f"it ran without the approval {quoted(lacking[0])}"
    shown = next((result for result in results if result.id == evidence.reported), results[-1] if results else None)
    if task.notes not in (None, shown.notes if shown else ()):
        yield "the envelope's notes are not those of its result"
    if evidence.reported not in (None, *ids):
        yield "the reported result is none of the rounds"
    elif evidence.reported and task.status is not Status.COMPLETED:
        reported = results[ids.index(evidence.reported)]
        # A round that was cut short before its reproduction is not yet trusted.
        trusted = [result.error or 0 for result in results if result.level == "REPRODUCED_NUMERICAL_RESULT"]
        if trusted and (not reported.level or (reported.error or 0) > min(trusted)):
            yield "the reported result is not that of the best round"


def _goal_faults(evidence: Evidence, task: Envelope, spec: AdapterSpec | None) -> Iterator[str]:
    results, tolerance = evidence.results, evidence.tolerance
    if spec:
        if tolerance != (task.constraints.get(spec.loop.tolerance) if spec.loop else None):
            yield "the tolerance is not that of the envelope's constraints"
        loops = spec.loop is not None and spec.loop.task_type == task.task_type
        allowed = task.constraints.get("max_iterations") if loops else 1
        if not isinstance(allowed, int | float) or len(results) > allowed or (loops and tolerance is None):
            yield "the rounds are not within the envelope's constraints"
    if task.status is not Status.COMPLETED:
        return
    if not results or evidence.reported != results[-1].id:
        yield "it is COMPLETED, but does not report its last round"
    elif results[-1].level is None:
        yield "it is COMPLETED, but its result is not verified"
    elif results[-1].level not in ("REPRODUCED_NUMERICAL_RESULT", task.evidence_requirements.get("minimum_level")):
        yield "it is COMPLETED, but below the level of evidence that was asked for"
    elif not results[-1].meets(tolerance):
        yield f"it is COMPLETED, but its error is not within the tolerance of {tolerance:g}"


def _page_verdict(page: ParsedPage, evidence: Evidence) -> CheckOutcome:
    from .page import render

    afresh = ParsedPage(render(evidence))
    for index, (shown, due) in enumerate(zip_longest(page.words, afresh.words)):
        if shown != due:
            was, now = (quoted(" ".join(each.words[max(index - 2, 0) : index + 3]), 120) for each in (page, afresh))
            return CheckOutcome(
                "page", (f"it shows {was} where its data gives {now}: edited, or from another release",)
            )
    if page.images == afresh.images:
        return CheckOutcome("page", (), "its text and plots are those of its data")
    if page.drawn_by == afresh.drawn_by:
        return CheckOutcome("page", ("its plots are not those of its data",))
    return CheckOutcome(
        "page", (), f"its text is that of its data; the plots are NOT checked, as this is {afresh.drawn_by}"
    )

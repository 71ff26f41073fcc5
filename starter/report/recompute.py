"""Computes a recorded result again, and compares the two.

Another machine gives slightly different numbers, so they are compared within the adapter's `reproduction_tolerance`,
which is never read from the evidence itself.
"""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from ...activities.simulation.adapter import ROUNDING_TOLERANCE, AdapterError, InputError
from ...activities.simulation.registry import AdapterProcess, AdapterRegistry
from ...activities.simulation.results import IDENTICAL, ReproductionTolerance
from ...compiler.findings import shortened
from ...schemas.base import Frozen
from ...schemas.evidence import Evidence
from ...schemas.simulation import Check, Result, Verification

NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)")


@dataclass(frozen=True)
class CheckOutcome:
    """What is wrong with one part of the evidence, such as `round 2`, or a remark on it if nothing is."""

    subject: str
    problems: tuple[str, ...]
    remark: str = ""

    @property
    def holds(self) -> bool:
        return not self.problems


class Recomputation:
    """Computes each stage of one round again, and compares it with the record."""

    _tolerance: "Tolerance"

    def __init__(self, adapters: AdapterRegistry, evidence: Evidence, number: int, seconds: float) -> None:
        self._adapters = adapters
        *self._earlier, self._result = evidence.results[:number]
        self._goal = evidence.tolerance or 0
        self._seconds = seconds

    async def problems(self) -> list[str]:
        try:
            declared = await self._adapters.reproduction_tolerance(self._result.domain, self._result.inputs)
            self._tolerance = Tolerance.of(declared, self._result)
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
            stated = set(NUMBER.findall(result.feedback.why))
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
        return compare(part, recorded.model_dump(), fresh and fresh.model_dump(), self._tolerance)


@dataclass(frozen=True)
class Tolerance:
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
            one, other = NUMBER.split(recorded), NUMBER.split(fresh)
            numbers = zip(one[1::2], other[1::2], strict=False)
            return one[::2] == other[::2] and all(self.accepts(float(was), float(now)) for was, now in numbers)
        return recorded == fresh


def compare(part: str, recorded: Any, fresh: Any, tolerance: Tolerance) -> list[str]:
    """Describe the first few values that differ."""
    found = list(_mismatches(recorded, fresh, part, tolerance))
    return found if len(found) <= 4 else [*found[:3], f"{len(found) - 3:,} more values of the {part} differ"]


def _mismatches(recorded: Any, fresh: Any, path: str, tolerance: Tolerance) -> Iterator[str]:
    if isinstance(recorded, dict) and isinstance(fresh, dict) and recorded.keys() == fresh.keys():
        exempt = "measured" if tolerance.is_noise(recorded) and tolerance.is_noise(fresh) else None
        for key in (key for key in recorded if key != exempt):
            yield from _mismatches(recorded[key], fresh[key], f"{path}.{key}", tolerance)
    elif isinstance(recorded, list | tuple) and isinstance(fresh, list | tuple) and len(recorded) == len(fresh):
        # A curve does not agree to many digits where it crosses zero, so its largest number sets the scale.
        largest = max((abs(each) for each in fresh if isinstance(each, float)), default=0)
        tolerance = Tolerance(tolerance.relative, max(tolerance.absolute, tolerance.relative * largest))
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

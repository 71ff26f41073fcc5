"""The four stages of a round. Each try is claimed and stored like any other call."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.budget import Usage
from ...schemas.contracts import Failure
from ...schemas.record import ErrorKind
from ...schemas.simulation import Check, Result
from ...schemas.simulation_contracts import AcceptedRequest, StageInput, StageResult
from ...schemas.stored import JournalEntry
from ...schemas.text import clip
from ...schemas.values import Value
from ..errors import BackOffError, WorkerNotReadyError
from ..once import ClaimedCall, claimed, stable_id
from ..services import Services
from .adapter import AdapterError, InputError
from .computation import Computation

_RETRY_SECONDS = 0.1
_NOTE_CHARS = 600


class StageAttempt(Frozen):
    asked: str
    """A digest of the request."""
    result: str | None = None
    error: str | None = None
    """With neither this nor a result, it ran out of time."""
    seconds: float = 0
    repeats: int = 0


@dataclass(frozen=True)
class _Job:
    services: Services
    stage: StageInput
    order: AcceptedRequest
    results: Sequence[Result]

    @property
    def asked(self) -> str:
        return stable_id(self.order.request.encode().decode())


async def advance(services: Services, stage: StageInput) -> StageResult:
    values = services.values
    order = await values.load_record(AcceptedRequest, stage.run.pin)
    job = _Job(services, stage, order, [await values.load_record(Result, digest) for digest in stage.results])
    # What acts on the world is claimed by its place alone, so that not even a Reset with other inputs runs it twice.
    once = order.acts_on_the_world and stage.kind == "experiment"
    asked, seconds, repeats = job.asked, 0.0, 0
    for number in range(order.attempts):
        name = stable_id(stage.round, stage.kind, number, None if once else asked)
        async with claimed(values.store, stage.run.key, name, StageAttempt) as call:
            if once and (call.result.asked != asked if call.result else call.earlier_starts):
                problem = "the adapter was started before, its outcome is unknown, and it runs at most once"
                return await _failed(job, "outcome_unknown", f"{problem}; check what it did", 0, 0)
            tried = call.result or await _try(job, call, stage.seconds_left - seconds)
        seconds, repeats = seconds + tried.seconds, repeats + tried.repeats
        if tried.result is not None:
            return await _succeeded(job, tried.result, number, seconds, repeats)
        if tried.error is None:
            return await _failed(job, "budget", f"max_runtime_ms ({order.runtime_ms:,}) was used up", number, seconds)
        if number + 1 == order.attempts:
            return await _failed(
                job, "task", f"{tried.error} (attempt {number + 1} of {order.attempts})", number, seconds
            )
        if call.result is None:
            raise BackOffError(tried.error, _RETRY_SECONDS)
    raise AssertionError("unreachable")


async def _try(job: _Job, call: ClaimedCall[StageAttempt], seconds_left: float) -> StageAttempt:
    domain, laboratory = job.order.request.domain, job.services.adapters
    if await laboratory.spec(domain) is None:
        raise WorkerNotReadyError(f"this worker has no adapter for {domain} that loads; `chainwright doctor` says why")
    result = error = None
    computation = Computation(laboratory, job.order, seconds_left, call.start)
    try:
        result = await _compute(job, computation)
    except TimeoutError:
        pass
    except (AdapterError, InputError) as problem:
        error = clip(str(problem), limits.ERROR_CHARS)

    async def keep() -> StageAttempt:
        digest = result and await job.services.values.save_record(result)
        seconds = round(computation.seconds, 4)
        return StageAttempt(asked=job.asked, result=digest, error=error, seconds=seconds, repeats=call.earlier_starts)

    return await call.finish(keep)


async def _compute(job: _Job, computation: Computation) -> Result:
    match job.stage.kind:
        case "experiment":
            result_id = uuid.UUID(stable_id(job.stage.run.key, job.stage.round, job.asked), version=4)
            return await computation.experiment(str(result_id), job.results)
        case "verification":
            return await computation.verify(job.results[-1])
        case "reproduction":
            return await computation.reproduce(job.results[-1])
        case "feedback":
            return await computation.feedback(job.results)


async def _succeeded(job: _Job, digest: str, attempt: int, seconds: float, repeats: int) -> StageResult:
    values = job.services.values
    result = await values.load_record(Result, digest)
    passed, note = _verdict(job, result)
    note = clip(note, _NOTE_CHARS)
    notes = {"experiment": result.experiment.notes, "verification": result.verification and result.verification.notes}
    printed = "\n".join(notes.get(job.stage.kind) or ())
    head = await _record(
        job,
        attempt=attempt,
        seconds=seconds,
        usage=Usage(repeated_calls=repeats),
        eval=await values.save_text(note) if passed else None,
        error=None if passed else note,
        printed=await values.save_text(printed) if printed else None,
    )
    return StageResult(
        journal=head,
        seconds=seconds,
        result=digest,
        outputs=await values.save(Value("json", result.outputs)),
        note=note,
        passed=passed,
        unstable=result.verification is not None and result.verification.unstable,
        error=result.error,
    )


def _verdict(job: _Job, result: Result) -> tuple[bool, str]:
    kind, verification, feedback = job.stage.kind, result.verification, result.feedback
    if kind == "verification" and verification:
        if not verification.holds:
            return False, "; ".join(_told(each) for each in verification.checks if not each.passed) or "it has no check"
        by = "step halving (weaker evidence)" if verification.weak else "its checks"
        verified = f"verified by {by}" if verification.error is None else f"verified, error {verification.error:.3g}"
        return True, f"{verification.summary}; the solver is {verified}" if verification.summary else verified
    if kind == "reproduction" and result.reproduction:
        return (True, "reproduced") if result.reproduction.passed else (False, _told(result.reproduction))
    if kind == "feedback":
        return (True, feedback.why) if feedback else (False, "no change of inputs would help")
    chosen = ", ".join(f"{name} = {json.dumps(result.inputs[name])}" for name in result.chosen)
    return True, f"computed with {chosen}, chosen for the tolerance" if chosen else "computed"


def _told(check: Check) -> str:
    numbers = (
        "" if check.measured is None or check.limit is None else f" ({check.measured:.3g}, limit {check.limit:.3g})"
    )
    return f"{check.name}{numbers}" + (f": {check.note}" if check.note else "")


async def _failed(job: _Job, kind: ErrorKind, problem: str, attempt: int, seconds: float) -> StageResult:
    head = await _record(job, attempt=attempt, seconds=seconds, error=problem)
    failure = Failure(kind=kind, task=job.stage.label, message=f"{job.stage.label}: {problem}")
    return StageResult(journal=head, seconds=seconds, failure=failure)


async def _record(job: _Job, **fields: Any) -> str:
    entry = JournalEntry(parent=job.stage.journal, task=job.stage.label, at=datetime.now(UTC), **fields)
    return (await job.services.journal.append(entry))[0]

"""The life of a stage: `run_stage` is the whole of it.

A round has four stages: experiment, verification, reproduction and feedback. Each attempt at a stage is claimed and
stored like a model or tool call, so a crash repeats at most the attempt that was running.
"""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from ...runtime.store.trials import TrialPages
from ...schemas import limits
from ...schemas.asks import AskDetail
from ...schemas.base import Frozen
from ...schemas.budget import Usage
from ...schemas.contracts import Failure
from ...schemas.record import ErrorKind
from ...schemas.simulation import Check, Proposal, Result, result_digest
from ...schemas.simulation_contracts import AcceptedRequest, StageInput, StageKind, StageResult
from ...schemas.stored import JournalEntry
from ...schemas.study import Optimization
from ...schemas.text import clip
from ...schemas.values import Value
from ..asks.create import NEVER_EXPIRES, new_ask
from ..errors import BackOffError, WorkerNotReadyError
from ..once import ClaimedCall, claimed, stable_id
from ..services import Services
from ..simulation.adapter import AdapterError, InputError
from ..simulation.names import unmet_requirements
from ..simulation.registry import AdapterProcess, AdapterRegistry

_RETRY_SECONDS = 0.1
_NOTE_CHARS = 600


class StageAttempt(Frozen):
    """The stored result of one attempt. With neither a result nor an error, the attempt ran out of time."""

    asked: str
    """A digest of the simulation's request."""
    result: str | None = None
    error: str | None = None
    seconds: float = 0
    repeats: int = 0


@dataclass(frozen=True)
class _StageContext:
    services: Services
    stage: StageInput
    accepted: AcceptedRequest
    results: Sequence[Result]
    request_digest: str


async def run_stage(services: Services, stage: StageInput) -> StageResult:
    """Make the stage's next attempt, after reading its earlier ones from the store."""
    values = services.values
    accepted = await values.load_record(AcceptedRequest, stage.run.pin)
    results = [await values.load_record(Result, digest) for digest in stage.results]
    request_digest = stable_id(accepted.request.encode().decode())
    ctx = _StageContext(services, stage, accepted, results, request_digest)
    # The claim of a side effect leaves the request out, so that not even a Reset with other inputs repeats it.
    at_most_once = accepted.has_side_effects and stage.kind == "experiment"
    # A retried study can have the same request and another answer, which needs a reproduction of its own.
    answer = (*stage.results, stage.study.trials) if stage.study else ()
    seconds, repeats = 0.0, 0
    for number in range(accepted.attempts):
        name = stable_id(stage.round, stage.kind, number, None if at_most_once else request_digest, *answer)
        async with claimed(values.store, stage.run.key, name, StageAttempt) as call:
            if at_most_once and (call.result.asked != request_digest if call.result else call.earlier_starts):
                problem = "the adapter was started before, its outcome is unknown, and it runs at most once"
                return await _fail(ctx, "outcome_unknown", f"{problem}; check what it did", 0, 0)
            attempt = call.result or await _make_attempt(ctx, call, stage.seconds_left - seconds)
        seconds, repeats = seconds + attempt.seconds, repeats + attempt.repeats
        if attempt.result is not None:
            return await _succeed(ctx, attempt.result, number, seconds, repeats)
        if attempt.error is None:
            return await _fail(ctx, "budget", f"max_runtime_ms ({accepted.runtime_ms:,}) was used up", number, seconds)
        if number + 1 == accepted.attempts:
            problem = f"{attempt.error} (attempt {number + 1} of {accepted.attempts})"
            return await _fail(ctx, "task", problem, number, seconds)
        if call.result is None:
            # Temporal retries the activity, so that its history shows each attempt.
            raise BackOffError(attempt.error, _RETRY_SECONDS)
    raise AssertionError("unreachable")


async def report_losses(services: Services, stage: StageInput) -> StageResult:
    """Ask an operator about a stage that keeps losing its worker."""
    problem = f"This stage lost its worker {limits.LOSSES} times."
    if (await services.values.load_record(AcceptedRequest, stage.run.pin)).in_evaluation:
        return StageResult(journal=stage.journal, failure=Failure(kind="task", message=problem))
    detail = AskDetail(question=f"{problem} Try again, or fail it?")
    seed = stable_id(stage.run.key, stage.label, stage.asks)
    ask = await new_ask(services, seed, "lost_worker", stage.label, NEVER_EXPIRES, detail)
    return StageResult(journal=stage.journal, ask=ask.replace(takes_value=False))


async def _make_attempt(ctx: _StageContext, call: ClaimedCall[StageAttempt], seconds_left: float) -> StageAttempt:
    domain, adapters = ctx.accepted.request.domain, ctx.services.adapters
    if await adapters.spec(domain) is None:
        raise WorkerNotReadyError(f"this worker has no adapter for {domain} that loads; `chainwright doctor` says why")
    result = error = None
    computation = Computation(adapters, ctx.accepted, seconds_left, call.start)
    try:
        result = await _compute(ctx, computation)
    except TimeoutError:
        pass
    except (AdapterError, InputError) as problem:
        error = clip(str(problem), limits.ERROR_CHARS)

    async def store() -> StageAttempt:
        return StageAttempt(
            asked=ctx.request_digest,
            result=result and await ctx.services.values.save_record(result),
            error=error,
            seconds=round(computation.seconds, 4),
            repeats=call.earlier_starts,
        )

    return await call.finish(store)


async def _compute(ctx: _StageContext, computation: "Computation") -> Result:
    match ctx.stage.kind:
        case "experiment":
            result_id = uuid.UUID(stable_id(ctx.stage.run.key, ctx.stage.round, ctx.request_digest), version=4)
            return await computation.experiment(str(result_id), ctx.results)
        case "verification":
            return await computation.verify(ctx.results[-1])
        case "reproduction":
            return await _reproduce(ctx, computation)
        case _:
            return await computation.feedback(ctx.results)


async def _reproduce(ctx: _StageContext, computation: "Computation") -> Result:
    """Reproduce the latest result and, if an optimization's answer is among its first trials, its last trial too.

    The first trial in a process is right even if the adapter keeps state, and can win because the later ones are wrong.
    """
    answer, values = await computation.reproduce(ctx.results[-1]), ctx.services.values
    reproduced = answer.reproduction and answer.reproduction.passed
    if not (reproduced and ctx.stage.study and isinstance(ctx.accepted.study, Optimization)):
        return answer
    trials = await TrialPages(values).load(ctx.stage.study.page)
    last = next(trial for trial in reversed(trials) if trial.outputs is not None)
    if last.result is None or last.number == answer.round or trials[answer.round - 1].round != trials[0].round:
        return answer
    check = (await computation.anew().reproduce(await values.load_record(Result, last.result))).reproduction
    if check is None or check.passed:
        return answer
    note = f"trial {last.number} differs in a new process; the adapter must keep nothing between calls"
    return answer.replace(reproduction=check.replace(note=note))


async def _succeed(ctx: _StageContext, digest: str, attempt: int, seconds: float, repeats: int) -> StageResult:
    values = ctx.services.values
    result = await values.load_record(Result, digest)
    passed, note = summarise(ctx.stage.kind, result)
    note = clip(note, _NOTE_CHARS)
    notes = {"experiment": result.experiment.notes, "verification": result.verification and result.verification.notes}
    printed = "\n".join(notes.get(ctx.stage.kind) or ())
    head = await _append_to_journal(
        ctx,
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
        unmet=clip(unmet_requirements(ctx.accepted.require, result.outputs), _NOTE_CHARS),
    )


async def _fail(ctx: _StageContext, kind: ErrorKind, problem: str, attempt: int, seconds: float) -> StageResult:
    head = await _append_to_journal(ctx, attempt=attempt, seconds=seconds, error=problem)
    failure = Failure(kind=kind, task=ctx.stage.label, message=f"{ctx.stage.label}: {problem}")
    return StageResult(journal=head, seconds=seconds, failure=failure)


async def _append_to_journal(ctx: _StageContext, **fields: Any) -> str:
    entry = JournalEntry(parent=ctx.stage.journal, task=ctx.stage.label, at=datetime.now(UTC), **fields)
    return (await ctx.services.journal.append(entry))[0]


def summarise(kind: StageKind, result: Result) -> tuple[bool, str]:
    """Return whether the stage passed, and a line about it for the timeline."""
    verification, reproduction, feedback = result.verification, result.reproduction, result.feedback
    if kind == "verification" and verification:
        if not verification.holds:
            failed = [_describe_check(check) for check in verification.checks if not check.passed]
            return False, "; ".join(failed) or "it has no check"
        by = "step halving (weaker evidence)" if verification.weak else "its checks"
        verified = f"verified by {by}" if verification.error is None else f"verified, error {verification.error:.3g}"
        return True, f"{verification.summary}; the solver is {verified}" if verification.summary else verified
    if kind == "reproduction" and reproduction:
        return (True, "reproduced") if reproduction.passed else (False, _describe_check(reproduction))
    if kind == "feedback":
        return (True, feedback.why) if feedback else (False, "no change of inputs would help")
    chosen = ", ".join(f"{name} = {json.dumps(result.inputs[name])}" for name in result.chosen)
    return True, f"computed with {chosen}, chosen for the tolerance" if chosen else "computed"


def _describe_check(check: Check) -> str:
    text = check.name
    if check.measured is not None and check.limit is not None:
        text += f" ({check.measured:.3g}, limit {check.limit:.3g})"
    return f"{text}: {check.note}" if check.note else text


class Computation:
    """Has one method for each stage, which returns the round's `Result` with that stage's part added.

    Only computing counts against `seconds_left`, and each method raises `TimeoutError` when it is used up. `on_start`
    is awaited once, just before the adapter first runs. A `trial` runs in a warm process.
    """

    def __init__(
        self,
        adapters: AdapterRegistry,
        accepted: AcceptedRequest,
        seconds_left: float,
        on_start: Callable[[], Awaitable[Any]],
        *,
        trial: bool = False,
    ) -> None:
        self._trial = trial
        self._adapters = adapters
        self._accepted = accepted
        self._seconds_left = seconds_left
        self._on_start: Callable[[], Awaitable[Any]] | None = on_start
        self.seconds = 0.0

    def anew(self) -> Self:
        """Restore the full time for a further trial, since `max_runtime_ms` applies to each."""
        self._seconds_left += self.seconds
        return self

    async def experiment(self, result_id: str, earlier: Sequence[Result]) -> Result:
        inputs = self._accepted.request.inputs
        if self._accepted.chooses_inputs:
            return await self._choose_inputs(result_id, inputs)
        if earlier and (feedback := earlier[-1].feedback):
            inputs = {**earlier[-1].inputs, **feedback.changes}
        return await self._run(result_id, len(earlier) + 1, inputs)

    async def verify(self, result: Result) -> Result:
        if result.verification:
            return result  # It was verified when its inputs were chosen.
        async with self._process() as process:
            seconds = self._seconds_left - self.seconds
            return result.replace(verification=await process.verify(result.inputs, result.experiment, seconds))

    async def reproduce(self, result: Result) -> Result:
        async with self._process() as process:
            return result.replace(reproduction=await process.reproduce(result))

    async def feedback(self, results: Sequence[Result]) -> Result:
        result, tolerance = results[-1], self._accepted.tolerance or 0
        if result.meets(tolerance):
            why = f"the error of {result.error:.3g} is within the tolerance of {tolerance:g}, so the loop ends"
            return result.replace(feedback=Proposal(changes={}, why=why))
        async with self._process() as process:
            return result.replace(feedback=await process.feedback(results, tolerance))

    async def _choose_inputs(self, result_id: str, defaults: dict[str, Any]) -> Result:
        """Let feedback change the inputs that a single run left open to meet the tolerance. Return the last try."""
        tries: list[Result] = []
        inputs = defaults
        while True:
            result = await self.verify(await self._run(result_id, len(tries) + 1, inputs))
            can_improve = result.level or (result.verification and result.verification.unstable)
            if result.meets(self._accepted.tolerance) or not can_improve or len(tries) + 1 == limits.ROUNDS:
                break
            tries.append(await self.feedback([*tries, result.replace(fixed=self._accepted.given)]))
            if (feedback := tries[-1].feedback) is None:
                break
            inputs = {**inputs, **feedback.changes}
        chosen = tuple(name for name, value in inputs.items() if value != defaults.get(name))
        return result.replace(round=1, chosen=chosen)

    async def _run(self, result_id: str, number: int, inputs: dict[str, Any]) -> Result:
        adapter = self._accepted.adapter
        assert adapter is not None
        async with self._process() as process:
            experiment = await process.run(inputs)
        return Result(
            id=result_id,
            round=number,
            domain=adapter.domain,
            adapter=adapter.name,
            adapter_version=adapter.version,
            inputs=inputs,
            experiment=experiment,
            digest=result_digest(adapter.domain, adapter.name, adapter.version, inputs, experiment),
            libraries=process.libraries,
        )

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[AdapterProcess]:
        """Reserve a process for the adapter, and count the time that the body takes against the deadline."""
        if self.seconds >= self._seconds_left:
            raise TimeoutError
        fresh = self._accepted.study is not None
        async with self._adapters.reserve(self._accepted.request.domain, self._trial, fresh=fresh) as process:
            if on_start := self._on_start:
                self._on_start = None
                await on_start()
            started = time.monotonic()
            try:
                async with asyncio.timeout(self._seconds_left - self.seconds):
                    yield process
            finally:
                self.seconds += time.monotonic() - started

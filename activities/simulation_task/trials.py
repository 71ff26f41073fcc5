"""The life of a trial: `TrialRunner.run` claims it, computes and verifies it as a single run is, and stores it."""

import asyncio
import json
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ...schemas.contracts import Failure
from ...schemas.simulation import Result
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.study import Calibration, Candidate, Optimization, Study, Trial, Uncertainty, as_number
from ...schemas.text import clip
from ..errors import WorkerNotReadyError
from ..once import claimed, stable_id
from ..services import Services
from ..simulation.adapter import AdapterError, InputError
from ..simulation.names import value_at, with_values
from ..simulation.registry import AdapterRegistry
from ..simulation.results import is_number
from .stages import Computation, summarise

_ERROR_CHARS = 400
_KEPT_NUMBERS = 100
_SPREAD_LIST_LENGTH = 12
_UNKNOWN = "the adapter was started, and its outcome is unknown"


class PauseError(Exception):
    """Ends a study's step before the search is over. With a failure, it ends the study too."""

    def __init__(self, failure: Failure | None = None) -> None:
        super().__init__(failure and failure.message)
        self.failure = failure


class TrialRunner:
    """Runs the trials of one study, each at most once. With `stored_only` it computes none."""

    def __init__(self, services: Services, accepted: AcceptedRequest, key: str, *, stored_only: bool) -> None:
        assert accepted.study is not None
        assert accepted.adapter is not None
        self._services, self._accepted, self._stored_only = services, accepted, stored_only
        self._study, self._adapter = accepted.study, accepted.adapter
        self._key = accepted.trials_key or key
        # This leaves out the number of evaluations, which a retry may raise.
        made_by = (self._adapter.domain, self._adapter.version, self._adapter.source_digest)
        times = self._study.times if isinstance(self._study, Calibration) else ()
        question = (self._study.kind, named_outputs(self._study), times, accepted.tolerance)
        self._digest = stable_id(json.dumps((made_by, question, accepted.request.inputs)))

    async def run(self, candidate: Candidate) -> Trial:
        store = self._services.values.store
        name = stable_id("trial", self._digest, candidate.number, json.dumps(candidate.inputs))
        async with store.batch(), claimed(store, self._key, name, Trial) as call:
            if call.result:
                return call.result.replace(round=candidate.round, method=candidate.method)
            if self._accepted.has_side_effects and call.earlier_starts:
                return await call.finish(partial(self._saved, Trial(**dict(candidate), error=_UNKNOWN, unknown=True)))
            if self._stored_only:
                raise PauseError
            await self._require_same_adapter()
            start = partial(call.start, repeatable=not self._accepted.has_side_effects)
            result_id, repeats = str(uuid.UUID(name, version=4)), call.earlier_starts
            trial, result = await compute_trial(self._services.adapters, self._accepted, candidate, start, result_id)
            if not self._accepted.has_side_effects:
                await self._require_same_adapter()
            return await call.finish(partial(self._saved, trial.replace(repeats=repeats), result))

    async def _require_same_adapter(self) -> None:
        """Stop the study if its adapter has been edited, since trials of two models cannot be compared."""
        domain = self._adapter.domain
        if (now := await self._services.adapters.spec(domain)) is None:
            raise WorkerNotReadyError(
                f"this worker has no adapter for {domain} that loads; `chainwright doctor` says why"
            )
        if message := self._adapter.why_study_cannot_go_on(now):
            raise PauseError(Failure(kind="setup", message=message))

    async def _saved(self, trial: Trial, result: Result | None = None) -> Trial:
        digest = result and await self._services.values.save_record(result)
        return trial.replace(result=digest, error=clip(trial.error, _ERROR_CHARS))


async def compute_trial(
    adapters: AdapterRegistry,
    accepted: AcceptedRequest,
    candidate: Candidate,
    start: Callable[[], Awaitable[Any]],
    result_id: str,
) -> tuple[Trial, Result | None]:
    """Compute and verify a candidate. `start` is awaited just before the adapter first runs."""
    trial = Trial(**dict(candidate))
    given = with_values(accepted.request.inputs, candidate.inputs)
    try:
        inputs = await adapters.normalise(accepted.request.domain, given, True)
    except (AdapterError, InputError) as error:
        return trial.replace(error=str(error)), None
    single = accepted.replace(
        request=accepted.request.replace(inputs=inputs),
        given=tuple(name for name, value in given.items() if value is not None),
    )
    computation = Computation(adapters, single, accepted.runtime_ms / 1000, start, trial=True)
    result, problem = None, ""
    for _ in range(accepted.attempts):
        try:
            result = result or await computation.experiment(result_id, ())
            result = await computation.verify(result)
            trial = trial.replace(outputs=await _outputs(accepted, result))
            problem = ""
        except (AdapterError, InputError) as error:
            problem = str(error)
            continue
        except TimeoutError:
            problem = f"max_runtime_ms ({accepted.runtime_ms:,}) was used up"
        except _UnusableError as error:
            problem = str(error)
        break
    unknown = accepted.has_side_effects and result is None
    trial = trial.replace(error=problem, seconds=round(computation.seconds, 4), unknown=unknown)
    return trial, result and result.replace(round=candidate.number)


async def _outputs(accepted: AcceptedRequest, result: Result) -> dict[str, Any]:
    """Return the outputs that the search sees, or raise `_UnusableError` if the result cannot count."""
    study, tolerance = accepted.study, accepted.tolerance
    assert study is not None
    if result.level is None:
        raise _UnusableError(f"failed verification: {summarise('verification', result)[1]}")
    if not result.meets(tolerance):
        size = "unknown" if result.error is None else f"{result.error:.3g}"
        raise _UnusableError(f"its error is {size}, and the tolerance is {tolerance:g}")
    outputs = result.outputs
    numbers = [(name, value) for name, value in outputs.items() if is_number(value)]
    if isinstance(study, Uncertainty):
        lists = {name: each for name, each in outputs.items() if isinstance(each, list)}
        short = {name: each for name, each in lists.items() if len(each) <= _SPREAD_LIST_LENGTH}
        numbers += [(f"{name}[{at}]", one) for name in short for at, one in enumerate(short[name]) if is_number(one)]
    kept = dict(numbers[:_KEPT_NUMBERS])
    for name in named_outputs(study):
        if isinstance(study, Calibration) and name == study.match:
            kept[name] = await asyncio.to_thread(_sample_series, result, name, study.times)
            continue
        kept[name] = value = value_at(outputs, name)
        may_be_list = isinstance(study, Calibration) and name in study.observed
        if as_number(value) is None and not (may_be_list and isinstance(value, list)):
            hint = f"; name one of its items, such as {name}[0]" if isinstance(value, list) else ""
            raise _UnusableError(f"the adapter gave no number for {name}{hint}")
    return kept


class _UnusableError(Exception):
    """A trial has a result, and the study cannot use it."""


def named_outputs(study: Study) -> list[str]:
    own = [study.output] if isinstance(study, Optimization) else getattr(study, "observed", ())
    return [*own, *study.require]


def _sample_series(result: Result, name: str, times: tuple[float, ...]) -> list[float]:
    from ..simulation.sampling import sample  # It loads SciPy, which a worker needs only for this.

    series = (*result.experiment.series, *(result.verification.series if result.verification else ()))
    if (curve := next((each for each in series if each.name == name), None)) is None:
        names = ", ".join(f'"{each.name}"' for each in series) or "none"
        raise _UnusableError(f'the adapter gave no series "{name}"; it gave {names}')
    try:
        return sample(curve, times)
    except ValueError as error:
        raise _UnusableError(f'the series "{name}" {error}') from None

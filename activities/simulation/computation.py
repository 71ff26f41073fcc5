"""What one stage of a round computes, under a deadline that counts computing time alone."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from ...schemas import limits
from ...schemas.simulation import Proposal, Result, result_digest
from ...schemas.simulation_contracts import AcceptedRequest
from .registry import AdapterProcess, AdapterRegistry

T = TypeVar("T")


class Computation:
    """Each method gives the round's result with one more part. It raises `TimeoutError` when the time is used up."""

    def __init__(
        self,
        laboratory: AdapterRegistry,
        order: AcceptedRequest,
        seconds_left: float,
        on_start: Callable[[], Awaitable[Any]],
    ) -> None:
        self._laboratory = laboratory
        self._order = order
        self._seconds_left = seconds_left
        self._on_start: Callable[[], Awaitable[Any]] | None = on_start
        self.seconds = 0.0

    async def experiment(self, result_id: str, earlier: Sequence[Result]) -> Result:
        inputs = self._order.request.inputs
        if self._order.chooses_inputs:
            return await self._choose(result_id, inputs)
        if earlier and (feedback := earlier[-1].feedback):
            inputs = {**earlier[-1].inputs, **feedback.changes}
        return await self._run(result_id, len(earlier) + 1, inputs)

    async def verify(self, result: Result) -> Result:
        if result.verification:
            return result  # It was verified when its inputs were chosen.
        left = self._seconds_left - self.seconds
        verification = await self._timed(lambda bench: bench.verify(result.inputs, result.experiment, left))
        return result.model_copy(update={"verification": verification})

    async def reproduce(self, result: Result) -> Result:
        return result.model_copy(update={"reproduction": await self._timed(lambda bench: bench.reproduce(result))})

    async def feedback(self, results: Sequence[Result]) -> Result:
        result, tolerance = results[-1], self._order.tolerance or 0
        if result.meets(tolerance):
            why = f"the error of {result.error:.3g} is within the tolerance of {tolerance:g}, so the loop ends"
            return result.model_copy(update={"feedback": Proposal(changes={}, why=why)})
        return result.model_copy(
            update={"feedback": await self._timed(lambda bench: bench.feedback(results, tolerance))}
        )

    async def _choose(self, result_id: str, defaults: dict[str, Any]) -> Result:
        """A single run: feedback changes the inputs that the request left open, until the tolerance is met."""
        tries: list[Result] = []
        inputs = defaults
        while True:
            result = await self.verify(await self._run(result_id, len(tries) + 1, inputs))
            mendable = result.level or (result.verification and result.verification.unstable)
            if result.meets(self._order.tolerance) or not mendable or len(tries) + 1 == limits.ROUNDS:
                break
            tries.append(await self.feedback([*tries, result.model_copy(update={"fixed": self._order.given})]))
            if (feedback := tries[-1].feedback) is None:
                break
            inputs = {**inputs, **feedback.changes}
        chosen = tuple(name for name, value in inputs.items() if value != defaults.get(name))
        return result.model_copy(update={"round": 1, "chosen": chosen})

    async def _run(self, result_id: str, number: int, inputs: dict[str, Any]) -> Result:
        adapter = self._order.adapter
        assert adapter is not None

        async def run(bench: AdapterProcess) -> Result:
            experiment = await bench.run(inputs)
            return Result(
                id=result_id,
                round=number,
                domain=adapter.domain,
                adapter=adapter.name,
                adapter_version=adapter.version,
                inputs=inputs,
                experiment=experiment,
                digest=result_digest(adapter.domain, adapter.name, adapter.version, inputs, experiment),
                libraries=bench.libraries,
            )

        return await self._timed(run)

    async def _timed(self, work: Callable[[AdapterProcess], Awaitable[T]]) -> T:
        if self.seconds >= self._seconds_left:
            raise TimeoutError
        async with self._laboratory.reserve(self._order.request.domain) as bench:
            if on_start := self._on_start:
                self._on_start = None
                await on_start()
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._seconds_left - self.seconds):
                    return await work(bench)
            finally:
                self.seconds += time.monotonic() - began

"""A user's workflows and activities. The sandbox imports this module anew for each workflow."""

import asyncio
import os
import time
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from chainwright import starter
from chainwright.starter import ChainError, current_call, run_chain

calls = []
resumed = []
"""A paused call goes on once this has an item."""


class Order(BaseModel):
    number: str
    due: date


@dataclass
class Parcel:
    kilograms: float


@activity.defn(name="ShipOrder")
async def ship(parcel: Parcel, express: bool = False, then: str = "") -> Parcel:
    """Ship a parcel."""
    calls.append((parcel, express, activity.info(), current_call()))
    if then == "raise":
        raise ApplicationError("no such address")
    if then == "gateway":
        raise type("HTTPError", (Exception,), {"status_code": 504})("the gateway gave up")
    if then == "huge":
        return os.urandom(2_000_000).hex()
    while then == "pause" and len(calls) == 1 and not resumed:
        await asyncio.sleep(0.05)
    try:
        while then == "hang" and len(calls) == 1:
            activity.heartbeat()
            await asyncio.sleep(0.05)
    except asyncio.CancelledError:
        calls.append("cancelled")
        raise
    return parcel


@activity.defn
def whoami() -> str:
    time.sleep(0.1)
    return current_call().vars["customer"]


@activity.defn
async def own(fail: bool) -> str:
    if fail:
        raise TimeoutError("mine")
    return "own"


@workflow.defn
class Caller:
    """Calls `run_chain` with these arguments, and returns its output or describes its error."""

    @workflow.run
    async def run(self, arguments: dict[str, Any]) -> Any:
        try:
            return await run_chain(**arguments)
        except ChainError as error:
            return {"error": type(error).__name__, "message": error.message, **vars_of(error)}


def vars_of(error):
    return {name: getattr(error, name) for name in ("run_id", "kind", "task")}


@workflow.defn
class Typed:
    @workflow.run
    async def run(self, chain: str) -> str:
        from chainwright.schemas import Budget

        given, budget = Order(number="A-17", due=date(2027, 1, 31)), Budget(tool_calls=5)
        order = await starter.run_chain(chain, given, result_type=Order, budget=budget)
        return f"{order.number} {order.due + timedelta(days=1)}"


@workflow.defn
class Repeater:
    """Waits for an operator's retry after a failure."""

    retried = False

    @workflow.run
    async def run(self, chain: str) -> Any:
        try:
            return await run_chain(chain)
        except starter.ChainFailedError as error:
            await workflow.wait_condition(lambda: self.retried)
            return await run_chain(chain, id=error.run_id)

    @workflow.signal
    def go_on(self) -> None:
        self.retried = True


@workflow.defn
class Oversized:
    @workflow.run
    async def run(self) -> None:
        await run_chain("flow", "x" * 3_000_000)


@workflow.defn
class Unrelated:
    @workflow.run
    async def run(self, fail: bool) -> str:
        options = {"start_to_close_timeout": timedelta(seconds=60), "retry_policy": RetryPolicy(maximum_attempts=1)}
        return await workflow.execute_activity(own, fail, **options)


WORKFLOWS = [Caller, Typed, Repeater, Oversized, Unrelated]

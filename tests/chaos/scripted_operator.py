"""A scripted operator. It answers each ask once, with a plain signal, and never checks that the answer was applied."""

import asyncio
import random
import time
from datetime import timedelta

from temporalio.service import RPCError, RPCStatusCode

from chainwright.schemas.errors import UnavailableError

from .evidence import SentAnswer, read_calls

_OPPOSITE = {"approve": "reject", "reject": "approve", "retry": "fail", "done": "retry", "fail": "retry"}


async def retry_while_down(attempt):
    """LoggedCall `attempt` again and again while the server is down, and return its result."""
    while True:
        try:
            return await attempt()
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND and "amespace" not in error.message:
                raise
        except UnavailableError:
            pass
        await asyncio.sleep(0.2)


class Operator:
    def __init__(self, project, temporal, seed, workers):
        self.answers = []
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.held = set()
        """The asks that wait for `may_answer`, until the server has their answers."""
        self._project, self._temporal, self._seed, self._workers = project, temporal, seed, workers

    async def work(self):
        seen = set()
        async with asyncio.TaskGroup() as group:
            while True:
                for ask in await retry_while_down(self._project.client.approvals):
                    if ask.id not in seen:
                        seen.add(ask.id)
                        group.create_task(self._handle(ask))
                await asyncio.sleep(0.3)

    async def _handle(self, ask):
        ref = ask.arguments["ref"] if ask.kind in ("approval", "unknown_outcome") else None
        # Seeded by the call, so that a seed gives the same verdicts in whatever order the asks come.
        rng = random.Random(f"{self._seed} {ask.kind} {ref}")
        await asyncio.sleep(rng.uniform(0, 0.8))
        if not self.may_answer.is_set():
            self.held.add(ask.id)
            await self.may_answer.wait()
        action, value = self._decide(ask, ref, rng.random())
        await self._send(ask, ref, action, value)
        self.held.discard(ask.id)
        if rng.random() < 0.25:
            await asyncio.sleep(rng.choice((0, 0, 0.3, 2)))
            await self._send(ask, ref, _OPPOSITE[action], None)

    def _decide(self, ask, ref, draw):
        is_order = ask.run_id.startswith("order")
        if ask.kind == "approval":
            if is_order:
                return "reject" if ask.run_id.endswith("9") else "approve", None
            if draw < 0.2:
                return "reject", None
            return "approve", {"ref": ref, "amount": ask.arguments["amount"] + 1000} if draw < 0.4 else None
        if ask.kind == "unknown_outcome":
            for effect in read_calls(self._project.root / "effects.jsonl"):
                if effect.ref == ref:
                    return "done", f"{effect.receipt} {ref} {effect.amount}"
            if is_order and ref.endswith("pay"):
                return "fail", None
        return "retry", None

    async def _send(self, ask, ref, action, value):
        payload = {"ask": ask.id, "action": action, "by": "operator", "value": value}
        handle, at, acknowledged = self._temporal.get_workflow_handle(ask.run_id), time.time(), True
        try:
            await retry_while_down(lambda: handle.signal("answer", payload, rpc_timeout=timedelta(seconds=10)))
        except RPCError:
            # The run has ended, perhaps on a copy of this answer whose acknowledgement died with the server.
            acknowledged = False
        amount = (value or ask.arguments)["amount"] if action == "approve" else None
        edited = action == "approve" and value is not None
        self.answers.append(
            SentAnswer(ask.id, ask.run_id, ask.kind, ref, action, amount, edited, at, acknowledged, len(self._workers))
        )

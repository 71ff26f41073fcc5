"""The baseline: a minimal hand-written Temporal workflow, which keeps messages as files named by their hash.

Each call is an activity, and the tool calls of a turn run in parallel. It does not stream, sync its files, claim its
calls, check a policy or keep its tool out of the worker's process.
"""

import asyncio
import hashlib
import json
import uuid
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from common import ADDRESS, MODEL_URL, append_line, bytes_in, fetch, history_bytes, serve_workloads
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

BLOBS = Path("blobs")
TIMEOUT = timedelta(minutes=1)
TOOLS = [{"type": "function", "function": {"name": "fetch", "parameters": {"type": "object"}}}]
http = httpx.AsyncClient(trust_env=False)


def append(parent: str | None, message: dict[str, Any]) -> str:
    blob = json.dumps([parent, message]).encode()
    (BLOBS / (digest := hashlib.sha256(blob).hexdigest())).write_bytes(blob)
    return digest


@cache
def read(digest: str) -> tuple[str | None, dict[str, Any]]:
    return json.loads((BLOBS / digest).read_bytes())


@activity.defn
async def think(heads: list[str]) -> tuple[str, str, int]:
    """Return the conversation's new head, the reply's text and its number of tool calls."""
    head, *parallel_results = heads
    for result in parallel_results:
        head = append(head, read(result)[1])
    messages, digest = [], head
    while digest:
        digest, message = read(digest)
        messages.append(message)
    body = {"model": "bench", "messages": messages[::-1], "tools": TOOLS}
    reply = (await http.post(f"{MODEL_URL}/chat/completions", json=body)).json()["choices"][0]["message"]
    return append(head, reply), reply["content"] or "", len(reply.get("tool_calls", ()))


@activity.defn
async def act(head: str, index: int) -> str:
    call = read(head)[1]["tool_calls"][index]
    result = fetch(**json.loads(call["function"]["arguments"]))
    return append(head, {"role": "tool", "tool_call_id": call["id"], "content": result})


@activity.defn
async def step() -> str:
    return append_line()


@workflow.defn
class Loop:
    @workflow.run
    async def run(self, head: str) -> str:
        heads = [head]
        while True:
            head, reply, calls = await workflow.execute_activity(think, heads, start_to_close_timeout=TIMEOUT)
            if reply:
                return reply
            heads = await asyncio.gather(
                *(workflow.execute_activity(act, args=(head, n), start_to_close_timeout=TIMEOUT) for n in range(calls))
            )


@workflow.defn
class Steps:
    @workflow.run
    async def run(self, count: int) -> None:
        for _ in range(count):
            await workflow.execute_activity(step, start_to_close_timeout=TIMEOUT)


async def main() -> None:
    client, runs = await Client.connect(ADDRESS), []

    async def loop(prompt: str) -> str:
        runs.append(uuid.uuid4().hex)
        head = append(None, {"role": "user", "content": prompt})
        return await client.execute_workflow(Loop.run, head, id=runs[-1], task_queue="baseline")

    async def stored() -> int:
        return bytes_in(BLOBS) + sum([await history_bytes(client, run) for run in runs])

    async def steps(count: int) -> None:
        await client.execute_workflow(Steps.run, count, id=uuid.uuid4().hex, task_queue="baseline")

    runner = UnsandboxedWorkflowRunner()
    async with Worker(
        client, task_queue="baseline", workflows=[Loop, Steps], activities=[think, act, step], workflow_runner=runner
    ):
        await serve_workloads(loop, stored, steps)


BLOBS.mkdir()
asyncio.run(main())

"""Pydantic AI on Temporal, with its defaults."""

import asyncio
import uuid

import common
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


async def fetch(turn: int, turns: int, size: int) -> str:
    """Fetch one page."""
    return common.fetch(turn, turns, size)


model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=common.MODEL_URL, api_key="none"))
agent = Agent(model, name="agent", tools=[fetch], capabilities=[TemporalDurability()])


@workflow.defn
class Loop(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=None))).output


async def main() -> None:
    client, runs = await Client.connect(common.ADDRESS, plugins=[PydanticAIPlugin()]), []

    async def loop(prompt: str) -> str:
        runs.append(uuid.uuid4().hex)
        return await client.execute_workflow(Loop.run, prompt, id=runs[-1], task_queue="pydantic-ai")

    async def stored() -> int:
        return sum([await common.history_bytes(client, run) for run in runs])

    async with Worker(client, task_queue="pydantic-ai", workflows=[Loop], workflow_runner=UnsandboxedWorkflowRunner()):
        await common.serve_workloads(loop, stored)


asyncio.run(main())

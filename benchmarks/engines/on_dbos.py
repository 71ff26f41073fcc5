"""DBOS on SQLite, with one step for each call."""

import asyncio
import json
import sqlite3
from contextlib import closing
from typing import Any

from common import MODEL_URL, append_line, fetch, serve_workloads
from dbos import DBOS
from openai import OpenAI

TOOLS = [{"type": "function", "function": {"name": "fetch", "parameters": {"type": "object"}}}]
DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "WARNING"})
openai = OpenAI(base_url=MODEL_URL, api_key="none")


@DBOS.step()
def think(messages: list[Any]) -> dict[str, Any]:
    reply = openai.chat.completions.create(model="bench", messages=messages, tools=TOOLS)
    return reply.choices[0].message.model_dump(exclude_none=True)


@DBOS.step()
def act(call: dict[str, Any]) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call["id"], "content": fetch(**json.loads(call["function"]["arguments"]))}


@DBOS.workflow()
def agent(prompt: str) -> str:
    messages: list[Any] = [{"role": "user", "content": prompt}]
    while calls := (reply := think(messages)).get("tool_calls"):
        messages += [reply, *map(act, calls)]
    return reply["content"]


@DBOS.step()
def step() -> str:
    return append_line()


@DBOS.workflow()
def sequence_of_steps(count: int) -> None:
    for _ in range(count):
        step()


async def steps(count: int) -> None:
    await asyncio.to_thread(sequence_of_steps, count)


async def loop(prompt: str) -> str:
    return await asyncio.to_thread(agent, prompt)


async def stored() -> int:
    with closing(sqlite3.connect("dbos.db")) as database:
        return database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


DBOS.launch()
asyncio.run(serve_workloads(loop, stored, steps))
DBOS.destroy()

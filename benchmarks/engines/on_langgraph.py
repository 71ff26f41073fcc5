"""LangGraph with its SQLite checkpointer, writing each checkpoint before the next step."""

import asyncio
import sqlite3
import uuid

from common import MODEL_URL, fetch, serve_workloads
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

model = ChatOpenAI(model="bench", base_url=MODEL_URL, api_key="none").bind_tools([fetch])
database = sqlite3.connect("checkpoints.db", check_same_thread=False)

builder = StateGraph(MessagesState)
builder.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode([fetch]))
builder.add_edge(START, "think")
builder.add_conditional_edges("think", tools_condition)
builder.add_edge("tools", "think")
graph = builder.compile(checkpointer=SqliteSaver(database))


async def loop(prompt: str) -> str:
    config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 10_000}
    return graph.invoke({"messages": [("user", prompt)]}, config, durability="sync")["messages"][-1].content


async def stored() -> int:
    return database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


asyncio.run(serve_workloads(loop, stored))

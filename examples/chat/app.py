"""The chat's web server: `uvicorn app:app --port 8080`, beside `chainwright serve`.

It holds the API's token, chooses the vars, and passes on to the browser only what the customer may see.
"""

import json
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import httpx
from fastapi import Body, Cookie, FastAPI, HTTPException, Response
from fastapi.sse import EventSourceResponse
from fastapi.staticfiles import StaticFiles

CUSTOMER = "ada"  # Take this from your own sign-in.

app = FastAPI(openapi_url=None)
api = httpx.AsyncClient(
    base_url=os.environ.get("CHAT_API_URL", "http://127.0.0.1:8000"),
    headers={"Authorization": f"Bearer {os.environ['CHAT_API_TOKEN']}"},
    timeout=60,
    trust_env=False,
)
last_runs: dict[str, str] = {}  # Each session's newest run. Keep this in your database.
Session = Annotated[str, Cookie()]


@app.post("/messages", status_code=204)
async def send(
    text: Annotated[str, Body(embed=True, max_length=4_000)], response: Response, session: Session = ""
) -> None:
    """Start the conversation's next turn."""
    turn = {"workflow": "support", "input": text, "vars": {"customer": CUSTOMER}, "continues": last_runs.get(session)}
    started = await api.post("/runs", json=turn)
    if started.is_error:
        print("the turn was refused:", started.text)
        raise HTTPException(409)
    session = session if session in last_runs else secrets.token_urlsafe()
    last_runs[session] = started.json()["id"]
    response.set_cookie("session", session, httponly=True, samesite="strict")


@app.post("/stop", status_code=204)
async def stop(session: Session) -> None:
    if run := last_runs.get(session):
        await api.post(f"/runs/{run}/cancel")


@app.get("/events", response_class=EventSourceResponse)
async def follow(session: Session = "") -> AsyncIterator[dict[str, Any]]:
    """Stream the newest turn. The record's `output`, errors and asks stay here."""
    if session not in last_runs:
        yield {"status": "COMPLETED", "ended": True}
        return
    async with api.stream("GET", f"/runs/{last_runs[session]}/events") as events:
        name = ""
        async for line in events.raise_for_status().aiter_lines():
            field, _, value = line.partition(": ")
            name = value if field == "event" else name
            data = json.loads(value) if field == "data" else {}
            if name in ("token", "reset") and data.get("task") == "answer":
                yield {"message": data["message"], "text": data.get("text")}
            elif name == "run" and data:
                yield {"status": data["status"], "ended": data["ended_at"] is not None, "reply": data["reply"]}


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))

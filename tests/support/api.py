"""The HTTP API on a loopback port, in the test's own event loop."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx

from chainwright.runtime.project import Project
from chainwright.starter.api.app import ApiServer
from chainwright.starter.api.tokens import TokenFile
from support.builders import chain, task
from support.project import TEST_WAIT_SECONDS, until

BOTH = ("submit", "approve")


class Api:
    def __init__(self, project, server, http):
        self.project, self.server, self.http, self.url = project, server, http, server.url
        self.tokens = TokenFile(Project(project.root))

    def token(self, principal="ana", scope="north", roles=BOTH):
        """Add a token and return the headers that carry it."""
        return {"Authorization": f"Bearer {self.tokens.add(principal, scope, roles)[1]}"}

    async def get(self, path, headers=None, status=200):
        return checked(await self.http.get(path, headers=headers), status)

    async def post(self, path, body=None, headers=None, status=200):
        return checked(await self.http.post(path, json=body, headers=headers), status)

    async def start(self, workflow, headers=None, **fields):
        return (await self.post("/runs", {"workflow": workflow, **fields}, headers, 201))["id"]

    async def result(self, run, headers=None):
        return await self.get(f"/runs/{run}?wait={TEST_WAIT_SECONDS}", headers)


def checked(response, status):
    """Check a response's status, and return its body or its error message."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    body = response.json()
    if status < 400:
        return body
    assert list(body) == ["detail"]
    return body["detail"]


async def events(response):
    name = None
    async for line in response.aiter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


@asynccontextmanager
async def serving(project, **options):
    """Serve a project with two workflows: `echo` returns its input, and `ask` waits for an approval."""
    project.write("workflows/echo.json", chain(task("echo"), id="echo"))
    project.write("workflows/ask.json", asking())
    server = ApiServer(Project(project.root), "127.0.0.1", 0, **options)
    running = asyncio.create_task(server.serve())
    try:
        await until(lambda: server.started or running.done(), "the API")
        # There is no TLS here, and loading the certificates would take longer than most tests.
        async with httpx.AsyncClient(
            base_url=server.url, timeout=TEST_WAIT_SECONDS * 2, trust_env=False, verify=False
        ) as http:
            yield Api(project, server, http)
    finally:
        server.should_exit = True
        await running


def asking(**approval):
    return chain(task("ask", "approval", approval={"question": "Go?", **approval}, goto="end"), id="ask")

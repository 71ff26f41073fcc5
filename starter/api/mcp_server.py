"""Offers chosen workflows as MCP tools, over stdio or streamable HTTP. It keeps no state, since the runs do."""

import asyncio
import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import aclosing, nullcontext, suppress
from importlib.metadata import version
from typing import Any

from fastapi import HTTPException, Request
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from ...compiler.json_schema import find_violation
from ...runtime.inputs import checked_vars, unfit_input
from ...runtime.store.metadata import IdTakenError
from ...schemas import limits
from ...schemas.errors import ChainwrightError, RefusedError
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import Plan
from ...schemas.record import Status
from ...schemas.stored import Caller
from ...schemas.text import clip
from ..runs.checks import request_digest
from ..runs.reader import RunReader
from ..runs.start import CompiledDefinition, RunStarter, open_runs
from .auth import AppState
from .errors import to_http_error
from .mcp_results import GET_RUN, RunResult, result_of

_IDEMPOTENCY_KEY = "chainwright/idempotency-key"
_NAME_CHARS = 64
_POLL_SECONDS, _MAX_POLL_SECONDS = 0.25, 1
_GET_RUN_TOOL = types.Tool(
    name=GET_RUN,
    description="Wait briefly for a run that another tool of this server has started, and give its result or status.",
    input_schema={"type": "object", "properties": {"run_id": {"type": "string"}}, "required": ["run_id"]},
    output_schema=RunResult.model_json_schema(),
    annotations=types.ToolAnnotations(read_only_hint=True),
)

_log = logging.getLogger("chainwright")


class McpServer:
    """The workflows that are offered, and the vars of their runs. As an ASGI application it is the HTTP endpoint."""

    def __init__(self, state: AppState, workflows: Sequence[str], variables: Mapping[str, str]) -> None:
        self.state = state
        self.variables = checked_vars(variables)
        self.workflows: dict[str, str] = {}
        """Each workflow's name, by the name of its tool."""
        for workflow in workflows:
            # Model providers take no other characters in a tool's name.
            tool = re.sub(r"[^A-Za-z0-9_-]", "_", workflow)[:_NAME_CHARS]
            if tool == GET_RUN or self.workflows.setdefault(tool, workflow) != workflow:
                raise RefusedError(f'the tool of "{workflow}" would be named "{tool}", as another is; rename its file')

    async def check(self) -> None:
        """Raise `RefusedError` unless every workflow exists and compiles."""
        session = _Session(self, self.state.local_caller())
        for workflow in self.workflows.values():
            await session.compile(workflow)

    async def serve_stdio(self) -> None:
        """Serve this user on standard input and output, until the input is closed."""
        await self.check()
        server = _Session(self, self.state.local_caller()).server()
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        request.state.identity.require("submit")
        server = _Session(self, request.state.identity.caller, request).server()
        # `AuthMiddleware` has checked the token, or else the host, the origin and the account.
        manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=limits.REQUEST_BYTES
        )
        async with manager.run():
            await manager.handle_request(scope, receive, send)


class _Session:
    """Answers the requests of one caller."""

    def __init__(self, offer: McpServer, caller: Caller, request: Request | None = None) -> None:
        self._offer, self._state, self._caller, self._request = offer, offer.state, caller, request

    def server(self) -> Server:
        return Server(
            "chainwright",
            version=version("chainwright"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            # Otherwise the SDK lists the tools for each call, which compiles every workflow.
            get_tool_input_schema=lambda _: None,
        )

    async def compile(self, workflow: str) -> CompiledDefinition:
        project = self._state.project
        if (file := await asyncio.to_thread(project.definition, workflow)) is None:
            raise RefusedError(f'{project.workflows} has no "{workflow}"; {project.suggest_definition(workflow)}')
        return await self._open()[1].compile(file)

    def _open(self) -> tuple[RunReader, RunStarter]:
        """Return a reader and a starter for the caller's scope, with the settings as they are now."""
        state = self._state
        return open_runs(state.project, state.settings(), state.connection, scope=self._caller.scope)

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        tools = []
        for name, workflow in self._offer.workflows.items():
            try:
                tools.append(_describe(name, (await self.compile(workflow)).definition))
            except (RefusedError, HTTPException) as error:
                _log.error('the MCP tool "%s" is left out: %s', name, error)
        return types.ListToolsResult(tools=[*tools, _GET_RUN_TOOL])

    async def _call_tool(self, _: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        arguments, run_id = call.arguments or {}, None
        try:
            if call.name == GET_RUN:
                run_id = self._own_run(arguments.get("run_id"))
            else:
                compiled = await self._offered(call.name)
                if (key := (call.meta or {}).get(_IDEMPOTENCY_KEY)) == "":
                    raise RefusedError(f"{_IDEMPOTENCY_KEY} is empty; give each new call its own key, or leave it out")
                run_id = self._id_prefix(call.name) + request_digest(secrets.token_hex() if key is None else key)[:16]
                await self._start(compiled, arguments, run_id)
            return await self._report(run_id)
        except (ChainwrightError, HTTPException) as error:
            problem = to_http_error(error)
            may_run = run_id and problem.status_code >= 500
            advice = f'. The run "{run_id}" may go on, so ask {GET_RUN} before you start another' if may_run else ""
            return _error(self._state.redact(problem.detail) + advice)

    def _id_prefix(self, tool: str) -> str:
        """Return the start of a run's id. It says whom the run serves, so no other caller can repeat or read it."""
        owner = request_digest(self._offer.workflows[tool], self._caller.encode().decode(), self._offer.variables)
        return f"{tool}-mcp-{owner[:16]}-"

    def _own_run(self, run_id: object) -> str:
        """Return the id if this caller's call of an offered workflow can have had it. No child workflow's id fits."""
        prefixes = "|".join(map(self._id_prefix, self._offer.workflows))
        if not (isinstance(run_id, str) and re.fullmatch(f"({prefixes})[0-9a-f]{{16}}", run_id)):
            raise RefusedError("you have no such run; give the run_id that a tool of this server returned")
        return run_id

    async def _offered(self, tool: str) -> CompiledDefinition:
        if tool not in self._offer.workflows:
            raise MCPError(types.INVALID_PARAMS, f'there is no tool "{clip(tool, _NAME_CHARS)}"')
        try:
            return await self.compile(self._offer.workflows[tool])
        except RefusedError as error:
            # The findings can quote a prompt.
            _log.error("%s", error)
            raise RefusedError("the workflow cannot be run as it is now, and the server's log says why") from None

    async def _start(self, compiled: CompiledDefinition, arguments: dict[str, Any], run_id: str) -> None:
        schema, is_wrapped = _arguments_schema(compiled.definition)
        if problem := await asyncio.to_thread(find_violation, arguments, schema):
            raise RefusedError(unfit_input(compiled.name, problem))
        given, definition = arguments["input"] if is_wrapped else arguments, compiled.definition
        is_task = isinstance(definition, SimulationRequest)
        variables = None if is_task and not definition.proposer else self._offer.variables
        try:
            async with self._state.simulation_checks if is_task else nullcontext():
                await self._open()[1].start(compiled, given, vars=variables, id=run_id, caller=self._caller)
        except IdTakenError:
            raise RefusedError(
                "this idempotency key has started a run with other arguments, or one that is no longer kept; "
                "a new run needs a new key"
            ) from None

    async def _report(self, run_id: str) -> types.CallToolResult:
        """Wait until the run ends or needs a person, but for less than a client would, and say how it stands."""
        reader, record = self._open()[0], None
        with suppress(TimeoutError), reader.connection.translate_errors():
            updates = reader.follow(run_id, _POLL_SECONDS, max_interval=_MAX_POLL_SECONDS)
            async with asyncio.timeout(limits.MCP_WAIT_SECONDS), aclosing(updates):
                async for _, record in updates:
                    if record.status is Status.WAITING_APPROVAL or self._state.closing.is_set():
                        break
        record = self._state.redact.record(record or await reader.status(run_id))
        if self._request:
            # The token may have been revoked during the wait.
            self._state.identify(self._request)
        if record.status.finished and record.status is not Status.COMPLETED:
            return _error(f'the run "{run_id}" is {record.status}' + (f": {record.error}" if record.error else ""))
        with reader.connection.translate_errors():
            result = (await result_of(reader, record)).model_dump(mode="json", exclude_defaults=True)
        text = types.TextContent(text=json.dumps(result, ensure_ascii=False))
        return types.CallToolResult(content=[text], structured_content=result)


def _error(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)


def _describe(name: str, definition: Plan | SimulationRequest) -> types.Tool:
    description = definition.description if isinstance(definition, Plan) else definition.objective
    return types.Tool(
        name=name,
        description=description or f'Runs the workflow "{name}".',
        input_schema=_arguments_schema(definition)[0],
        output_schema=_GET_RUN_TOOL.output_schema,
    )


def _arguments_schema(definition: Plan | SimulationRequest) -> tuple[dict[str, Any], bool]:
    """Return the schema of a tool's arguments, which are always an object, and whether the input is under `input`."""
    if isinstance(definition, SimulationRequest):
        defaults = {name: {"default": value} for name, value in definition.inputs.items()}
        return {"type": "object", "properties": defaults}, False
    schema = definition.input_schema or {"type": "string"}
    if schema.get("type") == "object":
        return schema, False
    inner = json.loads(re.sub(r'("\$ref": "#)(?=[/"])', r"\1/properties/input", json.dumps(schema)))
    at_the_top = {key: inner.pop(key) for key in ("$schema", "$id") if key in inner}
    wrapper = {"type": "object", "properties": {"input": inner}, "required": ["input"], "additionalProperties": False}
    return at_the_top | wrapper, True

"""An MCP server made with the SDK. It serves streamable HTTP on the socket that it inherits, or else stdio."""

import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("sdk", log_level="ERROR")
counted = []


@server.tool(annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
def count() -> str:
    counted.append(1)
    return str(len(counted))


@server.tool()
def add(a: int, b: int) -> dict[str, int]:
    """Add two numbers."""
    return {"sum": a + b}


@server.tool(structured_output=False)
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool()
def crash() -> None:
    os._exit(3)


if len(sys.argv) == 1:
    server.run()
else:
    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])

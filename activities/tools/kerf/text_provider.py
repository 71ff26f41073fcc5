"""The tool provider `text`, which offers kerf's built-in tools to chains."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ....compiler.kerf_params import PARAMS
from ....runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..arguments import coerce_arguments
from ..errors import ToolError, suggest
from ..provider import ToolListing
from ..python.kerf_builtins import TOOLS
from .child import serve_text_tools

_PROVIDER = "text"


class _TextSession:
    """A `ToolSession` on one reserved child process."""

    def __init__(self, child: PooledProcess) -> None:
        self._child = child

    async def call(self, tool: str, given: Any, args: Mapping[str, str], /, **_: Any) -> Value:
        if tool not in TOOLS:
            raise ToolError(f'provider "{_PROVIDER}" has no tool "{tool}"; {suggest(tool, TOOLS, "")}')
        try:
            error, result = await self._child.request((tool, *_text_and_params(tool, given, args)))
        except ProcessDiedError as crash:
            raise ToolError(f"{_PROVIDER}.{tool} crashed: {crash}") from None
        if error is not None:
            raise ToolError(error)
        return Value.of(result)


class TextTools:
    """The `ToolProvider` for `text`."""

    def __init__(self) -> None:
        # A model may choose the pattern and the text, so even these tools run in a process that can be killed.
        self._pool = ProcessPool(f"{serve_text_tools.__module__}:{serve_text_tools.__name__}")

    def names(self) -> list[str]:
        return [_PROVIDER]

    async def list_tools(self, provider: str) -> ToolListing:
        return ToolListing(tuple(map(_spec, sorted(TOOLS))), {})

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[_TextSession]:
        async with self._pool.reserve() as child:
            yield _TextSession(child)

    async def aclose(self) -> None:
        await self._pool.aclose()


def _spec(tool: str) -> ToolSpec:
    params = PARAMS[tool]
    described = {name: {"type": param.json_type, "description": param.must_be} for name, param in params.items()}
    parameters = {
        "type": "object",
        "properties": {"text": {"type": "string"}, **described},
        "required": ["text", *(name for name, param in params.items() if param.required)],
    }
    description = TOOLS[tool].__doc__ or ""
    return ToolSpec(
        provider=_PROVIDER,
        name=tool,
        description=description,
        parameters=parameters,
        repeatable=True,
        read_only=True,
        closed=True,
    )


def _text_and_params(tool: str, given: Any, args: Mapping[str, str]) -> tuple[Any, dict[str, Any]]:
    """Split a call's input, with the task's `args` merged in, into the text and the tool's params."""
    known = PARAMS[tool]
    params = dict(given) if isinstance(given, dict) else {"text": given}
    # A task passes the same args to every tool that it runs, so ignore those meant for other tools.
    params |= {name: value for name, value in args.items() if name in known or name == "text"}
    if "text" not in params:
        raise ToolError('it takes text, or an object with the key "text"')
    text = params.pop("text")
    if unknown := sorted(params.keys() - known.keys()):
        raise ToolError(f"{unknown[0]} is not a parameter; {suggest(unknown[0], known, 'the tool has none')}")
    return text, coerce_arguments(params, _spec(tool).parameters)

"""Renders templates and checks JSON Schemas in child processes.

Both run input that users write. In a child process, a runaway one can be killed and cannot delay heartbeats.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from ..compiler import templates
from ..compiler.json_schema import find_violation
from ..compiler.templates import TemplateError
from ..runtime.processes.pool import ProcessDiedError, ProcessPool
from ..schemas import limits
from ..schemas.values import Value
from . import renderer_child

# The interpreter stops itself at the time limit and reports the line. Killing the process is only for a single
# function call that does not return.
_GRACE_SECONDS = 5

_T = TypeVar("_T")


class Renderer:
    """The asynchronous form of `compiler.templates`. Workers on the same event loop can share one."""

    def __init__(self) -> None:
        self._pool = ProcessPool(f"{renderer_child.__name__}:serve", memory_limit=limits.TEMPLATE_MEMORY_BYTES)

    async def text(
        self, source: str, dot: Value | Mapping[str, Value], *, strict: bool = False, as_json: bool = False
    ) -> str:
        """Render a text template; see `templates.render`."""
        call = partial(templates.render, source, dot, strict=strict, as_json=as_json)
        return await self._run(call) if "{{" in source else source

    async def data(self, shape: Any, variables: Mapping[str, Value], *, as_json: bool = False) -> Any:
        """Render the data templates inside `shape`; see `templates.render_data`."""
        return await self._run(partial(templates.render_data, shape, variables, as_json=as_json))

    async def data_text(self, source: str, variables: Mapping[str, Value], *, as_json: bool = False) -> str:
        """Render a data template as text; see `templates.render_data_text`."""
        return await self._run(partial(templates.render_data_text, source, variables, as_json=as_json))

    async def schema_problem(self, data: Any, schema: dict[str, Any]) -> str | None:
        """Return how the data violates the JSON Schema, or None if it is valid."""
        try:
            return await self._run(partial(find_violation, data, schema))
        except TemplateError as error:
            return f"it cannot be checked against its schema: {error}"

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _run(self, call: Callable[[], _T]) -> _T:
        """Send the call to a child process and return its result. Exceeding a limit raises `TemplateError`."""
        async with self._pool.reserve() as child:
            try:
                async with asyncio.timeout(limits.TEMPLATE_SECONDS + _GRACE_SECONDS):
                    result = await child.request(call)
            except TimeoutError:
                result = TemplateError(f"it ran for longer than the limit of {limits.TEMPLATE_SECONDS} s")
            except ProcessDiedError as error:
                mebibytes = limits.TEMPLATE_MEMORY_BYTES // limits.MIB
                result = TemplateError(f"it may need more than {mebibytes} MiB ({error})")
        if isinstance(result, TemplateError):
            raise result
        return result

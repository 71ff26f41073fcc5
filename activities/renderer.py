"""Runs templates and JSON Schemas in child processes, where a runaway one can be killed and delays no heartbeat."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..compiler import templates
from ..compiler.source.json_schema import find_violation
from ..compiler.templates import TemplateError
from ..runtime.processes.pool import ProcessDiedError, ProcessPool
from ..schemas import limits
from ..schemas.values import Value

# The template engine stops itself at the limit and says where. This is for a single function that will not return.
_GRACE_SECONDS = 5


class Renderer:
    def __init__(self) -> None:
        self._pool = ProcessPool(f"{__name__}:serve", memory_limit=limits.TEMPLATE_MEMORY_BYTES)

    async def text(self, source: str, dot: Value | Mapping[str, Value], *, strict: bool = False) -> str:
        return await self._ask("render_strictly" if strict else "render", source, dot) if "{{" in source else source

    async def data(self, shape: Any, variables: Mapping[str, Value]) -> Any:
        return await self._ask("render_data", shape, variables)

    async def data_text(self, source: str, variables: Mapping[str, Value]) -> str:
        return await self._ask("render_data_text", source, variables)

    async def schema_problem(self, data: Any, schema: dict[str, Any]) -> str | None:
        """Return how the data breaks the schema, if it does."""
        try:
            return await self._ask("schema_problem", data, schema)
        except TemplateError as error:
            return f"it cannot be checked against its schema: {error}"

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _ask(self, *request: Any) -> Any:
        async with self._pool.reserve() as child:
            try:
                async with asyncio.timeout(limits.TEMPLATE_SECONDS + _GRACE_SECONDS):
                    error, result = await child.request(request)
            except TimeoutError:
                error, result = f"it ran for longer than the limit of {limits.TEMPLATE_SECONDS} s", None
            except ProcessDiedError as death:
                error, result = (
                    f"it may need more than {limits.TEMPLATE_MEMORY_BYTES // limits.MIB} MiB ({death})",
                    None,
                )
        if error is not None:
            raise TemplateError(error)
        return result


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "render": templates.render,
    "render_strictly": partial(templates.render, strict=True),
    "render_data": templates.render_data,
    "render_data_text": templates.render_data_text,
    "schema_problem": find_violation,
}


def serve() -> Callable[[tuple[Any, ...]], tuple[str | None, Any]]:
    """Return the request handler of a child process."""
    # Load the engine now, so that the time limit of the first template does not pay for it.
    templates.render("{{.}}", Value("nil", None))

    def handle(request: tuple[Any, ...]) -> tuple[str | None, Any]:
        function, *arguments = request
        try:
            return None, _FUNCTIONS[function](*arguments)
        except TemplateError as error:
            return str(error), None

    return handle

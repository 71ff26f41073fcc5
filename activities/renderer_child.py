"""The entry point of a `Renderer`'s child process.

It is a separate module so that the child starts without importing asyncio, the process pool or the schema checker.
"""

from collections.abc import Callable
from typing import Any

from ..compiler import templates
from ..schemas.values import Value


def serve() -> Callable[[Callable[[], Any]], Any]:
    """Return the request handler. A request is a pickled call, and the reply is its result or its `TemplateError`."""
    # Load the interpreter now, so that importing it does not count against the first template's time limit.
    templates.render("{{.}}", Value("nil", None))

    def handle(call: Callable[[], Any]) -> Any:
        try:
            return call()
        except templates.TemplateError as error:
            return error

    return handle

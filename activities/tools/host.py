"""One tools file, served inside a child process. Only plain data goes back to the worker."""

import contextlib
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ...runtime.child import ChildStartError
from ...runtime.plain_json import NotJsonError, plain
from .call import CurrentCall, serving
from .errors import ToolError, describe, mask_secrets, suggest
from .loader import load
from .manager import RegisteredTool, ToolManager

if TYPE_CHECKING:
    import asyncio


def start(file: str, load_seconds: str) -> Callable[[Any], Any]:
    """The handler. `None` asks for the list of tools; a call is answered with `(error, result)`."""
    host = _Host(Path(file))
    host.load(float(load_seconds))
    return lambda request: host.listing() if request is None else host.answer(*request)


class _Overdue(BaseException):
    """Not an `Exception`, which the file's own retry loop would swallow."""


class _Host:
    def __init__(self, file: Path) -> None:
        self._pid = os.getpid()
        self._file = file
        self._root = file.parent.parent
        self._tools: dict[str, RegisteredTool] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def load(self, seconds: float) -> None:
        try:
            with _alarm(seconds):
                register = getattr(load(self._file), "register", None)
                if not callable(register):
                    raise ToolError("it has no register function; add `def register(manager):` and register its tools")
                self._finish(register(ToolManager(self._tools)))
        except BaseException as error:
            _log(f"{self._file} failed to load", error)
            if isinstance(error, _Overdue):
                why = f"still loading after {seconds:g} s; move slow work into a tool"
            elif isinstance(error, SyntaxError) and error.filename:
                why = f"{type(error).__name__}: {error.msg}"
            else:
                why = describe(error)
            raise ChildStartError(str(ToolError(f"{self._place(error)}: {why}"))) from None

    def listing(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "description": tool.description,
                "parameters": tool.parameters,
                "repeatable": tool.idempotent,
            }
            for name, tool in self._tools.items()
        ]

    def answer(
        self, name: str, given: Any, args: dict[str, str], key: str, policy: dict[str, str]
    ) -> tuple[str | None, Any]:
        try:
            name = self._resolve(name, args)
            # An earlier call may have moved.
            os.chdir(self._root)
            with serving(CurrentCall(key, MappingProxyType(policy))):
                result = self._finish(self._tools[name].fn(given, args))
                try:
                    return None, plain(result)
                except NotJsonError as error:
                    raise ToolError(f"the result of {self._file.stem}.{name} cannot be used: {error}") from None
        except ToolError as error:
            return str(error), None
        except BaseException as error:
            if os.getpid() != self._pid:
                raise  # A process that the tool forked is ending, and its exit code is the tool's business.
            _log(f"tool {self._file.stem}.{name} failed", error)
            return str(ToolError(describe(error))), None

    def _resolve(self, name: str, args: dict[str, str]) -> str:
        if not name:
            name = next(iter(self._tools)) if len(self._tools) == 1 else args.get("tool", "")
        if name in self._tools:
            return name
        advice = suggest(name, self._tools, f"tools/{self._file.name} registers none")
        fault = f'has no tool "{name}"' if name else "needs a tool_name"
        raise ToolError(f'provider "{self._file.stem}" {fault}; {advice}')

    def _finish(self, result: Any) -> Any:
        if inspect.isasyncgen(result):
            result = _collect(result)
        if not inspect.isawaitable(result):
            return result
        import asyncio

        # One loop for the life of the process, since clients and pools made in one call are bound to it.
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(result)

    def _place(self, error: BaseException) -> str:
        """The innermost line in the tools folder."""
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            places.append((error.filename, error.lineno))
        for file, line in reversed(places):
            if Path(file).is_relative_to(self._file.parent):
                return f"{Path(file).relative_to(self._root)}:{line}"
        return str(self._file.relative_to(self._root))


async def _collect(items: Any) -> list[Any]:
    return [item async for item in items]


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """The pool would end a hang too, but could not say at which line."""

    def ring(*_: object) -> None:
        raise _Overdue

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is ring:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _log(heading: str, error: BaseException) -> None:
    # The tool may have closed stderr.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(mask_secrets(f"{heading}\n{''.join(traceback.format_exception(error))}"))

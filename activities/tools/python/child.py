"""One tools file, served inside a child process. Only plain data goes back to the worker."""

import os
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ....runtime.json_data import NotJsonError, to_jsonable
from ....runtime.secrets import given_to_call
from ..arguments import coerce_arguments
from ..errors import NoAnswerError, ToolError, describe, suggest, tool_error_from
from .call import CurrentCall, set_current_call, wait_for_result
from .loader import log_failure
from .manager import RegisteredTool, ToolManager, register_file


def start(file: str, load_seconds: str) -> Callable[[Any], Any]:
    """The handler. `None` asks for the list of tools; a call is answered with `(error, result)`."""
    host = _Host(Path(file))
    host.load(float(load_seconds))
    return lambda request: host.listing() if request is None else host.answer(*request)


class _Host:
    def __init__(self, file: Path) -> None:
        self._pid = os.getpid()
        self._file = file
        self._root = file.parent.parent
        self._tools: dict[str, RegisteredTool] = {}

    def load(self, seconds: float) -> None:
        register_file(self._file, ToolManager(self._tools), seconds)

    def listing(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "description": tool.description,
                "parameters": tool.parameters,
                "repeatable": tool.idempotent,
                "closed": tool.closed,
            }
            for name, tool in self._tools.items()
        ]

    def answer(
        self, name: str, given: Any, args: dict[str, str], key: str, policy: dict[str, str]
    ) -> tuple[ToolError | None, Any]:
        with given_to_call(given, args):
            return self._call(name, given, args, key, policy)

    def _call(
        self, name: str, given: Any, args: dict[str, str], key: str, policy: dict[str, str]
    ) -> tuple[ToolError | None, Any]:
        try:
            tool = self._resolve(name)
            # An earlier call may have moved.
            os.chdir(self._root)
            with set_current_call(CurrentCall(key, MappingProxyType(policy))):
                result = wait_for_result(tool.fn(coerce_arguments(given, tool.parameters), args))
                try:
                    return None, to_jsonable(result)
                except NotJsonError as error:
                    problem = f"it ran, but the result of {self._file.stem}.{name} cannot be used: {error}"
                    raise NoAnswerError(problem) from None
        except ToolError as error:
            return tool_error_from(error, str(error)), None
        except BaseException as error:
            if os.getpid() != self._pid:
                raise  # A process that the tool forked is ending, and its exit code is the tool's business.
            log_failure(f"tool {self._file.stem}.{name} failed", error)
            return tool_error_from(error, describe(error)), None

    def _resolve(self, name: str) -> RegisteredTool:
        if name in self._tools:
            return self._tools[name]
        advice = suggest(name, self._tools, f"tools/{self._file.name} registers none")
        raise ToolError(f'provider "{self._file.stem}" has no tool "{name}"; {advice}')

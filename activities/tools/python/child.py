"""Serves one tools file inside a child process. Only plain data is sent back to the worker."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....runtime.json_data import NotJsonError, to_jsonable
from ....runtime.secrets import given_to_call
from ....schemas.files import ReturnedFile
from ..arguments import coerce_arguments
from ..current_call import RunInfo, call_in_run, set_current_call
from ..errors import NoAnswerError, ToolError, describe, suggest, tool_error_from
from .loader import log_failure
from .manager import ToolCollector, ToolManager, register_file, wait_for_result


def start(file: str, load_seconds: str) -> Callable[[Any], Any]:
    """Load the file and return the pool's handler. The request `None` lists the tools, and any other is a call."""
    tools = _ToolFile(Path(file), float(load_seconds))
    return lambda request: tools.listing() if request is None else tools.call(*request)


class _ToolFile:
    """The tools that one file has registered."""

    def __init__(self, file: Path, load_seconds: float) -> None:
        self._pid = os.getpid()
        self._file = file
        collector = ToolCollector()
        register_file(file, ToolManager(collector), load_seconds)
        self._tools = collector.tools

    def listing(self) -> list[dict[str, Any]]:
        """Return the fields of each tool's `ToolSpec`. Building the model here would import Pydantic."""
        return [
            {
                "name": name,
                "description": tool.description,
                "parameters": tool.parameters,
                "repeatable": tool.idempotent,
                "read_only": tool.read_only,
                "closed": tool.closed,
            }
            for name, tool in sorted(self._tools.items())
        ]

    def call(
        self, name: str, value: Any, args: dict[str, str], key: str, policy: dict[str, str], run: RunInfo
    ) -> tuple[ToolError | None, Any]:
        """Run a tool and return `(error, result)`. A result is its data with the files that are in it."""
        with given_to_call(value, args):
            try:
                with set_current_call(call_in_run(run, key, policy)):
                    return None, self._run(name, value, args)
            except ToolError as error:
                return tool_error_from(error, str(error)), None
            except BaseException as error:
                if os.getpid() != self._pid:
                    raise  # A process that the tool forked is exiting, and must keep its own exit code.
                log_failure(f"tool {self._file.stem}.{name} failed", error)
                return tool_error_from(error, describe(error)), None

    def _run(self, name: str, value: Any, args: dict[str, str]) -> tuple[Any, list[ReturnedFile]]:
        provider = self._file.stem
        if (tool := self._tools.get(name)) is None:
            hint = suggest(name, self._tools, f"tools/{self._file.name} registers none")
            raise ToolError(f'provider "{provider}" has no tool "{name}"; {hint}')
        # An earlier call may have changed the working directory.
        os.chdir(self._file.parent.parent)
        result = wait_for_result(tool.fn(coerce_arguments(value, tool.parameters), args))
        try:
            files: list[ReturnedFile] = []
            return to_jsonable(result, files), files
        except NotJsonError as error:
            raise NoAnswerError(f"it ran, but the result of {provider}.{name} cannot be used: {error}") from None

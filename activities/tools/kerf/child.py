"""Running the steps of a `tool_chain`: in a child process, unless they are cheap and built in."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from ....runtime.json_data import NotJsonError, to_jsonable
from ....runtime.secrets import given_to_call
from ..errors import DeniedError, NoAnswerError, ToolError, describe, tool_error_from
from ..python.call import CurrentCall, set_current_call
from ..python.loader import log_failure
from ..python.manager import ToolManager, caller_location, wrong_signature
from . import builtin_tools

if TYPE_CHECKING:
    from ....schemas.formats.policy import Policy

Step = Mapping[str, Any]


class Survey(NamedTuple):
    """What loading a project's tools files shows."""

    replaced: frozenset[str] = frozenset()
    """The built-in tools and conditions that are no longer ours."""
    warnings: tuple[str, ...] = ()
    side_effects: frozenset[str] = frozenset()
    """The project's tools that are not declared idempotent."""


def start(folder: str) -> Callable[[Any], Any]:
    """The handler. `None` asks for a `Survey`; `(value, steps, key, policy)` is answered with `(error, result)`."""
    tools, pid = Path(folder), os.getpid()

    def answer(
        request: tuple[Any, Sequence[Step], str, "Policy | None"] | None,
    ) -> Survey | tuple[ToolError | None, Any]:
        # An earlier call may have moved.
        os.chdir(tools.parent)
        # As in kerf, the files run anew each time, so that one run never sees another's globals.
        manager = _ProjectManager(request[3] if request else None)
        manager.load_project_tools(tools)
        if request is None:
            return manager.survey()
        value, steps, key, _ = request
        with given_to_call(value), set_current_call(CurrentCall(key, MappingProxyType({}))):
            try:
                return None, run_steps(manager, value, steps)
            except DeniedError as error:
                return error, None
            except ToolError as error:
                if os.getpid() != pid and error.__cause__:
                    raise error.__cause__ from None  # A process that the tool forked is ending.
                return tool_error_from(error, "; ".join((str(error), *manager.skipped))), None

    return answer


def run_steps(manager: ToolManager, value: Any, steps: Sequence[Step]) -> Any:
    """The final value, as plain JSON data. Raises `ToolError`."""
    context = {"input": value, "last_output": value}
    for number, step in enumerate(steps, 1):
        try:
            value = manager.run_tool_chain(value, [step], context)
        except DeniedError as error:
            refusal = DeniedError(f"step {number}, {step['tool']}: {error}")
            # A step's own tool may have called the one that was refused.
            refusal.steps_run = number - (error.tool == step["tool"])
            raise refusal from None
        except BaseException as error:
            # A `ValueError` is how a tool refuses its input, and its message says all.
            if not isinstance(error, ValueError):
                log_failure(f"tool {step['tool']} failed", error)
            raise ToolError(f"step {number}, {step['tool']}: {describe(error)}") from error
    try:
        return to_jsonable(value)
    except NotJsonError as error:
        raise NoAnswerError(f"its result cannot be used: {error}") from None


class _ProjectManager(ToolManager):
    def __init__(self, policy: "Policy | None") -> None:
        super().__init__()
        self._policy = policy
        self._loading = False
        self.skipped: list[str] = []
        self._replacements: list[str] = []

    def register_tool(self, name: str, fn: Any = None, *, func: Any = None, **options: Any) -> None:
        """`func` is kerf's name for the function."""
        if name in builtin_tools.TOOLS and name not in self._tools:
            self._note_replaced("built-in tool", name)
        super().register_tool(name, fn if func is None else func, **options)

    def register_condition(self, name: str, fn: Any = None, *, func: Any = None) -> None:
        super().register_condition(name, fn if func is None else func)

    def survey(self) -> Survey:
        pairs = ((builtin_tools.TOOLS, self.tools), (builtin_tools.CONDITIONS, self.conditions))
        replaced = frozenset(name for ours, now in pairs for name in ours if now.get(name) is not ours[name])
        warnings = tuple(str(ToolError(each)) for each in (*self.skipped, *self._replacements))
        own = {name for name, tool in self.tools.items() if tool is not builtin_tools.TOOLS.get(name)}
        idempotent = {name for name, tool in self._tools.items() if tool.idempotent}
        return Survey(replaced, warnings, frozenset(own - idempotent))

    def _load_file(self, file: Path) -> None:
        # As for a chain, what a file loads from elsewhere belongs to that file's provider.
        if self._policy is None or self._loading:
            return super()._load_file(file)
        from .guards import guarded

        before, self._loading = dict(self.tools), True
        try:
            return super()._load_file(file)
        finally:
            # By what has changed, since `tools` is public, and a file that fails halfway leaves its tools too.
            self._loading = False
            for name, tool in list(self.tools.items()):
                if tool is not before.get(name):
                    self.tools[name] = guarded(self._policy, file.stem, name, tool)

    def _note_skipped(self, why: str) -> None:
        self.skipped.append(f"skipped {why}")

    def _note_replaced(self, kind: str, name: str) -> None:
        self._replacements.append(f'{os.path.relpath(caller_location())} replaces the {kind} "{name}"')

    def _check_signature(self, name: str, fn: Callable[..., Any]) -> None:
        # kerf's rule: a function with too many parameters costs only the steps that call it, not its whole file.
        if len((signature := inspect.signature(fn)).parameters) < 2:
            raise wrong_signature(name, signature)

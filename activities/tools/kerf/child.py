"""Runs kerf tools in a child process. The worker also calls `run_steps` directly, for cheap built-in steps.

Every child imports this module, so the policy engine is imported only when a run has a policy.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ....runtime.json_data import NotJsonError, to_jsonable
from ....runtime.secrets import given_to_call
from ..current_call import RunInfo, call_in_run, set_current_call
from ..errors import DeniedError, NoAnswerError, ToolError, describe, tool_error_from
from ..python import kerf_builtins
from ..python.loader import log_failure
from ..python.manager import RegisteredTool, ToolCollector, ToolManager, caller_location, wrong_signature

if TYPE_CHECKING:
    from ....schemas.formats.policy import Policy

Step = Mapping[str, Any]
ChainRequest = tuple[Any, Sequence[Step], str, "Policy | None", RunInfo]
"""The input, the steps, the idempotency key, the run's policy and whom the run serves."""


class LoadReport(NamedTuple):
    """What loading a project's tools files revealed."""

    replaced: frozenset[str] = frozenset()
    """The built-in tools and conditions that the project has replaced."""
    warnings: tuple[str, ...] = ()
    side_effects: frozenset[str] = frozenset()
    """The project's tools that are not declared idempotent."""
    read_only: frozenset[str] = frozenset()
    """The built-in tools, and those of the project that are declared read-only."""


def serve_tool_chains(folder: str) -> Callable[[Any], Any]:
    """Return the child's request handler. A `ChainRequest` gets `(error, result)`, and `None` gets a `LoadReport`."""
    tools, pid = Path(folder), os.getpid()

    def load(collector: _KerfCollector) -> ToolManager:
        # An earlier call may have changed the working directory.
        os.chdir(tools.parent)
        # As in kerf, the files are executed for each request, so that one run never sees another's globals.
        manager = _KerfToolManager(collector)
        manager.load_project_tools(tools)
        return manager

    def handle(request: ChainRequest | None) -> LoadReport | tuple[ToolError | None, Any]:
        if request is None:
            collector = _KerfCollector(None)
            return collector.load_report(load(collector))
        value, steps, key, policy, run = request
        collector = _KerfCollector(policy)
        manager = load(collector)
        with given_to_call(value), set_current_call(call_in_run(run, key, {})):
            try:
                return None, run_steps(manager, value, steps)
            except DeniedError as error:
                return error, None
            except ToolError as error:
                if os.getpid() != pid and error.__cause__:
                    raise error.__cause__ from None  # This is a process that the tool forked, and it is exiting.
                return tool_error_from(error, "; ".join((str(error), *collector.skipped))), None

    return handle


def serve_text_tools() -> Callable[[Any], Any]:
    """Return the child's request handler for the provider `text`. `(tool, text, params)` gets `(error, result)`."""

    def handle(request: tuple[str, Any, dict[str, Any]]) -> tuple[str | None, Any]:
        tool, text, params = request
        try:
            return None, to_jsonable(kerf_builtins.TOOLS[tool](text, params))
        except ValueError as error:
            return str(error), None

    return handle


def run_steps(manager: ToolManager, value: Any, steps: Sequence[Step]) -> Any:
    """Pass the value through the steps, and return the result as JSON data. Raises `ToolError`."""
    context = {"input": value, "last_output": value}
    for number, step in enumerate(steps, 1):
        try:
            value = manager.run_tool_chain(value, [step], context)
        except DeniedError as error:
            denied = DeniedError(f"step {number}, {step['tool']}: {error}")
            # If the denied tool is not the step's own, then the step's tool ran and called it.
            denied.steps_run = number - (error.tool == step["tool"])
            raise denied from None
        except BaseException as error:
            # A tool raises `ValueError` to reject its input, which needs no traceback.
            if not isinstance(error, ValueError):
                log_failure(f"tool {step['tool']} failed", error)
            raise ToolError(f"step {number}, {step['tool']}: {describe(error)}") from error
    try:
        return to_jsonable(value)
    except NotJsonError as error:
        raise NoAnswerError(f"its result cannot be used: {error}") from None


class _KerfToolManager(ToolManager):
    """A manager that also accepts `func`, which is kerf's name for the parameter `fn`."""

    def register_tool(self, name: str, fn: Any = None, *, func: Any = None, **options: Any) -> None:
        super().register_tool(name, fn if func is None else func, **options)

    def register_condition(self, name: str, fn: Any = None, *, func: Any = None) -> None:
        super().register_condition(name, fn if func is None else func)


class _KerfCollector(ToolCollector):
    """Loads all of a project's tools files by kerf's rules, collects the warnings, and enforces the policy."""

    def __init__(self, policy: "Policy | None") -> None:
        super().__init__()
        self.skipped: list[str] = []
        self._policy = policy
        self._loading = False
        self._replacements: list[str] = []

    def add(self, name: str, tool: RegisteredTool) -> None:
        if name in kerf_builtins.TOOLS and name not in self.tools:
            self.report_replaced("built-in tool", name)
        super().add(name, tool)

    def load_report(self, manager: ToolManager) -> LoadReport:
        pairs = ((kerf_builtins.TOOLS, manager.tools), (kerf_builtins.CONDITIONS, manager.conditions))
        replaced = {name for built_in, loaded in pairs for name in built_in if loaded.get(name) is not built_in[name]}
        # `ToolError` masks secrets in its message and bounds its length.
        warnings = tuple(str(ToolError(each)) for each in (*self.skipped, *self._replacements))
        own = {name for name, tool in manager.tools.items() if tool is not kerf_builtins.TOOLS.get(name)}
        idempotent = {name for name, tool in self.tools.items() if tool.idempotent}
        read_only = (manager.tools.keys() - own) | {name for name, tool in self.tools.items() if tool.read_only}
        return LoadReport(frozenset(replaced), warnings, frozenset(own - idempotent), frozenset(read_only))

    def load_file(self, file: Path, manager: ToolManager) -> None:
        # As in a chain, tools that a file loads from elsewhere belong to that file's provider.
        if self._policy is None or self._loading:
            return super().load_file(file, manager)
        before, self._loading = dict(manager.tools), True
        try:
            return super().load_file(file, manager)
        finally:
            # Compare the tables, because a file can assign to `tools` directly, or fail after registering some.
            self._loading = False
            for name, tool in list(manager.tools.items()):
                if tool is not before.get(name):
                    manager.tools[name] = _with_policy(tool, self._policy, file.stem, name)

    def report_skipped(self, reason: str) -> None:
        self.skipped.append(f"skipped {reason}")

    def report_replaced(self, kind: str, name: str) -> None:
        self._replacements.append(f'{os.path.relpath(caller_location())} replaces the {kind} "{name}"')

    def check_signature(self, name: str, fn: Callable[..., Any]) -> None:
        # As in kerf, a function with too many parameters fails only the steps that call it, not its whole file.
        if len((signature := inspect.signature(fn)).parameters) < 2:
            raise wrong_signature(name, signature)


def _with_policy(tool: kerf_builtins.KerfTool, policy: "Policy", provider: str, name: str) -> kerf_builtins.KerfTool:
    """Wrap a tool in a policy check. A `tool_chain` cannot pause for approval, so a call that needs one is denied."""
    from ....compiler.policy.evaluate import decide, may_refuse

    if not may_refuse(policy, provider, name, {}):
        return tool

    def run(value: Any, params: Any) -> Any:
        decision = decide(policy, provider, name, to_jsonable(value), to_jsonable(params or {}))
        if decision.action == "allow":
            return tool(value, params)
        denied = DeniedError(
            f"{provider}.{name} is denied by {decision.why}"
            if decision.action == "deny"
            else f"{provider}.{name} needs approval by {decision.why}, and a kerf workflow cannot ask; "
            "allow it there, or call it from a chain"
        )
        denied.tool = name
        raise denied

    return run

"""A run's pin and plan as a worker caches them, with the lookups that steps need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..compiler.chain.resolve import names_of, selected_tools, selects
from ..compiler.policy.evaluate import may_refuse
from ..schemas.plan import Plan, Task, ToolName, ToolScope, ToolSpec
from ..schemas.stored import RunConfig
from ..schemas.text import clip
from .tools.errors import suggest


class RefusedCallError(Exception):
    """A model has called a tool that it may not call. The message is for the model."""


class RunTools:
    """The tools that a run has pinned: which a task offers to a model, and which it may run."""

    def __init__(self, plan: Plan, pinned: Sequence[ToolSpec]) -> None:
        selections = {task.scope.selection for task in plan.tasks}
        self._pinned = pinned
        # The pin also lists providers that only `tools` tasks call. A model cannot reach those.
        self._tools = [tool for tool in pinned if any(selects(each, tool.provider) for each in selections)]
        self.reachable = [ToolName(provider=tool.provider, name=tool.name) for tool in self._tools]
        self.names = [tool.qualified for tool in self._tools]

    def offered(self, scope: ToolScope) -> list[ToolSpec]:
        """Return the tools that a task shows to its model."""
        return [tool for tool in selected_tools(self._tools, scope.selection) if not _is_hidden(tool, scope)]

    def resolve_call(self, name: str, scope: ToolScope) -> ToolName:
        """Return the tool that a model's call means. Raises `RefusedCallError` unless this task may run it."""
        tool = self._resolve(name)
        if tool is None:
            raise RefusedCallError(f"there is no tool called {clip(name, 200)}")
        out_of_scope = scope.selection is not None and not selects(scope.selection, tool.provider)
        if out_of_scope or _is_hidden(tool, scope) or tool.name in scope.hidden:
            raise RefusedCallError(f"the tool {tool.qualified} is not allowed at this step")
        return ToolName(provider=tool.provider, name=tool.name)

    def with_name(self, written: ToolName, args: Mapping[str, str]) -> ToolName:
        """Fill in the tool's name where a task leaves it out, so that a policy sees what will really run."""
        own = [tool.name for tool in self._pinned if tool.provider == written.provider]
        name = written.name or (own[0] if len(own) == 1 else args.get("tool", ""))
        return ToolName(provider=written.provider, name=name)

    def args_problem(self, called: ToolName, args: Mapping[str, str]) -> str | None:
        """Return an error if the tool would silently run without one of the task's args."""
        if (tool := self._spec(called)) is None or not tool.closed:
            return None
        known = (tool.parameters or {}).get("properties", {})
        # `args.tool` may stand in for the task's `tool_name`.
        stray = next((name for name in args if name not in known and (name, args[name]) != ("tool", tool.name)), None)
        return stray and f'"{stray}" in tools.args is not a parameter; {suggest(stray, known, "the tool has none")}'

    def lists(self, provider: str) -> bool:
        return any(tool.provider == provider for tool in self._pinned)

    def repeatable(self, called: ToolName) -> bool:
        return (tool := self._spec(called)) is not None and tool.repeatable

    def read_only(self, called: ToolName) -> bool:
        return (tool := self._spec(called)) is not None and tool.read_only

    def gated(self, called: ToolName) -> bool | None:
        """Return whether the tool needs approval by default, or `None` if the run did not list it."""
        return (tool := self._spec(called)) and tool.gated

    def parameters(self, called: ToolName) -> dict[str, Any] | None:
        return (tool := self._spec(called)) and tool.parameters

    def _spec(self, called: ToolName) -> ToolSpec | None:
        return next(
            (tool for tool in self._pinned if (tool.provider, tool.name) == (called.provider, called.name)), None
        )

    def _resolve(self, name: str) -> ToolSpec | None:
        for field in ("qualified", "provider", "name"):
            matches = [tool for tool in self._tools if getattr(tool, field) == name]
            if len(matches) == 1:
                return matches[0]
        return None


@dataclass(frozen=True)
class LoadedRun:
    """A run's pin and its plan."""

    pin: RunConfig
    plan: Plan

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.id: task for task in self.plan.tasks}

    @cached_property
    def tools(self) -> RunTools:
        return RunTools(self.plan, self.pin.tools)

    @cached_property
    def guards_model_calls(self) -> bool:
        """Whether a model can call a tool that may be denied or need approval."""
        return any(self.guards(tool, {}) for tool in self.tools.reachable)

    def guards(self, tool: ToolName, args: Mapping[str, str]) -> bool:
        """Return whether a call of this tool with these fixed arguments may be denied or need approval."""
        policy = self.pin.policy
        return may_refuse(policy, tool.provider, tool.name, args) if policy else bool(self.tools.gated(tool))


def _is_hidden(tool: ToolSpec, scope: ToolScope) -> bool:
    if tool.qualified not in scope.only and any(name.startswith(f"{tool.provider}.") for name in scope.only):
        return True
    return any(f"{provider}.{tool.name}" in scope.hidden for provider in names_of(tool.provider))

"""A plan as a directed graph of tasks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from ...schemas.plan import END, Plan, Task
from ..handlers import Handlers, HandlerSpec

Node = TypeVar("Node")


class Edge(NamedTuple):
    """A transition from one task to another."""

    source: str
    target: str
    branch: int | None
    """The index of the branch, or `None` for `on_failure` and `on_denied`."""
    denied: bool = False

    @property
    def failed(self) -> bool:
        return self.branch is None and not self.denied


class TaskGraph:
    """A plan together with the handlers, which decide where each task can lead and what it does."""

    def __init__(self, plan: Plan, handlers: Handlers) -> None:
        self.plan = plan
        self.tasks = {task.id: task for task in plan.tasks}
        self._handlers = handlers

    def handler(self, task: Task) -> HandlerSpec:
        return self._handlers[task.handler]

    def edges(self) -> list[Edge]:
        return [edge for task in self.plan.tasks for edge in self.edges_from(task)]

    def edges_from(self, task: Task) -> Iterator[Edge]:
        if self.handler(task).succeeds:
            yield from (Edge(task.id, branch.goto, index) for index, branch in enumerate(task.branches) if branch.goto)
        if task.on_failure:
            yield Edge(task.id, task.on_failure, None)
        if task.on_denied and task.on_denied != END:
            yield Edge(task.id, task.on_denied, None, denied=True)

    def targets(self, task: Task) -> set[str | None]:
        """Return the ids of the tasks that can follow this one, with `None` if the run can complete there."""
        ends = self.handler(task).succeeds and (not task.branches or any(not each.goto for each in task.branches))
        return {*(edge.target for edge in self.edges_from(task)), *([None] if ends else [])}

    def passes_input_on(self, task: Task) -> bool:
        return self.handler(task).output is None

    def can_have_side_effects(self, task: Task) -> bool:
        handler = self.handler(task)
        calls_tools = handler.activity in ("tool", "tool_calls") or task.scope.selection
        return bool(calls_tools or task.callee or handler.side_effect)


def reachable(starts: Iterable[Node], successors: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """Return the start nodes and every node that can be reached from them."""
    pending = list(starts)
    seen = set(pending)
    while pending:
        for node in successors.get(pending.pop(), ()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return seen

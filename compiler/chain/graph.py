"""A plan as a directed graph of tasks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar

from ...schemas.plan import END, Plan, Task
from ..handlers import Handlers, HandlerSpec

Node = TypeVar("Node")
OtherExit = Literal["on_failure", "on_denied", "on_expired", "if"]


class Edge(NamedTuple):
    """A transition from one task to another."""

    source: str
    target: str
    branch: int | None
    """The index of the branch, or `None` for any other exit."""
    exit: OtherExit | None = None

    @property
    def failed(self) -> bool:
        return self.exit == "on_failure"

    @property
    def denied(self) -> bool:
        return self.exit in ("on_denied", "on_expired")

    @property
    def skips(self) -> bool:
        return self.exit == "if"


def other_exits(task: Task) -> dict[OtherExit, str]:
    """Return the target, a task's id or `END`, of each exit that the task has apart from its branches."""
    exits: dict[OtherExit, str | None] = {
        "on_failure": task.on_failure,
        "on_denied": task.on_denied,
        "on_expired": task.on_expired,
        "if": task.on_skipped,
    }
    return {name: target for name, target in exits.items() if target}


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
        yield from (Edge(task.id, target, None, name) for name, target in other_exits(task).items() if target != END)

    def targets(self, task: Task) -> set[str | None]:
        """Return the ids of the tasks that can follow this one, with `None` if the run can complete there."""
        ends = self.handler(task).succeeds and (not task.branches or any(not each.goto for each in task.branches))
        ends = ends or task.on_skipped == END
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

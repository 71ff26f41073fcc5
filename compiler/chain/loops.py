"""Finds what could run without end: loops that no edge counter bounds, and recursion among child workflows.

An endless run would take some set of edges infinitely often, and that set is strongly connected. Once a counter's edge
has been taken often enough, its branch always matches, and closes the task's later branches and its default. So the set
cannot hold both a counted edge and an edge that its counter closes. Either one is dropped if every cycle through it
needs the other; that may break a component apart and let more be dropped. What stays on a cycle is reported.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ...schemas.plan import Plan, Task, edge_name
from ..handlers import COUNTER_OPERATOR, Handlers
from .graph import Edge, TaskGraph, reachable

# The search stops after this many steps, so that hundreds of interdependent counters do not delay a run.
_EFFORT = 500_000


class _Counter(NamedTuple):
    task: Task
    branch: int
    edge: str | None
    """`None` if the threshold is met from the start."""

    def closes(self, edge: Edge) -> bool:
        if edge.source != self.task.id or edge.branch is None:
            return False
        return edge.branch > self.branch or self.task.branches[edge.branch].operator == "default"


def unbounded_loops(plan: Plan, edges: Iterable[Edge]) -> list[list[Edge]]:
    """Return one cycle for each group of tasks that a run could stay in forever, from the group's first task."""
    return [_shortest_cycle(group) for group in _endless_groups(plan, edges)]


def _endless_groups(plan: Plan, edges: Iterable[Edge]) -> list[list[Edge]]:
    """Return the edges within each group of tasks that a run could stay in forever."""
    counters = {task.id: list(_counters(task)) for task in plan.tasks}
    # Past its `max_visits`, a task can only fail or be skipped.
    bounded = {task.id for task in plan.tasks if task.max_visits}
    edges = [edge for edge in edges if edge.source not in bounded or edge.failed or edge.skips]
    pending = _components(_without_self_limited(edges, [one for found in counters.values() for one in found]))
    loops, effort = [], 0
    while pending:
        group = kept = pending.pop()
        counted = {edge_name(edge.source, edge.target) for edge in group}
        tasks = dict.fromkeys(edge.source for edge in group)
        for counter in (counter for name in tasks for counter in counters[name] if counter.edge in counted):
            effort += len(kept)
            if effort > _EFFORT:
                return loops
            if len(kept := _drop_bounded(kept, counter)) < len(group):
                pending += _components(kept)
                break
        else:
            loops.append(group)
    return loops


def _counters(task: Task) -> Iterator[_Counter]:
    for index, branch in enumerate(task.branches):
        if branch.operator == COUNTER_OPERATOR and branch.edge:
            yield _Counter(task, index, branch.edge if int(branch.when) > 0 else None)


def _without_self_limited(edges: Iterable[Edge], counters: list[_Counter]) -> list[Edge]:
    """Drop what needs no search: an edge that closes itself, as in most loops, or is closed from the start."""
    first = {(counter.task.id, counter.edge): counter for counter in reversed(counters)}

    def is_limited(edge: Edge) -> bool:
        found = (first.get((edge.source, name)) for name in (edge_name(edge.source, edge.target), None))
        return any(counter and counter.closes(edge) for counter in found)

    return [edge for edge in edges if not is_limited(edge)]


def _drop_bounded(edges: list[Edge], counter: _Counter) -> list[Edge]:
    counted = {edge for edge in edges if edge_name(edge.source, edge.target) == counter.edge}
    closed = {edge for edge in edges if counter.closes(edge)}
    dropped = {*_needing(counted, closed, edges), *_needing(closed, counted, edges)}
    return [edge for edge in edges if edge not in dropped]


def _needing(these: set[Edge], others: set[Edge], edges: list[Edge]) -> Iterator[Edge]:
    """Yield those of `these`, which all leave one task, that are on no cycle without the `others`."""
    if these:
        returning = reachable({edge.source for edge in these}, _preceding(edge for edge in edges if edge not in others))
        yield from (edge for edge in these if edge in others or edge.target not in returning)


def _preceding(edges: Iterable[Edge]) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for edge in edges:
        sources[edge.target].append(edge.source)
    return sources


def _leaving(edges: Iterable[Edge]) -> dict[str, list[Edge]]:
    leaving = defaultdict(list)
    for edge in edges:
        leaving[edge.source].append(edge)
    return leaving


def _components(edges: list[Edge]) -> list[list[Edge]]:
    """Return the edges within each strongly connected component, by Kosaraju's algorithm."""
    preceding, root_of = _preceding(edges), {}
    for root in reversed(_finishing_order(edges)):
        pending = [root]
        while pending:
            if (task := pending.pop()) not in root_of:
                root_of[task] = root
                pending += preceding[task]
    groups = defaultdict(list)
    for edge in edges:
        if root_of[edge.source] == root_of[edge.target]:
            groups[root_of[edge.source]].append(edge)
    return list(groups.values())


def _finishing_order(edges: list[Edge]) -> list[str]:
    leaving, seen, finished = _leaving(edges), set(), []
    pending = [(task, False) for task in leaving]
    while pending:
        task, is_done = pending.pop()
        if is_done:
            finished.append(task)
        elif task not in seen:
            seen.add(task)
            pending += [(task, True), *((edge.target, False) for edge in leaving[task])]
    return finished


def _shortest_cycle(component: list[Edge]) -> list[Edge]:
    start, leaving = component[0].source, _leaving(component)
    arrived_by: dict[str, Edge] = {}
    queue = [start]
    for task in queue:
        for edge in leaving[task]:
            if edge.target not in arrived_by:
                arrived_by[edge.target] = edge
                queue.append(edge.target)
    cycle = [arrived_by[start]]
    while cycle[-1].source != start:
        cycle.append(arrived_by[cycle[-1].source])
    return cycle[::-1]


def recursive_calls(children: Mapping[str, Plan]) -> list[tuple[str, int]]:
    """Return the workflow's name and the task's index for each call that can lead back to its own workflow."""
    calls = _calls(children)
    below = {name: reachable([name], calls) for name in children}
    return [
        (name, index)
        for name, plan in children.items()
        for index, task in enumerate(plan.tasks)
        if task.callee and any(name in below.get(each, ()) for each in task.callee.workflows)
    ]


def unbounded_plans(plan: Plan, handlers: Handlers) -> list[Plan]:
    """Return the plans, of this one and its children, that recurse or call a model in a loop that no counter ends."""
    children, calls = plan.callees, _calls(plan.callees)
    recursive = [children[name].tasks for name in {name for name, _ in recursive_calls(children)}]
    direct = {name for name, each in children.items() if any(handlers[task.handler].uses_model for task in each.tasks)}
    spending = {name for name in children if direct & reachable([name], calls)}
    plans = (plan, *children.values())
    return [each for each in plans if each.tasks in recursive or _spends_in_loop(TaskGraph(each, handlers), spending)]


def _spends_in_loop(graph: TaskGraph, spending: set[str]) -> bool:
    """Return whether an endless loop calls a model, directly or through one of the children in `spending`."""
    spenders = {
        task.id
        for task in graph.plan.tasks
        if graph.handler(task).uses_model or (task.callee and spending.intersection(task.callee.workflows))
    }
    groups = _endless_groups(graph.plan, graph.edges()) if spenders else ()
    return any(edge.source in spenders for group in groups for edge in group)


def _calls(children: Mapping[str, Plan]) -> dict[str, set[str]]:
    return {name: plan.workflows for name, plan in children.items()}

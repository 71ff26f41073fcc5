"""Finds the loops that no edge counter is sure to end.

An endless run would make some set of moves endlessly often, and that set is strongly connected. Once a counter's edge
has been taken often enough, its branch always matches, and closes the task's later branches and its default. So the set
cannot hold both a counted edge and a move that its counter closes. Either one is dropped if every cycle through it
needs the other; that may break a component apart and let more be dropped. What stays on a cycle is reported.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..schemas.plan import Plan, Task, edge_name
from .flow import Move, reach
from .handlers import COUNTER_OPERATOR

# Steps of search. Beyond it the search gives up, so that hundreds of entangled counters do not delay a run.
_EFFORT = 500_000


class _Counter(NamedTuple):
    task: Task
    branch: int
    edge: str | None
    """`None` if the threshold is met from the start."""

    def closes(self, move: Move) -> bool:
        if move.source != self.task.id or move.branch is None:
            return False
        return move.branch > self.branch or self.task.branches[move.branch].operator == "default"


def unbounded_loops(plan: Plan, moves: Iterable[Move]) -> list[list[Move]]:
    """One cycle for each group of tasks that a run could stay in for good, from the group's first task."""
    return [_shortest_cycle(group) for group in endless_groups(plan, moves)]


def endless_groups(plan: Plan, moves: Iterable[Move]) -> list[list[Move]]:
    """Return the moves within each group of tasks that a run could stay in for good."""
    counters = {task.id: list(_counters(task)) for task in plan.tasks}
    pending = _components(_without_self_limited(moves, [one for found in counters.values() for one in found]))
    loops, effort = [], 0
    while pending:
        group = kept = pending.pop()
        counted = {edge_name(move.source, move.target) for move in group}
        tasks = dict.fromkeys(move.source for move in group)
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


def _without_self_limited(moves: Iterable[Move], counters: list[_Counter]) -> list[Move]:
    """Drop what needs no search: a move that closes itself, as in most loops, or is closed from the start."""
    first = {(counter.task.id, counter.edge): counter for counter in reversed(counters)}

    def is_limited(move: Move) -> bool:
        found = (first.get((move.source, edge)) for edge in (edge_name(move.source, move.target), None))
        return any(counter and counter.closes(move) for counter in found)

    return [move for move in moves if not is_limited(move)]


def _drop_bounded(moves: list[Move], counter: _Counter) -> list[Move]:
    counted = {move for move in moves if edge_name(move.source, move.target) == counter.edge}
    closed = {move for move in moves if counter.closes(move)}
    dropped = {*_needing(counted, closed, moves), *_needing(closed, counted, moves)}
    return [move for move in moves if move not in dropped]


def _needing(these: set[Move], others: set[Move], moves: list[Move]) -> Iterator[Move]:
    """Of moves that leave one task, those that are on no cycle without the others."""
    if these:
        returning = reach({move.source for move in these}, _preceding(move for move in moves if move not in others))
        yield from (move for move in these if move in others or move.target not in returning)


def _preceding(moves: Iterable[Move]) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for move in moves:
        sources[move.target].append(move.source)
    return sources


def _leaving(moves: Iterable[Move]) -> dict[str, list[Move]]:
    leaving = defaultdict(list)
    for move in moves:
        leaving[move.source].append(move)
    return leaving


def _components(moves: list[Move]) -> list[list[Move]]:
    """The moves within each strongly connected component, by Kosaraju's algorithm."""
    preceding, root_of = _preceding(moves), {}
    for root in reversed(_finishing_order(moves)):
        pending = [root]
        while pending:
            if (task := pending.pop()) not in root_of:
                root_of[task] = root
                pending += preceding[task]
    groups = defaultdict(list)
    for move in moves:
        if root_of[move.source] == root_of[move.target]:
            groups[root_of[move.source]].append(move)
    return list(groups.values())


def _finishing_order(moves: list[Move]) -> list[str]:
    leaving, seen, finished = _leaving(moves), set(), []
    pending = [(task, False) for task in leaving]
    while pending:
        task, is_done = pending.pop()
        if is_done:
            finished.append(task)
        elif task not in seen:
            seen.add(task)
            pending += [(task, True), *((move.target, False) for move in leaving[task])]
    return finished


def _shortest_cycle(component: list[Move]) -> list[Move]:
    start, leaving = component[0].source, _leaving(component)
    arrived_by: dict[str, Move] = {}
    queue = [start]
    for task in queue:
        for move in leaving[task]:
            if move.target not in arrived_by:
                arrived_by[move.target] = move
                queue.append(move.target)
    cycle = [arrived_by[start]]
    while cycle[-1].source != start:
        cycle.append(arrived_by[cycle[-1].source])
    return cycle[::-1]

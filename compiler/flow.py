"""What can reach each task of a plan: by which moves, with which variables set, and with values of which types."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ..schemas.plan import END, Plan, Task
from ..schemas.values import Value
from .handlers import HANDLERS, HISTORY, STRING, UNKNOWN, Types, output_template

Node = TypeVar("Node")


class Move(NamedTuple):
    source: str
    target: str
    branch: int | None
    """The index of the branch, or `None` for `on_failure` and `on_denied`."""
    denied: bool = False

    @property
    def failed(self) -> bool:
        return self.branch is None and not self.denied


def moves_of(task: Task) -> Iterator[Move]:
    if HANDLERS[task.handler].succeeds:
        yield from (Move(task.id, branch.goto, index) for index, branch in enumerate(task.branches) if branch.goto)
    if task.on_failure:
        yield Move(task.id, task.on_failure, None)
    if task.on_denied and task.on_denied != END:
        yield Move(task.id, task.on_denied, None, denied=True)


def reach(starts: Iterable[Node], following: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """The starts and everything that they lead to."""
    pending = list(starts)
    seen = set(pending)
    while pending:
        for node in following.get(pending.pop(), ()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return seen


def variable_names(plan: Plan) -> list[str]:
    """Every name that a template may use."""
    of_tasks = (task.id + suffix for suffix in ("", "_error", "_eval") for task in plan.tasks)
    return ["input", "previous_output", "last_error", *of_tasks]


def _notes(move: Move) -> tuple[str, ...]:
    """The text variables that a move leaves behind, beside those that hold the value it carries."""
    return ("last_error", f"{move.source}_error") if move.failed else (f"{move.source}_eval",)


class Flow:
    def __init__(self, plan: Plan) -> None:
        self._following = {task.id: {move.target for move in moves_of(task)} for task in plan.tasks}
        self._entry = plan.tasks[0].id
        self.reachable = reach([self._entry], self._following)
        tasks = [task for task in plan.tasks if task.id in self.reachable]
        self.moves = [move for task in tasks for move in moves_of(task)]

        self._incoming: dict[str, list[Move]] = defaultdict(list)
        self._set_on_entering: dict[str, set[str]] = defaultdict(set, input={self._entry})
        for move in self.moves:
            self._incoming[move.target].append(move)
            for name in (move.source, "previous_output", *_notes(move)):
                self._set_on_entering[name].add(move.target)

        # Types spread from where they arise along the ways that a value is handed on: a place is a task's input or
        # output, or a variable.
        self._arise: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._handed_to: dict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)
        self._trace(tasks)
        self._spread = self._spread_types([task for task in tasks if HANDLERS[task.handler].keeps_conversation])

    def can_be_set(self, variable: str, task: Task) -> bool:
        """Whether some path to the task sets the variable."""
        return task.id in reach(self._set_on_entering.get(variable, ()), self._following)

    def arrivals(self, task: Task) -> Iterator[tuple[Move | None, Types]]:
        """The types of the task's input: for each move into it, or once if the task chooses its own input."""
        if task.prompt_template or task.input_template or task.input_var:
            yield None, self._types(("input", task.id))
        else:
            yield from ((move, self._types(*_carried(move))) for move in self._incoming[task.id])

    def _types(self, *places: tuple[str, str]) -> Types:
        return frozenset(kind for kind, found in self._spread.items() if not found.isdisjoint(places))

    def _spread_types(self, keepers: list[Task]) -> dict[Any, set[tuple[str, str]]]:
        """The keepers hand a conversation on, and turn any other type into an unknown one."""
        others = self._arise.keys() - HISTORY - UNKNOWN
        spread = {kind: reach(self._arise[kind], self._handed_to) for kind in others}
        for task in keepers:
            self._handed_to["input", task.id].add(("output", task.id))
            if any(("input", task.id) in places for places in spread.values()):
                self._give(("output", task.id), UNKNOWN)
        return spread | {kind: reach(self._arise[kind], self._handed_to) for kind in HISTORY | UNKNOWN}

    def _trace(self, tasks: list[Task]) -> None:
        self._give(("variable", "input"), UNKNOWN)
        for task in tasks:
            self._trace_input(task)
            output = STRING if output_template(task) else HANDLERS[task.handler].output
            if output is None:
                self._handed_to["input", task.id].add(("output", task.id))
            elif not HANDLERS[task.handler].keeps_conversation:
                self._give(("output", task.id), output)
            if task.on_denied:
                self._give(("denial", task.id), STRING)
            self._handed_to["output", task.id] |= {("variable", task.id), ("variable", "previous_output")}
        for move in self.moves:
            for place in _carried(move):
                self._handed_to[place] |= {("variable", move.source), ("variable", "previous_output")}
            for name in _notes(move):
                self._give(("variable", name), STRING)

    def _trace_input(self, task: Task) -> None:
        place = ("input", task.id)
        if task.prompt_template:
            self._give(place, STRING)
        elif task.input_template:
            self._give(place, _types_of_shape(task.input_template.shape))
        elif task.input_var:
            self._handed_to["variable", task.input_var].add(place)
        else:
            if task.id == self._entry:
                self._give(place, UNKNOWN)
            for move in self._incoming[task.id]:
                for source in _carried(move):
                    self._handed_to[source].add(place)

    def _give(self, place: tuple[str, str], types: Types) -> None:
        for kind in types:
            self._arise[kind].add(place)


def _carried(move: Move) -> list[tuple[str, str]]:
    if move.denied:
        return [("denial", move.source)]
    return [("output", move.source), *([("input", move.source)] if move.failed else [])]


def _types_of_shape(shape: Any) -> Types:
    if isinstance(shape, str) and shape.strip().startswith("{{") and shape.strip().endswith("}}"):
        return UNKNOWN  # It may be a lone action, which keeps the type of its value.
    return frozenset({Value.of(shape).type})

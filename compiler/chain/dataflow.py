"""Data-flow analysis of a plan: which variables can be set at each task, and which types its input can have."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from ...schemas.plan import Task
from ...schemas.values import ATTACHMENTS, Value
from ..handlers import HISTORY, JSON, STRING, UNKNOWN, Types
from .graph import Edge, TaskGraph, reachable

_Slot = tuple[str, str]
"""Something that holds a value: its kind (`input`, `output`, `denial`, `skip` or `variable`) and its task or name."""


def variable_names(tasks: Collection[str]) -> list[str]:
    """Return every name that a template may use in a chain with these tasks."""
    of_tasks = (task + suffix for suffix in ("", "_error", "_eval") for task in tasks)
    return ["input", ATTACHMENTS, "previous_output", "last_error", *of_tasks]


def _text_variables(edge: Edge) -> tuple[str, ...]:
    """Return the text variables that an edge sets, apart from those that hold the value it carries."""
    return ("last_error", f"{edge.source}_error") if edge.failed else (f"{edge.source}_eval",)


class DataFlow:
    """The result of the analysis, for the tasks that a run can reach."""

    def __init__(self, graph: TaskGraph) -> None:
        plan, self._graph = graph.plan, graph
        self._following = {task.id: {edge.target for edge in graph.edges_from(task)} for task in plan.tasks}
        self._entry = plan.tasks[0].id
        self.reachable = reachable([self._entry], self._following)
        tasks = [task for task in plan.tasks if task.id in self.reachable]
        self.edges = [edge for task in tasks for edge in graph.edges_from(task)]

        self._incoming: dict[str, list[Edge]] = defaultdict(list)
        self._set_on_entering: dict[str, set[str]] = defaultdict(set, input={self._entry}, attachments={self._entry})
        for edge in self.edges:
            self._incoming[edge.target].append(edge)
            for name in () if edge.skips else (edge.source, "previous_output", *_text_variables(edge)):
                self._set_on_entering[name].add(edge.target)

        # Each type propagates from the slots where it originates to the slots that those are copied to.
        self._origins: dict[str, set[_Slot]] = defaultdict(set)
        self._copied_to: dict[_Slot, set[_Slot]] = defaultdict(set)
        self._trace(tasks)
        self._spread = self._spread_types([task for task in tasks if graph.handler(task).keeps_conversation])

    def can_be_set(self, variable: str, task: Task) -> bool:
        """Return whether some path to the task sets the variable."""
        return task.id in reachable(self._set_on_entering.get(variable, ()), self._following)

    def input_types(self, task: Task) -> Iterator[tuple[Edge | None, Types]]:
        """Yield the types of the task's input: for each edge into it, or once if the task chooses its own input."""
        if task.prompt_template or task.input_template or task.input_var:
            yield None, self._types(("input", task.id))
        else:
            yield from ((edge, self._types(*_carried(edge))) for edge in self._incoming[task.id])

    def _types(self, *slots: _Slot) -> Types:
        return frozenset(kind for kind, found in self._spread.items() if not found.isdisjoint(slots))

    def _spread_types(self, keepers: list[Task]) -> dict[Any, set[_Slot]]:
        """Return the slots that each type reaches. `keepers` pass a conversation on, and make other types unknown."""
        others = self._origins.keys() - HISTORY - UNKNOWN
        spread = {kind: reachable(self._origins[kind], self._copied_to) for kind in others}
        for task in keepers:
            self._copied_to["input", task.id].add(("output", task.id))
            if any(("input", task.id) in slots for slots in spread.values()):
                self._originate(("output", task.id), UNKNOWN)
        return spread | {kind: reachable(self._origins[kind], self._copied_to) for kind in HISTORY | UNKNOWN}

    def _trace(self, tasks: list[Task]) -> None:
        self._originate(("variable", "input"), UNKNOWN)
        if ATTACHMENTS not in self._following:
            self._originate(("variable", ATTACHMENTS), JSON)
        for task in tasks:
            self._trace_input(task)
            handler = self._graph.handler(task)
            output = STRING if handler.output_template(task) else handler.output
            if output is None:
                self._copied_to["input", task.id].add(("output", task.id))
            elif not handler.keeps_conversation:
                self._originate(("output", task.id), output)
            if task.on_denied or task.on_expired:
                self._originate(("denial", task.id), UNKNOWN if task.short else STRING)
            if task.condition:
                self._originate(("skip", task.id), UNKNOWN)
            self._copied_to["output", task.id] |= {("variable", task.id), ("variable", "previous_output")}
        for edge in (edge for edge in self.edges if not edge.skips):
            for slot in _carried(edge):
                self._copied_to[slot] |= {("variable", edge.source), ("variable", "previous_output")}
            for name in _text_variables(edge):
                self._originate(("variable", name), STRING)

    def _trace_input(self, task: Task) -> None:
        slot = ("input", task.id)
        if task.prompt_template:
            self._originate(slot, STRING)
        elif task.input_template:
            self._originate(slot, _types_of_shape(task.input_template.shape))
        elif task.input_var:
            self._copied_to["variable", task.input_var].add(slot)
        else:
            if task.id == self._entry:
                self._originate(slot, UNKNOWN)
            for edge in self._incoming[task.id]:
                for source in _carried(edge):
                    self._copied_to[source].add(slot)

    def _originate(self, slot: _Slot, types: Types) -> None:
        for kind in types:
            self._origins[kind].add(slot)


def _carried(edge: Edge) -> list[_Slot]:
    if edge.skips:
        return [("skip", edge.source)]
    if edge.denied:
        return [("denial", edge.source)]
    return [("output", edge.source), *([("input", edge.source)] if edge.failed else [])]


def _types_of_shape(shape: Any) -> Types:
    if isinstance(shape, str) and shape.strip().startswith("{{") and shape.strip().endswith("}}"):
        return UNKNOWN  # It may be a lone action, which keeps the type of its value.
    return frozenset({Value.of(shape).type})

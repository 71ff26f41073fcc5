"""Draws a plan as a Mermaid flowchart."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...schemas.plan import END, START_UNDOS, Branch, Plan, Task, undo_id
from ..findings import printable, shortened
from ..handlers import COUNTER_OPERATOR, NUMERIC_OPERATORS, Handlers, HandlerSpec
from .graph import OtherExit, other_exits

_FINISH = "finish"
_SIGNS = "→≥≤…·×"  # noqa: RUF001
_GREEN = "stroke:#1a7f37,stroke-width:3px"
_STYLES = {"visited": _GREEN, "failed": "stroke:#cf222e,stroke-width:3px", "current": "stroke:#bf8700,stroke-width:3px"}

Exit = int | OtherExit
"""An exit of a task: the index of a branch (0 for a task that has none), or the key of another exit."""


@dataclass(frozen=True)
class Arrow:
    task: str
    exit: Exit
    label: str
    """Empty for a task's only branch."""
    target: str | None
    """`None` is the end."""


@dataclass(frozen=True)
class RunPath:
    """The path that a run took through its plan."""

    exits: Counter[tuple[str, Exit]] = field(default_factory=Counter)
    tasks: tuple[str, ...] = ()
    """The tasks that it visited, in the order of their first visits."""
    stop: tuple[str, Literal["failed", "current"]] | None = None
    """The task at which it failed or now is, unless it has completed."""


def mermaid(plan: Plan, handlers: Handlers, path: RunPath | None = None) -> str:
    """Return the flowchart, with a run's path highlighted. Nodes are numbered, since a task's id could be syntax."""
    nodes = {task.id: f"t{index}" for index, task in enumerate(plan.tasks) if task.id != START_UNDOS}
    all_arrows = list(arrows(plan, handlers))
    counts = [path.exits[arrow.task, arrow.exit] if path else 0 for arrow in all_arrows]
    lines = [
        'start(["start"])',
        *(nodes[task.id] + _box(task, handlers[task.handler]) for task in plan.tasks if task.id in nodes),
    ]
    if any(arrow.target is None for arrow in all_arrows):
        lines.append(f'{_FINISH}(["end"])')
    # A fork starts at a later task.
    lines.append(f"start {'==>' if path else '-->'} {nodes[path.tasks[0]] if path and path.tasks else 't0'}")
    for arrow, count in zip(all_arrows, counts, strict=True):
        lines.append(f"{nodes[arrow.task]} {_line(arrow, count)} {nodes[arrow.target] if arrow.target else _FINISH}")
    lines += _branches(plan, nodes, plan.callees, handlers)
    lines += _undo_lines(plan, nodes)
    if path:
        taken = [0, *(number for number, count in enumerate(counts, 1) if count)]
        lines.append(f"linkStyle {','.join(map(str, taken))} {_GREEN}")
        marks = dict.fromkeys(path.tasks, "visited") | dict([path.stop] if path.stop else [])
        for mark, style in _STYLES.items():
            if marked := [nodes[task] for task, its in marks.items() if its == mark and task in nodes]:
                lines += [f"classDef {mark} {style}", f"class {','.join(marked)} {mark}"]
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _branches(plan: Plan, nodes: dict[str, str], callees: Mapping[str, Plan], handlers: Handlers) -> Iterator[str]:
    """Yield a subgraph for each branch of the plan's `parallel` tasks. A child's own plan lacks its branches' tasks."""
    for task in plan.tasks:
        for number, (name, key) in enumerate(task.callee.branches.items() if task.callee else ()):
            if (branch := callees.get(key)) is None:
                continue
            graph, tasks = f"{nodes[task.id]}b{number}", [each for each in branch.tasks if not each.is_undoing]
            inner = {each.id: f"{graph}t{index}" for index, each in enumerate(tasks)}
            yield f'subgraph {graph}["{_text(name)}"]'
            yield from (inner[each.id] + _box(each, handlers[each.handler]) for each in tasks)
            for arrow in arrows(branch, handlers):
                yield from [f"{inner[arrow.task]} {_line(arrow, 0)} {inner[arrow.target]}"] if arrow.target else ()
            yield from _branches(branch, inner, callees, handlers)
            yield from ("end", f"{nodes[task.id]} --- {graph}")


def _undo_lines(plan: Plan, nodes: dict[str, str]) -> Iterator[str]:
    """Yield a line from each undo to its task, or to the `parallel` that has the task in a branch."""
    for undone in (task.undoes for task in plan.tasks if task.undoes):
        owner = undone if undone in nodes else next(name for name in nodes if undone.startswith(f"{name}/"))
        yield f"{nodes[owner]} -.- {nodes[undo_id(undone)]}"


def arrows(plan: Plan, handlers: Handlers) -> Iterator[Arrow]:
    """Yield an arrow for every exit of every task."""
    for task in (task for task in plan.tasks if not task.is_undoing):
        if handlers[task.handler].succeeds:
            for index, branch in enumerate(task.branches or [Branch(operator="default")]):
                is_sole = branch.operator == "default" and len(task.branches) <= 1
                yield Arrow(task.id, index, "" if is_sole else _condition(branch), branch.goto)
        for key, target in other_exits(task).items():
            yield Arrow(
                task.id, key, "skipped" if key == "if" else key.replace("_", " "), None if target == END else target
            )


def _box(task: Task, handler: HandlerSpec) -> str:
    lines = [handler.label(task) if handler.label else handler.written_name(task)]
    lines += [f"if {task.condition.strip().removeprefix('{{').removesuffix('}}')}"] if task.condition else []
    label = f'"{"<br>".join(map(_text, (task.id, *map(shortened, lines))))}"'
    if task.callee:
        return f"[[{label}]]"
    return f"{{{{{label}}}}}" if handler.needs_labels else f"[{label}]"


def _line(arrow: Arrow, count: int) -> str:
    line = "-.->" if isinstance(arrow.exit, str) else "==>" if count else "-->"
    label = f"{arrow.label} ×{count}".strip() if count > 1 else arrow.label  # noqa: RUF001 - a times sign
    return f'{line}|"{_text(label)}"|' if label else line


def _condition(branch: Branch) -> str:
    when = shortened(branch.when)
    if branch.operator == "default":
        return "otherwise"
    if branch.operator == COUNTER_OPERATOR:
        return f"{str(branch.edge).replace('->', ' → ', 1)} ≥ {when}"
    if branch.operator == "equals" and when.strip():
        return when
    if branch.operator in NUMERIC_OPERATORS:
        return f"{NUMERIC_OPERATORS[branch.operator]} {when}"
    return f'{branch.operator.replace("_", " ")} "{when}"'


def _text(text: str) -> str:
    """Write as entity codes whatever Mermaid, or the Markdown and HTML inside its labels, could act on."""
    text = printable(text)

    def is_plain(index: int, char: str) -> bool:
        in_word = text[index - 1 : index].isalpha() and text[index + 1 : index + 2].isalnum()
        if char == " ":
            # Mermaid takes any line with "direction LR" in it for a statement, even inside quotes.
            return not text.endswith("direction", 0, index)
        return char.isalnum() or char in _SIGNS or (char in "_-." and in_word)

    return "".join(char if is_plain(index, char) else f"#{ord(char)};" for index, char in enumerate(text))

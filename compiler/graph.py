"""Draws a plan as a Mermaid flowchart."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..schemas.plan import END, Branch, Plan, Task
from .handlers import COUNTER_OPERATOR, NUMERIC_OPERATORS
from .report import printable, shortened

_FINISH = "finish"
_SIGNS = "→≥≤…·×"  # noqa: RUF001
_GREEN = "stroke:#1a7f37,stroke-width:3px"
_STYLES = {"visited": _GREEN, "failed": "stroke:#cf222e,stroke-width:3px", "current": "stroke:#bf8700,stroke-width:3px"}

Exit = int | Literal["on failure", "on denied"]
"""A way out of a task: the index of a branch, which is 0 for a task that has none, or a detour."""


@dataclass(frozen=True)
class Arrow:
    task: str
    exit: Exit
    label: str
    """Empty for a task's only branch."""
    target: str | None
    """`None` is the end."""


@dataclass(frozen=True)
class Trail:
    """The way that a run took through its plan."""

    exits: Counter[tuple[str, Exit]] = field(default_factory=Counter)
    tasks: tuple[str, ...] = ()
    """Those that it came to, in the order of their first visits."""
    stop: tuple[str, Literal["failed", "current"]] | None = None
    """Where it stands, unless it has completed."""


def mermaid(plan: Plan, trail: Trail | None = None) -> str:
    """Nodes are numbered, since a task's id could be Mermaid syntax. Failures and denials are dotted."""
    nodes = {task.id: f"t{index}" for index, task in enumerate(plan.tasks)}
    ways = list(arrows(plan))
    counts = [trail.exits[way.task, way.exit] if trail else 0 for way in ways]
    lines = ['start(["start"])', *(nodes[task.id] + _box(task) for task in plan.tasks)]
    if any(way.target is None for way in ways):
        lines.append(f'{_FINISH}(["end"])')
    # A fork begins at a later task.
    lines.append(f"start {'==>' if trail else '-->'} {nodes[trail.tasks[0]] if trail and trail.tasks else 't0'}")
    for way, count in zip(ways, counts, strict=True):
        lines.append(f"{nodes[way.task]} {_line(way, count)} {nodes[way.target] if way.target else _FINISH}")
    if trail:
        taken = [0, *(number for number, count in enumerate(counts, 1) if count)]
        lines.append(f"linkStyle {','.join(map(str, taken))} {_GREEN}")
        marks = dict.fromkeys(trail.tasks, "visited") | dict([trail.stop] if trail.stop else [])
        for mark, style in _STYLES.items():
            if marked := [nodes[task] for task, its in marks.items() if its == mark]:
                lines += [f"classDef {mark} {style}", f"class {','.join(marked)} {mark}"]
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def arrows(plan: Plan) -> Iterator[Arrow]:
    """Every way out of every task."""
    for task in plan.tasks:
        if task.handler != "raise_error":
            for index, branch in enumerate(task.branches or [Branch(operator="default")]):
                is_sole = branch.operator == "default" and len(task.branches) <= 1
                yield Arrow(task.id, index, "" if is_sole else _condition(branch), branch.goto)
        if task.on_failure:
            yield Arrow(task.id, "on failure", "on failure", task.on_failure)
        if task.on_denied:
            yield Arrow(task.id, "on denied", "on denied", None if task.on_denied == END else task.on_denied)


def _box(task: Task) -> str:
    label = f'"{_text(task.id)}<br>{_text(shortened(_work(task)))}"'
    if task.callee:
        return f"[[{label}]]"
    return f"{{{{{label}}}}}" if task.handler == "route" else f"[{label}]"


def _work(task: Task) -> str:
    if task.callee:
        at_once = f" ×{task.callee.concurrency}" if task.handler == "map" else ""  # noqa: RUF001 - a times sign
        return f"{task.handler} {task.callee.workflow}{at_once}"
    if task.handler == "extract":
        fields = (task.extraction.json_schema or {}).get("properties")
        return f"extract {' · '.join(fields)}" if fields and isinstance(fields, dict) else "extract"
    return " → ".join(step.tool for step in task.steps) or str(task.tool or task.handler)


def _line(way: Arrow, count: int) -> str:
    line = "-.->" if isinstance(way.exit, str) else "==>" if count else "-->"
    label = f"{way.label} ×{count}".strip() if count > 1 else way.label  # noqa: RUF001 - a times sign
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

"""Draws a plan as a Mermaid flowchart."""

from collections.abc import Iterator

from ..schemas.plan import END, Branch, Plan, Task
from .handlers import COUNTER_OPERATOR, HANDLERS, NUMERIC_OPERATORS
from .report import printable, shortened

_FINISH = "finish"


def mermaid(plan: Plan) -> str:
    """Nodes are numbered, since a task's id could be Mermaid syntax. Failures and denials are dotted."""
    nodes = {task.id: f"t{index}" for index, task in enumerate(plan.tasks)}
    arrows = [("start", "-->", "t0"), *(arrow for task in plan.tasks for arrow in _arrows(task, nodes))]
    lines = ['start(["start"])', *(nodes[task.id] + _box(task) for task in plan.tasks)]
    if any(target == _FINISH for _, _, target in arrows):
        lines.append(f'{_FINISH}(["end"])')
    lines += map(" ".join, arrows)
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _box(task: Task) -> str:
    label = f"{_text(task.id)}<br>{_text(shortened(str(task.tool or task.handler)))}"
    return f'{{{{"{label}"}}}}' if HANDLERS[task.handler].needs_labels else f'["{label}"]'


def _arrows(task: Task, nodes: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    if HANDLERS[task.handler].succeeds:
        for branch in task.branches or [Branch(operator="default")]:
            is_sole = branch.operator == "default" and len(task.branches) <= 1
            arrow = "-->" if is_sole else f'-->|"{_text(_condition(branch))}"|'
            yield nodes[task.id], arrow, nodes[branch.goto] if branch.goto else _FINISH
    for label, target in (("on failure", task.on_failure), ("on denied", task.on_denied)):
        if target:
            yield nodes[task.id], f'-.->|"{label}"|', _FINISH if target == END else nodes[target]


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
        return char.isalnum() or char in "→≥≤…" or (char in "_-." and in_word)

    return "".join(char if is_plain(index, char) else f"#{ord(char)};" for index, char in enumerate(text))

"""Which workflows could ask models for ever, and so need a budget even if nobody gave them one."""

from collections.abc import Mapping

from ..schemas.plan import MODEL_HANDLERS, Plan
from .flow import moves_of, reach
from .loops import endless_groups


def recursive_calls(callees: Mapping[str, Plan]) -> list[tuple[str, int]]:
    """Return the workflow's name and the task's index for each call that can lead back to its own workflow."""
    calls = _calls(callees)
    below = {name: reach([name], calls) for name in callees}
    return [
        (name, index)
        for name, plan in callees.items()
        for index, task in enumerate(plan.tasks)
        if task.callee and name in below.get(task.callee.workflow, ())
    ]


def unbounded_plans(plan: Plan) -> list[Plan]:
    """Return those of the plan and its callees that call themselves, or ask a model in a loop that no counter ends."""
    callees, calls = plan.callees, _calls(plan.callees)
    recursive = [callees[name].tasks for name in {name for name, _ in recursive_calls(callees)}]
    asking = {name for name, each in callees.items() if any(task.handler in MODEL_HANDLERS for task in each.tasks)}
    spending = {name for name in callees if asking & reach([name], calls)}
    return [each for each in (plan, *callees.values()) if each.tasks in recursive or _loops(each, spending)]


def _loops(plan: Plan, spending: set[str]) -> bool:
    """`spending` names the callees that can ask a model."""
    spenders = {
        task.id
        for task in plan.tasks
        if task.handler in MODEL_HANDLERS or (task.callee and task.callee.workflow in spending)
    }
    moves = [move for task in plan.tasks for move in moves_of(task)]
    return bool(spenders) and any(move.source in spenders for group in endless_groups(plan, moves) for move in group)


def _calls(callees: Mapping[str, Plan]) -> dict[str, set[str]]:
    return {name: {task.callee.workflow for task in plan.tasks if task.callee} for name, plan in callees.items()}

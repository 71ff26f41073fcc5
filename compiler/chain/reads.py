"""Finds the variables and fields that a task's templates read."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...schemas.plan import Task
from .. import macros, templates

VariablePath = tuple[str, ...]
"""A variable's name and the fields below it. The empty path stands for all variables."""

PREVIOUS = "previous_output"
_ACTION = re.compile(r"\{\{.*?\}\}", re.DOTALL)
_FIELDS = re.compile(r"(?<![\w)])((?:\.\w+)+)")


def input_paths(task: Task) -> list[VariablePath]:
    """Return what a task's input is made from, with the vars that it gives a child workflow."""
    shape = input_shape(task)
    whole = [(task.input_var or PREVIOUS,)] if shape is None else []
    return [*whole, *paths_in([shape, task.callee and task.callee.vars])]


def input_shape(task: Task) -> Any:
    """Return the task's `prompt_template` or `with`, if it has one."""
    return task.prompt_template or (task.input_template and task.input_template.shape)


def paths_in(shape: Any) -> list[VariablePath]:
    """Return what the templates in this JSON read. Where `index` hides the fields, that is a whole variable."""
    paths: list[VariablePath] = []
    for source in strings_in(shape):
        found = templates.references(macros.placeholders(source))
        spelt = {tuple(each.split(".")[1:]) for action in _ACTION.findall(source) for each in _FIELDS.findall(action)}
        paths += [path for path in spelt if path[0] in found.names]
        paths += [(name,) for name in found.names - {path[0] for path in spelt}]
        paths += [()] if found.whole else []
    return paths


def strings_in(shape: Any) -> Iterator[str]:
    if isinstance(shape, str):
        yield shape
    elif isinstance(shape, dict | list):
        for item in shape.values() if isinstance(shape, dict) else shape:
            yield from strings_in(item)


def overlaps(path: VariablePath, others: Iterable[VariablePath]) -> bool:
    """Return whether the path holds one of the others, or is part of one."""
    return any(all(mine == theirs for mine, theirs in zip(path, other, strict=False)) for other in others)

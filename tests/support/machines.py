"""Workers that share no disk."""

import copy
import shutil


def elsewhere(project, name):
    """Return the project as on another machine: a copy of the project's code and settings, and none of its state."""
    other = copy.copy(project)
    other.root = project.root.with_name(name)
    state = shutil.ignore_patterns(".chainwright", "*.jsonl", "traps", "caught", "planned", "failures")
    shutil.copytree(project.root, other.root, ignore=state)
    return other

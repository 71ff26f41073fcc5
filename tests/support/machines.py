"""Workers that share no disk."""

import copy
import shutil


def elsewhere(lab, name):
    """The lab as on another machine: a copy of the project's code and settings, and none of its state."""
    other = copy.copy(lab)
    other.root = lab.root.with_name(name)
    shutil.copytree(lab.root, other.root, ignore=shutil.ignore_patterns(".chainwright", "*.jsonl", "traps", "caught"))
    return other

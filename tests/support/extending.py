"""Applies an example in docs/extending.md to a copy of the package."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("activities", "compiler", "runtime", "schemas", "starter", "workflows")


def example_blocks(heading):
    """Return the code blocks under a heading, each by the comment in its first line."""
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^```\w+\n# (.*?)\n(.*?)^```", section, re.DOTALL | re.MULTILINE))


def extended_package(folder, heading):
    """Copy the package, add the example's one file and one line, and return the environment that imports the copy.

    The first block is the new file. The second is headed `FILE, in NAME`, and is a line for the collection NAME.
    """
    package = folder / "chainwright"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, package / name)
    shutil.copy2(ROOT / "worker.py", package)
    (file, source), (place, line), *_ = example_blocks(heading).items()
    assert not (package / file).exists()
    assert line.count("\n") == 1
    (package / file).write_text(source)
    registry, name = place.split(", in ")
    text, count = re.subn(rf"(?m)^{name}\b.*[(\[{{]\n", lambda found: found[0] + line, (package / registry).read_text())
    assert count == 1
    (package / registry).write_text(text)
    return {"PYTHONPATH": str(folder)}

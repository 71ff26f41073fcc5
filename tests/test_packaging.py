import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ("activities", "compiler", "runtime", "schemas", "starter", "workflows", "worker.py", "py.typed")


def test_a_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    tree = tmp_path / "tree"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"))
    # The scaffold is shipped as data, and a work tree may have bytecode in it.
    stray = tree / "starter" / "scaffold" / "tools" / "__pycache__" / "words.cpython-311.pyc"
    files = [path.relative_to(tree) for path in tree.rglob("*") if path.is_file()]
    stray.parent.mkdir()
    stray.touch()

    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    built = subprocess.run([sys.executable, "-P", "-c", build], cwd=tree, capture_output=True, text=True)

    assert built.returncode == 0, built.stderr
    (wheel,) = tree.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {f"chainwright/{path.as_posix()}" for path in files if path.parts[0] in SOURCE}


def test_the_image_is_built_from_all_of_the_source():
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}

    assert admitted == {*SOURCE, "pyproject.toml", "README.md"}

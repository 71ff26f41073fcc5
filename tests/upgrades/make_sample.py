"""Makes a stored sample with the code of a commit: `python tests/upgrades/make_sample.py NUMBER [COMMIT] [--replace]`.

It writes the project to `samples/NUMBER.tar.xz` and the public names to `samples/NUMBER.txt`, and adds the histories of
unfinished runs that `tests/replay` lacks. A sample represents what users have, so `--replace` is only for one whose
code has not been released.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
INHERITED = ("HOME", "PATH", "XDG_CACHE_HOME", "CHAINWRIGHT_TEMPORAL_BINARY")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number", type=int)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--replace", action="store_true")
    options = parser.parse_args()
    sample = TESTS / "upgrades" / "samples" / f"{options.number}.tar.xz"
    if sample.exists() and not options.replace:
        sys.exit(f"{sample} exists; take the next number, or give --replace if it has never been released")

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        code = scratch / "code" / "chainwright"
        code.mkdir(parents=True)
        tree = subprocess.run(["git", "archive", options.commit], cwd=TESTS.parent, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x"], cwd=code, input=tree.stdout, check=True)
        # The path comes before the installed package, and the worker and its children inherit it.
        environment = {name: os.environ[name] for name in INHERITED if name in os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, (code.parent, TESTS)))
        environment["TEMPORAL_CONFIG_FILE"] = str(scratch / "none.toml")
        command = [sys.executable, "-P", "-m", "upgrades.sample_project", str(options.number), scratch, sample]
        sys.exit(subprocess.run(command, env=environment).returncode)


if __name__ == "__main__":
    main()

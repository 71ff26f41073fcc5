"""The recorded conformance cases: ours, or those in `CONFORMANCE_DIR`."""

import json
import os
from pathlib import Path

FOLDER = Path(os.environ.get("CONFORMANCE_DIR") or Path(__file__).parents[1] / "conformance" / "cases").resolve()


def chain_cases():
    """Case name -> case."""
    return {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(FOLDER.glob("chains/*.json"))}


def line_cases(name, **decoding):
    """The cases of a JSON Lines file; none if the folder lacks it."""
    path = FOLDER / name
    lines = path.read_text("utf-8").split("\n") if path.exists() else []
    return [json.loads(line, **decoding) for line in lines if line.strip()]

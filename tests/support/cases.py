"""The recorded conformance cases, ours or those in `CONFORMANCE_DIR`, and where we differ from them on purpose."""

import json
import os
from pathlib import Path

import pytest
from ruamel.yaml import YAML

OWN_FOLDER = Path(__file__).parents[1] / "conformance" / "cases"
FOLDER = Path(os.environ.get("CONFORMANCE_DIR") or OWN_FOLDER).resolve()
DIFFERENCES = YAML(typ="safe").load(OWN_FOLDER.with_name("differences.yaml").read_text("utf-8"))


def chain_cases(folder=FOLDER):
    """Return the chain cases by name."""
    return {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("chains/*.json"))}


def line_cases(name, folder=FOLDER, **decoding):
    """Return the cases of a JSON Lines file, or none if the folder lacks it."""
    path = folder / name
    lines = path.read_text("utf-8").split("\n") if path.exists() else []
    return [json.loads(line, **decoding) for line in lines if line.strip()]


def template_key(case):
    """Return what identifies a template case, which has no name, however its numbers were decoded."""
    return case["template"], json.dumps(json.loads(json.dumps(case.get("data")), parse_int=float), sort_keys=True)


def chain_parameters():
    """Yield the name and the case for each chain test, with our deliberate differences applied."""
    for name, case in chain_cases().items():
        if difference := DIFFERENCES["chains"].get(name):
            right = case | difference | {"expect": case["expect"] | difference["expect"]}
            yield pytest.param(name, right, id=name, marks=pytest.mark.differs)
        else:
            yield pytest.param(name, case, id=name)


def template_parameters():
    """Yield the case for each template test, with our deliberate differences applied."""
    differences = {template_key(each): each for each in DIFFERENCES["templates"]}
    for line, case in enumerate(line_cases("templates.jsonl", parse_int=float), 1):
        name = f"{line}-{case['topic']}"
        if difference := differences.get(template_key(case)):
            yield pytest.param(difference, id=name, marks=pytest.mark.differs)
        else:
            yield pytest.param(case, id=name)


def duration_parameters():
    """Yield the text and the case for each duration test, with our deliberate differences applied."""
    for case in line_cases("durations.jsonl"):
        if case["kind"] == "duration":
            text, difference = case["duration"], DIFFERENCES["durations"].get(case["duration"])
            yield pytest.param(text, difference or case, id=text, marks=[pytest.mark.differs] if difference else [])

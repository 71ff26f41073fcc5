"""Simulation requests for tests, and an adapter that does what its inputs say."""

import json

from jsonschema import Draft202012Validator

from chainwright.schemas.formats.simulation_task import json_schema

COOLING = "SCIENTIFIC_DISCOVERY"
ENVELOPE = Draft202012Validator(json_schema()["$defs"]["envelope"], format_checker=Draft202012Validator.FORMAT_CHECKER)

# Its error is its step, and feedback divides that by ten. It logs each stage in calls.jsonl.
RIG = """
import json, os, random, time
from pathlib import Path
from pydantic import BaseModel
from chainwright.schemas import Check, Loop, Proposal, Verification
from chainwright.starter import Adapter

def note(stage, step):
    with open("calls.jsonl", "a") as log:
        log.write(json.dumps({"stage": stage, "step": step, "pid": os.getpid()}) + "\\n")

class Rig(Adapter):
    domain = "RIG"
    version = "1"
    outputs = ("answer",)
    SETTINGS

    class Inputs(BaseModel):
        step: float = 1
        defect: str = ""
        hold_at: float = 0

    def run(self, inputs):
        note("run", inputs.step)
        while inputs.step == inputs.hold_at and not Path("go").exists():
            time.sleep(0.01)
        first = Path("calls.jsonl").read_text().count("run") == 1
        if inputs.defect == "raise" or (inputs.defect == "raise once" and first):
            raise RuntimeError("the rig jammed")
        if inputs.defect == "crash":
            os.abort()
        noise = {"wrong": 50, "random": random.random() / 1000}.get(inputs.defect, 0)
        return {"answer": 42 + inputs.step / 2 + noise}

    def verify(self, inputs, experiment):
        note("verify", inputs.step)
        miss = abs(experiment.outputs["answer"] - 42)
        check = Check(name="near 42", passed=miss <= inputs.step, measured=miss, limit=inputs.step)
        return Verification(checks=[check], error=inputs.step)

    def feedback(self, rounds, tolerance):
        step = rounds[-1].inputs["step"]
        note("feedback", step)
        return Proposal(changes={"step": round(step / 10, 9)}, why=f"{step} is too coarse")
"""
LOOPING = 'loop = Loop(task_type="REFINE", tolerance="miss", default_tolerance=0.01)'
PHYSICAL = 'modes = ("PHYSICAL",)'


def add_rig(project, settings=LOOPING):
    project.write("adapters/rig.py", RIG.replace("SETTINGS", settings))


def request(domain="RIG", **fields):
    return {"objective": "A test", "domain": domain, **fields}


def stages(project):
    return [(call["stage"], call["step"]) for call in project.calls]


def published(history):
    """Return every summary that the workflow published, in order."""
    memos = [history.events[0].workflow_execution_started_event_attributes.memo]
    memos += [event.workflow_properties_modified_event_attributes.upserted_memo for event in history.events]
    return [json.loads(memo.fields["chainwright"].data) for memo in memos if "chainwright" in memo.fields]

"""Study requests for tests, and an adapter that logs each of its runs in calls.jsonl."""

from chainwright.runtime.store.trials import TrialPages
from chainwright.runtime.temporal.client import summary_of

# Its cost is least at x = 1, y = -2. Beyond x = 4 it raises, and beyond y = 4 it is cheap but fails its check.
BOWL = """
import json, math, os, time
from pathlib import Path
from typing import Literal
from pydantic import BaseModel, Field
from chainwright.schemas import Check, Experiment, Series, Verification
from chainwright.starter import Adapter

RUNS = []

class Bowl(Adapter):
    domain = "BOWL"
    outputs = ("cost", "reach", "pair")
    SETTINGS

    class Inputs(BaseModel):
        x: float = Field(ge=-10, le=10)
        y: float = -2
        bolts: int = Field(0, ge=0)
        plate: Literal["steel", "copper"] = "steel"
        sides: tuple[float, float] = (1, 2)
        tag: str = ""
        seconds: float = 0
        hold_after: int = 0
        remembers: bool = False

    def run(self, inputs):
        with open("calls.jsonl", "a") as log:
            log.write(json.dumps({"tag": inputs.tag, "at": [inputs.x, inputs.y], "pid": os.getpid()}) + "\\n")
        while 0 < inputs.hold_after < Path("calls.jsonl").read_text().count(inputs.tag):
            if Path("go").exists() or Path(f"go-{inputs.tag}").exists():
                break
            time.sleep(0.01)
        time.sleep(inputs.seconds)
        if inputs.x > 4:
            raise ValueError("off the table")
        RUNS.append(inputs)
        cost = -100 if inputs.y > 4 else (inputs.x - 1) ** 2 + (inputs.y + 2) ** 2 + inputs.bolts
        times = [step / 4 for step in range(41)]
        decay = Series(name="decay", x_label="t", y_label="T", x=times, y=[80 * math.exp(-inputs.x * t) for t in times])
        outputs = {"cost": cost + inputs.remembers * len(RUNS) / 100, "reach": inputs.x, "pair": list(inputs.sides)}
        return Experiment(outputs=outputs, series=[decay])

    def verify(self, inputs, experiment):
        return Verification(checks=[Check(name="within range", passed=inputs.y <= 4)])
"""


def bowl_source(settings=""):
    return BOWL.replace("SETTINGS", settings)


def study(kind, inputs=None, domain="BOWL", **constraints):
    return {
        "objective": "A test",
        "domain": domain,
        "task_type": kind,
        "inputs": inputs or {},
        "constraints": constraints,
    }


def optimization(inputs=None, **constraints):
    return study("OPTIMIZATION", inputs, **{"vary": {"x": [-5, 5], "y": [-5, 5]}, "minimize": "cost", **constraints})


def runs_of(project, tag):
    return [call for call in project.calls if call["tag"] == tag]


async def trials_of(project, run_id):
    reader = project.client._reader
    state = summary_of(await reader.describe(run_id)).simulation.study
    return await TrialPages(reader.values).load(state.page)

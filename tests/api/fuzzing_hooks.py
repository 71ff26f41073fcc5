"""For schemathesis. A made-up name is always a 404, so most of its requests get real ones, to reach the engine."""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

import schemathesis

from chainwright.schemas.limits import LONG_POLL_SECONDS

REAL = json.loads(os.environ["REAL_NAMES"])


def avoid_waiting(case):
    """Keep a request from waiting for a run that never ends, whose names schemathesis learns from responses."""
    with suppress(KeyError, TypeError, ValueError):
        if 1 < float(case.query["wait"]) <= LONG_POLL_SECONDS:
            case.query["wait"] = 1
    if case.operation.label == "GET /runs/{run_id}/events":
        case.path_parameters["run_id"] = REAL["run_id"]
    if isinstance(case.body, dict) and case.body.get("workflow_name") == "never":
        case.body["workflow_name"] = REAL["workflow_name"]


@schemathesis.hook
def before_call(context, case, kwargs):
    avoid_waiting(case)
    if zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode()) % 4 == 0:
        return
    for part in (case.path_parameters, case.body):
        if isinstance(part, dict):
            part.update({name: real for name, real in REAL.items() if isinstance(part.get(name), str)})


@schemathesis.hook
def after_call(context, case, response):
    with Path("responses.jsonl").open("a") as log:
        log.write(json.dumps([case.operation.label, response.status_code]) + "\n")

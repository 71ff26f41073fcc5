"""For schemathesis. A made-up name is always a 404, so most of its requests get real ones, to reach the engine."""

import json
import os
import zlib
from pathlib import Path

import schemathesis

REAL = json.loads(os.environ["REAL_NAMES"])


@schemathesis.hook
def before_call(context, case, kwargs):
    if zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode()) % 4 == 0:
        return
    for part in (case.path_parameters, case.body):
        if isinstance(part, dict):
            part.update({name: real for name, real in REAL.items() if isinstance(part.get(name), str)})


@schemathesis.hook
def after_call(context, case, response):
    with Path("responses.jsonl").open("a") as log:
        log.write(json.dumps([case.operation.label, response.status_code]) + "\n")

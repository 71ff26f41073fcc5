"""Quick calls on a machine so busy that workflow tasks may time out, and run their local activities again."""

import asyncio
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from support.builders import chain, probe

pytestmark = [pytest.mark.long, pytest.mark.alone]

RUNS, STEPS, BUSY_PROCESSES = 200, 5, 4
STALLED_SECONDS = 540
# It ends with its parent, also if the test is killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


@pytest.fixture
def busy_machine():
    with ExitStack() as stack:
        for _ in range(BUSY_PROCESSES):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN])).kill)
        yield


@pytest.mark.timeout(600)
async def test_many_runs_at_once_all_finish_and_make_no_call_twice(project_on_own_server, busy_machine):
    project, ids = project_on_own_server, [*(f"step{number}" for number in range(STEPS)), "end"]
    steps = chain(*(probe(ids[at], goto=ids[at + 1], args={"step": ids[at]}, input_var="input") for at in range(STEPS)))
    await project.spawn()

    async def run(number):
        run_id = await project.client.start(steps, f"run {number}")
        try:
            return await asyncio.wait_for(project.client.result(run_id), STALLED_SECONDS)
        except TimeoutError:
            described = await (await project.temporal()).get_workflow_handle(run_id).describe()
            pytest.fail(f"a run has stalled: {await project.client.status(run_id)!r}\n{described.raw_description}")

    records = await asyncio.gather(*map(run, range(RUNS)))

    assert Counter((record.status, record.error) for record in records) == {("COMPLETED", None): RUNS}
    calls = Counter((call["input"], call["args"]["step"]) for call in project.calls)
    assert calls == {(f"run {number}", step): 1 for number in range(RUNS) for step in ids[:-1]}

"""Recorded histories replay under today's workflow code, so runs in flight survive an upgrade."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
import pytest_asyncio
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions
from temporalio.workflow import NondeterminismError

from chainwright.runtime.temporal.converter import DATA_CONVERTER
from chainwright.starter import ChainwrightPlugin
from chainwright.worker import WORKFLOWS
from support import own_worker
from support.builders import agent, calls, reply_of

# Unlike the worker's, it restricts our workflow modules, so a clock or a random number in them fails here.
SANDBOX = SandboxedWorkflowRunner(
    restrictions=SandboxRestrictions.default.with_passthrough_modules("chainwright.schemas")
)
HISTORIES = Path(__file__).parent / "histories"


def replayer():
    return Replayer(workflows=WORKFLOWS, workflow_runner=SANDBOX, data_converter=DATA_CONVERTER)


def history_of(text):
    run_id = json.loads(text)["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"]
    return WorkflowHistory.from_json(run_id, text)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def replay():
    """Replays a history in a new sandbox. The replayer is shared, since starting one takes two more sandboxes."""
    queue = asyncio.Queue()

    async def histories():
        while True:
            yield await queue.get()

    async with replayer().workflow_replay_iterator(histories()) as results:

        async def replay(text):
            queue.put_nowait(history_of(text))
            return await anext(results)

        yield replay


@pytest.mark.parametrize("file", sorted(HISTORIES.glob("*.json")), ids=lambda file: file.stem)
@pytest.mark.asyncio(loop_scope="module")
async def test_a_recorded_history_replays(file, replay):
    assert (await replay(file.read_text())).replay_failure is None


@pytest.mark.asyncio(loop_scope="module")
async def test_a_history_of_other_commands_does_not(replay):
    text = (HISTORIES / "tool_loop-1.json").read_text()
    changed = text.replace(json.dumps("call_tool"), json.dumps("call_model"))

    assert isinstance((await replay(changed)).replay_failure, NondeterminismError)


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
@pytest.mark.parametrize("part", ["caller", "run", "tool"])
async def test_a_recorded_history_of_the_plugin_replays(ending, part, tmp_path):
    plugin = ChainwrightPlugin(tmp_path, tools=[own_worker.ship])
    text = (HISTORIES / "plugin" / f"{ending}-{part}.json").read_text()

    await Replayer(workflows=[own_worker.Caller], plugins=[plugin]).replay_workflow(history_of(text))


async def test_the_second_run_of_a_warm_worker_replays_in_a_new_process(project):
    for _ in range(2):
        project.model.script(calls({}), {"content": "Done."})
        record = await project.run(agent())
        assert reply_of(record) == "Done."
    (history,) = await project.histories(record.id)

    environment = {"PYTHONPATH": str(Path(__file__).parents[1])}
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, stdin=asyncio.subprocess.PIPE, env=environment
    )
    await process.communicate(history.to_json().encode())

    assert process.returncode == 0


if __name__ == "__main__":
    asyncio.run(replayer().replay_workflow(history_of(sys.stdin.read())))

"""What the client refuses before a run exists, and the public names."""

import pytest

import chainwright.schemas
import chainwright.starter
import chainwright.worker
from chainwright.schemas import InvalidChainError, RefusedError, RunNotFoundError
from support.builders import chain, probe, task


def test_the_public_names_are_exactly_these():
    public = {module.__name__: sorted(module.__all__) for module in (chainwright.starter, chainwright.worker)}
    methods = sorted(name for name in vars(chainwright.starter.Client) if not name.startswith("_"))

    assert public == {
        "chainwright.starter": [
            "ActivityTool",
            "Adapter",
            "Caller",
            "ChainBlockedError",
            "ChainCancelledError",
            "ChainError",
            "ChainFailedError",
            "ChainOutputError",
            "ChainRefusedError",
            "ChainwrightPlugin",
            "Client",
            "CurrentCall",
            "NoAnswerError",
            "ToolManager",
            "current_call",
            "run_chain",
            "set_current_call",
        ],
        "chainwright.worker": ["open_worker"],
    }
    assert " ".join(methods) == (
        "answer approvals ask cancel evidence fork result retry runs send_event show start status step stream watch"
    )
    assert [
        getattr(chainwright.schemas, name).__name__ for name in chainwright.schemas.__all__
    ] == chainwright.schemas.__all__


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (object(), {}, "input cannot be used"),
        ("x" * (64 * 2**20 + 1), {}, "64"),
        ("7", {"input_type": "int"}, "but the input is string"),
        ("x", {"input_type": "text"}, "not an input type"),
        ([{"role": "human"}], {"input_type": "chat_history"}, r"messages\[0\]\.role"),
        ("x", {"vars": {"n": 1}}, "vars are text"),
        ("x", {"id": "two\nlines"}, "printable"),
    ],
    ids=["object", "too large", "not an int", "no such type", "no such role", "a number in vars", "id"],
)
async def test_bad_input_is_refused_with_its_cause(project, given, options, message):
    with pytest.raises(RefusedError, match=message):
        await project.client.start(chain(task("only")), given, **options)


async def test_a_typo_in_a_goto_is_refused_before_a_workflow_starts(project):
    with pytest.raises(InvalidChainError, match='"finish"'):
        await project.client.start(chain(task("first", goto="finsh"), task("finish")), id=project.queue)
    with pytest.raises(RunNotFoundError):
        await project.client.status(project.queue)


async def test_watch_shows_each_step_as_it_ends(project):
    run = await project.start(chain(task("first", goto="probe"), probe(args={"until": "go"})))
    seen = []
    async for record in project.client.watch(run):
        seen.append((record.status, record.task, len(record.steps)))
        if record.task == "probe":
            project.write("go", "")

    assert ("EXECUTING", "probe", 1) in seen
    assert seen[-1] == ("COMPLETED", None, 2)

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.chain.mermaid import mermaid
from chainwright.starter.runs.path import path_taken
from support.builders import after, chain, chat, down, task

LOOP = chain(
    task("spin", branches=[after("spin->spin", 2, "talk")], goto="spin"),
    chat("talk", on_failure="sign", goto="end"),
    task("sign", "approval", approval={"question": "Go?"}),
)


async def test_a_run_s_path_is_marked_on_the_chain_that_it_started_with(cli, project):
    project.write("workflows/loop.json", LOOP)
    project.model.script(down())
    await project.ask(run := await project.start("loop"))
    project.write("workflows/loop.json", chain(task("other")))

    assert [line.strip() for line in (await cli("graph", "--run", run)).out.splitlines()[6:]] == [
        "start ==> t0",
        't0 ==>|"spin → spin ≥ 2"| t1',
        't0 ==>|"otherwise ×2"| t0',
        "t1 --> finish",
        't1 -.->|"on failure"| t2',
        "t2 --> finish",
        "linkStyle 0,1,2,4 stroke:#1a7f37,stroke-width:3px",
        "classDef visited stroke:#1a7f37,stroke-width:3px",
        "class t0,t1 visited",
        "classDef current stroke:#bf8700,stroke-width:3px",
        "class t2 current",
    ]


async def test_a_failure_is_marked_until_a_retry_gets_past_it_and_a_fork_starts_at_its_task(project):
    async def drawn(run):
        await project.result(run)
        plan, path = await path_taken(project.client._reader, run)
        return mermaid(plan, HANDLERS, path)

    project.write("workflows/two.json", chain(task("first", goto="talk"), chat("talk")))
    project.model.script(down(), {"content": "Hi"}, {"content": "Ho"})
    run = await project.start("two")

    assert "class t1 failed" in await drawn(run)
    await project.client.retry(run)
    assert "t0 ==> t1\n    t1 ==> finish" in (retried := await drawn(run))
    assert "failed" not in retried
    assert "start ==> t1\n    t0 --> t1\n    t1 ==> finish" in await drawn(await project.client.fork(run, "talk"))


async def test_the_command_takes_a_chain_or_a_run(alone):
    assert "either" in (await alone("graph", code=2)).err
    assert 'there is no run "x"' in (await alone("graph", "--run", "x", code=2)).err
    assert list(alone.folder.iterdir()) == []

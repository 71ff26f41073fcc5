"""The settings' `[retry]`."""

import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.schemas.errors import RefusedError
from support.builders import chain, chat, reply_of, task
from support.project import kill

BUSY = {"error": {"status": 429, "message": "Slow down"}}
RETRY = {"retry.max_attempts": 3, "retry.initial_backoff": "1ms"}


async def test_the_retry_table_applies_to_a_task_with_no_policy_also_in_a_child_workflow(project):
    project.configure(**RETRY)
    project.write("workflows/inner.json", chain(chat(), id="inner"))
    project.model.script(BUSY, BUSY, {"content": "Hi"})

    assert reply_of(await project.run(chain(task("call", "call", call={"workflow": "inner"})))) == "Hi"


async def test_a_tasks_own_policy_wins_even_if_it_allows_one_request(project):
    project.configure(**RETRY)
    project.model.script(BUSY, {"content": "Hi"})
    record = await project.run(chain(chat(config={"retry_policy": {"max_attempts": 1}})))

    assert (record.status, len(project.model.requests)) == ("FAILED", 1)


@pytest.mark.long
async def test_a_run_keeps_the_table_that_it_started_with(project):
    project.configure(**RETRY)
    project.model.script(BUSY, {"content": "Hi"})
    worker = await project.spawn()
    run = await project.start(chain(task("gate", "approval", "chat"), chat()))
    ask = await project.ask(run)
    kill(worker)
    project.configure()
    await project.spawn()
    await project.client.answer(ask.id, "approve")

    assert reply_of(await project.result(run)) == "Hi"


async def test_a_wait_that_is_no_duration_stops_the_run_before_any_call(project):
    project.configure(**{"retry.max_backoff": "soon"})
    record = await project.run(chain(chat()))

    assert (record.error_kind, project.model.requests) == ("setup", [])
    assert 'chainwright.toml: retry.max_backoff: "soon" is not a duration' in record.error


def test_a_setting_that_was_added_below_the_table_is_told_where_it_belongs(tmp_path):
    (tmp_path / "chainwright.toml").write_text('[retry]\nmax_attempts = 4\nmodel = "a/b"')
    with pytest.raises(RefusedError, match="move model above"):
        load_settings(Project(tmp_path))

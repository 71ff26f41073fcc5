import asyncio
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.schemas import Budget, RefusedError
from chainwright.starter.schedules import Schedules, Timing, request_for
from support.builders import chain, chat, task
from support.project import until

SIGN = chain(task("sign", "approval", approval={"question": "Go?"}), id="sign")


def schedules_of(project):
    return Schedules(Project(project.root), load_settings(Project(project.root)))


@pytest.fixture
async def schedules(project):
    """The project's schedules. They are removed afterwards, so that none keeps starting runs on the shared server."""
    yield (own := schedules_of(project))
    for each in await own.list():
        await own.remove(each.id)


async def listed(schedules, fits):
    async def found():
        return next((each for each in await schedules.list() if fits(each)), None)

    return await until(found, "the schedule")


async def test_a_schedule_s_runs_are_ordinary_runs_with_its_input_vars_budget_and_scope(cli, project, schedules):
    project.configure(network_scope="plant")
    ask = task("sign", "approval", "talk", approval={"question": "{{.input.n}}?"})
    project.write("workflows/sign.json", chain(ask, chat("talk", prompt_template="{{var:team}}", goto="talk")))
    project.model.respond = lambda _: {"content": "Hi"}
    flags = "--input-type", "json", "--var", "team=red", "--max-model-calls", "1", "--id", project.queue

    assert (await cli("schedule", "add", "sign", '{"n": 7}', "--every", "1s", *flags)).out == f"{project.queue}\n"
    waiting = await listed(schedules, lambda each: each.skipped)
    run, ask = waiting.last_run, await project.ask(waiting.last_run)
    await cli("schedule", "pause", project.queue)

    assert (waiting.runs, ask.question) == (1, "7?")
    assert ask.id in [each.id for each in await project.client.approvals()]
    assert run in [each.id for each in await project.client.runs(limit=1_000)]
    assert f"{project.queue}  sign      every 1s  paused" in (await cli("schedule", "list")).out
    await project.client.answer(ask.id, "approve")
    assert (await project.result(run)).error_kind == "budget"
    assert [request.body["messages"][0]["content"] for request in project.model.requests] == ["red"]
    described = await (await project.temporal()).get_workflow_handle(run).describe()
    assert await described.memo_value("chainwright_scope") == "plant"


@pytest.mark.long
async def test_a_pause_starts_nothing_and_later_runs_take_the_edited_file(cli, project, schedules):
    await schedules.add(request_for("echo", "old", None, {}, Budget()), Timing(every="1s"), schedule_id=project.queue)
    first = (await listed(schedules, lambda each: each.runs)).last_run
    assert (await project.result(first)).output == "old"
    await schedules.pause(project.queue)
    (paused,) = await schedules.list()
    project.write("workflows/echo.json", chain(task("echo", prompt_template="new")))
    await asyncio.sleep(2.5)
    assert [each.runs for each in await schedules.list()] == [paused.runs]

    await cli("schedule", "resume", project.queue)
    later = await listed(schedules, lambda each: each.runs > paused.runs)
    await cli("schedule", "remove", project.queue)

    assert (await project.result(later.last_run)).output == "new"
    assert (await cli("schedule", "list", "--json")).json == []
    assert "there is no schedule" in (await cli("schedule", "pause", project.queue, code=2)).err


@pytest.mark.long
async def test_with_overlap_a_waiting_run_delays_no_other(project, schedules):
    project.write("workflows/sign.json", SIGN)
    await project.work()
    timing = Timing(every="1s", overlap=True)
    await schedules.add(request_for("sign", "", None, {}, Budget()), timing, schedule_id=project.queue)

    assert (await listed(schedules, lambda each: each.runs > 1)).skipped == 0


async def test_a_cron_time_is_in_its_zone_and_another_project_sees_nothing_of_it(project, schedules):
    project.write("workflows/sign.json", SIGN)
    request, timing = (
        request_for("sign", "", None, {}, Budget()),
        Timing(cron="30 9 * * MON", timezone="Asia/Kathmandu"),
    )

    added = await schedules.add(request, timing, schedule_id=project.queue)

    assert f"{added.next_at.astimezone(ZoneInfo('Asia/Kathmandu')):%a %H:%M}" == "Mon 09:30"
    assert added.next_at > datetime.now(ZoneInfo("UTC"))
    assert await schedules.list() == [added]
    with pytest.raises(RefusedError, match="already"):
        await schedules.add(request, timing, schedule_id=project.queue)
    project.configure(task_queue="another")
    assert await schedules_of(project).list() == []
    with pytest.raises(RefusedError, match="there is no schedule"):
        await schedules_of(project).remove(project.queue)


@pytest.mark.parametrize("cron", ["30 2 * * MON-FRI", "0 3 * * *", "0 */2 * * *"])
async def test_a_time_that_daylight_saving_does_not_affect_is_accepted(project, schedules, cron):
    project.write("workflows/sign.json", SIGN)
    timing = Timing(cron=cron, timezone="Europe/Berlin")

    assert (await schedules.add(request_for("sign", "", None, {}, Budget()), timing, schedule_id=project.queue)).next_at


@pytest.mark.long
async def test_a_blocked_run_is_listed_as_such_and_does_not_stop_its_schedule(project, schedules):
    project.write("workflows/sign.json", chain(task("sign", "approval")))
    await project.work()
    await schedules.add(request_for("sign", "", None, {}, Budget()), Timing(every="1s"), schedule_id=project.queue)
    first = (await listed(schedules, lambda each: each.runs)).last_run

    await project.client.answer((await project.ask(first)).id, "reject", by="ana")

    assert (await project.result(first)).status == "BLOCKED"
    assert (await listed(schedules, lambda each: each.runs > 1)).last_run != first


HOURLY = {"every": "1h"}


@pytest.mark.parametrize(
    ("name", "given", "timing", "message"),
    [
        ("sign", "", {}, "say when"),
        ("sign", "", {"every": "1h", "cron": "@daily"}, "say when"),
        ("sign", "", {"every": "500ms"}, "whole seconds"),
        ("sign", "", {"every": "daily"}, "--every: "),
        ("sign", "", {"every": "1h", "timezone": "Europe/Berlin"}, "--timezone goes with --cron"),
        ("sign", "", {"cron": "0 0 9 * * *"}, "write minute, hour"),
        ("sign", "", {"cron": "61 * * * *"}, "write minute, hour"),
        ("sign", "", {"cron": "0 0 30 2 *"}, "never comes"),
        ("sign", "", {"cron": "@daily", "timezone": "berlin"}, 'did you mean "Europe/Berlin"'),
        ("sign", "", {"cron": "30 2 * 3 *", "timezone": "Europe/Berlin"}, "02:30 does not come on"),
        ("sign", "", {"cron": "0 1 * * 7", "timezone": "America/New_York"}, "01:00 comes twice on"),
        ("sing", "", HOURLY, 'did you mean "sign"'),
        ("broken", "", HOURLY, "unknown_goto"),
        ("greet", "", HOURLY, "--var"),
        pytest.param("sign", "x" * 200_000, HOURLY, "up to 128 KiB", id="large"),
    ],
)
async def test_what_could_never_run_is_refused_when_it_is_added(project, schedules, name, given, timing, message):
    project.write("workflows/sign.json", SIGN)
    project.write("workflows/broken.json", chain(task("a", goto="nowhere")))
    project.write("workflows/greet.json", chain(task("a", prompt_template="{{var:name}}")))

    with pytest.raises(RefusedError, match=message):
        await schedules.add(request_for(name, given, None, {}, Budget()), Timing(**timing), schedule_id=project.queue)

    assert await schedules.list() == []


@pytest.mark.parametrize(
    ("variables", "budget", "message"),
    [({"a": "b"}, Budget(), "takes no vars"), ({}, Budget(cost=1), "resource_budget")],
)
async def test_a_simulation_task_is_refused_what_it_would_ignore(project, schedules, variables, budget, message):
    project.write("workflows/cool.json", {"objective": "How warm is it?", "domain": "SCIENTIFIC_DISCOVERY"})

    with pytest.raises(RefusedError, match=message):
        await schedules.add(
            request_for("cool", "", None, variables, budget), Timing(**HOURLY), schedule_id=project.queue
        )

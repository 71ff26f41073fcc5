"""`retry` and `fork` as a user types them."""

import shlex

import pytest

from support.builders import chain, chat, down, probe

pytestmark = pytest.mark.long


async def test_a_failed_run_shows_the_command_that_retries_it(cli, project):
    project.write("workflows/two.json", chain(probe(goto="chat"), chat()))
    project.model.script(down(), {"content": "at last"})

    failed = await cli("run", "two", "x", "--id", f"{project.queue} it's", code=1)

    assert "chainwright retry " + shlex.quote(f"{project.queue} it's") in failed.err
    assert ((await cli("retry", f"{project.queue} it's")).out, len(project.calls)) == ("at last\n", 1)
    assert "nothing to retry" in (await cli("retry", f"{project.queue} it's", code=2)).err


async def test_a_fork_warns_before_it_starts_and_prints_its_own_result(cli, project):
    project.write("workflows/two.json", chain(chat(goto="probe"), probe(**{"with": {"give": "old"}})))
    project.model.script({"content": "once"})
    await cli("run", "two", "x", "--id", project.queue)
    project.write("workflows/two.json", chain(chat(goto="probe"), probe(**{"with": {"give": "new"}})))

    forked = await cli("fork", project.queue, "--from", "probe", "--json")

    assert (forked.json["output"], forked.json["id"] != project.queue, len(project.model.requests)) == ("new", True, 1)
    assert 'the fork can make again: probe.work in "probe"' in forked.err

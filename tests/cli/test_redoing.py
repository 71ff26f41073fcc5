"""`retry` and `fork` as a user types them."""

import shlex

import pytest

from support.lab import chain, chat, probe
from support.trees import down

pytestmark = pytest.mark.long


async def test_a_failed_run_shows_the_command_that_goes_on_with_it(cli, lab):
    lab.write("workflows/two.json", chain(probe(goto="chat"), chat()))
    lab.model.script(down(), {"content": "at last"})

    failed = await cli("run", "two", "x", "--id", f"{lab.queue} it's", code=1)

    assert "chainwright retry " + shlex.quote(f"{lab.queue} it's") in failed.err
    assert ((await cli("retry", f"{lab.queue} it's")).out, len(lab.calls)) == ("at last\n", 1)
    assert "nothing to retry" in (await cli("retry", f"{lab.queue} it's", code=2)).err


async def test_a_fork_warns_before_it_starts_and_prints_its_own_result(cli, lab):
    lab.write("workflows/two.json", chain(chat(goto="probe"), probe(**{"with": {"give": "old"}})))
    lab.model.script({"content": "once"})
    await cli("run", "two", "x", "--id", lab.queue)
    lab.write("workflows/two.json", chain(chat(goto="probe"), probe(**{"with": {"give": "new"}})))

    forked = await cli("fork", lab.queue, "--from", "probe", "--json")

    assert (forked.json["output"], forked.json["id"] != lab.queue, len(lab.model.requests)) == ("new", True, 1)
    assert 'the fork can make again: probe.work in "probe"' in forked.err

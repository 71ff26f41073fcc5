"""A bucket that takes one write a second to a key, as Cloudflare documents for R2."""

import pytest

from chainwright.runtime.store import StoreUnavailableError
from chainwright.starter.gc.collect import collect_garbage
from support.builders import agent, calls, reply_of
from support.project import until

pytestmark = pytest.mark.long


async def test_a_run_and_gc_work_at_one_write_a_second(front, project, open_store):
    front.seconds_between_writes = 1
    project.model.script(calls({"bytes": 3000}), {"content": "Done."})

    record = await project.run(agent())

    async def deleted():
        return (await collect_garbage(open_store(), await project.temporal(), project.queue, 0)).runs

    assert (reply_of(record), len(project.calls), record.usage.repeated_calls) == ("Done.", 1, 0)
    assert await until(deleted, "the run's deletion") == [record.id]
    assert front.throttled


def test_a_stricter_limit_is_refused_by_name(front, open_store):
    front.seconds_between_writes = 60

    with pytest.raises(StoreUnavailableError, match=r"TooManyRequests.*one write a second to a key"):
        open_store()

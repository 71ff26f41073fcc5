from datetime import UTC, datetime

from chainwright.runtime.store import Store
from chainwright.runtime.store.journal import Journal
from chainwright.runtime.store.values import Values
from chainwright.schemas.stored import JournalEntry
from chainwright.schemas.values import Handle


class CountingValues(Values):
    reads = 0

    async def load_record(self, kind, digest):
        self.reads += 1
        return await super().load_record(kind, digest)


async def test_two_workers_that_take_turns_read_each_entry_once(tmp_path):
    values = CountingValues(Store(tmp_path))
    workers, head = [Journal(values), Journal(values)], None

    for step in range(101):
        output = Handle(type="int", inline=step)
        entry = JournalEntry(parent=head, task="loop" if step else None, output=output, at=datetime.now(UTC))
        head, state = await workers[step % 2].append(entry)

    assert values.reads == 100
    assert (state.visits, state.incoming.inline) == ({"loop": 100}, 100)
    assert state == await Journal(values).state(head)

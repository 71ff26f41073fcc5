import asyncio
import socket
import time

import pytest

from chainwright.runtime.stopwatch import Stopwatch


async def test_a_call_that_never_answers_times_out_with_its_time_used():
    stopwatch = Stopwatch(0.3)
    with pytest.raises(TimeoutError):
        async with stopwatch.running():
            await asyncio.Event().wait()
    assert stopwatch.used >= 0.3


async def test_a_result_that_came_while_the_worker_was_stalled_beats_the_deadline():
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)

    def stall():
        theirs.sendall(b"paid\n")
        time.sleep(1.2)

    with theirs:
        async with Stopwatch(0.1).running():
            asyncio.get_running_loop().call_soon(stall)
            result = await reader.readline()
    writer.close()
    assert result == b"paid\n"

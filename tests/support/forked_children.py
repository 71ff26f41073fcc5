"""Starts the children of process pools by forking, since a new interpreter costs more than most tests.

A child runs the same code in a session of its own. Only its imports were done in advance, by a fork server that has
loaded nothing else. Workers in other processes, and tests with the `real_children` fixture, start new interpreters.
"""

import asyncio
import os
from pathlib import Path

from chainwright.activities.simulation import adapters
from chainwright.activities.simulation import child as adapter_child
from chainwright.runtime.processes import child
from support.fork_server import BUILD_MODELS, ForkServer


class ForkedChildren:
    """Keeps one fork server for each kind of child."""

    def __init__(self):
        self._servers = {}
        self._environment = dict(os.environ)

    async def start_child(self, entry, sockets, arguments, *, cwd, env, output):
        """Do what `pool.start_child` does."""
        preloaded = (child.__name__, entry.partition(":")[0])
        # The child for the built-in adapters has no file, and is the only one that loads SciPy.
        if adapter_child.__name__ in preloaded:
            preloaded += (BUILD_MODELS,) if arguments[1] else (f"{adapters.__name__}:import_solvers", BUILD_MODELS)
        if preloaded not in self._servers:
            self._servers[preloaded] = ForkServer(preloaded, environment=self._environment, shared=True)
        with Path(os.devnull).open("rb") as nothing:
            channel = self._servers[preloaded].request(
                f"{child.__name__}:main",
                (entry, 3, 4, *arguments),
                cwd or Path.cwd(),
                dict(env),
                (nothing.fileno(), output, output, *sockets),
                new_session=True,
            )
        reader, writer = await asyncio.open_unix_connection(sock=channel)
        return _ForkedChild(int(await reader.readexactly(10)), reader, writer)


class _ForkedChild:
    """The part of `asyncio.subprocess.Process` that a pool uses."""

    def __init__(self, pid, reader, writer):
        self.pid = pid
        self._exit_code = asyncio.create_task(self._read_exit_code(reader, writer))

    async def wait(self):
        return await asyncio.shield(self._exit_code)

    async def _read_exit_code(self, reader, writer):
        try:
            return int(await reader.readexactly(10))
        finally:
            writer.close()

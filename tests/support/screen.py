"""The command on an emulated terminal, to see what a person would see."""

import asyncio
import os
import pty
from contextlib import AsyncExitStack, suppress
from subprocess import PIPE

import pyte

from support.project import TEST_WAIT_SECONDS, until

COLUMNS, LINES = 200, 60


class Screen:
    """With `piped`, stdout is not the terminal, and is in `out` after the block."""

    def __init__(self, cli, *arguments, piped=False, code=0):
        self._cli, self._arguments, self._piped, self._code = cli, arguments, piped, code
        self._screen = pyte.Screen(COLUMNS, LINES)
        self._stream = pyte.ByteStream(self._screen)
        self._stack = AsyncExitStack()
        self.raw = b""

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    async def shows(self, text):
        await until(lambda: text in self.text or self._closed.is_set(), repr(text))
        assert text in self.text

    async def __aenter__(self):
        self._ours, theirs = pty.openpty()
        self._stack.callback(os.close, self._ours)
        self._closed = asyncio.Event()
        self._process = await asyncio.create_subprocess_exec(
            *self._cli.program,
            *self._arguments,
            cwd=self._cli.folder,
            env={**os.environ, "TERM": "xterm", "COLUMNS": str(COLUMNS), "LINES": str(LINES)},
            stdin=theirs,
            stdout=PIPE if self._piped else theirs,
            stderr=theirs,
        )
        os.close(theirs)
        self._stack.push_async_callback(self._kill)
        asyncio.get_running_loop().add_reader(self._ours, self._read)
        self._stack.callback(asyncio.get_running_loop().remove_reader, self._ours)
        return self

    async def __aexit__(self, error, *_):
        async with self._stack, asyncio.timeout(TEST_WAIT_SECONDS * 2):
            if error is None:
                self.out = ((await self._process.communicate())[0] or b"").decode()
                await self._closed.wait()
                assert self._process.returncode == self._code, self.text

    def _read(self):
        piece = b""
        # Linux reports the other side's closing as an error.
        with suppress(OSError):
            piece = os.read(self._ours, 4096)
        self.raw += piece
        self._stream.feed(piece)
        if not piece:
            asyncio.get_running_loop().remove_reader(self._ours)
            self._closed.set()

    async def _kill(self):
        if self._process.returncode is None:
            self._process.kill()
            await self._process.wait()

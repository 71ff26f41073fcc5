"""The installed `chainwright` executable, run as a user runs it."""

import asyncio
import json
import os
import re
import sysconfig
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE

from support.fork_server import BUILD_MODELS, ForkServer
from support.project import TEST_WAIT_SECONDS

EXECUTABLE = Path(sysconfig.get_path("scripts"), "chainwright")
_PRELOADED = [
    *(f"chainwright.starter.cli.{name}" for name in ("app", "asks", "follow")),
    *(f"chainwright.starter.{name}" for name in ("client", "definitions", "doctor", "schedules")),
    "chainwright.activities.handlers",
    "chainwright.compiler.source.yaml_parser",
    "rich.status",
]


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    def exits(self, code):
        assert self.code == code, f"exit code {self.code}\n{self.out}\n{self.err}"
        # A crash exits with 1 too. Only its traceback starts at the top of a program.
        assert not re.search(r"Traceback .*\n.*in <module>", self.err), self.err
        return self

    @property
    def json(self):
        return json.loads(self.out)


class RunningCommand:
    def __init__(self, process):
        self.process = process
        self.stderr_so_far = b""

    async def says(self, text):
        """Wait until standard error contains the text."""
        async with asyncio.timeout(TEST_WAIT_SECONDS):
            while text.encode() not in self.stderr_so_far:
                piece = await self.process.stderr.read(4096)
                assert piece, f"it ended without saying {text!r}:\n{self.stderr_so_far.decode()}"
                self.stderr_so_far += piece

    async def end(self, stdin=None):
        async with asyncio.timeout(TEST_WAIT_SECONDS * 2):
            out, err = await self.process.communicate(stdin)
        return CommandResult(
            self.process.returncode, (out or b"").decode(), (self.stderr_so_far + (err or b"")).decode()
        )


class Command:
    """Runs the command in a folder. It is asynchronous because a test's worker may share the event loop."""

    def __init__(self, folder, program=(EXECUTABLE,), *, seconds=TEST_WAIT_SECONDS * 2):
        self.folder, self.program, self._seconds = folder, program, seconds

    async def __call__(self, *arguments, stdin=None, code=0, **environment):
        """Run the command to its end, and check its exit code."""
        if self.program == (EXECUTABLE,):
            async with asyncio.timeout(self._seconds):
                return (await _run_forked(arguments, self.folder, os.environ | environment, stdin)).exits(code)
        async with self.start(*arguments, stdin=DEVNULL if stdin is None else PIPE, **environment) as running:
            return (await running.end(stdin)).exits(code)

    @asynccontextmanager
    async def start(self, *arguments, stdin=DEVNULL, output=PIPE, **environment):
        """Start the command as a new interpreter, for tests that interact with it."""
        process = await asyncio.create_subprocess_exec(
            *self.program,
            *arguments,
            cwd=self.folder,
            env={**os.environ, **environment},
            stdin=stdin,
            stdout=output,
            stderr=output,
        )
        try:
            yield RunningCommand(process)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()


@cache
def _fork_server():
    return ForkServer([*_PRELOADED, BUILD_MODELS], shared=True)


async def _run_forked(arguments, folder, environment, stdin):
    """Run the executable in a fork of a process that has done its imports, which take most of a command's time."""
    source, feed = (os.open(os.devnull, os.O_RDONLY), None) if stdin is None else os.pipe()
    (out, their_out), (err, their_err) = os.pipe(), os.pipe()
    streams = source, their_out, their_err
    process = _fork_server().start(str(EXECUTABLE), *arguments, cwd=folder, env=environment, streams=streams)
    for descriptor in streams:
        os.close(descriptor)
    try:
        if feed is not None:
            pipe, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, os.fdopen(feed, "wb"))
            pipe.write(stdin)
            pipe.close()
        printed = await asyncio.gather(_read_to_end(out), _read_to_end(err))
        return CommandResult(await asyncio.to_thread(process.wait), *printed)
    finally:
        process.kill()


async def _read_to_end(descriptor):
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(descriptor, "rb"))
    try:
        return (await reader.read()).decode()
    finally:
        pipe.close()

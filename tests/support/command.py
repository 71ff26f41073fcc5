"""The installed `chainwright` executable, run as a user runs it."""

import asyncio
import json
import os
import re
import sysconfig
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

from support.project import PATIENCE

EXECUTABLE = Path(sysconfig.get_path("scripts"), "chainwright")


@dataclass
class Ended:
    code: int
    out: str
    err: str

    def exits(self, code):
        assert self.code == code, f"exit code {self.code}\n{self.out}\n{self.err}"
        # A crash exits with 1 too. Only its traceback begins at the top of a program.
        assert not re.search(r"Traceback .*\n.*in <module>", self.err), self.err
        return self

    @property
    def json(self):
        return json.loads(self.out)


class Attached:
    def __init__(self, process):
        self.process = process
        self._heard = b""

    async def says(self, text):
        """Wait until standard error has had the text."""
        async with asyncio.timeout(PATIENCE):
            while text.encode() not in self._heard:
                piece = await self.process.stderr.read(4096)
                assert piece, f"it ended without saying {text!r}:\n{self._heard.decode()}"
                self._heard += piece

    async def end(self, stdin=None):
        async with asyncio.timeout(PATIENCE * 2):
            out, err = await self.process.communicate(stdin)
        return Ended(self.process.returncode, (out or b"").decode(), (self._heard + (err or b"")).decode())


class Command:
    """Asynchronous, because a test's worker may share its event loop."""

    def __init__(self, folder, program=(EXECUTABLE,)):
        self.folder, self._program = folder, program

    async def __call__(self, *arguments, stdin=None, code=0, **environment):
        source = DEVNULL if stdin is None else PIPE
        async with self.start(*arguments, stdin=source, **environment) as attached:
            return (await attached.end(stdin)).exits(code)

    @asynccontextmanager
    async def start(self, *arguments, stdin=DEVNULL, output=PIPE, **environment):
        process = await asyncio.create_subprocess_exec(
            *self._program,
            *arguments,
            cwd=self.folder,
            env={**os.environ, **environment},
            stdin=stdin,
            stdout=output,
            stderr=output,
        )
        try:
            yield Attached(process)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()

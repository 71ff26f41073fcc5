"""Finds adapters by domain, and runs them in child processes, so that a cancel or a deadline really stops them.

A process serves a project's adapter for one computation only. Whatever it cached or seeded is then gone, so a
reproduction is a true second run. The built-in adapters keep no state, and share warm processes. A study's trials
are too many for a process each, so they share warm ones, which serve nothing else. Its answer is always reproduced
in a new one.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...runtime.processes.pool import PooledProcess, ProcessDiedError, ProcessPool
from ...runtime.project import Project
from ...schemas import limits
from ...schemas.simulation import AdapterSpec, Check, Experiment, Proposal, Result, Verification
from ..tools.reload import FAILURE_SECONDS, START_SECONDS, Reloader, SourceFolder, SourceVersion, VersionedPool
from .adapter import AdapterError
from .adapters import built_in_adapters
from .results import ReproductionTolerance
from .runner import DEFAULT_SECONDS

_CHILD_ENTRY = f"{__package__}.child:start"
_FOLDER = "adapters"
_MEMORY_BYTES = 4096 * limits.MIB
_LOAD_SECONDS = 60


@dataclass(frozen=True, slots=True)
class AdapterListing:
    """Every adapter that a project has, sorted by domain."""

    adapters: tuple[AdapterSpec, ...]
    unavailable: dict[str, str]
    """The files that cannot be used, such as `adapters/beam.py`, each with a reason that starts with its name."""


@dataclass(eq=False)
class _AdapterFile(VersionedPool):
    """One version of a file in `adapters/`, with its processes. The built-in adapters have an empty name."""

    adapters: Sequence[tuple[AdapterSpec, str]] = ()
    """Each adapter in the file, with its `file:line`."""
    error: str | None = None
    loaded_at: float | None = None
    reuses_processes: bool = False
    for_trials: "_AdapterFile | None" = None
    """The same file with the processes that trials share."""

    async def aclose(self) -> None:
        await asyncio.gather(*(file.pool.aclose() for file in (self, self.for_trials) if file))

    def load_error(self, error: Exception) -> AdapterError:
        name = self.name or "the built-in adapters"
        return AdapterError(str(error) if str(error).startswith(f"{name}:") else f"{name}: while loading, {error}")

    async def load(self, *, retry: bool) -> None:
        """Read which adapters the file defines, once. With `retry`, a failure that is old enough is tried again."""
        if self.loaded_at is not None and not retry:
            return
        async with self.listing_lock:
            if self.loaded_at is None or (self.error and time.monotonic() > self.loaded_at + FAILURE_SECONDS):
                try:
                    async with self.child() as child:
                        found, _ = await _request(child, self.name, "list")
                    digest = hashlib.sha256(b"".join(sorted(each for _, each in self.version or ()))).hexdigest()
                    self.adapters = [(spec.replace(source_digest=digest), location) for spec, location in found]
                    self.error = None
                except AdapterError as error:
                    self.adapters, self.error = (), str(error)
                self.loaded_at = time.monotonic()


class AdapterProcess:
    """Calls an `AdapterRunner` in a child process. Cancelling a call kills that process and any that it started."""

    def __init__(self, domain: str, file: _AdapterFile, child: PooledProcess) -> None:
        self._domain = domain
        self._file = file
        self._child = child
        self.libraries: dict[str, str] = {}
        """The versions of Python and of the numeric libraries that the adapter had loaded after its last call."""

    async def run(self, inputs: Mapping[str, Any], recorded: Experiment | None = None) -> Experiment:
        return await self._call("run", dict(inputs), recorded)

    async def verify(
        self,
        inputs: Mapping[str, Any],
        experiment: Experiment,
        seconds: float = DEFAULT_SECONDS,
        recorded: Verification | None = None,
    ) -> Verification:
        return await self._call("verify", dict(inputs), experiment, seconds, recorded)

    async def reproduce(self, result: Result) -> Check:
        return await self._call("reproduce", result)

    async def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        return await self._call("feedback", tuple(rounds), tolerance)

    async def _call(self, method: str, *arguments: Any) -> Any:
        name = f"the {self._domain} adapter"
        async with contextlib.nullcontext(self._child) if self._child.alive else self._file.child() as child:
            try:
                result, self.libraries = await _request(child, name, method, self._domain, *arguments)
            finally:
                if not self._file.reuses_processes:
                    child.kill()
        return result


class AdapterRegistry:
    """The built-in adapters and those in a project's `adapters/` folder. An edit takes effect at the next call."""

    def __init__(self, project: Project) -> None:
        self._root = project.root.absolute()
        self._folder = SourceFolder(self._root / _FOLDER)
        self._built_in = self._open("", None)
        self._fresh_built_in = _AdapterFile("", None, self._new_pool(""))
        self._pools = Reloader(self._open)

    async def listing(self) -> AdapterListing:
        with self._current_files() as files:
            usable, unavailable = await _load_all(files, retry=True)
        specs = [*(runner.spec for runner in built_in_adapters().values()), *(spec for spec, _ in usable.values())]
        return AdapterListing(tuple(sorted(specs, key=lambda spec: spec.domain)), unavailable)

    async def spec(self, domain: str) -> AdapterSpec | None:
        if runner := built_in_adapters().get(domain):
            return runner.spec
        with self._current_files() as files:
            usable, _ = await _load_for(files, domain)
        return usable[domain][0] if domain in usable else None

    async def normalise(self, domain: str, inputs: Mapping[str, Any], trial: bool = False) -> dict[str, Any]:
        """Return the inputs with their defaults. Raises `InputError`, or `AdapterError` if the adapter is broken."""
        return await self._inspect_inputs("normalise", domain, inputs, trial)

    async def reproduction_tolerance(self, domain: str, inputs: Mapping[str, Any]) -> ReproductionTolerance:
        return await self._inspect_inputs("reproduction_tolerance", domain, inputs)

    @contextlib.asynccontextmanager
    async def reserve(self, domain: str, trial: bool = False, *, fresh: bool = False) -> AsyncIterator[AdapterProcess]:
        """Yield a process that has loaded the adapter, so that a deadline on its first call counts only computing.

        With `fresh`, even a built-in adapter gets one that has computed nothing.
        """
        async with self._file_of(domain, trial, fresh=fresh) as file, file.child() as child:
            yield AdapterProcess(domain, file, child)

    async def aclose(self) -> None:
        """End every adapter's process, busy or not."""
        await asyncio.gather(self._pools.aclose(), self._built_in.aclose(), self._fresh_built_in.aclose())

    async def _inspect_inputs(self, method: str, domain: str, inputs: Mapping[str, Any], trial: bool = False) -> Any:
        """Call a method that computes nothing, so a built-in adapter needs no process and a project's keeps its own."""
        if runner := built_in_adapters().get(domain):
            return await asyncio.to_thread(getattr(runner, method), inputs)
        async with self._file_of(domain, trial) as file, file.child() as child:
            try:
                async with asyncio.timeout(_LOAD_SECONDS):
                    return (await _request(child, file.name, method, domain, dict(inputs)))[0]
            except TimeoutError:
                raise AdapterError(f"{file.name}: still checking the inputs after {_LOAD_SECONDS} s") from None

    @contextlib.asynccontextmanager
    async def _file_of(self, domain: str, trial: bool, *, fresh: bool = False) -> AsyncIterator[_AdapterFile]:
        if domain in built_in_adapters():
            yield (trial and self._built_in.for_trials) or (self._fresh_built_in if fresh else self._built_in)
            return
        with self._current_files() as files:
            usable, unavailable = await _load_for(files, domain)
            if domain not in usable:
                raise AdapterError("; ".join((f"no adapter has the domain {domain}", *unavailable.values())))
            file = usable[domain][1]
            yield (trial and file.for_trials) or file

    @contextlib.contextmanager
    def _current_files(self) -> Iterator[list[_AdapterFile]]:
        if self._pools.closed:
            raise AdapterError("the worker is shutting down")
        versions = {f"{_FOLDER}/{name}.py": self._folder.version(name) for name in self._folder.names()}
        names = sorted({*self._pools.current, *versions})
        files = [file for name in names if (file := self._pools.refresh(name, versions.get(name)))]
        with self._pools.using(files):
            yield files

    def _open(self, name: str, version: SourceVersion | None) -> _AdapterFile:
        for_trials = _AdapterFile(name, version, self._new_pool(name), reuses_processes=True)
        return _AdapterFile(name, version, self._new_pool(name), reuses_processes=not name, for_trials=for_trials)

    def _new_pool(self, name: str) -> ProcessPool:
        return ProcessPool(
            _CHILD_ENTRY,
            name and str(self._root / name),
            str(_LOAD_SECONDS),
            cwd=self._root if name else None,
            memory_limit=_MEMORY_BYTES,
            start_seconds=_LOAD_SECONDS + START_SECONDS,
        )


_Loaded = tuple[dict[str, tuple[AdapterSpec, _AdapterFile]], dict[str, str]]
"""The usable adapters by domain, and the errors by file."""


async def _load_for(files: Sequence[_AdapterFile], domain: str) -> _Loaded:
    # A broken file is retried only if the domain is missing, so that one that hangs delays the others only once.
    loaded = await _load_all(files, retry=False)
    return loaded if domain in loaded[0] else await _load_all(files, retry=True)


async def _load_all(files: Sequence[_AdapterFile], *, retry: bool) -> _Loaded:
    """Load every file. If two files define the same domain, both are unavailable."""
    await asyncio.gather(*(file.load(retry=retry) for file in files))
    errors = {file.name: file.error for file in files if file.error}
    defined = [(spec, location, file) for file in files for spec, location in file.adapters]
    for spec, location, file in defined:
        clashes = [where for other, where, owner in defined if other.domain == spec.domain and owner is not file]
        if spec.domain in built_in_adapters():
            clashes = ["a built-in adapter"]
        if clashes:
            errors.setdefault(file.name, f"{location}: the domain {spec.domain} is also that of {clashes[0]}")
    return {spec.domain: (spec, file) for spec, _, file in defined if file.name not in errors}, errors


async def _request(child: PooledProcess, name: str, *request: Any) -> tuple[Any, dict[str, str]]:
    """Send a request to `child.py`, and return its result with the versions of the loaded libraries."""
    try:
        error, result, libraries = await child.request(request)
    except ProcessDiedError as death:
        raise AdapterError(f"{name} crashed: {death}") from None
    if error:
        raise error
    return result, libraries

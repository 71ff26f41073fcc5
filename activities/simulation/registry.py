"""The adapters that a worker can run. They compute in child processes, so that a cancel really stops them.

A process serves a project's adapter for one computation only. Whatever it cached or seeded is then gone, and a
reproduction is a true second run. The built-in adapters keep no state, and share warm processes.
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
from .built_in import built_in_adapters
from .runner import DEFAULT_SECONDS

MEMORY_BYTES = 4096 * limits.MIB

_HOST = f"{__package__}.child:start"
_FOLDER = "adapters"


@dataclass(frozen=True, slots=True)
class AdapterListing:
    adapters: tuple[AdapterSpec, ...]
    unavailable: dict[str, str]
    """The files that cannot be used, as in `adapters/beam.py`, and why. The reason starts with the file's name."""


@dataclass(eq=False)
class _Source(VersionedPool):
    """An adapters file, or with no name the built-in adapters."""

    adapters: Sequence[tuple[AdapterSpec, str]] = ()
    """Each with its file and line."""
    fault: str | None = None
    listed_at: float | None = None

    def load_error(self, error: Exception) -> AdapterError:
        name = self.name or "the built-in adapters"
        return AdapterError(str(error) if str(error).startswith(f"{name}:") else f"{name}: while loading, {error}")

    async def list(self, *, retry: bool) -> None:
        if self.listed_at is not None and not retry:
            return
        async with self.listing_lock:
            if self.listed_at is None or (self.fault and time.monotonic() > self.listed_at + FAILURE_SECONDS):
                try:
                    async with self.child() as child:
                        found, _ = await _ask(child, self.name, "list")
                    digest = hashlib.sha256(b"".join(sorted(each for _, each in self.version or ()))).hexdigest()
                    self.adapters = [(spec.model_copy(update={"source_digest": digest}), at) for spec, at in found]
                    self.fault = None
                except AdapterError as error:
                    self.adapters, self.fault = (), str(error)
                self.listed_at = time.monotonic()


class AdapterProcess:
    """An adapter that is ready to work at once. Cancelling a call kills its process and any that it started."""

    def __init__(self, domain: str, source: _Source, child: PooledProcess, libraries: dict[str, str]) -> None:
        self._domain = domain
        self._source = source
        self._child = child
        self.libraries = libraries
        """The versions of Python and of the numeric libraries that the adapter has loaded."""

    async def run(self, inputs: Mapping[str, Any], recorded: Experiment | None = None) -> Experiment:
        return await self._compute("run", dict(inputs), recorded)

    async def verify(
        self,
        inputs: Mapping[str, Any],
        experiment: Experiment,
        seconds: float = DEFAULT_SECONDS,
        recorded: Verification | None = None,
    ) -> Verification:
        return await self._compute("verify", dict(inputs), experiment, seconds, recorded)

    async def reproduce(self, result: Result) -> Check:
        return await self._compute("reproduce", result)

    async def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        return await self._compute("feedback", tuple(rounds), tolerance)

    async def _compute(self, method: str, *arguments: Any) -> Any:
        async with contextlib.nullcontext(self._child) if self._child.alive else self._source.child() as child:
            try:
                answer, libraries = await _ask(child, f"the {self._domain} adapter", method, self._domain, *arguments)
            finally:
                if self._source.name:
                    child.kill()
        self.libraries = {**self.libraries, **libraries}
        return answer


class AdapterRegistry:
    def __init__(self, project: Project, *, load_seconds: float = 60) -> None:
        self._root = project.root.absolute()
        self._load_seconds = load_seconds
        self._sources = SourceFolder(self._root / _FOLDER)
        self._built_in = self._open("", None)
        self._shelf = Reloader(self._open)

    async def catalogue(self) -> AdapterListing:
        with self._files() as files:
            usable, unavailable = await _survey(files, retry=True)
        specs = [*(each.spec for each in built_in_adapters().values()), *(spec for spec, _ in usable.values())]
        return AdapterListing(tuple(sorted(specs, key=lambda spec: spec.domain)), unavailable)

    async def spec(self, domain: str) -> AdapterSpec | None:
        if domain in built_in_adapters():
            return built_in_adapters()[domain].spec
        with self._files() as files:
            usable, _ = await _search(files, domain)
        return usable[domain][0] if domain in usable else None

    async def normalise(self, domain: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs with their defaults. Raises `InputError`, or `AdapterError` if the adapter is at fault."""
        if domain in built_in_adapters():
            return await asyncio.to_thread(built_in_adapters()[domain].normalise, inputs)
        async with self._source(domain) as source, source.child() as child:
            try:
                async with asyncio.timeout(self._load_seconds):
                    return (await _ask(child, source.name, "normalise", domain, dict(inputs)))[0]
            except TimeoutError:
                raise AdapterError(f"{source.name}: still checking the inputs after {self._load_seconds:g} s") from None

    @contextlib.asynccontextmanager
    async def reserve(self, domain: str) -> AsyncIterator[AdapterProcess]:
        """Wait until the adapter is loaded, so that a deadline set around the first call counts computing alone."""
        async with self._source(domain) as source, source.child() as child:
            _, libraries = await _ask(child, f"the {domain} adapter", "greet")
            yield AdapterProcess(domain, source, child, libraries)

    async def aclose(self) -> None:
        """End every adapter's process, busy or not."""
        await asyncio.gather(self._shelf.aclose(), self._built_in.pool.aclose())

    @contextlib.asynccontextmanager
    async def _source(self, domain: str) -> AsyncIterator[_Source]:
        if domain in built_in_adapters():
            yield self._built_in
            return
        with self._files() as files:
            usable, unavailable = await _search(files, domain)
            if domain not in usable:
                raise AdapterError("; ".join((f"no adapter has the domain {domain}", *unavailable.values())))
            yield usable[domain][1]

    @contextlib.contextmanager
    def _files(self) -> Iterator[list[_Source]]:
        if self._shelf.closed:
            raise AdapterError("the worker is shutting down")
        versions = {f"{_FOLDER}/{name}.py": self._sources.version(name) for name in self._sources.names()}
        editions = [self._shelf.refresh(file, versions.get(file)) for file in sorted({*self._shelf.current, *versions})]
        with self._shelf.using(files := [edition for edition in editions if edition]):
            yield files

    def _open(self, file: str, version: SourceVersion | None) -> _Source:
        pool = ProcessPool(
            _HOST,
            file and str(self._root / file),
            str(self._load_seconds),
            cwd=self._root if file else None,
            memory_limit=MEMORY_BYTES,
            start_seconds=self._load_seconds + START_SECONDS,
        )
        return _Source(file, version, pool)


_Survey = tuple[dict[str, tuple[AdapterSpec, _Source]], dict[str, str]]
"""The usable adapters by domain, and the faults by file."""


async def _search(files: Sequence[_Source], domain: str) -> _Survey:
    """A file that failed is tried again only if the domain is missing, so that one that hangs delays the rest once."""
    found = await _survey(files, retry=False)
    return found if domain in found[0] else await _survey(files, retry=True)


async def _survey(files: Sequence[_Source], *, retry: bool) -> _Survey:
    """Of two files that claim a domain, neither gets it."""
    await asyncio.gather(*(source.list(retry=retry) for source in files))
    faults = {source.name: source.fault for source in files if source.fault}
    claims = [(spec, place, source) for source in files for spec, place in source.adapters]
    for spec, place, source in claims:
        rivals = [where for other, where, owner in claims if other.domain == spec.domain and owner is not source]
        if spec.domain in built_in_adapters():
            rivals = ["a built-in adapter"]
        if rivals:
            faults.setdefault(source.name, f"{place}: the domain {spec.domain} is also that of {rivals[0]}")
    return {spec.domain: (spec, source) for spec, _, source in claims if source.name not in faults}, faults


async def _ask(child: PooledProcess, who: str, *request: Any) -> tuple[Any, dict[str, str]]:
    try:
        error, answer, libraries = await child.request(request)
    except ProcessDiedError as death:
        raise AdapterError(f"{who} crashed: {death}") from None
    if error:
        raise error
    return answer, libraries

"""Finds the `temporal` program, or downloads it once into the user's cache.

The libraries for downloading are imported only when they are needed, to keep each command's start-up quick.
"""

import asyncio
import os
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from ...runtime.settings import Settings
from ...schemas.errors import UnavailableError

Installer = Callable[[Path, Path], None]
"""Takes a prefix and a scratch folder, and installs the program as `bin/temporal` under the prefix."""

# We tune the server through its internal settings, so we download only releases that we have tested.
_PACKAGE = "temporalio-cli >=1.7,<1.8"
_CACHE_NAME = "temporal-1.7"
_DOWNLOAD_SECONDS = 900
_PROGRAM = Path("bin", "temporal")
_ADVICE = (
    "Install the Temporal CLI and put it on PATH, name it in CHAINWRIGHT_TEMPORAL_BINARY, or set TEMPORAL_ADDRESS."
)


def find_binary(settings: Settings) -> Path | None:
    """Return the program if it is installed. If the settings name one, no other is considered."""
    if settings.temporal_binary is not None:
        candidates = [settings.temporal_binary.expanduser()]
    else:
        on_path = shutil.which("temporal")
        candidates = [*([Path(on_path)] if on_path else []), _cache_folder() / _PROGRAM]
    return next((path.absolute() for path in candidates if path.is_file() and os.access(path, os.X_OK)), None)


def temporal_binary(settings: Settings, announce: Callable[[str], None]) -> Path:
    """Return the program, after downloading it if necessary."""
    if found := find_binary(settings):
        return found
    if settings.temporal_binary is not None:
        raise UnavailableError(
            f"temporal_binary: {settings.temporal_binary} is not a program that can be run. "
            "Correct the setting, or remove it and Chainwright will fetch the Temporal CLI."
        )
    return fetch({"conda-forge": from_channel("conda-forge"), "Temporal's download site": _from_sdk}, announce)


def fetch(installers: Mapping[str, Installer], announce: Callable[[str], None]) -> Path:
    """Fill the cache from the first installer that works, and return the program. It appears whole or not at all."""
    from filelock import FileLock

    cache = _cache_folder()
    failures = []
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cache}.lock"):
            if (cache / _PROGRAM).is_file():
                return cache / _PROGRAM
            for name, installer in installers.items():
                announce(f"Fetching the Temporal CLI from {name}, once, into {cache}")
                try:
                    _install(installer, cache)
                except Exception as error:  # The libraries' errors share no narrower base.
                    failures.append(f"  {name}: {_without_credentials(error)}")
                else:
                    return cache / _PROGRAM
    except OSError as error:
        failures.append(f"  {error}")
    raise UnavailableError("\n".join(["The Temporal CLI could not be fetched.", *failures, _ADVICE]))


def from_channel(channel: str) -> Installer:
    """Return an installer that takes the program from a conda channel."""

    async def install(prefix: Path, scratch: Path) -> None:
        import rattler
        from rattler.networking import RetryMiddleware

        client = rattler.Client([RetryMiddleware(3)], timeout=_DOWNLOAD_SECONDS)
        records = await rattler.solve(
            [channel],
            [_PACKAGE],
            gateway=rattler.Gateway(cache_dir=scratch / "index", client=client),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=scratch, client=client, execute_link_scripts=False, show_progress=False
        )

    return lambda prefix, scratch: asyncio.run(install(prefix, scratch))


def _from_sdk(prefix: Path, scratch: Path) -> None:
    from temporalio.testing import WorkflowEnvironment

    async def download() -> None:
        # The SDK downloads only as part of starting a server.
        server = await WorkflowEnvironment.start_local(download_dest_dir=str(scratch), dev_server_log_level="never")
        await server.shutdown()

    asyncio.run(download())
    (prefix / _PROGRAM).parent.mkdir(parents=True)
    max(scratch.iterdir(), key=lambda file: file.stat().st_size).rename(prefix / _PROGRAM)


def _install(installer: Installer, cache: Path) -> None:
    staging = Path(f"{cache}.partial")
    prefix, scratch = staging / "prefix", staging / "scratch"
    shutil.rmtree(staging, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        # An installer runs an event loop, and the caller's thread may already have one.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(installer, prefix, scratch).result()
        with (prefix / _PROGRAM).open("rb") as program:
            os.fsync(program.fileno())
        shutil.rmtree(cache, ignore_errors=True)
        prefix.rename(cache)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _without_credentials(error: Exception) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", " ".join(str(error).split())) or type(error).__name__


def _cache_folder() -> Path:
    return platformdirs.user_cache_path("chainwright") / _CACHE_NAME

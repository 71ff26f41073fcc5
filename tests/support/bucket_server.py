"""A real SeaweedFS on loopback, with its telemetry off. It dies with the test process."""

import asyncio
import os
import socket
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import obstore
import platformdirs
from filelock import FileLock
from obstore.exceptions import BaseError
from obstore.store import S3Store

from chainwright.runtime.processes.group import process_group
from chainwright.starter.embedded.ports import HOST, Ports

BUCKET = "chainwright"
_PACKAGE = "seaweedfs ==4.18"
_KEYS = {"AWS_ACCESS_KEY_ID": "chainwright", "AWS_SECRET_ACCESS_KEY": "only-for-these-tests"}
_START_SECONDS = 120


def weed_binary():
    """Return SeaweedFS's program, which is downloaded from conda-forge once, into the user's cache."""
    program = platformdirs.user_cache_path("chainwright") / "seaweedfs-4.18" / "weed"
    program.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(program.with_suffix(".lock")):
        if not program.exists():
            with tempfile.TemporaryDirectory(dir=program.parent) as scratch, ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _install(Path(scratch))).result()
                Path(scratch, "prefix", "bin", "weed").rename(program)
    return program


async def _install(scratch):
    import rattler
    from rattler.networking import RetryMiddleware

    client = rattler.Client([RetryMiddleware(3)], timeout=900)
    gateway = rattler.Gateway(cache_dir=scratch / "index", client=client)
    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [_PACKAGE], gateway=gateway, virtual_packages=virtual)
    await rattler.install(
        records, scratch / "prefix", cache_dir=scratch, client=client, execute_link_scripts=False, show_progress=False
    )


class BucketServer:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.log = self.folder / "weed.log"
        self._ports, self._grpc = Ports.choose(), Ports.choose()
        self.endpoint = f"http://{HOST}:{self._ports[3]}"
        self._running = ExitStack()

    def environment(self):
        """Return the variables that select a new store on this server."""
        store = f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"
        return {**_KEYS, "AWS_ENDPOINT_URL": self.endpoint, "CHAINWRIGHT_STORE": store}

    def objects(self, store=f"s3://{BUCKET}"):
        """Return a client for inspecting a store without the engine's code."""
        return S3Store(
            BUCKET,
            prefix=store.removeprefix(f"s3://{BUCKET}").strip("/") or None,
            endpoint=self.endpoint,
            access_key_id=_KEYS["AWS_ACCESS_KEY_ID"],
            secret_access_key=_KEYS["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
        )

    def start(self):
        """Start the server and wait until it accepts a write. After `kill`, it has the same data and ports."""
        self.kill()
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        # A socket's path must be short.
        sockets = Path(self._running.enter_context(tempfile.TemporaryDirectory()))
        options = [f"-dir={self.folder / 'data'}", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"]
        options += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=0", "-s3"]
        options += ["-s3.port.iceberg=0", *(f"-{each}.localSocket={sockets / each}" for each in ("filer", "s3"))]
        for part, port, grpc in zip(("master", "volume", "filer", "s3"), self._ports, self._grpc, strict=True):
            options += [f"-{part}.port={port}", f"-{part}.port.grpc={grpc}"]
        group = self._running.enter_context(process_group())
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [weed_binary(), "server", *options],
                cwd=self.folder,
                env={"HOME": str(self.folder), **_KEYS},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=group,
            )
        self._running.callback(process.wait)
        self._running.callback(process.kill)
        deadline = time.monotonic() + _START_SECONDS
        while not self._accepts_writes():
            assert process.poll() is None, self.log.read_text()[-2000:]
            assert time.monotonic() < deadline, self.log.read_text()[-2000:]
            time.sleep(0.1)
        return self

    def _accepts_writes(self):
        with suppress(BaseError, OSError):
            socket.create_connection((HOST, self._ports[3])).close()
            return obstore.put(self.objects(), "ready", b"ready")
        return None

    def kill(self):
        self._running.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def forget_aws(patch):
    """Remove the AWS variables. No test may reach the developer's own bucket, or a cloud's metadata address."""
    for name in list(os.environ):
        if name.startswith("AWS_"):
            patch.delenv(name)

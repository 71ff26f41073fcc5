"""`make chaos`: kill workers and the server among running chains, and verify the outcome of each run."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from support.bucket_server import BucketServer
from support.fork_server import ForkServer
from support.model_server import ModelServer
from support.project import ProjectHarness
from support.temporal_server import TemporalServer

from .network import enter_own_namespace, worker_network
from .session import FEWEST_KILLS, ChaosSession
from .verifier import Verifier


async def gather_evidence(folder, options):
    for name in list(os.environ):
        if name.startswith(("CHAINWRIGHT_", "TEMPORAL_", "OTEL_", "AWS_")) and name != "CHAINWRIGHT_TEMPORAL_BINARY":
            del os.environ[name]
    with TemporalServer(folder / "temporal") as server, ModelServer() as model, ExitStack() as stack:
        bucket = None
        if options.store == "s3":
            weed = stack.enter_context(BucketServer(folder / "weed"))
            os.environ.update(weed.environment())
            bucket = weed.objects(os.environ["CHAINWRIGHT_STORE"])
        os.environ.update(TEMPORAL_ADDRESS=server.address, TEMPORAL_CONFIG_FILE=str(folder / "none.toml"))
        network = stack.enter_context(worker_network(server.ports.grpc)) if options.partitions else None
        # Forked workers skip their imports, which would take most of the time between two kills.
        forks = stack.enter_context(closing(ForkServer()))
        async with ProjectHarness(folder / "project", model, forks=forks) as project:
            report = partial(print, file=sys.stderr)
            session = ChaosSession(
                project, server, seed=options.seed, workers=3, bucket=bucket, network=network, report=report
            )
            return await session.run(options.runs, options.kills, options.partitions)


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=60, help="the fewest of each chain; more start while kills remain")
    parser.add_argument("--kills", type=int, default=150)
    parser.add_argument("--partitions", type=int, default=0, help="between a worker and the server; needs Linux")
    parser.add_argument("--store", choices=("folder", "s3"), default="folder")
    options = parser.parse_args()
    if options.kills < FEWEST_KILLS or min(options.runs, options.partitions) < 0:
        parser.error(f"give at least {FEWEST_KILLS} kills, one of each kind, and no negative number")
    if options.partitions:
        enter_own_namespace()

    folder, started = Path(tempfile.mkdtemp(prefix="chainwright-chaos-")), time.monotonic()
    print(f"Logs are in {folder}, and stay there if this fails.", file=sys.stderr)
    evidence = asyncio.run(gather_evidence(folder, options))
    verifier = Verifier(evidence)
    seconds = time.monotonic() - started
    print(f"\nseed {options.seed}, {options.store}, {seconds:.0f} s, load average {os.getloadavg()[1]:.1f}\n")
    print(verifier.report())
    if not verifier.passed:
        (folder / "evidence.txt").write_text(repr(evidence))
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

"""`make chaos`: kill workers and the server among running chains, and verify the outcome of each run."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from support.bucket_server import BucketServer
from support.model_server import ModelServer
from support.project import ProjectHarness
from support.temporal_server import TemporalServer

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
        async with ProjectHarness(folder / "project", model) as project:
            report = partial(print, file=sys.stderr)
            session = ChaosSession(project, server, seed=options.seed, workers=3, bucket=bucket, report=report)
            return await session.run(options.runs, options.kills)


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    for name, default in {"--seed": 1, "--runs": 200, "--kills": 64}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--store", choices=("folder", "s3"), default="folder")
    options = parser.parse_args()
    if not FEWEST_KILLS <= options.kills <= options.runs:
        parser.error(f"give at least {FEWEST_KILLS} kills, one of each kind, and at least as many runs as kills")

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

"""`make bench`: one run of 2,000 turns with 32 KB results under `shift`, and the worker's memory along the way."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
from harness import Targets, open_harness

RESULT_BYTES = 32 * 1024
TOKEN_LIMIT = 128_000
SAMPLES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2_000)
    turns, targets = parser.parse_args().turns, Targets()
    with ThreadPoolExecutor() as threads, open_harness() as harness:
        host = harness.start_engine("chainwright")
        if error := host.measure(turns=1, size=RESULT_BYTES).get("error"):
            sys.exit(error)
        # The client gathers the run's record, which grows by design, so it has a process of its own.
        client = harness.start_engine("chainwright", host, BENCH_TOKEN_LIMIT=str(TOKEN_LIMIT), BENCH_CLIENT_ONLY="1")
        worker, peaks = psutil.Process(host.process.pid), [0.0] * SAMPLES
        run = threads.submit(client.measure, turns=turns, size=RESULT_BYTES)
        while not wait([run], timeout=0.25).done:
            part = min(harness.last_turn() * SAMPLES // turns, SAMPLES - 1)
            peaks[part] = max(peaks[part], worker.memory_info().rss / 1e6)
    if error := run.result().get("error"):
        sys.exit(error)
    seconds, stored = run.result()["seconds"], run.result()["bytes"] / 1e6
    print(f"{turns:,} turns in {seconds:.0f} s, {seconds * 1000 / turns:.0f} ms a turn; {stored:.0f} MB stored")
    print(f"the worker's peak in each of {SAMPLES} parts, MB: " + " ".join(f"{each:.0f}" for each in peaks))
    targets.check("memory in the last part, against the second", peaks[-1] / peaks[1], most=1.1)
    targets.exit_if_missed()


if __name__ == "__main__":
    main()

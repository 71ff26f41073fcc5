"""`make bench`: one run of 2,000 turns with 32 KB results under `shift`, and the worker's memory along the way."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
from arena import Targets, arena

RESULT_BYTES = 32 * 1024
TOKEN_LIMIT = 128_000
SAMPLES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2_000)
    turns, targets = parser.parse_args().turns, Targets()
    with ThreadPoolExecutor() as threads, arena() as ring:
        contender = ring.contender("chainwright", BENCH_TOKEN_LIMIT=str(TOKEN_LIMIT))
        worker, peaks = psutil.Process(contender.process.pid), [0.0] * SAMPLES
        run = threads.submit(contender.order, turns=turns, size=RESULT_BYTES)
        while not wait([run], timeout=0.25).done:
            part = min(ring.last_turn() * SAMPLES // turns, SAMPLES - 1)
            peaks[part] = max(peaks[part], worker.memory_info().rss / 1e6)
    if error := run.result().get("error"):
        sys.exit(error)
    seconds, stored = run.result()["seconds"], run.result()["bytes"] / 1e6
    print(f"{turns:,} turns in {seconds:.0f} s, {seconds * 1000 / turns:.0f} ms a turn; {stored:.0f} MB stored")
    print(f"the most memory in each of {SAMPLES} parts of the run, MB: " + " ".join(f"{each:.0f}" for each in peaks))
    targets.check("memory in the last part, against the second", peaks[-1] / peaks[1], most=1.1)
    targets.conclude()


if __name__ == "__main__":
    main()

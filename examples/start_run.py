"""Start a run from Python, follow its steps and print its result: `python start_run.py FOLDER`."""

import asyncio
import sys
from pathlib import Path

from chainwright.schemas import ChainwrightError, RunRecord, Status
from chainwright.starter import Client


async def check_links(folder: Path) -> RunRecord:
    client = Client(Path(__file__).parent)
    # Tools run in the project's root, which need not be our working directory.
    run_id = await client.start("check-links", str(folder))
    shown = 0
    async for record in client.watch(run_id):
        for step in record.steps[shown:]:
            print(step.error or step.printed or step.task, file=sys.stderr)
        shown = len(record.steps)
    return await client.result(run_id)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: python start_run.py FOLDER")
    try:
        record = asyncio.run(check_links(Path(sys.argv[1]).resolve()))
    except ChainwrightError as error:
        sys.exit(f"error: {error}")
    if record.status is not Status.COMPLETED:
        sys.exit(f"{record.status}: {record.error}")
    print(record.output.rstrip())


if __name__ == "__main__":
    main()

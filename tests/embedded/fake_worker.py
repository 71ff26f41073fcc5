"""A fake worker that keeps the real one's contract with the supervisor, and starts in milliseconds.

Files in the project control it: `crash` fails its start, `busy` is a call that it must finish before it exits, and
`chatty` is printed.
"""

import os
import signal
import sys
import time
from pathlib import Path

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
if Path("crash").exists():
    sys.exit(Path("crash").read_text())
if Path("chatty").exists():
    print(Path("chatty").read_text(), flush=True)
ready = Path(os.environ["CHAINWRIGHT_READY_FILE"])
ready.touch()
signal.sigwait({signal.SIGTERM})
# A second SIGTERM is fatal.
signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
ready.unlink()
while Path("busy").exists():
    time.sleep(0.02)
Path(f"drained-{os.getpid()}").touch()

"""Finding out whether a disk is full, which its users tend to report as something else."""

import errno
import os
import tempfile
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_TRIAL_BYTES = 256 * 1024


def try_writing(folder: Path) -> None:
    """Raises `OSError` unless the folder takes a small file. The free space would not tell of a quota."""
    with tempfile.TemporaryFile(dir=folder, prefix=".", suffix=".tmp") as trial:
        # Random, since a file system that compresses would find room for zeros.
        trial.write(os.urandom(_TRIAL_BYTES))

"""The `chainwright` command."""

import gc


def main() -> None:
    # Most of a command's time goes to imports, and a tenth of that to collecting garbage that is not there.
    gc.set_threshold(100_000)
    from .app import run

    try:
        run()
    finally:
        # Spares the last collection, at exit.
        gc.freeze()

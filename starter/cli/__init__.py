"""The `chainwright` command."""

import gc


def main() -> None:
    # Most of a command's time goes to imports, and a tenth of that to garbage collections that free nothing.
    gc.set_threshold(100_000)
    from .app import run_app

    try:
        run_app()
    finally:
        # Skip the final collection at exit.
        gc.freeze()

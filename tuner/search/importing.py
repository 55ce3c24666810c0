"""Importing optuna, which is slow and so waits for the first search."""

import sys
import threading
from contextlib import suppress


def import_optuna() -> None:
    """On a thread of its own, since optuna keeps the tracebacks of the optional imports that failed.

    Those would hold every caller's frame for ever, with its arrays and autograd graphs.
    """

    def load() -> None:
        with suppress(Exception):  # the caller's own import then raises it
            import optuna  # noqa: F401

    if "optuna" not in sys.modules:
        thread = threading.Thread(target=load, daemon=True)
        thread.start()
        thread.join()

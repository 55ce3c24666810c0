"""Importing optuna, which is slow and so waits for the first search."""

import sys
import threading
from contextlib import suppress

from tuner.errors import UnavailableError


def import_optuna() -> None:
    """On a thread of its own, since optuna keeps the tracebacks of the optional imports that failed.

    Those would hold every caller's frame for ever, with its arrays and autograd graphs.
    """

    def load() -> None:
        with suppress(Exception):  # the caller's own import then raises it
            import optuna  # noqa: F401

    if "optuna" not in sys.modules:
        if not threading.main_thread().is_alive() and "concurrent.futures.thread" not in sys.modules:
            raise UnavailableError(
                "Python is too far into its shutdown to load the search; "
                "import tuner before the main thread returns"
            )
        thread = threading.Thread(target=load, daemon=True)
        thread.start()
        thread.join()
    else:
        load()  # waits for another thread's import, as importing a submodule meanwhile would not

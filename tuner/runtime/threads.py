"""Whether another thread may be using the GPU at this moment."""

import sys
import threading
from collections.abc import Container


def runs_alone() -> bool:
    """False in a program with worker threads.

    Daemon threads are taken for housekeeping, and threads that Python did not start, such as autograd's,
    for ones that the main thread is waiting for.
    """
    main, caller = threading.main_thread(), threading.current_thread()
    if caller is not main and not isinstance(caller, threading._DummyThread):
        return False
    compilers: Container[threading.Thread] = ()
    if sys.modules.get("torch"):
        from tuner import torch_compat

        compilers = torch_compat.inductors_threads()
    return all(thread is main or thread.daemon or thread in compilers for thread in threading.enumerate())

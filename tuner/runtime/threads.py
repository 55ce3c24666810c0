"""Whether another thread may be using the GPU at this moment."""

import threading


def runs_alone() -> bool:
    """False in a program with worker threads.

    Daemon threads are taken for housekeeping, and threads that Python did not start, such as autograd's,
    for ones that the main thread is waiting for.
    """
    main, caller = threading.main_thread(), threading.current_thread()
    if caller is not main and not isinstance(caller, threading._DummyThread):
        return False
    return all(thread is main or thread.daemon for thread in threading.enumerate())

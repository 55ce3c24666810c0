"""Side threads that still start once the main thread has returned, as in a server that leaves its workers.

From then on `ThreadPoolExecutor` refuses work, and cannot even be imported.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class ThreadPool(Executor):
    """A new thread for each call. `submit` waits while `most` are running, by default one for each core."""

    def __init__(self, most: int | None = None) -> None:
        self._slots = threading.Semaphore(most or len(os.sched_getaffinity(0)))
        self._threads: list[threading.Thread] = []

    def submit(self, work: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future: Future[_Result] = Future()
        future.set_running_or_notify_cancel()
        thread = threading.Thread(target=self._run, args=(future, work, args, kwargs))
        self._slots.acquire()
        thread.start()
        self._threads.append(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Nothing is ever queued, so there is nothing to cancel."""
        while wait and self._threads:
            self._threads.pop().join()

    def _run(self, future: Future[Any], work: Callable[..., Any], args: Any, kwargs: Any) -> None:
        try:
            future.set_result(work(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)
            del future  # the traceback holds this frame, and a cycle would keep the work's tensors
        finally:
            self._slots.release()

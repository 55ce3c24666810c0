"""CUDA events. The driver's own spare PyTorch users CuPy's import."""

import sys
from collections.abc import Callable
from typing import Any

from tuner.cuda.driver import call, driver, failure


class Event:
    """The end of what a stream holds now. It stays valid after that stream is destroyed."""

    handle: Any = None

    def __init__(self, stream: int) -> None:
        self._driver = driver()
        self.handle = call("cuEventCreate", int(self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.record(stream)

    def record(self, stream: int) -> None:
        (status,) = self._driver.cuEventRecord(self.handle, stream)
        if status:
            raise failure("cuEventRecord", status)

    def done(self) -> bool:
        (status,) = self._driver.cuEventQuery(self.handle)
        if status and status.name != "CUDA_ERROR_NOT_READY":
            raise failure("cuEventQuery", status)
        return not status

    def wait(self) -> None:
        call("cuEventSynchronize", self.handle)

    def hold_back(self, stream: int) -> None:
        """Make what is queued on `stream` from now on wait for it."""
        call("cuStreamWaitEvent", stream, self.handle, 0)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.handle is not None and not finalizing():
            self._driver.cuEventDestroy(self.handle)

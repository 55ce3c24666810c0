"""Taking turns on a GPU, so that searches in several processes do not spoil each other's timings."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tuner.cuda.driver import call, device_handle

# Passed before each turn. A search beside a running program waits here until the program pauses.
gate: Callable[[], AbstractContextManager[object]] = nullcontext


class Turns:
    """A lock among one user's processes. The kernel releases it when its holder dies."""

    def __init__(self, ordinal: int) -> None:
        card = bytes(call("cuDeviceGetUuid", device_handle(ordinal)).bytes).hex()
        path = os.path.join(tempfile.gettempdir(), f"cudnn-tuner-{os.getuid()}-{card}.lock")
        self.waited_s = 0.0
        self._file: int | None
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError:
            self._file = None  # tuning matters more than taking turns

    @contextmanager
    def take(self) -> Iterator[None]:
        start = time.perf_counter()
        with gate():
            if self._file is not None:
                fcntl.lockf(self._file, fcntl.LOCK_EX)
            self.waited_s += time.perf_counter() - start
            try:
                yield
            finally:
                if self._file is not None:
                    fcntl.lockf(self._file, fcntl.LOCK_UN)

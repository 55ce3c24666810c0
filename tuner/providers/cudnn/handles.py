"""cuDNN handles. One serves one thread at a time, so each thread borrows its own."""

import threading
from collections import defaultdict

from tuner.cuda.driver import on_device
from tuner.providers.cudnn.library import calling, frontend

# Handles are never destroyed: plans refer to the one that built them, and destroying one at exit can crash.
_idle: defaultdict[int, list["Handle"]] = defaultdict(list)
_local = threading.local()


class Handle:
    def __init__(self, ordinal: int) -> None:
        with on_device(ordinal), calling("cudnnCreate"):
            self._handle = frontend().create_handle()
        self.pointer: int = self._handle.backend_handle
        self._stream = 0

    def on(self, stream: int) -> int:
        """The handle's pointer, set to run on `stream`."""
        if stream != self._stream:
            with calling("cudnnSetStream"):
                frontend().set_stream(self._handle, stream)
            self._stream = stream
        return self.pointer


class _Loans(dict[int, Handle]):
    """A thread's handles, which go back when it ends."""

    def __missing__(self, ordinal: int) -> Handle:
        try:
            handle = _idle[ordinal].pop()
        except IndexError:
            handle = Handle(ordinal)
        self[ordinal] = handle
        return handle

    def __del__(self, idle: defaultdict[int, list[Handle]] = _idle) -> None:
        for ordinal, handle in self.items():
            idle[ordinal].append(handle)


def thread_handle(ordinal: int) -> Handle:
    try:
        return _local.loans[ordinal]
    except AttributeError:
        _local.loans = _Loans()
        return _local.loans[ordinal]

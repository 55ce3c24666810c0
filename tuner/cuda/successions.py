"""Streams that have one handle in turn.

A stream may be destroyed with work still queued, and the next that is made often gets its handle. Our
workspaces, constants and replays, and the pools of CuPy and PyTorch, all take the two for one stream. We make
that true: our work on the new stream waits for ours on the old one.
"""

import sys
import threading

from tuner.cuda.driver import driver, failure, is_capturing
from tuner.cuda.events import Event
from tuner.cuda.streams import LEGACY, PER_THREAD


class Succession:
    """Put work between `enter` and `leave`, with the device current and the stream not capturing."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._read_id = driver().cuStreamGetId  # unique for the life of the program
        self._id: int | None = None
        self._last: Event | None = None
        self._lent = False
        self._lock = threading.Lock()

    def enter(self) -> None:
        status, current_id = self._read_id(self._stream)
        if status:
            raise failure("cuStreamGetId", status)
        if int(current_id) != self._id:
            if self._last:
                self._last.hold_back(self._stream)
            self._id = int(current_id)

    def leave(self) -> None:
        with self._lock:
            if self._last and not self._lent:
                self._last.record(self._stream)
            else:
                self._lent = False
                self._last = Event(self._stream)

    def end_so_far(self) -> Event | None:
        """An event that later work does not move. It needs no stream, and is safe in a finalizer."""
        self._lent = True
        return self._last


# By device and handle. The driver's reuse of handles is what keeps it small.
_successions: dict[tuple[int, int], Succession | None] = {}


def succession_of(stream: int, ordinal: int) -> Succession | None:
    """None for a stream that cannot be destroyed, whose calls then cost nothing more."""
    if stream in (LEGACY, PER_THREAD):
        return None
    key = (ordinal, stream)
    if key not in _successions:
        _successions.setdefault(key, None if _is_pytorchs(stream, ordinal) else Succession(stream))
    return _successions[key]


def entered(stream: int, ordinal: int) -> Succession | None:
    """The succession to `leave` once the work is queued. A capture queues none."""
    succession = succession_of(stream, ordinal)
    if succession is None or is_capturing(stream):
        return None
    succession.enter()
    return succession


def _is_pytorchs(stream: int, ordinal: int) -> bool:
    """PyTorch never destroys a stream that it made. One that it only wraps has its handle for an id."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return False
    current = cuda.current_stream(ordinal)
    return current.cuda_stream == stream and current.stream_id != stream

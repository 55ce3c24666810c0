"""What a user's CUDA graph refers to, kept for as long as that graph lives."""

import ctypes
import sys
import threading
from collections.abc import Hashable
from functools import cache
from typing import Any

from tuner.cuda.driver import call, driver, relaxed
from tuner.cuda.launch import unload_modules
from tuner.runtime.allocators import Allocator, Block, collect
from tuner.runtime.threads import runs_alone

_SEMAPHORE_BYTES = 64


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


class Signal:
    """A flag that C raises by calling `function(argument)`.

    CUDA does so from a thread of its own, perhaps after Python has shut down, so neither is Python's.
    """

    def __init__(self) -> None:
        self.function: int = ctypes.cast(_libc().sem_post, ctypes.c_void_p).value or 0
        self.argument: int = _libc().malloc(_SEMAPHORE_BYTES)
        _libc().sem_init(ctypes.c_void_p(self.argument), 0, 0)

    def take(self) -> bool:
        """True once, to one caller, after the flag is raised."""
        return not _libc().sem_trywait(ctypes.c_void_p(self.argument))


class Capture:
    """The belongings of one graph. CUDA signals when it and all its instances are destroyed and idle."""

    def __init__(self, graph: Any) -> None:
        self.destroyed = Signal()
        self.blocks: list[Block] = []
        self.named: dict[Hashable, Block] = {}
        self.code: set[object] = set()
        self._streams: list[object] = []
        unsynchronised = int(driver().CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        move = int(driver().CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        token = call(
            "cuUserObjectCreate", self.destroyed.argument, self.destroyed.function, 1, unsynchronised
        )
        call("cuGraphRetainUserObject", graph, token, 1, move)

    def block(self, allocator: Allocator, size_bytes: int, ordinal: int) -> Block:
        """Memory that never moves, and that nothing else gets while the graph lives."""
        block = Block(allocator, size_bytes, ordinal)
        self.blocks.append(block)
        return block

    def workspace(self, allocator: Allocator, size_bytes: int, ordinal: int, stream: int) -> int:
        """One serves all the launches on a stream, since they run one after another."""
        key = (id(allocator), stream)
        if key not in self.named and (cupy := sys.modules.get("cupy")):
            # Were it destroyed, a parallel branch of the graph could get its handle, and so this workspace.
            self._streams.append(cupy.cuda.get_current_stream(ordinal))
        if key not in self.named or self.named[key].size_bytes < size_bytes:
            self.named[key] = self.block(allocator, size_bytes, ordinal)
        return self.named[key].pointer


_captures: dict[int, Capture] = {}
_retired: list[object] = []

# Takes graphs and cuDNN plans, since the garbage collector may drop them in the middle of a capture.
retire = _retired.append

# Unloading waits for the device, which would ruin a capture. Ours hold this, as daemon threads make them too.
unloading = threading.Lock()


def capture_on(stream: int) -> Capture:
    """The capture in progress on a stream."""
    _, number, graph, *_ = call("cuStreamGetCaptureInfo", stream)
    if int(number) not in _captures:
        release_memory()
        with relaxed():
            _captures[int(number)] = Capture(graph)
    return _captures[int(number)]


def release_memory() -> None:
    """Give back the memory of the users' graphs that have been destroyed, and of dropped plans."""
    for number, capture in _captures.copy().items():
        if capture.destroyed.take():
            retire(_captures.pop(number).code)
            capture.named.clear()
            capture.blocks.clear()
    collect()


def tidy() -> None:
    """Also destroy what was retired. Call it only where the caller's stream is not capturing."""
    release_memory()
    if _retired:
        with relaxed():
            _retired.clear()
    if runs_alone() and unloading.acquire(blocking=False):
        try:
            unload_modules()
        finally:
            unloading.release()

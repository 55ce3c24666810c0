"""Where workspaces, arenas and repacked constants get their device memory."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Protocol, runtime_checkable

from tuner.cuda.driver import call, is_capturing, on_device, private_stream
from tuner.cuda.events import Event
from tuner.cuda.failures import translating
from tuner.cuda.streams import cupy_stream, import_cupy
from tuner.cuda.successions import Succession, succession_of
from tuner.errors import InputError, TunerError, UnavailableError
from tuner.graphs.tensor import BLOCK_ALIGNMENT_BYTES


@runtime_checkable
class Allocator(Protocol):
    """A source of device memory. Both methods are called with the device current, from any thread."""

    def allocate(self, size_bytes: int, device: int, stream: int) -> int:
        """The address of memory that work queued on `stream` may use, or MemoryError.

        The address is a multiple of 256. The size is never zero, and the stream is never capturing.
        """

    def free(self, pointer: int, device: int) -> None:
        """Take back an allocation. The GPU has finished with it."""


class _CuPyPool:
    def __init__(self) -> None:
        self._pool = import_cupy().get_default_memory_pool()
        self._held: dict[int, Any] = {}

    def allocate(self, size_bytes: int, device: int, stream: int) -> int:
        with cupy_stream(stream):
            memory = self._pool.malloc(size_bytes)
        self._held[memory.ptr] = memory
        return memory.ptr

    def free(self, pointer: int, device: int) -> None:
        del self._held[pointer]


class _TorchCache:
    def __init__(self) -> None:
        try:
            import torch
        except ImportError as error:
            raise UnavailableError(f"the allocator 'torch' needs PyTorch ({error})") from error
        self._cuda = torch.cuda

    def allocate(self, size_bytes: int, device: int, stream: int) -> int:
        self._cuda.init()
        return self._cuda.caching_allocator_alloc(size_bytes, device, stream)

    def free(self, pointer: int, device: int) -> None:
        self._cuda.caching_allocator_delete(pointer)


class _StreamOrderedPool:
    def allocate(self, size_bytes: int, device: int, stream: int) -> int:
        return int(call("cuMemAllocAsync", size_bytes, stream))

    def free(self, pointer: int, device: int) -> None:
        with private_stream(device) as stream:
            call("cuMemFreeAsync", pointer, stream)
            call("cuStreamSynchronize", stream)  # only then can other streams have the memory


_NAMED: dict[str, Callable[[], Allocator]] = {
    "cupy": cache(_CuPyPool),
    "async": cache(_StreamOrderedPool),
    "torch": cache(_TorchCache),
}


def resolve_allocator(allocator: Allocator | str | None) -> Allocator:
    """The allocator that a user named or passed. None means CUDA's stream-ordered pool."""
    if allocator is None:
        allocator = "async"
    if isinstance(allocator, str) and allocator in _NAMED:
        return _NAMED[allocator]()
    if isinstance(allocator, type | str) or not isinstance(allocator, Allocator):
        raise InputError(
            f"allocator must be {', '.join(map(repr, _NAMED))}, or an object with the methods "
            f"allocate(size_bytes, device, stream) and free(pointer, device), not {allocator!r}"
        )
    return allocator


def is_stream_ordered(allocator: Allocator) -> bool:
    """Whether freed memory goes only to later work on the stream that had it, so that nothing need wait."""
    return isinstance(allocator, _CuPyPool | _TorchCache)


class TrackingAllocator:
    """Counts what passes through another allocator. `log` gets a line for each allocation, free and copy."""

    def __init__(
        self, allocator: Allocator | str | None = None, log: Callable[[str], object] | None = None
    ) -> None:
        if log is not None and not callable(log):
            raise InputError(f"log must be a function that takes a line, such as print, not {log!r}")
        self._allocator = resolve_allocator(allocator)
        self._log = log or (lambda line: None)
        self._sizes: dict[int, int] = {}
        self._lock = threading.RLock()  # the garbage collector may free a block while it is held
        self.current_bytes = self.peak_bytes = self.total_bytes = self.allocations = 0

    def allocate(self, size_bytes: int, device: int, stream: int) -> int:
        pointer = self._allocator.allocate(size_bytes, device, stream)
        with self._lock:
            self._sizes[pointer] = size_bytes
            self.allocations += 1
            self.total_bytes += size_bytes
            self.current_bytes += size_bytes
            self.peak_bytes = max(self.peak_bytes, self.current_bytes)
        self._log(f"allocate {size_bytes} bytes at {pointer:#x} on GPU {device}")
        return pointer

    def free(self, pointer: int, device: int) -> None:
        with self._lock:
            size_bytes = self._sizes.pop(pointer)
            self.current_bytes -= size_bytes
        self._allocator.free(pointer, device)
        self._log(f"free {size_bytes} bytes at {pointer:#x} on GPU {device}")

    def __repr__(self) -> str:
        return (
            f"<TrackingAllocator: {self.current_bytes} bytes now, {self.peak_bytes} at the peak, "
            f"{self.total_bytes} in {self.allocations} allocations>"
        )


def note_copy(allocator: Allocator | None, what: str, size_bytes: int) -> None:
    """Have a tracking allocator log a copy. `what` reads like "x to the device"."""
    if isinstance(allocator, TrackingAllocator):
        allocator._log(f"copy {size_bytes} bytes: {what}")


# Dropped blocks that the GPU may still be using: allocator, pointer, device and events.
_waiting: list[tuple[Allocator, int, int, list[Event]]] = []


class Block:
    """Device memory for `stream`, or for any stream if that is None. It may be made during a capture.

    It goes back to its allocator when it is freed or dropped, once the work before each `mark` has ended.
    So must the work of its stream's succession, since a pool would hand it to the next stream with that
    handle. Other work must have ended by then. A block of no bytes has the pointer 0.
    """

    pointer = 0

    def __init__(
        self, allocator: Allocator, size_bytes: int, ordinal: int, stream: int | None = None
    ) -> None:
        self.size_bytes = size_bytes
        self._allocator, self._ordinal = allocator, ordinal
        self._events: dict[tuple[int, int], Event] = {}
        self._succession: Succession | None = None
        if not size_bytes:
            return
        collect()
        with on_device(ordinal), translating(f"allocating {size_bytes} bytes"):
            if stream is None or is_capturing(stream):
                with private_stream(ordinal) as own:
                    pointer = allocator.allocate(size_bytes, ordinal, own)
                    call("cuStreamSynchronize", own)
            else:
                self._succession = succession_of(stream, ordinal)
                pointer = allocator.allocate(size_bytes, ordinal, stream)
            if not isinstance(pointer, int) or pointer <= 0:
                raise InputError(
                    f"{allocator!r} gave {pointer!r}; it must give an address or raise MemoryError"
                )
            if pointer % BLOCK_ALIGNMENT_BYTES:
                allocator.free(pointer, ordinal)
                raise InputError(
                    f"{allocator!r} gave {pointer:#x}, not a multiple of {BLOCK_ALIGNMENT_BYTES}"
                )
        self.pointer = pointer

    def mark(self, stream: int) -> None:
        """Keep the memory until the work now queued on `stream`, which is not capturing, has ended."""
        key = (stream, threading.get_ident())  # the per-thread default stream has one number in all threads
        if key in self._events:
            self._events[key].record(stream)
        else:
            self._events[key] = Event(stream)

    def wait(self) -> None:
        """Return once the work before each `mark` has ended."""
        for event in list(self._events.values()):
            event.wait()

    def free(self) -> None:
        pointer, self.pointer = self.pointer, 0
        if pointer:
            events = list(self._events.values())
            if self._succession and (last := self._succession.end_so_far()):
                events.append(last)
            _waiting.append((self._allocator, pointer, self._ordinal, events))
            collect()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            with suppress(TunerError):  # after a fatal CUDA error there is nothing left to free
                self.free()


def collect() -> None:
    """Free the dropped blocks that the GPU has finished with."""
    for _ in range(len(_waiting)):
        try:
            allocator, pointer, ordinal, events = entry = _waiting.pop(0)
        except IndexError:  # another thread is collecting too
            return
        with on_device(ordinal), translating("freeing device memory"):
            if all(event.done() for event in events):
                allocator.free(pointer, ordinal)
            else:
                _waiting.append(entry)

"""Queueing a library's kernels ourselves, which spares the library's host time.

Its launch is captured, and never run, at three sets of addresses. Two show which words of the kernels'
arguments are our pointers. The imitation is kept only if its own capture equals the library's at all three.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tuner.cuda.driver import CapturedGraph, call, capability, driver, failure, private_stream
from tuner.cuda.nodes import (
    BUFFER_POINTER,
    BUFFER_SIZE,
    END,
    Fill,
    Kernel,
    Node,
    UnreadableError,
    nodes_of,
)

Launch = Callable[[Sequence[int], int], None]  # of the addresses, on a stream

_LAST_MAJOR = 9  # a later card's tensor maps may depend on more than the address
_FIRST_DRIVER = 12040  # that describes a kernel's arguments
_FAR_BYTES = 1024
_MOST_OFFSET_BYTES = 1 << 31  # so that half a pointer beside another value is never taken for a pointer
_ADDRESSES = range(1 << 32, 1 << 57)


class Patch(NamedTuple):
    word: int
    slot: int  # among the addresses
    offset_bytes: int


def moved(addresses: Sequence[int], steps_bytes: Sequence[int]) -> list[int]:
    """Each by an odd number of its step. No two move equally far."""
    pairs = enumerate(zip(addresses, steps_bytes, strict=True))
    return [address and address + (2 * slot + 1) * step for slot, (address, step) in pairs]


def patches(first: Node, second: Node, at_first: Sequence[int], at_second: Sequence[int]) -> list[Patch]:
    """The words that follow an address. Any other must be the same in both."""
    if first.work != second.work:
        raise UnreadableError("other addresses get another kernel")
    slots = {
        after - before: slot for slot, (before, after) in enumerate(zip(at_first, at_second, strict=True))
    }
    found = []
    for word, (before, after) in enumerate(zip(first.words, second.words, strict=True)):
        if before != after:
            slot = slots.get(after - before)
            if slot is None or abs(before - at_first[slot]) >= _MOST_OFFSET_BYTES:
                raise UnreadableError(f"word {word} changes, and is no pointer")
            found.append(Patch(word, slot, before - at_first[slot]))
    return found


class _KernelLaunch:
    def __init__(self, node: Node, kernel: Kernel, found: Sequence[Patch]) -> None:
        self._patches = list(map(tuple, found))
        buffer = (ctypes.c_uint64 * len(node.words))(*node.words)
        self._words, start = memoryview(buffer).cast("B").cast("Q"), ctypes.addressof(buffer)
        self._size = ctypes.c_size_t(kernel.size_bytes)
        table = [start + offset for offset in kernel.offsets or ()] or [
            *(BUFFER_POINTER, start, BUFFER_SIZE, ctypes.addressof(self._size), END)
        ]
        self._table = (ctypes.c_uint64 * len(table))(*table)
        given = (ctypes.addressof(self._table), 0)[:: 1 if kernel.offsets else -1]
        self._config, self._stream = _config(kernel, node.overlaps), 0
        function = driver().CUfunction(kernel.function)
        self._queue = partial(driver().cuLaunchKernelEx, self._config, function, *given)

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        words = self._words
        for word, slot, offset_bytes in self._patches:
            words[word] = addresses[slot] + offset_bytes
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        (status,) = self._queue()
        if status:
            raise failure("cuLaunchKernelEx", status)


def _config(kernel: Kernel, overlaps: bool) -> Any:
    attributes = []
    for name, raw in (*kernel.attributes, *[("PROGRAMMATIC_STREAM_SERIALIZATION", b"\1")] * overlaps):
        attributes.append(attribute := driver().CUlaunchAttribute())
        attribute.id = getattr(driver().CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        ctypes.memmove(attribute.value.getPtr(), raw, len(raw))
    config = driver().CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = kernel.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.block
    config.sharedMemBytes, config.attrs, config.numAttrs = (
        kernel.shared_memory_bytes,
        attributes,
        len(attributes),
    )
    return config


def _fill_launch(fill: Fill, found: Sequence[Patch]) -> Launch:
    ((_, slot, offset_bytes),), name = found, f"cuMemsetD{8 * fill.item_bytes}Async"
    queue = getattr(driver(), name)

    def launch(addresses: Sequence[int], stream: int) -> None:
        (status,) = queue(addresses[slot] + offset_bytes, fill.value, fill.items, stream)
        if status:
            raise failure(name, status)

    return launch


def imitation(
    launch: Launch, addresses: Sequence[int], alignments_bytes: Sequence[int], ordinal: int
) -> list[Launch]:
    """Steps that queue what `launch` does, at any addresses with these alignments, or UnreadableError.

    Call it with the device current, once `launch` has run at `addresses`. The steps serve one thread at a
    time, and only while the library's plan lives.
    """
    if capability(ordinal)[0] > _LAST_MAJOR or call("cuDriverGetVersion") < _FIRST_DRIVER:
        raise UnreadableError("not on this card or driver")
    sets = [addresses, moved(addresses, alignments_bytes), moved(addresses, [_FAR_BYTES] * len(addresses))]

    def captured(steps: Sequence[Launch], sets: Sequence[Sequence[int]]) -> list[Node]:
        with private_stream(ordinal) as stream:
            graph = CapturedGraph(stream, lambda: [step(each, stream) for each in sets for step in steps])
        return nodes_of(graph.handle)

    once = captured([launch], sets[:1])
    _check_room(once, 2 * len(addresses) * _FAR_BYTES)
    theirs, steps = captured([launch], sets), list[Launch]()
    if not once or len(theirs) != len(sets) * len(once):
        raise UnreadableError("other addresses get other kernels")
    for first, second in zip(theirs, theirs[len(once) : 2 * len(once)], strict=False):
        found = patches(first, second, sets[0], sets[1])
        _check_no_other_memory(first, found)
        # Only a launch that follows another shows whether its first kernel may overlap.
        work = second.work
        steps.append(
            _fill_launch(work, found) if isinstance(work, Fill) else _KernelLaunch(second, work, found).launch
        )
    if captured(steps, sets) != theirs:
        raise UnreadableError("the imitation differs")
    return steps


def _check_room(nodes: Sequence[Node], shift_bytes: int) -> None:
    """A fill past the end of its allocation is refused even in a capture, and the library would remember."""
    for work, words, _ in nodes:
        if isinstance(work, Fill):
            start, size_bytes = call("cuMemGetAddressRange", words[0])
            if words[0] + work.items * work.item_bytes + shift_bytes > int(start) + size_bytes:
                raise UnreadableError("a fill has no room to move")


def _check_no_other_memory(node: Node, found: Sequence[Patch]) -> None:
    """It might belong to one thread's handle, or be one of our addresses, rounded."""
    ours, kind = {each.word for each in found}, driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    others = {value for word, value in enumerate(node.words) if value in _ADDRESSES and word not in ours}
    is_stray_fill = isinstance(node.work, Fill) and not found
    if is_stray_fill or any(not driver().cuPointerGetAttribute(kind, each)[0] for each in others):
        raise UnreadableError("it uses memory of the library's own")

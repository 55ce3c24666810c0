"""Placing buffers in one arena, so that those whose lifetimes do not meet share memory."""

from collections.abc import Sequence
from typing import NamedTuple

from tuner.graphs.tensor import block_bytes


class Lifetime(NamedTuple):
    """A buffer that is in use from step `first` to step `last`, both included."""

    size_bytes: int
    first: int
    last: int


def arrange(buffers: Sequence[Lifetime]) -> tuple[tuple[int, ...], int]:
    """Each buffer's offset, and the arena's size. The largest go first, each into the lowest free gap."""
    spans: dict[int, tuple[int, int]] = {}
    for number in sorted(range(len(buffers)), key=lambda n: -buffers[n].size_bytes):
        size_bytes, first, last = buffers[number]
        taken = (span for n, span in spans.items() if buffers[n].first <= last and first <= buffers[n].last)
        offset = 0
        for start, end in sorted(taken):
            if offset + size_bytes <= start:
                break
            offset = max(offset, end)
        spans[number] = (offset, offset + block_bytes(size_bytes))
    return tuple(spans[n][0] for n in range(len(buffers))), max((end for _, end in spans.values()), default=0)

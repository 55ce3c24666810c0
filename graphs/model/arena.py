"""Placing buffers in one arena, so that those whose lifetimes do not meet share memory."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

from tuner.graphs.tensor import block_bytes

# Placing by size looks at each pair of buffers that live together. Networks have a few for each buffer.
_MOST_PAIRS_PER_BUFFER = 32


class Lifetime(NamedTuple):
    """A buffer that is in use from step `first` to step `last`, both included."""

    size_bytes: int
    first: int
    last: int


class _Event(NamedTuple):
    step: int
    ends: bool
    number: int


def arrange(buffers: Sequence[Lifetime]) -> tuple[tuple[int, ...], int]:
    """Each buffer's offset, and the arena's size."""
    sizes = [block_bytes(buffer.size_bytes) for buffer in buffers]
    events = sorted(
        _Event(step, ends, number)
        for number, (_, first, last) in enumerate(buffers)
        for step, ends in ((first, False), (last, True))
    )
    placings = filter(None, (_by_size(sizes, events), _by_time(sizes, events)))
    arenas = ((tuple(offsets), max(map(sum, zip(offsets, sizes, strict=True)))) for offsets in placings)
    return min(arenas, key=lambda arena: arena[1], default=((), 0))


def _by_size(sizes: Sequence[int], events: Sequence[_Event]) -> list[int] | None:
    """The largest go first, each into the lowest free gap. None where too many live together."""
    neighbours: list[list[int]] = [[] for _ in sizes]
    live: set[int] = set()
    pairs = 0
    for _, ends, number in events:
        if ends:
            live.remove(number)
            continue
        if (pairs := pairs + len(live)) > _MOST_PAIRS_PER_BUFFER * len(sizes):
            return None
        for other in live:
            neighbours[other].append(number)
        neighbours[number] += live
        live.add(number)
    spans: dict[int, tuple[int, int]] = {}
    for number in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
        offset = 0
        for start, end in sorted(spans[other] for other in neighbours[number] if other in spans):
            if offset + sizes[number] <= start:
                break
            offset = max(offset, end)
        spans[number] = (offset, offset + sizes[number])
    return [spans[number][0] for number in range(len(sizes))]


def _by_time(sizes: Sequence[int], events: Sequence[_Event]) -> list[int]:
    """As an allocator would: each into the smallest gap that is free when its life begins."""
    offsets, heap = [0] * len(sizes), _Heap()
    for _, ends, number in events:
        if ends:
            heap.give(offsets[number], offsets[number] + sizes[number])
        else:
            offsets[number] = heap.take(sizes[number])
    return offsets


class _Heap:
    """The free gaps below `top`, no two of which touch."""

    def __init__(self) -> None:
        self._top = 0
        self._by_size: list[tuple[int, int]] = []
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def take(self, size_bytes: int) -> int:
        place = bisect_left(self._by_size, (size_bytes, 0))
        if place == len(self._by_size):
            self._top += size_bytes
            return self._top - size_bytes
        start = self._by_size[place][1]
        if (end := self._remove(start)) > start + size_bytes:
            self.give(start + size_bytes, end)
        return start

    def give(self, start: int, end: int) -> None:
        if start in self._starts:
            self._remove(start := self._starts[start])
        if end in self._ends:
            end = self._remove(end)
        if end == self._top:
            self._top = start
        else:
            self._ends[start], self._starts[end] = end, start
            insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end

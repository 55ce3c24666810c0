"""A fused kernel's loops: their order, the vectors along the innermost, and how threads share them."""

from collections.abc import Hashable, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from tuner.graphs.tensor import Shape
from tuner.providers.kernels.indexing import VECTOR_BYTES

_THREADS = 256
_MOST_THREADS = 512
_HELD_ELEMENTS = 32  # of one value, in a thread's registers
_MOST_SLOTS = 16
_MOST_TOTALS = 8  # of a thread; more would not fit into static shared memory
_STREAMED_SLOTS = 4  # the loads that a thread keeps in flight
_BUSY_THREADS = 1024  # for each multiprocessor
_SECTOR_BYTES = 32
_RUN_BYTES = 64  # what neighbouring threads read together, at least
_ONE_BLOCK_BYTES = 48 * 1024  # take a block about as long as a second kernel takes to start


class Field(NamedTuple):
    """A number that is linear in the index: an offset into a tensor, or with no `item_bytes`, a counter."""

    strides: Shape
    item_bytes: int = 0
    aligned_to: int = 1  # in elements: what else is added to the tensor's address is a multiple of it


class Loop(NamedTuple):
    size: int
    strides: Mapping[Hashable, int]  # of each field

    def split(self, inner: int) -> tuple["Loop", "Loop"]:
        outer = {key: stride * inner for key, stride in self.strides.items()}
        return Loop(self.size // inner, outer), Loop(inner, self.strides)


class Nest(NamedTuple):
    """Loops from the outermost in. `lanes` is cut from the rows if `across`, and else from the columns."""

    fields: Mapping[Hashable, Field]
    rows: Sequence[Loop]
    columns: Sequence[Loop]
    lanes: Loop
    across: bool
    vector_bytes: int  # of the leading tensor

    @property
    def counts(self) -> tuple[int, int]:
        return prod(loop.size for loop in self.rows), prod(loop.size for loop in self.columns)

    def width(self, key: Hashable) -> int:
        """How many lanes of a tensor one access can take."""
        field = self.fields[key]
        if self.lanes.strides[key] != 1:
            return 1
        strides = (loop.strides[key] for loop in (*self.rows, *self.columns))
        return gcd(self.lanes.size, VECTOR_BYTES // field.item_bytes, field.aligned_to, *strides)


class Tiling(NamedTuple):
    """In the words of `fused.cuh`."""

    threads: int
    team: int
    slots: int
    chunks: int
    splits: int


def nest_loops(shape: Shape, axes: Shape | None, fields: Mapping[Hashable, Field], in_order: bool) -> Nest:
    """Threads follow the memory of the first largest tensor. Without `axes` everything is one row.

    With `in_order` the columns keep the order of `axes`.
    """

    def elements(key: Hashable) -> int:
        return prod(size for size, stride in zip(shape, fields[key].strides, strict=True) if stride)

    def loops(chosen: Sequence[int]) -> list[Loop]:
        return _merged([Loop(shape[a], {key: f.strides[a] for key, f in fields.items()}) for a in chosen])

    tensors = [key for key, field in fields.items() if field.item_bytes]
    lead = max(tensors, key=elements)
    large = [key for key in tensors if elements(key) == elements(lead)]
    strides = fields[lead].strides
    order = [axis for axis, size in enumerate(shape) if size > 1]
    order.sort(key=lambda axis: (strides[axis] > 0, -strides[axis]))
    reduced = [axis for axis in order if axes is None or axis in axes]
    rows = loops([axis for axis in order if axis not in reduced])
    columns = loops(sorted(reduced) if in_order else reduced)
    across = bool(rows) and order[-1] not in reduced
    side = rows if across else columns
    inner = side.pop() if side else Loop(1, dict.fromkeys(fields, 0))
    widest = max((fields[key].item_bytes for key in large if inner.strides[key] == 1), default=VECTOR_BYTES)
    outer, lanes = inner.split(
        gcd(inner.size, VECTOR_BYTES // widest, _MOST_TOTALS if across else VECTOR_BYTES)
    )
    side += [outer] * (outer.size > 1)
    vector_bytes = lanes.size * fields[lead].item_bytes
    if axes is None and (turned := [key for key in large if inner.strides[key] > 1]):
        columns = _in_tiles(columns, turned[0], -(-_SECTOR_BYTES // vector_bytes))
    return Nest(fields, rows, columns, lanes, across, vector_bytes)


def _merged(loops: Sequence[Loop]) -> list[Loop]:
    merged: list[Loop] = []
    for loop in loops:
        if merged and all(merged[-1].strides[key] == s * loop.size for key, s in loop.strides.items()):
            loop = Loop(merged.pop().size * loop.size, loop.strides)
        merged.append(loop)
    return merged


def _in_tiles(loops: list[Loop], key: Hashable, least: int) -> list[Loop]:
    """For a tensor in another layout: take `least` of the innermost loop, and then follow that tensor."""
    place = next((n for n, loop in enumerate(loops[:-1]) if loop.strides[key] == 1), None)
    if place is None:
        return loops
    last = loops[-1]
    outer, inner = last.split(next((n for n in range(least, 4 * least) if last.size % n == 0), last.size))
    tiled = [*loops[:place], *loops[place + 1 : -1], outer, loops[place], inner]
    return [loop for loop in tiled if loop.size > 1]


def tile_elements(nest: Nest, multiprocessors: int) -> Tiling:
    """One chunk for each block, as long as the device stays busy."""
    count = nest.counts[1]
    slots = max(1, min(_STREAMED_SLOTS, count // (2 * multiprocessors * _BUSY_THREADS)))
    threads = _THREADS if count >= multiprocessors * _THREADS else _THREADS // 2
    chunks = -(-count // (threads * slots))
    return Tiling(threads, threads, slots, chunks, chunks)


def tile_rows(nest: Nest, multiprocessors: int, passes: int, may_split: bool) -> Tiling:
    """The smallest team that holds a row in registers and keeps the device busy. A longer row is streamed."""
    rows, columns = nest.counts
    most_slots = min(_MOST_SLOTS, _HELD_ELEMENTS // nest.lanes.size)
    run = max(1, _RUN_BYTES // nest.vector_bytes)
    if nest.across:
        team, most = 1, _THREADS // min(run, _power_of_two(rows))
    else:
        team, most = min(run, _power_of_two(columns)), _MOST_THREADS
    busy = multiprocessors * _BUSY_THREADS
    # One pass over the row gains nothing by holding it.
    held = most_slots if passes > 1 or not nest.across else 16 * most_slots
    while team < min(most, columns) and (team * held < columns or 2 * rows * team <= busy):
        team *= 2
    threads = _THREADS if nest.across else max(team, _THREADS // 2)
    slots = -(-columns // team)
    slots = slots if slots <= most_slots else min(most_slots, _STREAMED_SLOTS)
    chunks = -(-columns // (team * slots))
    blocks = -(-rows * team // threads)
    block_bytes = min(rows, threads // team) * columns * nest.vector_bytes
    splits = 1
    if may_split and blocks < multiprocessors and block_bytes > _ONE_BLOCK_BYTES:
        splits = min(chunks, 4 * multiprocessors // blocks)
    return Tiling(threads, team, slots, chunks, splits)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

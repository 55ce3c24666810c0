"""How the halo kernels cut an image into tiles, and lay a tile's window out in shared memory."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Tensor
from tuner.knob_spaces.platform import Device

SIDE = 16  # of the matrices that a warp multiplies
OCTET = 8  # the channels in 16 bytes
MATRIX_COUNTS = (0, 1, 2, 4, 7, 8, 16)  # of a tile's columns. Many images are 7 times a power of two wide

_SECTOR_ELEMENTS = 16
_BANK_VECTORS = 8  # 16-byte vectors in one row of the banks


def lifted(tensor: Tensor) -> Tensor:
    """With the axes N, C, D, H and W, and a stride of 0 for those of size 1."""
    shape, strides = (
        (*values[:2], *[1] * (5 - tensor.rank), *values[2:]) for values in (tensor.shape, tensor.strides)
    )
    return Tensor(
        shape, tuple(by * (size > 1) for size, by in zip(shape, strides, strict=True)), tensor.dtype
    )


def vector_width(tensor: Tensor, axis: int, most: int) -> int:
    """How many elements along an axis, at most `most`, always make an aligned vector."""
    others = (stride for other, stride in enumerate(tensor.strides) if other != axis)
    return gcd(most, tensor.shape[axis], *others) if tensor.strides[axis] == 1 else 1


def request_cost(size_bytes: float) -> float:
    """What a byte costs in pieces of this size, against one in whole cache lines."""
    return max(1, (max(32, size_bytes) + 32) / size_bytes / 1.25)


def odd_pitch_bytes(elements: int) -> int:
    """Any 8 neighbouring rows that lie an odd number of vectors apart share no bank."""
    return (elements // OCTET | 1) * 16


class Axis(NamedTuple):
    """Output `o` meets tap `t` at input `first + (o * down + t * step + shift) / up`, where that is whole.

    A position is `up` neighbouring outputs, whose inputs span `reach`.
    """

    positions: int
    taps: int
    down: int
    up: int
    step: int
    shift: int
    first: int
    reach: int

    def extent(self, positions: int) -> int:
        return (positions - 1) * self.down + self.reach


Axes = tuple[Axis, ...]


def spatial_axes(problem: Problem) -> Axes:
    """D, H and W. A data gradient goes from y to x, and the others from x to y."""
    conv, axes = problem.conv, []
    assert conv
    is_backward = problem.op == "conv_dgrad"
    outputs = (problem.x if is_backward else problem.y).shape[2:]
    for size, taps, stride, dilation, pad in zip(
        outputs, problem.w.shape[2:], conv.stride, conv.dilation, conv.pre_padding, strict=True
    ):
        down, up, step, shift = (1, stride, -dilation, pad) if is_backward else (stride, 1, dilation, -pad)
        scaled = (output * down + tap * step + shift for output in range(up) for tap in range(taps))
        met = [each // up for each in scaled if each % up == 0]
        first = min(met)
        axes.append(
            Axis(ceil_div(size, up), taps, down, up, step, shift - first * up, first, max(met) - first + 1)
        )
    return (*[Axis(1, 1, 1, 1, 1, 0, 0, 1)] * (3 - len(axes)), *axes)


class Layer:
    """A convolution's axes and groups. A slab is one group, or as many narrow ones as fill a matrix."""

    def __init__(self, problem: Problem, device: Device) -> None:
        assert problem.conv
        self.problem, self.device, self.axes = problem, device, spatial_axes(problem)
        self.groups, self.taps = problem.conv.groups, prod(problem.w.shape[2:])
        self.group_k, self.group_c = problem.w.shape[0] // self.groups, problem.w.shape[1]
        widest = max(self.group_k, self.group_c)
        self.merged = max(n for n in range(1, max(1, SIDE // widest) + 1) if self.groups % n == 0)
        self.slabs = self.groups // self.merged
        # How many slabs a block may take. Beyond a cache line of channels, more bring nothing.
        self.block_slabs = [n for n in (1, 2, 3, 4) if self.slabs % n == 0 and (n == 1 or n * widest <= 64)]


def shares(total: int, most: int) -> list[int]:
    """Sizes up to `most`, about doubling, each cut down to what divides `total` most evenly."""
    return sorted({ceil_div(total, ceil_div(total, min(size, most))) for size in (1, 2, 4, most)})


def is_flat(axes: Axes) -> bool:
    """Whether H is a single row, so that a column must find its rows along W."""
    h = axes[1]
    return h.positions == h.taps == h.up == h.down == 1


def row_counts(axes: Axes) -> list[int]:
    """The lengths of a column worth trying."""
    return shares(ceil_div(axes[2].positions, SIDE) if is_flat(axes) else axes[1].positions, 8)


class Tile(NamedTuple):
    """`sizes` are positions along N, D, H and W, and `counts` the tiles along each."""

    sizes: tuple[int, ...]
    counts: tuple[int, ...]
    rows: int
    flat: bool

    @property
    def columns(self) -> int:
        return prod(self.sizes) // self.rows

    @property
    def total(self) -> int:
        return prod(self.counts)

    def extents(self, axes: Axes) -> tuple[int, ...]:
        return (self.sizes[0], *map(Axis.extent, axes, self.sizes[1:]))


@lru_cache(maxsize=1024)
def best_tile(batch: int, axes: Axes, rows: int, columns: int, run: int) -> Tile:
    """The tile of at most so many columns that wastes the least on halos and on columns beyond the image.

    `run` is 0 for an image with contiguous channels, and else the width of its vectors along W.
    """
    full = (batch, *(axis.positions for axis in axes))

    def work(tile: Tile) -> float:
        *outer, width = tile.extents(axes)
        # A row that is cut short also brings the rest of its first and last sectors.
        width += _SECTOR_ELEMENTS if run and tile.counts[3] > 1 else 0
        uneven = 1.05 if tile.sizes[3] % _BANK_VECTORS else 1
        return tile.total * (2 * columns * rows * uneven + prod(outer) * width)

    shapes = _shapes(full, rows, columns, is_flat(axes), run or 1)
    return min(
        (Tile(each, tuple(map(ceil_div, full, each)), rows, is_flat(axes)) for each in shapes), key=work
    )


def _shapes(
    full: tuple[int, ...], rows: int, columns: int, flat: bool, run: int
) -> Iterator[tuple[int, ...]]:
    def even(size: int, most: int) -> set[int]:
        return {ceil_div(size, ceil_div(size, each)) for each in range(1, min(size, most) + 1)}

    batch, depth, height, width = full
    if flat:
        widths = {SIDE * each for each in even(ceil_div(width, SIDE * rows), columns // SIDE)}
    else:
        widths = {
            min(width, ceil_div(each, step) * step) for each in even(width, columns) for step in (run, 8)
        }
    for across in sorted(each for each in widths if each <= columns):
        for strips in sorted(even(ceil_div(height, rows), columns // across)):
            left = columns // (across * strips)
            for d in sorted(even(depth, left)):
                n = min(batch, left // d)
                yield (n, d, 1, across * rows) if flat else (n, d, strips * rows, across)


class Window:
    """What a block stages of an image: `width` channels of each of `slabs` slabs, under one tile."""

    def __init__(self, image: Tensor, axes: Axes, tile: Tile, slab: int, width: int, slabs: int) -> None:
        self.image, self.axes, self.tile, self.slab, self.width = image, axes, tile, slab, width
        self.extents, w = tile.extents(axes), axes[2]
        self.is_async = vector_width(image, 1, gcd(OCTET, slab)) == OCTET
        step = tile.sizes[3] * w.down if tile.counts[3] > 1 else 0
        self.run = 1 if self.is_async else vector_width(image, 4, gcd(OCTET, step))
        self.lead = w.first % self.run
        self.octets = slabs * width // OCTET
        self.pieces = self.octets * prod(self.extents[:3]) * ceil_div(self.lead + self.extents[3], self.run)
        self.piece_registers = 0 if self.is_async else OCTET * ceil_div(self.run, 2)
        self.pitches, self.conflicts = self._layout()
        self.size_bytes = self.pitches[0] * self.extents[0]

    def _layout(self) -> tuple[tuple[int, ...], float]:
        """The pitches in bytes along N, D, H, the phases of W and W; and the passes that a load takes.

        Padding lets the columns of a matrix go on from the end of one strip to the next in the banks' order.
        """
        (d, h, w), tile = self.axes, self.tile
        pixel = odd_pitch_bytes(self.octets * OCTET)
        phase = ceil_div(self.extents[3], w.down) * pixel
        pitches, conflicts, size, columns = [phase, pixel], 1.0, phase * w.down, tile.sizes[3]
        outer = zip(
            self.extents[2::-1],
            (tile.rows * h.down, d.down, 1),
            tile.sizes[2::-1],
            (tile.rows, 1, 1),
            strict=True,
        )
        for extent, step, positions, per_column in outer:
            count = ceil_div(positions, per_column)
            if count > 1 and not tile.flat:
                padded = range(size, size + 16 * _BANK_VECTORS, 16)
                fitting = [
                    each for each in padded if (each * step - columns * pixel) % (16 * _BANK_VECTORS) == 0
                ]
                size = fitting[0] if fitting else size
                conflicts += 0 if fitting else min(1, _BANK_VECTORS / columns)
            pitches.insert(0, size)
            size, columns = size * extent, columns * count
        return tuple(pitches), conflicts

    def turns(self, threads: int, prefetch: bool) -> int:
        """The pieces that a thread holds at once: all that are its own, or enough to keep the memory busy."""
        own = ceil_div(self.pieces, threads)
        if self.is_async or prefetch:
            return 1 if self.is_async else own
        return ceil_div(own, ceil_div(own, 32 // self.piece_registers))

    def batches(self, threads: int, prefetch: bool) -> int:
        """How many times in a row a thread waits for memory to load one window."""
        return 1 if self.is_async else ceil_div(self.pieces, threads * self.turns(threads, prefetch))

    def buffers(self, prefetch: bool) -> int:
        return 2 if prefetch and self.is_async else 1

    @cached_property
    def traffic_bytes(self) -> float:
        """What one window reads from L2, in whole sectors and without the padding."""
        *outer, width = map(min, self.extents, (self.image.shape[0], *self.image.shape[2:]))
        channels = self.octets * OCTET * min(1, self.slab / self.width)
        if self.image.strides[1] == 1:
            is_whole = channels >= self.image.shape[1]
            return 2 * prod(outer) * width * channels * (1 if is_whole else request_cost(2 * channels))
        return 2 * prod(outer) * (width + _SECTOR_ELEMENTS * (self.tile.counts[3] > 1)) * channels

    @property
    def load_cycles(self) -> float:
        """Of the unit that serves both shared memory and L1."""
        return self.pieces / 32 * (8 if self.is_async else 12 * self.run + 12)

    @property
    def instructions(self) -> float:
        return self.pieces / 32 * (4 + 32 / self.extents[2] if self.is_async else 60 + 7 * self.run)

    def fields(self, start_bytes: int, threads: int, prefetch: bool) -> dict[str, int]:
        """The struct that halo_tile.cuh reads."""
        return {
            **tensor_fields(self.image),
            **{f"EXTENT_{name}": size for name, size in zip("NDHW", self.extents, strict=True)},
            **{
                f"PITCH_{name}": by
                for name, by in zip(("N", "D", "H", "PHASE", "W"), self.pitches, strict=True)
            },
            "PHASES": self.axes[2].down,
            "SLAB": self.slab,
            "WIDTH": self.width,
            "ASYNC": self.is_async,
            "RUN": self.run,
            "LEAD": self.lead,
            # Lanes whose runs start in the same banks take neighbouring channels instead.
            "ABREAST": self.octets if self.image.strides[1] == 1 else gcd(self.octets, min(self.run, 4)),
            "TURNS": self.turns(threads, prefetch),
            "START": start_bytes,
            "BYTES": self.size_bytes,
        }


def tensor_fields(tensor: Tensor) -> dict[str, int]:
    sizes = {f"SIZE_{name}": size for name, size in zip("NCDHW", tensor.shape, strict=True)}
    return sizes | {f"STRIDE_{name}": stride for name, stride in zip("NCDHW", tensor.strides, strict=True)}


def row_run(image: Tensor) -> int:
    """The `run` that `best_tile` takes."""
    return 0 if image.strides[1] == 1 else vector_width(image, 4, OCTET)

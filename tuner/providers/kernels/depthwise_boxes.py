"""How the channels-first depthwise kernels divide a problem among blocks, and a box among threads."""

from collections.abc import Sequence
from math import prod

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.stages import Depthwise
from tuner.graphs.tensor import Shape, Tensor
from tuner.providers.kernels.boxes import Box, box_of
from tuner.providers.kernels.depthwise_tiling import WARP, Tiling, even_tiles, with_depth

_MOST_THREADS = 256
_BEST_THREADS = 128
_MOST_CHANNELS = 128
_LEAST_RUN_BYTES = 1024
_ROW_CUT_BYTES = 64  # what the ends of a row that is a run of its own waste, in sectors and instructions


def boxes_of(stage: Depthwise, axes: Sequence[Tiling], counts: Shape) -> tuple[Box, Box]:
    """The inputs and the outputs of a box with `counts` images, channels, and tiles along each axis."""
    source, output = _images(stage)
    inputs, outputs = zip(*map(_extents, axes, counts[2:]), strict=True)
    return box_of(source, (*counts[:2], *inputs)), box_of(output, (*counts[:2], *outputs))


def box_counts(stage: Depthwise, axes: Sequence[Tiling], budget_bytes: int) -> Shape:
    """A box of up to `budget_bytes`, if one is that small: a part of one channel, or several whole ones."""
    source, output = _images(stage)
    has_gaps = any(not _is_one_run(image) for image in (source, output))

    def box_bytes(tiles: Sequence[int]) -> int:
        inputs, outputs = zip(*map(_extents, axes, tiles), strict=True)
        cut_bytes = _ROW_CUT_BYTES * (has_gaps or tiles[-1] < axes[-1].tiles)
        pairs = ((inputs, source), (outputs, output))
        return sum(d * h * (w * tensor.item_bytes + cut_bytes) for (d, h, w), tensor in pairs)

    def total_bytes(tiles: Sequence[int]) -> int:
        return box_bytes(tiles) * prod(ceil_div(axis.tiles, n) for axis, n in zip(axes, tiles, strict=True))

    tiles = whole = [axis.tiles for axis in axes]
    while box_bytes(tiles) > budget_bytes:
        # Halve the axis whose halo adds least. Tiles that interleave stay together.
        halves = [
            [*tiles[:n], ceil_div(tiles[n], 2 * axis.gap) * axis.gap, *tiles[n + 1 :]]
            for n, axis in enumerate(axes)
            if tiles[n] > axis.gap
        ]
        if not halves:
            break
        tiles = min(halves, key=total_bytes)
    if tiles != whole:
        return (1, 1, *tiles)

    room, (batch, channels) = max(1, budget_bytes // box_bytes(tiles)), source.shape[:2]
    if stage.problem.op == "conv_wgrad":
        # More images give a thread more to add to its sums, but short runs waste memory traffic.
        least = min(ceil_div(_LEAST_RUN_BYTES, box_bytes(tiles)), channels)
        (images,) = even_tiles(ceil_div(batch, stage.parts), [room // least])
        return (images, *even_tiles(channels, [min(room // images, _MOST_CHANNELS)]), *tiles)
    (abreast,) = even_tiles(channels, [min(room, _MOST_CHANNELS)])
    return (*even_tiles(batch, [room // abreast]), abreast, *tiles)


def lanes_for(channels: int, tiles: int) -> int:
    """The threads for each channel of a box: few of them idle, in a block of moderate size."""

    def cost(lanes: int) -> float:
        threads = block_threads(channels, lanes)
        return (
            ceil_div(tiles, lanes)
            * threads
            * (1 + 0.08 * max(threads / _BEST_THREADS, _BEST_THREADS / threads))
        )

    sizes = range(2 * WARP, _MOST_THREADS + 1, WARP)
    return min((min(tiles, size // channels) for size in sizes if size >= channels), key=cost)


def block_threads(channels: int, lanes: int) -> int:
    return ceil_div(channels * lanes, WARP) * WARP


def _images(stage: Depthwise) -> tuple[Tensor, Tensor]:
    problem = stage.problem
    return with_depth(problem.a), with_depth(problem.b if problem.op == "conv_wgrad" else problem.out)


def _is_one_run(tensor: Tensor) -> bool:
    """Whether each of its images is."""
    image = tensor.merged([1, 2, 3, 4])
    return image is not None and image.strides == (1,)


def _extents(axis: Tiling, tiles: int) -> tuple[int, int]:
    """The inputs and the outputs that so many tiles span."""
    last_output = (tiles // axis.gap - 1) * axis.tile * axis.gap + axis.gap - 1
    inputs = last_output // axis.up * axis.down + (axis.window - 1) * axis.gap + 1
    # A whole axis joins the runs of the one outside it, which is worth the few inputs that a stride skips.
    return axis.inputs if axis.inputs < inputs + axis.down else inputs, min(tiles * axis.tile, axis.outputs)

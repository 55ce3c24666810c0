"""The shapes behind cuBLASLt's tile ids, and which of them suit a matmul."""

from collections.abc import Iterable, Sequence
from functools import cache

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.gemm import Gemm
from tuner.knob_spaces.floor import LAUNCH_US, peak_bandwidth, peak_flops
from tuner.knob_spaces.platform import Device

_FIRST_TILES = (
    "8x8 8x16 16x8 8x32 16x16 32x8 8x64 16x32 32x16 64x8 32x32 32x64 64x32 32x128 64x64 128x32 64x128 128x64 "
    "64x256 128x128 256x64 64x512 128x256 256x128 512x64 64x96 96x64 96x128 128x160 160x128 192x128 128x192 "
    "128x96 32x256 256x32"
)
_LOAD_BYTES_PER_CYCLE = 48  # about what one multiprocessor draws from L2
_UNHIDDEN = 0.15  # of the shorter of loading and multiplying, which mostly overlap


@cache
def tile_shapes() -> dict[int, tuple[int, int]]:
    """Rows and columns by id. After the first ones, the header counts through two families of shapes."""
    fine, coarse = range(8, 769, 8), range(64, 769, 64)
    shapes = [
        (int(rows), int(columns)) for rows, columns in (each.split("x") for each in _FIRST_TILES.split())
    ]
    shapes += [(rows, columns) for rows in fine for columns in coarse if rows * columns <= 192 * 256]
    shapes += [(rows, columns) for rows in coarse for columns in fine if rows * columns <= 256 * 256]
    return dict(enumerate(dict.fromkeys(shapes), 1))


def ranked_tilings(
    gemm: Gemm, tiles: Iterable[int], splits: Sequence[int], device: Device, tf32: bool
) -> list[tuple[int, int]]:
    """Pairs of a tile and a split, by a rough estimate of their time. It only orders what is measured.

    Each tile comes undivided, and with its best split where that promises more.
    """
    length = gemm.a.rows if gemm.a.transposed else gemm.a.columns
    item_bytes, results = DTYPES[gemm.a.dtype].item_bytes, gemm.batch * gemm.d.rows * gemm.d.columns
    flops_per_us = peak_flops(device, gemm.a.dtype, tf32) / device.multiprocessors / 1e6
    items_per_us = _LOAD_BYTES_PER_CYCLE * device.clock_khz / 1e3 / item_bytes
    # Partial sums are written and read again in float32, by a second kernel.
    reduce_us = {n: (n > 1) * (LAUNCH_US + n * results * 8 / peak_bandwidth(device) * 1e6) for n in splits}
    estimates_us = {}
    for tile in filter(tile_shapes().__contains__, tiles):
        rows, columns = tile_shapes()[tile]
        blocks = gemm.batch * ceil_div(gemm.d.rows, rows) * ceil_div(gemm.d.columns, columns)
        shorter_us, longer_us = sorted((2 * rows * columns / flops_per_us, (rows + columns) / items_per_us))
        sum_us, store_us = length * (longer_us + _UNHIDDEN * shorter_us), rows * columns / items_per_us
        times_us = {
            n: ceil_div(blocks * n, device.multiprocessors) * (sum_us / n + store_us) + reduce_us[n]
            for n in splits
        }
        for split in (splits[0], min(splits, key=times_us.__getitem__)):
            estimates_us[tile, split] = times_us[split]
    return sorted(estimates_us, key=estimates_us.__getitem__)

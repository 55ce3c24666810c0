"""The depthwise kernel for the forward pass and the data gradient: its knobs, and what each config costs."""

from collections.abc import Mapping
from math import hypot

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.stages import Depthwise
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.depthwise_tiling import (
    LOAD_CYCLES,
    MOST_PRODUCTS,
    MULTIPROCESSORS,
    WARP,
    access_width,
    depthwise_code,
    even_tiles,
    lane_count,
    resident_blocks,
    tiling,
)

_THREADS = 128


class ConvDivision:
    """The work of a stage as one config divides it.

    A thread takes CHANNELS channels of TILE_H by TILE_W outputs. With PREFETCH it loads rows ahead of use.
    """

    @staticmethod
    def knob_values(stage: Depthwise) -> dict[str, tuple[int, ...]]:
        problem = stage.problem
        widest = min(access_width(problem.a, stage.refs[0]), access_width(problem.out, stage.refs[-1]))
        h, w = tiling(problem, 0, 1), tiling(problem, 1, 1)
        # A wide filter needs its registers for a wide tile, and a narrow one needs wide loads.
        vectors, widths = ((2, 4, 8), (2, 4, 8, 14)) if w.taps <= 5 else ((1, 2, 4), (4, 8, 16, 32))
        return {
            "CHANNELS": tuple(sorted({min(vector, widest) for vector in vectors})),
            "TILE_H": even_tiles(ceil_div(h.outputs, h.gap), (1, 2, 4), h.up),
            "TILE_W": even_tiles(ceil_div(w.outputs, w.gap), widths, w.up),
            "PREFETCH": (0, 1),
        }

    def __init__(self, stage: Depthwise, knobs: Mapping[str, int]) -> None:
        self.stage, problem = stage, stage.problem
        self.vector, self.prefetch = knobs["CHANNELS"], knobs["PREFETCH"]
        self.h, self.w = tiling(problem, 0, knobs["TILE_H"]), tiling(problem, 1, knobs["TILE_W"])
        batch, channels = problem.out.shape[:2]
        self.lanes = lane_count(channels, self.vector)
        groups, tiles = ceil_div(channels, self.lanes * self.vector), batch * self.h.tiles * self.w.tiles
        # Smaller blocks spread a small tensor over more multiprocessors.
        is_small = groups * self.lanes * tiles < 2 * MULTIPROCESSORS * _THREADS
        self.slots = (_THREADS // 2 if is_small else _THREADS) // self.lanes
        self.blocks = groups * ceil_div(tiles, self.slots)
        self.staged = channels > 1 and (
            problem.w.strides[0] != 1 or access_width(problem.w, stage.refs[1], 0) < self.vector
        )
        self.taps = self.h.taps * self.w.taps
        self.shared_bytes = 4 * self.taps * (self.lanes + 1) * self.vector if self.staged else 0

        down, across = self.h.meetings, self.w.meetings
        self.rows, self.columns, self.filter_rows = len(set(down)), len(set(across)), len(down)
        self.products = len(down) * len(across) * self.vector
        self.sums = self.h.tile * self.w.tile * self.vector
        self.words = ceil_div(self.vector * problem.a.item_bytes, 4)
        pixels = self.rows * self.columns * self.words
        self.unrolled = bool(self.prefetch) and self.products <= MOST_PRODUCTS // 2 and pixels <= 100
        straight_products = self.products if self.unrolled else self.h.tile * len(across) * self.vector
        loaded = pixels if self.unrolled else self.columns * (self.vector + self.words * self.prefetch)
        self.registers = 24 + self.sums + loaded + min(self.w.taps * self.vector, 24)
        self.fits = straight_products <= MOST_PRODUCTS

    @property
    def cycles(self) -> float:
        """A rough time, from what a multiprocessor must issue and load and how long its threads wait."""
        threads = self.lanes * self.slots
        warps, blocks = ceil_div(threads, WARP), ceil_div(self.blocks, MULTIPROCESSORS)
        resident = resident_blocks(self.registers, threads)
        pixels, outputs = self.rows * self.columns, self.h.tile * self.w.tile
        taps = self.taps if self.unrolled else self.filter_rows * self.w.taps
        staging = self.shared_bytes / 4 / threads
        instructions = (
            80
            + self.products
            + pixels * (2 + self.vector)
            + taps * (1 if self.staged else 1 + self.vector)
            + (0 if self.unrolled else self.rows * (8 + 5 * self.h.tile))
            + staging * 4
            + self.sums * 2
        )
        lines = (pixels + outputs) * max(self.words, WARP / self.lanes) * 2
        lines += taps * (self.vector if self.staged else self.words) + staging * 3
        busy = blocks * warps * hypot(instructions / 4, lines / 2)
        waits = 2 + self.staged + (0 if self.unrolled else self.rows * (0.4 if self.prefetch else 1))
        return hypot(busy, ceil_div(blocks, resident) * (1.3 * instructions + waits * LOAD_CYCLES))

    def source(self) -> KernelSource:
        channel_stride, _, row_stride, column_stride = self.stage.problem.w.strides
        constants = {
            "LANES": self.lanes,
            "SLOTS": self.slots,
            "FILTER_C": channel_stride,
            "FILTER_H": row_stride,
            "FILTER_W": column_stride,
            "STAGED": int(self.staged),
            "UNROLL_ROWS": int(self.unrolled),
            "PREFETCH": self.prefetch,
        }
        code = depthwise_code("depthwise_conv.cu", self.stage, self.h, self.w, self.vector, constants)
        block = (self.lanes, self.slots, 1)
        return KernelSource(code, "depthwise", (self.blocks, 1, 1), block, self.shared_bytes)

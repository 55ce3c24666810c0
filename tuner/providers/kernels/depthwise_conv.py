"""The channels-last kernel for the forward pass and the data gradient: its knobs, and their costs."""

from collections.abc import Mapping
from math import hypot

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.stages import Depthwise
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.depthwise_tiling import (
    DEPTH,
    HEIGHT,
    LOAD_CYCLES,
    MOST_PRODUCTS,
    MULTIPROCESSORS,
    WARP,
    WIDTH,
    access_width,
    depth_knob,
    depthwise_code,
    filter_strides,
    lane_count,
    resident_blocks,
    tile_choices,
    tiling,
    volume_block,
)

_THREADS = 128


class ConvDivision:
    """The work of a stage as one config divides it.

    A thread takes CHANNELS channels of TILE_D by TILE_H by TILE_W outputs. With PREFETCH it loads rows
    ahead of use.
    """

    @staticmethod
    def knob_values(stage: Depthwise) -> dict[str, tuple[int, ...]]:
        problem = stage.problem
        widest = min(access_width(problem.a, stage.refs[0]), access_width(problem.out, stage.refs[-1]))
        # A wide filter needs its registers for a wide tile, and a narrow one needs wide loads.
        vectors, widths = (
            ((2, 4, 8), (2, 4, 8, 14)) if problem.w.shape[-1] <= 5 else ((1, 2, 4), (4, 8, 16, 32))
        )
        return {
            "CHANNELS": tuple(sorted({min(vector, widest) for vector in vectors})),
            **depth_knob(problem, (1, 2, 4)),
            "TILE_H": tile_choices(problem, HEIGHT, (1, 2, 4)),
            "TILE_W": tile_choices(problem, WIDTH, widths),
            "PREFETCH": (0, 1),
        }

    def __init__(self, stage: Depthwise, knobs: Mapping[str, int]) -> None:
        self.stage, problem = stage, stage.problem
        self.vector, self.prefetch = knobs["CHANNELS"], knobs["PREFETCH"]
        self.d = tiling(problem, DEPTH, knobs.get("TILE_D", 1))
        self.h, self.w = tiling(problem, HEIGHT, knobs["TILE_H"]), tiling(problem, WIDTH, knobs["TILE_W"])
        batch, channels = problem.out.shape[:2]
        tiles = batch * self.d.tiles * self.h.tiles * self.w.tiles
        if problem.out.rank == 5:
            self.lanes, self.slots = volume_block(
                channels, self.vector, range(_THREADS, 2 * _THREADS + 1, WARP)
            )
        else:
            self.lanes = lane_count(channels, self.vector)
            threads = ceil_div(channels, self.lanes * self.vector) * self.lanes * tiles
            # Smaller blocks spread a small tensor over more multiprocessors.
            is_small = threads < 2 * MULTIPROCESSORS * _THREADS
            self.slots = (_THREADS // 2 if is_small else _THREADS) // self.lanes
        self.blocks = ceil_div(channels, self.lanes * self.vector) * ceil_div(tiles, self.slots)
        self.staged = channels > 1 and (
            problem.w.strides[0] != 1 or access_width(problem.w, stage.refs[1], 0) < self.vector
        )
        self.taps = self.h.taps * self.w.taps
        self.shared_bytes = 4 * self.d.taps * self.taps * (self.lanes + 1) * self.vector if self.staged else 0

        down, across = self.h.meetings, self.w.meetings
        self.rows, self.columns, self.filter_rows = len(set(down)), len(set(across)), len(down)
        self.planes, self.filter_planes = len(set(self.d.meetings)), len(self.d.meetings)
        self.products = len(down) * len(across) * self.vector  # of one plane with one plane of the filter
        self.sums = self.d.tile * self.h.tile * self.w.tile * self.vector
        self.words = ceil_div(self.vector * problem.a.item_bytes, 4)
        pixels = self.rows * self.columns * self.words
        self.unrolled = bool(self.prefetch) and self.products <= MOST_PRODUCTS // 2 and pixels <= 100
        straight_products = self.products if self.unrolled else self.h.tile * len(across) * self.vector
        loaded = pixels if self.unrolled else self.columns * (self.vector + self.words * self.prefetch)
        self.registers = 24 + self.sums + loaded + min(self.w.taps * self.vector, 24)
        self.fits = self.d.tile * straight_products <= MOST_PRODUCTS

    @property
    def cycles(self) -> float:
        """A rough time, from what a multiprocessor must issue and load and how long its threads wait."""
        threads = self.lanes * self.slots
        warps, blocks = ceil_div(threads, WARP), ceil_div(self.blocks, MULTIPROCESSORS)
        resident = resident_blocks(self.registers, threads)
        pixels, outputs = self.planes * self.rows * self.columns, self.sums / self.vector
        taps = self.filter_planes * (self.taps if self.unrolled else self.filter_rows * self.w.taps)
        converted = self.filter_planes * self.rows * self.columns if self.unrolled else pixels
        staging = self.shared_bytes / 4 / threads
        instructions = (
            80
            + self.filter_planes * self.products
            + pixels * 2
            + converted * self.vector
            + taps * (1 if self.staged else 1 + self.vector)
            + (0 if self.unrolled else self.planes * self.rows * (8 + 5 * self.d.tile * self.h.tile))
            + staging * 4
            + self.sums * 2
        )
        lines = (pixels + outputs) * max(self.words, WARP / self.lanes) * 2
        lines += taps * (self.vector if self.staged else self.words) + staging * 3
        busy = blocks * warps * hypot(instructions / 4, lines / 2)
        plane_waits = 1 + (0 if self.unrolled else self.rows * (0.4 if self.prefetch else 1))
        waits = 1 + self.staged + self.planes * plane_waits
        return hypot(busy, ceil_div(blocks, resident) * (1.3 * instructions + waits * LOAD_CYCLES))

    @property
    def _least_resident(self) -> int:
        """Left alone, the compiler keeps so much from plane to plane that often only one block fits."""
        if self.d.window == 1:
            return 0
        threads = self.lanes * self.slots
        at_ease = resident_blocks(self.registers + 24, threads)
        return min(resident_blocks(self.registers, threads), max(2, at_ease), 4)

    def source(self) -> KernelSource:
        constants = {
            "LANES": self.lanes,
            "SLOTS": self.slots,
            "RESIDENT": self._least_resident,
            "VECTOR": self.vector,
            **filter_strides(self.stage.problem),
            "STAGED": int(self.staged),
            "UNROLL_ROWS": int(self.unrolled),
            "PREFETCH": self.prefetch,
        }
        files = ("depthwise.cuh", "depthwise_conv.cu")
        code = depthwise_code(files, self.stage, (self.d, self.h, self.w), constants)
        block = (self.lanes, self.slots, 1)
        return KernelSource(code, "depthwise", (self.blocks, 1, 1), block, self.shared_bytes, waits=True)

"""The channels-last kernel for the weight gradient: its knobs, and what each config costs."""

from collections.abc import Mapping
from math import hypot

from tuner.graphs.formulations.depthwise import WGRAD_BLOCK_CHANNELS
from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.stages import Depthwise
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.depthwise_tiling import (
    DEPTH,
    HEIGHT,
    LOAD_CYCLES,
    MOST_PRODUCTS,
    MULTIPROCESSORS,
    SHARED_BYTES,
    WARP,
    WIDTH,
    access_width,
    depth_knob,
    depthwise_code,
    even_tiles,
    resident_blocks,
    strides_of,
    tile_choices,
    tiling,
    volume_block,
    with_depth,
)

_THREADS = 256
_MOST_VOLUME_SUMS = 128


class WgradDivision:
    """The work of a weight gradient as one config divides it.

    A thread sums FILTER_ROWS rows of CHANNELS filters, over tiles of TILE_D by TILE_H by TILE_W elements
    of dy. It takes those rows in all planes of the filter, if they are all rows and fit in registers.
    """

    @staticmethod
    def knob_values(stage: Depthwise) -> dict[str, tuple[int, ...]]:
        problem = stage.problem
        widest = min(access_width(problem.a, stage.refs[0]), access_width(problem.b, stage.refs[1]))
        h, w = tiling(problem, HEIGHT, 1), tiling(problem, WIDTH, 1)
        vectors, widths = ((2, 4), (2, 4, 8, 14)) if w.taps <= 5 else ((1, 2), (8, 16, 32))
        return {
            "CHANNELS": tuple(sorted({min(vector, widest) for vector in vectors})),
            "FILTER_ROWS": even_tiles(h.taps, [sums // w.taps for sums in (14, 28, 64)]),
            **depth_knob(problem, (1, 2, 4)),
            "TILE_H": tile_choices(problem, HEIGHT, (1, 2, 4)),
            "TILE_W": tile_choices(problem, WIDTH, widths),
        }

    def __init__(self, stage: Depthwise, knobs: Mapping[str, int]) -> None:
        self.stage, problem = stage, stage.problem
        self.vector, self.parts = knobs["CHANNELS"], stage.parts
        self.h = tiling(problem, HEIGHT, knobs["TILE_H"], knobs["FILTER_ROWS"])
        self.w = tiling(problem, WIDTH, knobs["TILE_W"])
        channels, _, planes, rows, columns = with_depth(problem.w).shape
        is_whole = self.h.taps == rows and planes * rows * columns * self.vector <= _MOST_VOLUME_SUMS
        self.d = tiling(problem, DEPTH, knobs.get("TILE_D", 1), planes if is_whole else 1)
        if problem.out.rank == 5:
            self.lanes, self.slots = volume_block(channels, self.vector, range(_THREADS, _THREADS + 1))
        else:
            self.lanes = min(channels, WGRAD_BLOCK_CHANNELS) // self.vector
            self.slots = _THREADS // self.lanes
        bands = planes // self.d.taps * ceil_div(rows, self.h.taps)
        self.blocks = ceil_div(channels, self.lanes * self.vector) * bands * self.parts

        across, filter_rows = self.w.meetings, self.d.taps * self.h.taps
        self.columns, self.outputs = len(set(across)), self.d.tile * self.h.tile * self.w.tile
        self.products = self.d.tile * self.h.tile * filter_rows * len(across) * self.vector
        self.sums = filter_rows * self.w.taps * self.vector
        self.words = ceil_div(self.vector * problem.a.item_bytes, 4)
        loaded = self.columns * (self.vector + self.words * (self.d.window * self.h.window > 1))
        self.registers = 32 + self.sums + self.outputs * self.vector + loaded
        self.joined = min(self.sums, SHARED_BYTES // (4 * _THREADS) - 1) | 1
        self.shared_bytes = 4 * self.lanes * self.slots * self.joined
        self.fits = self.products <= MOST_PRODUCTS

    @property
    def cycles(self) -> float:
        """A rough time, from what a multiprocessor must issue and load and how long its threads wait."""
        tiles = self.stage.problem.a.shape[0] * self.d.tiles * self.h.tiles * self.w.tiles
        turns = ceil_div(ceil_div(tiles, self.parts), self.slots)
        pixels = self.d.window * self.h.window * self.columns + self.outputs
        instructions = turns * (40 + self.products + pixels * (1.5 + self.vector)) + 100 + 4 * self.sums
        lines = turns * pixels * max(self.words, WARP / self.lanes) * 2
        blocks = ceil_div(self.blocks, MULTIPROCESSORS)
        busy = blocks * _THREADS / WARP * hypot(instructions / 4, lines / 2)
        waves = ceil_div(blocks, resident_blocks(self.registers, _THREADS))
        return hypot(busy, waves * (1.3 * instructions + (2 + 1.5 * turns) * LOAD_CYCLES))

    def source(self) -> KernelSource:
        problem = self.stage.problem
        constants = {
            "LANES": self.lanes,
            "SLOTS": self.slots,
            "RESIDENT": min(2, resident_blocks(self.registers, _THREADS)),
            "PARTS": self.parts,
            "VECTOR": self.vector,
            "FILTER_PLANES": with_depth(problem.w).shape[DEPTH],
            "FILTER_ROWS": problem.w.shape[HEIGHT],
            "JOINED": self.joined,
            **strides_of("DY", problem.b),
        }
        files = ("depthwise.cuh", "depthwise_wgrad.cu")
        code = depthwise_code(files, self.stage, (self.d, self.h, self.w), constants)
        block = (self.lanes, self.slots, 1)
        return KernelSource(
            code, "depthwise_wgrad", (self.blocks, 1, 1), block, self.shared_bytes, waits=True
        )

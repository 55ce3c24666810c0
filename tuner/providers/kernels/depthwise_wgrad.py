"""The depthwise kernel for the weight gradient: its knobs, and what each config costs."""

from collections.abc import Mapping
from math import hypot

from tuner.graphs.formulations.depthwise import WGRAD_BLOCK_CHANNELS
from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.stages import Depthwise
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.depthwise_tiling import (
    LOAD_CYCLES,
    MOST_PRODUCTS,
    MULTIPROCESSORS,
    SHARED_BYTES,
    WARP,
    access_width,
    depthwise_code,
    even_tiles,
    resident_blocks,
    strides_of,
    tiling,
)

_THREADS = 256


class WgradDivision:
    """The work of a weight gradient as one config divides it.

    A thread sums FILTER_ROWS rows of CHANNELS filters, over tiles of TILE_H by TILE_W elements of dy.
    """

    @staticmethod
    def knob_values(stage: Depthwise) -> dict[str, tuple[int, ...]]:
        problem = stage.problem
        widest = min(access_width(problem.a, stage.refs[0]), access_width(problem.b, stage.refs[1]))
        h, w = tiling(problem, 0, 1), tiling(problem, 1, 1)
        vectors, widths = ((2, 4), (2, 4, 8, 14)) if w.taps <= 5 else ((1, 2), (8, 16, 32))
        return {
            "CHANNELS": tuple(sorted({min(vector, widest) for vector in vectors})),
            "FILTER_ROWS": even_tiles(h.taps, [sums // w.taps for sums in (14, 28, 64)]),
            "TILE_H": even_tiles(ceil_div(h.outputs, h.gap), (1, 2, 4)),
            "TILE_W": even_tiles(ceil_div(w.outputs, w.gap), widths),
        }

    def __init__(self, stage: Depthwise, knobs: Mapping[str, int]) -> None:
        self.stage, problem = stage, stage.problem
        self.vector, self.parts = knobs["CHANNELS"], stage.parts
        self.h = tiling(problem, 0, knobs["TILE_H"], knobs["FILTER_ROWS"])
        self.w = tiling(problem, 1, knobs["TILE_W"])
        channels = problem.a.shape[1]
        self.lanes = min(channels, WGRAD_BLOCK_CHANNELS) // self.vector
        self.slots = _THREADS // self.lanes
        bands = ceil_div(problem.w.shape[2], self.h.taps)
        self.blocks = ceil_div(channels, WGRAD_BLOCK_CHANNELS) * bands * self.parts

        across = self.w.meetings
        self.columns, self.outputs = len(set(across)), self.h.tile * self.w.tile
        self.products = self.h.tile * self.h.taps * len(across) * self.vector
        self.sums = self.h.taps * self.w.taps * self.vector
        self.words = ceil_div(self.vector * problem.a.item_bytes, 4)
        loaded = self.columns * (self.vector + self.words * (self.h.window > 1))
        self.registers = 32 + self.sums + self.outputs * self.vector + loaded
        self.joined = min(self.sums, SHARED_BYTES // (4 * _THREADS) - 1) | 1
        self.shared_bytes = 4 * self.lanes * self.slots * self.joined
        self.fits = self.products <= MOST_PRODUCTS

    @property
    def cycles(self) -> float:
        """A rough time, from what a multiprocessor must issue and load and how long its threads wait."""
        tiles = self.stage.problem.a.shape[0] * self.h.tiles * self.w.tiles
        turns = ceil_div(ceil_div(tiles, self.parts), self.slots)
        pixels = self.h.window * self.columns + self.outputs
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
            "FILTER_ROWS": problem.w.shape[2],
            "JOINED": self.joined,
            **strides_of("DY", problem.b),
        }
        code = depthwise_code("depthwise_wgrad.cu", self.stage, self.h, self.w, self.vector, constants)
        block = (self.lanes, self.slots, 1)
        return KernelSource(code, "depthwise_wgrad", (self.blocks, 1, 1), block, self.shared_bytes)

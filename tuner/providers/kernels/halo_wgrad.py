"""The halo kernels for the weight gradient: their configs, and what each costs."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.problem import Problem
from tuner.knob_spaces.platform import Device
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.halo_code import halo_code, tile_constants
from tuner.providers.kernels.halo_cost import (
    L2_BYTES_PER_CYCLE,
    MATRIX_LOAD_CYCLES,
    MOST_WARPS,
    WARP,
    Work,
    kernel_cycles,
    resident_blocks,
)
from tuner.providers.kernels.halo_tiling import (
    MATRIX_COUNTS,
    SIDE,
    Axis,
    Layer,
    Window,
    best_tile,
    lifted,
    row_counts,
    row_run,
    shares,
)

_MOST_PRODUCTS = 18  # of 8 registers each
_FEWER_PRODUCTS = 12  # which leaves room for a third warp on each scheduler
_PRODUCT_BYTES = SIDE * SIDE * 4
_SUM_THREADS = 256
_SECTOR_FLOATS = 8  # the least that a read from L2 brings


class Jobs(NamedTuple):
    """A warp's matrices along k and c and its taps along W, and how many warps take different ones."""

    held_k: int
    held_c: int
    held_taps: int
    k_warps: int
    c_warps: int
    band_warps: int
    slabs: int

    @property
    def total(self) -> int:
        return self.k_warps * self.c_warps * self.band_warps * self.slabs


class WgradLayer(Layer):
    """What all configs of one weight gradient share."""

    def __init__(self, problem: Problem, device: Device) -> None:
        super().__init__(problem, device)
        self.x, self.dy = lifted(problem.x), lifted(problem.y)
        self.k, self.c = self.merged * self.group_k, self.merged * self.group_c

    def bands(self, held_taps: int) -> int:
        return self.axes[0].taps * ceil_div(self.axes[2].taps, held_taps)

    def divisions(self) -> Iterator["WgradDivision"]:
        pointwise = tuple(Axis(axis.positions, 1, 1, 1, 1, 0, 0, 1) for axis in self.axes)
        every_jobs = list(self._jobs())
        for rows, (fewer, most) in product(row_counts(self.axes)[-3:], pairwise(MATRIX_COUNTS)):
            tile = best_tile(self.x.shape[0], self.axes, rows, most * SIDE, row_run(self.x))
            matrices = ceil_div(tile.columns, SIDE)
            for jobs in every_jobs if matrices > fewer else ():
                x = Window(self.x, self.axes, tile, self.c, jobs.c_warps * jobs.held_c * SIDE, jobs.slabs)
                dy = Window(self.dy, pointwise, tile, self.k, jobs.k_warps * jobs.held_k * SIDE, jobs.slabs)
                counts = shares(matrices, min(8, MOST_WARPS // jobs.total))
                for column_warps, prefetch in product(
                    [n for n in counts if n * jobs.total >= 4] or counts[-1:], (0, 1)
                ):
                    knobs = {
                        "ROWS": rows,
                        "COLUMNS": most * SIDE,
                        "COLUMN_WARPS": column_warps,
                        "WARP_CHANNELS": jobs.held_k * SIDE,
                        "CHANNEL_WARPS": jobs.k_warps * jobs.slabs,
                        "CHUNK": x.width,
                        "WARP_TAPS": jobs.held_taps,
                        "TAP_WARPS": jobs.band_warps,
                        "PREFETCH": prefetch,
                    }
                    yield WgradDivision(self, knobs, jobs, x, dy)

    def _jobs(self) -> Iterator[Jobs]:
        _, h, w = self.axes
        k, c = ceil_div(self.k, SIDE), ceil_div(self.c, SIDE)
        held = {
            (held_k, shares(w.taps, most // (h.taps * held_k))[-1])
            for most in ((_MOST_PRODUCTS, _FEWER_PRODUCTS) if h.taps == 1 else (_MOST_PRODUCTS,))
            for held_k in shares(k, min(3, most // h.taps))
        }
        for held_k, held_taps in sorted(held):
            bands = self.bands(held_taps)
            for k_warps, chunk, slabs in product(
                shares(ceil_div(k, held_k), 4), shares(c, 4), self.block_slabs
            ):
                # Only a filter of few taps leaves registers for a second matrix of input channels.
                held_c = 2 if chunk % 2 == 0 and 4 * h.taps * held_taps * held_k <= _MOST_PRODUCTS else 1
                for band_warps in shares(bands, 4)[-2:] if bands > 4 else [bands]:
                    jobs = Jobs(held_k, held_c, held_taps, k_warps, chunk // held_c, band_warps, slabs)
                    if jobs.total <= MOST_WARPS and (slabs == 1 or (k_warps * held_k >= k and chunk == c)):
                        yield jobs


class WgradDivision:
    """The work of a weight gradient as one config divides it. docs/knobs.md describes the knobs."""

    def __init__(self, layer: WgradLayer, knobs: dict[str, int], jobs: Jobs, x: Window, dy: Window) -> None:
        self.layer, self.knobs, self.jobs, self.x, self.dy = layer, knobs, jobs, x, dy
        self.prefetch, self.column_warps = bool(knobs["PREFETCH"]), knobs["COLUMN_WARPS"]
        self.warps, h = jobs.total * self.column_warps, layer.axes[1]
        self.threads = self.warps * WARP
        self.products = h.taps * jobs.held_taps * jobs.held_k * jobs.held_c

        joining_bytes = (self.warps - jobs.total) * _PRODUCT_BYTES
        self.shared_bytes = max(
            joining_bytes, sum(each.size_bytes * each.buffers(self.prefetch) for each in (x, dy))
        )
        self.joined = min(self.products, self.shared_bytes // max(1, joining_bytes))
        loading = [each.turns(self.threads, self.prefetch) * (each.piece_registers + 2) for each in (x, dy)]
        adding = 12 + 4 * jobs.held_k * (min(x.tile.rows, ceil_div(h.reach, h.down)) + 1)
        self.registers = (
            32 + 8 * self.products + (adding + sum(loading) if self.prefetch else max(adding, *loading))
        )
        self.resident = resident_blocks(layer.device, self.warps, self.registers, self.shared_bytes)
        self.fits = self.resident > 0

        channel_blocks = ceil_div(layer.k, dy.width) * ceil_div(layer.c, x.width) * layer.slabs // jobs.slabs
        job_blocks = channel_blocks * ceil_div(layer.bands(jobs.held_taps), jobs.band_warps)
        most_parts = max(1, self.resident * layer.device.multiprocessors // job_blocks)
        self.parts = min(x.tile.total, most_parts)
        self.blocks = job_blocks * self.parts
        self.workspace_bytes = 4 * self.parts * layer.problem.out.elements

    @cached_property
    def cycles(self) -> float:
        layer, jobs, x, dy, h = self.layer, self.jobs, self.x, self.dy, self.layer.axes[1]
        rows = x.tile.rows
        turns = self.warps * ceil_div(ceil_div(x.tile.columns, SIDE), self.column_warps)
        inputs = min(h.extent(rows), rows * h.taps) * jobs.held_taps * jobs.held_c
        loads = turns * (inputs * x.conflicts + rows * jobs.held_k * dy.conflicts)
        waits = (
            1 if x.is_async and dy.is_async else sum(each.batches(self.threads, False) for each in (x, dy))
        )
        tile = Work(
            turns * rows * self.products * 2,
            loads * MATRIX_LOAD_CYCLES + x.load_cycles + dy.load_cycles,
            loads + 50 * turns + 80 * self.warps + x.instructions + dy.instructions,
            x.traffic_bytes + dy.traffic_bytes,
            0 if self.prefetch else waits,
        )
        held = self.warps * self.products
        written_bytes = self.workspace_bytes / self.blocks
        setup = Work(
            0, 24 * held, 16 * held, written_bytes + self.prefetch * tile.traffic_bytes / 2, self.prefetch
        )
        summing = self.workspace_bytes / layer.device.multiprocessors / L2_BYTES_PER_CYCLE
        tiles = x.tile.total / self.parts
        return summing + kernel_cycles(
            layer.device, self.blocks, self.resident, self.warps, tiles, tile, setup
        )

    def sources(self) -> tuple[KernelSource, ...]:
        """The kernel that writes the parts into the workspace, and the one that adds them up."""
        layer, jobs = self.layer, self.jobs
        constants = {
            **tile_constants(layer.axes, self.x.tile),
            **{name.upper(): value for name, value in jobs._asdict().items()},
            "X": self.x.fields(0, self.threads, self.prefetch),
            "DY": self.dy.fields(
                self.x.size_bytes * self.x.buffers(self.prefetch), self.threads, self.prefetch
            ),
            "THREADS": self.threads,
            "RESIDENT": min(self.resident, ceil_div(self.blocks, layer.device.multiprocessors)),
            "PARTS": self.parts,
            "PREFETCH": self.prefetch,
            "MERGED": layer.merged,
            "GROUP_K": layer.group_k,
            "GROUP_C": layer.group_c,
            "JOINED": self.joined,
        }
        code = halo_code(("halo_tile.cuh", "halo_wgrad.cu"), layer.problem, constants)
        grid, block = (self.blocks, 1, 1), (self.threads, 1, 1)
        return KernelSource(code, "halo_wgrad", grid, block, self.shared_bytes, waits=True), self._sum()

    def _sum(self) -> KernelSource:
        out, sharing = self.layer.problem.out, min(WARP, ceil_div(self.parts, 16))
        taps = prod(out.shape[2:])
        # With many parts the reads outweigh the writes, however scattered those are.
        is_turned = sharing == 1 and out.strides[1] != 1
        run = ceil_div(taps, ceil_div(taps, _SUM_THREADS // _SECTOR_FLOATS)) if is_turned else 1
        least = _SECTOR_FLOATS if run > 1 else WARP
        lanes = least * max(1, _SUM_THREADS // (least * sharing * run))
        constants = {"PARTS": self.parts, "LANES": lanes, "SHARES": sharing, "RUN": run}
        code = halo_code(("halo_sum.cu",), self.layer.problem, constants)
        blocks = ceil_div(out.elements // taps, lanes) * ceil_div(taps, run)
        return KernelSource(code, "halo_sum", (blocks, 1, 1), (lanes, sharing, run), waits=True)

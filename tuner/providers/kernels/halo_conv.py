"""The halo kernel for the forward pass and the data gradient: its configs, and what each costs."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from math import gcd, prod

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.problem import Problem
from tuner.knob_spaces.platform import Device
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.halo_code import halo_code, tile_constants
from tuner.providers.kernels.halo_cost import MATRIX_LOAD_CYCLES, MOST_WARPS, WARP, Work, kernel_cycles, resident_blocks
from tuner.providers.kernels.halo_tiling import (
    OCTET,
    SIDE,
    Layer,
    Window,
    best_tile,
    lifted,
    odd_pitch_bytes,
    row_counts,
    row_run,
    shares,
    vector_width,
)

_MOST_SUMS = 128
_MOST_STRAIGHT_MMAS = 300  # longer code compiles slowly


class ConvLayer(Layer):
    """What all configs of one convolution share. Its filter has the axes summed, made, D, H and W."""

    def __init__(self, problem: Problem, device: Device) -> None:
        super().__init__(problem, device)
        self.source, self.target, w = lifted(problem.a), lifted(problem.out), lifted(problem.w)
        self.filter = w if problem.op == "conv_dgrad" else w.permuted((1, 0, 2, 3, 4))
        self.group_stride = w.strides[0] * self.group_k if self.groups > 1 else 0
        self.group_summed, self.group_made = (each.shape[1] // self.groups for each in (self.source, self.target))
        self.summed, self.made = self.merged * self.group_summed, self.merged * self.group_made
        self.halves = 1 if self.made <= OCTET else 2
        self.along_w = self.halves == 2 and self.target.strides[4] == 1
        self.has_async_filter = vector_width(self.filter, 0, gcd(OCTET, self.group_summed)) == OCTET

    def divisions(self) -> Iterator["ConvDivision"]:
        d, h, w = self.axes
        made, summed = ceil_div(self.made, SIDE), ceil_div(self.summed, SIDE)
        for rows, held, column_warps in product(row_counts(self.axes), shares(made, 4), (1, 2, 4, 7, 8, 16)):
            tile = best_tile(self.source.shape[0], self.axes, rows, column_warps * SIDE, row_run(self.source))
            if rows * h.up * w.up * held * 4 * self.halves > _MOST_SUMS or ceil_div(tile.columns, SIDE) <= column_warps // 2:
                continue
            for made_warps, slabs, chunk in product(shares(ceil_div(made, held), 4), self.block_slabs, shares(summed, 4)):
                warps = ceil_div(tile.columns, SIDE) * made_warps * slabs * d.up
                if warps > MOST_WARPS or (slabs > 1 and (made_warps * held < made or chunk < summed)):
                    continue
                window = Window(self.source, self.axes, tile, self.summed, chunk * SIDE, slabs)
                for prefetch, streamed in product((0, 1), (0, 1) if chunk < summed else (0,)):
                    knobs = {
                        "ROWS": rows,
                        "COLUMN_WARPS": column_warps,
                        "WARP_CHANNELS": held * SIDE,
                        "CHANNEL_WARPS": made_warps * slabs,
                        "CHUNK": chunk * SIDE,
                        "PREFETCH": prefetch,
                        "STREAM_FILTER": streamed,
                    }
                    yield ConvDivision(self, knobs, window, slabs, warps)


class ConvDivision:
    """The work of a convolution as one config divides it. docs/knobs.md describes the knobs."""

    workspace_bytes = 0

    def __init__(self, layer: ConvLayer, knobs: dict[str, int], window: Window, slabs: int, warps: int) -> None:
        self.layer, self.knobs, self.window, self.slabs, self.warps = layer, knobs, window, slabs, warps
        self.prefetch, self.streamed = bool(knobs["PREFETCH"]), bool(knobs["STREAM_FILTER"])
        self.held, self.made_warps = knobs["WARP_CHANNELS"] // SIDE, knobs["CHANNEL_WARPS"] // slabs
        self.threads, self.chunks = warps * WARP, ceil_div(layer.summed, window.width)
        block_made, (_, h, w) = self.made_warps * self.held * SIDE, layer.axes

        self.filter_rows = min(block_made, layer.made)
        self.filter_width = window.width * (1 if self.streamed else self.chunks)
        self.filter_pitch = odd_pitch_bytes(layer.taps * self.filter_width)
        self.filter_bytes = slabs * self.filter_rows * self.filter_pitch
        self.filter_turns = min(2 if self.streamed else 4, ceil_div(self.filter_bytes, 16 * self.threads))
        filters = 2 if self.prefetch and self.streamed else 1
        self.shared_bytes = window.buffered_bytes(self.prefetch) + filters * self.filter_bytes

        self.sums = window.tile.rows * h.up * w.up * self.held * 4 * layer.halves
        loading = window.turns(self.threads, self.prefetch) * (window.piece_registers + 4)
        loading += 10 * self.filter_turns * (self.streamed and not layer.has_async_filter)
        adding = 12 + 4 * h.taps * self.held
        storing = 12 + self.sums // 4 * len(layer.problem.inputs[2:])
        beside = max(adding, storing) + loading if self.prefetch else max(adding, storing, loading)
        self.registers = 32 + self.sums + beside
        self.resident = resident_blocks(layer.device, warps, self.registers, self.shared_bytes)

        channel_blocks = ceil_div(layer.made, block_made) * layer.slabs // slabs
        self.parts = max(1, min(window.tile.count, self.resident * layer.device.multiprocessors // channel_blocks))
        self.blocks = channel_blocks * self.parts
        # With one tile and one chunk to a block, there is nothing to load ahead.
        self.fits = self.resident > 0 and not (self.prefetch and self.chunks == 1 and self.parts == window.tile.count)

    @cached_property
    def cycles(self) -> float:
        layer, window, (d, h, w) = self.layer, self.window, self.layer.axes
        rows, chunks = window.tile.rows, self.chunks
        columns_of_taps = self.warps * chunks * window.width // SIDE * w.taps * d.taps / d.up
        loads = columns_of_taps * (min(h.extent(rows), rows * h.taps) * window.conflicts + h.taps * self.held)
        results = self.warps * self.sums * min(1, layer.made / OCTET)  # for each lane
        accesses = 1 + sum(operand.elements == layer.target.elements for operand in layer.problem.inputs[2:])
        pieces = self.filter_bytes / 16 / WARP
        if layer.has_async_filter:
            staging = Work(0, 8 * pieces, 40 * pieces, self.filter_bytes, 0)
        else:
            waits = ceil_div(self.filter_bytes, 16 * self.threads * self.filter_turns) / 2
            staging = Work(0, 36 * pieces, 80 * pieces, self.filter_bytes / layer.merged, waits)
        streams = chunks * self.streamed
        tile = Work(
            columns_of_taps * rows * h.taps * self.held * layer.halves,
            loads * MATRIX_LOAD_CYCLES + chunks * window.load_cycles + 2 * results * accesses + streams * staging.load_cycles,
            loads + chunks * (window.instructions + 60 * self.warps) + (3 + 2 * len(layer.problem.epilogue)) * results
            + 60 * self.warps + streams * staging.instructions,
            chunks * window.traffic_bytes + results * WARP * layer.target.item_bytes * accesses + streams * staging.traffic_bytes,
            (0 if self.prefetch else chunks * window.batches(self.threads, False)) + streams * staging.waits,
        )  # fmt: skip
        setup = Work() if self.streamed else staging
        setup = setup._replace(waits=setup.waits + self.prefetch, traffic_bytes=setup.traffic_bytes + self.prefetch * window.traffic_bytes / 2)
        return kernel_cycles(layer.device, self.blocks, self.resident, self.warps, window.tile.count / self.parts, tile, setup)

    def sources(self) -> tuple[KernelSource, ...]:
        layer, window, (_, h, w) = self.layer, self.window, self.layer.axes
        column_mmas = window.tile.rows * h.taps * self.held * layer.halves
        straight_columns = max(1, _MOST_STRAIGHT_MMAS // column_mmas)
        constants = {
            **tile_constants(layer.axes, window.tile),
            "X": window.fields(0, self.threads, self.prefetch),
            "F": self._filter_fields(),
            "THREADS": self.threads,
            "RESIDENT": min(self.resident, ceil_div(self.blocks, layer.device.multiprocessors)),
            "PARTS": self.parts,
            "PREFETCH": self.prefetch,
            "SLABS": self.slabs,
            "MERGED": layer.merged,
            "GROUP_SUMMED": layer.group_summed,
            "GROUP_MADE": layer.group_made,
            "CHUNKS": self.chunks,
            "MADE": self.held,
            "MADE_WARPS": self.made_warps,
            "HALVES": layer.halves,
            "ALONG_W": layer.along_w,
            "UNROLLED_TAPS": w.taps if w.taps <= min(16, straight_columns * w.up) else min(4, straight_columns),
            "UNROLLED_CHANNELS": window.width // SIDE if window.width // SIDE * w.taps <= min(16, straight_columns) else 1,
        }
        if layer.along_w:
            axis, neighbours = 4, gcd(4, window.tile.sizes[3]) * w.up
        else:
            axis, neighbours = 1, gcd(2 * layer.halves, layer.made)
        vector = vector_width(layer.target, axis, gcd(neighbours, 16 // layer.target.item_bytes))
        code = halo_code(("halo_tile.cuh", "halo_conv.cu"), layer.problem, constants, axis, vector)
        return (KernelSource(code, "halo_conv", (self.blocks, 1, 1), (self.threads, 1, 1), self.shared_bytes),)

    def _filter_fields(self) -> dict[str, int]:
        layer, strides = self.layer, self.layer.filter.strides
        counts = {"OCTET": self.filter_width // OCTET, "ROW": self.filter_rows, "TAP": layer.taps}
        apart = {"OCTET": strides[0] * OCTET, "ROW": strides[1], "TAP": min(filter(None, strides[2:]), default=0)}
        order = ["OCTET", "TAP", "ROW"] if layer.has_async_filter else sorted(counts, key=apart.__getitem__)
        return {
            **{f"STRIDE_{name}": by for name, by in zip(("SUMMED", "MADE", "D", "H", "W"), strides, strict=True)},
            **{f"EVERY_{name}": prod(counts[inner] for inner in order[:at]) for at, name in enumerate(order)},
            "STRIDE_GROUP": layer.group_stride,
            "ROWS": self.filter_rows,
            "WIDTH": self.filter_width,
            "PITCH": self.filter_pitch,
            "START": self.window.buffered_bytes(self.prefetch),
            "BYTES": self.filter_bytes,
            "STREAMED": self.streamed,
            "ASYNC": layer.has_async_filter,
            "TURNS": self.filter_turns,
        }

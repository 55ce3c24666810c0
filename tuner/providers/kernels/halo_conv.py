"""The halo kernel for the forward pass and the data gradient: its configs, and what each costs."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product
from math import gcd, prod

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Tensor, channels_last, packed_strides
from tuner.knob_spaces.platform import Device
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.halo_code import halo_code, tile_constants
from tuner.providers.kernels.halo_cost import (
    MATRIX_LOAD_CYCLES,
    MOST_WARPS,
    WARP,
    Work,
    kernel_cycles,
    resident_blocks,
    total,
)
from tuner.providers.kernels.halo_tiling import (
    MATRIX_COUNTS,
    OCTET,
    SIDE,
    Layer,
    Tile,
    Window,
    best_tile,
    lifted,
    odd_pitch_bytes,
    request_cost,
    row_counts,
    row_run,
    shares,
    tensor_fields,
    vector_width,
)

_NO_WORK = Work()
_MOST_SUMS = 128
_MOST_STRAIGHT_MMAS = 300  # longer code compiles slowly


class ConvLayer(Layer):
    """What all configs of one convolution share. Its filter has the axes summed, made, D, H and W."""

    def __init__(self, problem: Problem, device: Device) -> None:
        super().__init__(problem, device)
        self.source, self.target, w = lifted(problem.a), lifted(problem.out), lifted(problem.w)
        self.filter = w if problem.op == "conv_dgrad" else w.permuted((1, 0, 2, 3, 4))
        self.group_stride = w.strides[0] * self.group_k if self.groups > 1 else 0
        self.group_summed, self.group_made = (
            each.shape[1] // self.groups for each in (self.source, self.target)
        )
        self.summed, self.made = self.merged * self.group_summed, self.merged * self.group_made
        self.operands = problem.inputs[2:]
        self.halves = 1 if self.made <= OCTET else 2
        self.along_w = self.halves == 2 and self.target.strides[4] == 1
        self.has_async_filter = vector_width(self.filter, 0, gcd(OCTET, self.group_summed)) == OCTET

    def divisions(self) -> Iterator["ConvDivision"]:
        d, h, w = self.axes
        made, summed = ceil_div(self.made, SIDE), ceil_div(self.summed, SIDE)
        for rows, held, (fewer, column_warps) in product(
            row_counts(self.axes), shares(made, 4), pairwise(MATRIX_COUNTS)
        ):
            tile = best_tile(self.source.shape[0], self.axes, rows, column_warps * SIDE, row_run(self.source))
            if (
                rows * h.up * w.up * held * 4 * self.halves > _MOST_SUMS
                or ceil_div(tile.columns, SIDE) <= fewer
            ):
                continue
            for made_warps, slabs, chunk in product(
                shares(ceil_div(made, held), 4), self.block_slabs, shares(summed, 4)
            ):
                warps = ceil_div(tile.columns, SIDE) * made_warps * slabs * d.up
                if warps > MOST_WARPS or (slabs > 1 and (made_warps * held < made or chunk < summed)):
                    continue
                window = Window(self.source, self.axes, tile, self.summed, chunk * SIDE, slabs)
                results = Results(self, tile, slabs * min(self.made, made_warps * held * SIDE))
                for prefetch, streamed, staged in product(
                    (0, 1), range(1 + (chunk < summed)), range(self.halves)
                ):
                    knobs = {
                        "ROWS": rows,
                        "COLUMN_WARPS": column_warps,
                        "WARP_CHANNELS": held * SIDE,
                        "CHANNEL_WARPS": made_warps * slabs,
                        "CHUNK": chunk * SIDE,
                        "PREFETCH": prefetch,
                        "STREAM_FILTER": streamed,
                        "STAGE_RESULTS": staged,
                    }
                    yield ConvDivision(self, knobs, window, results, slabs, warps)


class Results:
    """A block's tile of outputs, which it writes straight from registers or stages as `tensor`."""

    def __init__(self, layer: ConvLayer, tile: Tile, channels: int) -> None:
        target, self.axis = layer.target, 4 if layer.along_w else 1
        self.works: dict[str, Work] = {}  # what is equal for the divisions that share this block
        n, *positions = tile.sizes
        shape = (n, channels, *(size * axis.up for size, axis in zip(positions, layer.axes, strict=True)))
        widest = 16 // target.item_bytes
        neighbours = (
            gcd(4, positions[2]) * layer.axes[2].up if layer.along_w else gcd(2 * layer.halves, layer.made)
        )
        self.vector = vector_width(target, self.axis, gcd(widest, neighbours))
        self.run = vector_width(
            target, self.axis, gcd(widest, shape[self.axis], 0 if layer.along_w else layer.made)
        )

        # Four lanes store 32 bytes, so an odd multiple of that between channels or pixels avoids conflicts.
        inner = prod(shape) // channels if layer.along_w else channels
        pitch = (ceil_div(inner, SIDE) | 1) * SIDE
        if layer.along_w:
            strides = list(packed_strides(shape, (1, 0, 2, 3, 4)))
            strides[1] = pitch
        else:
            strides = list(packed_strides((n, pitch, *shape[2:]), channels_last(5)))
        self.tensor = Tensor(shape, tuple(strides), target.dtype)
        self.staged_bytes = ceil_div(self.tensor.span_bytes, 16) * 16

        is_whole = shape[self.axis] >= target.shape[self.axis]
        self.staged_cost = request_cost(
            min(32 * self.run, 128 if is_whole else shape[self.axis]) * target.item_bytes
        )
        self.direct_cost = request_cost(4 * self.vector * target.item_bytes) * max(
            1, neighbours / self.vector / 4
        )


class ConvDivision:
    """The work of a convolution as one config divides it. docs/knobs.md describes the knobs."""

    workspace_bytes = 0

    def __init__(
        self,
        layer: ConvLayer,
        knobs: dict[str, int],
        window: Window,
        results: Results,
        slabs: int,
        warps: int,
    ) -> None:
        self.results, self.staged = results, bool(knobs["STAGE_RESULTS"])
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
        self.window_bytes = max(window.size_bytes, results.staged_bytes * self.staged)
        self.filter_start = self.window_bytes * window.buffers(self.prefetch)
        self.shared_bytes = self.filter_start + filters * self.filter_bytes

        self.sums = window.tile.rows * h.up * w.up * self.held * 4 * layer.halves
        loading = window.turns(self.threads, self.prefetch) * (window.piece_registers + 4)
        loading += 10 * self.filter_turns * (self.streamed and not layer.has_async_filter)
        adding = 12 + 4 * h.taps * self.held
        storing = 12 + self.sums // 4 * len(layer.operands)
        beside = max(adding, storing) + loading if self.prefetch else max(adding, storing, loading)
        self.registers = 32 + self.sums + beside
        self.resident = resident_blocks(layer.device, warps, self.registers, self.shared_bytes)

        channel_blocks = ceil_div(layer.made, block_made) * layer.slabs // slabs
        self.parts = max(
            1, min(window.tile.total, self.resident * layer.device.multiprocessors // channel_blocks)
        )
        self.blocks = channel_blocks * self.parts
        # With one tile and one chunk to a block, there is nothing to load ahead.
        self.fits = self.resident > 0 and not (
            self.prefetch and self.chunks == 1 and self.parts == window.tile.total
        )

    @cached_property
    def cycles(self) -> float:
        window, staging, works = self.window, self._filter_work(), self.results.works
        if not works:
            works["sum"] = self._sum_work()
        if (storing := "staged" if self.staged else "direct") not in works:
            works[storing] = self._store_work()
        waits = 0 if self.prefetch else window.batches(self.threads, False)
        loading = Work(
            0, window.load_cycles, window.instructions + 60 * self.warps, window.traffic_bytes, waits
        )
        chunk = total(loading, works["sum"], staging if self.streamed else _NO_WORK)
        tile = total(chunk.times(self.chunks), works[storing])
        first_load = Work(traffic_bytes=window.traffic_bytes / 2, waits=1).times(self.prefetch)
        setup = first_load if self.streamed else total(first_load, staging)
        tiles = window.tile.total / self.parts
        return kernel_cycles(self.layer.device, self.blocks, self.resident, self.warps, tiles, tile, setup)

    def _sum_work(self) -> Work:
        window, (d, h, w), rows = self.window, self.layer.axes, self.window.tile.rows
        columns_of_taps = self.warps * window.width // SIDE * w.taps * d.taps / d.up
        loads = min(h.extent(rows), rows * h.taps) * window.conflicts + h.taps * self.held
        return Work(rows * h.taps * self.held * self.layer.halves, loads * MATRIX_LOAD_CYCLES, loads).times(
            columns_of_taps
        )

    def _filter_work(self) -> Work:
        pieces = self.filter_bytes / 16 / WARP
        if self.layer.has_async_filter:
            return Work(0, 8 * pieces, 40 * pieces, self.filter_bytes)
        waits = ceil_div(self.filter_bytes, 16 * self.threads * self.filter_turns) / 2
        return Work(0, 36 * pieces, 80 * pieces, self.filter_bytes / self.layer.merged, waits)

    def _store_work(self) -> Work:
        problem, results, values = self.layer.problem, self.results, self.warps * self.sums
        size_bytes, accesses = results.tensor.size_bytes, values / results.vector
        operands = sum(operand.elements == problem.out.elements for operand in self.layer.operands)
        finishing = Work(
            0,
            8 * accesses * operands,
            (2 + 2 * len(problem.epilogue)) * values + 2 * accesses + 60 * self.warps,
            size_bytes * operands,
        )
        if not self.staged:
            return total(finishing, Work(0, 8 * accesses, 0, size_bytes * results.direct_cost))
        runs = results.tensor.elements / results.run / WARP
        return total(
            finishing,
            Work(
                0, 2 * accesses + (2 + results.run) * runs, 28 * runs, size_bytes * results.staged_cost, 0.25
            ),
        )

    def sources(self) -> tuple[KernelSource, ...]:
        layer, window, (_, h, w) = self.layer, self.window, self.layer.axes
        column_mmas = window.tile.rows * h.taps * self.held * layer.halves
        straight_columns = max(1, _MOST_STRAIGHT_MMAS // column_mmas)
        constants = {
            **tile_constants(layer.axes, window.tile),
            "X": {**window.fields(0, self.threads, self.prefetch), "BYTES": self.window_bytes},
            "Y": {**tensor_fields(self.results.tensor), "STAGED": self.staged, "RUN": self.results.run},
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
            "UNROLLED_TAPS": w.taps
            if w.taps <= min(16, straight_columns * w.up)
            else min(4, straight_columns),
            "UNROLLED_CHANNELS": window.width // SIDE
            if window.width // SIDE * w.taps <= min(16, straight_columns)
            else 1,
        }
        code = halo_code(
            ("halo_tile.cuh", "halo_conv.cu"),
            layer.problem,
            constants,
            self.results.axis,
            self.results.vector,
        )
        grid, block = (self.blocks, 1, 1), (self.threads, 1, 1)
        return (KernelSource(code, "halo_conv", grid, block, self.shared_bytes, waits=True),)

    def _filter_fields(self) -> dict[str, int]:
        layer, strides = self.layer, self.layer.filter.strides
        counts = {"OCTET": self.filter_width // OCTET, "ROW": self.filter_rows, "TAP": layer.taps}
        apart = {
            "OCTET": strides[0] * OCTET,
            "ROW": strides[1],
            "TAP": min(filter(None, strides[2:]), default=0),
        }
        order = ["OCTET", "TAP", "ROW"] if layer.has_async_filter else sorted(counts, key=apart.__getitem__)
        return {
            **{
                f"STRIDE_{name}": by
                for name, by in zip(("SUMMED", "MADE", "D", "H", "W"), strides, strict=True)
            },
            **{f"EVERY_{name}": prod(counts[inner] for inner in order[:at]) for at, name in enumerate(order)},
            "STRIDE_GROUP": layer.group_stride,
            "ROWS": self.filter_rows,
            "WIDTH": self.filter_width,
            "PITCH": self.filter_pitch,
            "START": self.filter_start,
            "BYTES": self.filter_bytes,
            "STREAMED": self.streamed,
            "ASYNC": layer.has_async_filter,
            "TURNS": self.filter_turns,
        }

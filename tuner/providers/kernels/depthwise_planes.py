"""The channels-first depthwise kernels: their knobs, and what each config costs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from math import gcd, hypot, prod

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.stages import Depthwise
from tuner.providers.kernels.boxes import Box, bank_cycles
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.depthwise_boxes import block_threads, box_counts, boxes_of, lanes_for
from tuner.providers.kernels.depthwise_tiling import (
    AXES,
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
    resident_blocks,
    tile_choices,
    tiling,
)

# Of one multiprocessor. Like MULTIPROCESSORS, they only rank the first guesses.
_BYTES_PER_CYCLE = 20
_SHARED_BYTES = 200 * 1024
_MOST_WARPS = 64
_MOST_BLOCKS = 32

_LONG_ROW = 128
_MOST_TILE = 64
_LEAST_DIRECT_BYTES = 8  # narrower stores go through shared memory
_LEAST_EXCHANGE_BYTES = 8 * 1024


class _PlanesDivision(ABC):
    """The work of a stage as one config divides it.

    A block stages about BOX_KB of the images at a time. A thread takes tiles of TILE_D by TILE_H by TILE_W
    outputs of one channel; for the weight gradient, those are elements of dy.
    """

    blocks: int
    shared_bytes: int
    boxes_per_block = 1
    stages_output = True

    @staticmethod
    def knob_values(stage: Depthwise) -> dict[str, tuple[int, ...]]:
        problem = stage.problem
        w = tiling(problem, WIDTH, 1)
        outputs = ceil_div(w.outputs, w.gap)
        # These widths make wide accesses. The others spread narrow ones over the banks, or fit short rows.
        wide = (1, 4, 8, 16, 24) if outputs > _LONG_ROW else (1, 4, 8, 16)
        widths = {ceil_div(min(width, outputs), w.up) * w.up for width in wide}
        return {
            "BOX_KB": (4, 8, 16, 36),
            **depth_knob(problem, (1, 2, 4)),
            "TILE_H": tile_choices(problem, HEIGHT, (1, 2, 4, 8)),
            "TILE_W": tuple(sorted({*widths, *tile_choices(problem, WIDTH, (10, 14))})),
        }

    def __init__(self, stage: Depthwise, knobs: Mapping[str, int]) -> None:
        self.stage, problem = stage, stage.problem
        tiles = (knobs.get("TILE_D", 1), knobs["TILE_H"], knobs["TILE_W"])
        self.axes = [tiling(problem, axis, tile) for axis, tile in zip(AXES, tiles, strict=True)]
        self.counts = box_counts(stage, self.axes, knobs["BOX_KB"] * 1024)
        self.inputs, self.outputs = boxes_of(stage, self.axes, self.counts)
        images, self.channels, *box_tiles = self.counts
        self.tiles = images * prod(box_tiles)
        self.lanes = lanes_for(self.channels, self.tiles)
        self.threads = block_threads(self.channels, self.lanes)
        self.groups = ceil_div(problem.a.shape[1], self.channels)
        sizes = (problem.a.shape[0], *(axis.tiles for axis in self.axes))
        self.boxes = prod(map(ceil_div, sizes, (images, *box_tiles)))

        w = self.axes[WIDTH]
        self.source_vector = self.vector = 1
        if w.gap == 1:
            apart = w.tile // w.up * w.down if w.tiles > 1 else 0
            self.source_vector = gcd(access_width(self.inputs.tensor, stage.refs[0], WIDTH), apart)
            ref = stage.refs[1 if problem.op == "conv_wgrad" else -1]
            self.vector = gcd(access_width(self.outputs.tensor, ref, WIDTH), w.tile)
        self.taps, self.tile = prod(axis.taps for axis in self.axes), prod(tiles)
        self.meetings = [axis.meetings for axis in self.axes]
        self.products = prod(map(len, self.meetings))
        self.registers = 32 + self.taps + self.tile + 2 * len(set(self.meetings[WIDTH]))
        self.fits = self.products <= MOST_PRODUCTS and self.tile <= _MOST_TILE

    @cached_property
    def cycles(self) -> float:
        """A rough time, from what a multiprocessor must issue, pass through shared memory and load."""
        planes, rows, columns = (set(each) for each in self.meetings)
        pieces = len({(i + self.axes[WIDTH].first) // self.source_vector for i in columns})
        loads, outputs = len(planes) * len(rows) * pieces, self.tile // self.vector
        converted = len(planes) * len(rows) * len(columns) + self.tile
        tile_instructions = 50 + self.products + converted + 2.5 * (loads + outputs)
        tile_banks = loads * self._bank_cycles(self.inputs) + outputs * self._bank_cycles(self.outputs)
        copied = [self.inputs, self.outputs][: 1 + self.stages_output]
        copying = sum(box.vectors * (12 if box.runs == 1 else 24) for box in copied) / self.threads

        turns, warps = ceil_div(self.tiles, self.lanes), self.threads // WARP
        boxes = self.boxes_per_block
        instructions = boxes * (80 + copying + turns * tile_instructions) + self._filter_instructions
        banks = boxes * (warps * turns * tile_banks + sum(box.vectors for box in copied) / 4)
        memory = boxes * (self.inputs.size_bytes + self.outputs.size_bytes) / _BYTES_PER_CYCLE
        blocks = ceil_div(self.blocks, MULTIPROCESSORS)
        resident = min(
            resident_blocks(self.registers, self.threads),
            _SHARED_BYTES // self.shared_bytes or 1,
            _MOST_WARPS // warps,
            _MOST_BLOCKS,
        )
        alone = 2 * instructions + (1 + 3 * boxes) * LOAD_CYCLES
        busy = blocks * hypot(warps * instructions / 4, banks, memory)
        return hypot(busy, ceil_div(blocks, resident) * alone) + alone / 2

    @property
    @abstractmethod
    def _filter_instructions(self) -> float:
        """What a thread spends on its filter, once."""

    def _bank_cycles(self, box: Box) -> int:
        """Of one access by the first warp, each thread at the corner of its tile."""
        is_source = box is self.inputs
        offsets = []
        for thread in range(min(WARP, self.channels * self.lanes)):
            channel, tile = divmod(thread, self.lanes)
            offset = channel * box.pitches[1]
            for n in reversed(AXES):
                axis, (tile, i) = self.axes[n], divmod(tile, self.counts[n])
                output = i // axis.gap * axis.tile * axis.gap + i % axis.gap
                offset += (output // axis.up * axis.down if is_source else output) * box.pitches[n]
            offsets.append((offset + tile * box.pitches[0]) * box.tensor.item_bytes)
        return bank_cycles(
            offsets, (self.source_vector if is_source else self.vector) * box.tensor.item_bytes
        )

    def _source(self, name: str, file: str, constants: Mapping[str, int]) -> KernelSource:
        shared = {
            "THREADS": self.threads,
            "LANES": self.lanes,
            "SOURCE_VECTOR": self.source_vector,
            "VECTOR": self.vector,
            **{f"BOX_{axis}": count for axis, count in zip("NCDHW", self.counts, strict=True)},
        }
        files = ("boxes.cuh", "depthwise_planes.cuh", file)
        structs = (self.inputs.struct("SourceBox"), self.outputs.struct("OutputBox"))
        code = depthwise_code(files, self.stage, self.axes, {**shared, **constants}, WIDTH, structs)
        return KernelSource(
            code, name, (self.blocks, 1, 1), (self.threads, 1, 1), self.shared_bytes, waits=True
        )


class PlanesConvDivision(_PlanesDivision):
    """For the forward pass and the data gradient. A block takes one box."""

    def __init__(self, stage: Depthwise, knobs: Mapping[str, int]) -> None:
        super().__init__(stage, knobs)
        self.blocks = self.groups * self.boxes
        is_wide = self.vector * stage.problem.out.item_bytes >= _LEAST_DIRECT_BYTES
        self.stages_output = not (is_wide and self.vector == self.axes[WIDTH].tile)
        self.shared_bytes = self.inputs.size_bytes + self.stages_output * self.outputs.size_bytes

    @property
    def _filter_instructions(self) -> float:
        # The fewer threads share a filter, the more cache lines a warp's load touches.
        return self.taps * (2 + self.taps / self.lanes)

    def source(self) -> KernelSource:
        constants = {"STAGES_OUTPUT": int(self.stages_output), **filter_strides(self.stage.problem)}
        return self._source("depthwise_planes", "depthwise_planes_conv.cu", constants)


class PlanesWgradDivision(_PlanesDivision):
    """For the weight gradient. A block takes one part of the boxes of its channels."""

    def __init__(self, stage: Depthwise, knobs: Mapping[str, int]) -> None:
        super().__init__(stage, knobs)
        self.blocks, self.boxes_per_block = self.groups * stage.parts, ceil_div(self.boxes, stage.parts)
        staged_bytes, tap_bytes = self.inputs.size_bytes + self.outputs.size_bytes, 4 * (self.threads + WARP)
        self.joined = min(self.taps, max(staged_bytes, _LEAST_EXCHANGE_BYTES) // tap_bytes)
        most = max(1, min(WARP, self.lanes, self.threads // (self.channels * self.joined)))
        self.sharers = 1 << most.bit_length() - 1
        self.shared_bytes = max(staged_bytes, self.joined * tap_bytes)

    @property
    def _filter_instructions(self) -> float:
        return 6 * self.taps + 60 * ceil_div(self.taps, self.joined)

    def source(self) -> KernelSource:
        constants = {"PARTS": self.stage.parts, "JOINED": self.joined, "SHARERS": self.sharers}
        return self._source("depthwise_planes_wgrad", "depthwise_planes_wgrad.cu", constants)

"""How one config divides a contraction among programs, and what that needs of the device."""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from math import prod

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import ceil_div
from tuner.knob_spaces.platform import Device
from tuner.providers.triton.arrangement import WARP, Arrangement, Walk
from tuner.providers.triton.contraction import Digits, Dimension

TENSOR_CORE_ENGINE = 0
FLOAT32_ENGINE = 1  # multiplies and adds in IEEE float32, without tensor cores
FAST_ENGINE = 2  # leaves a whole FP8 sum in the tensor cores' short accumulator

SHORTEST_DOT = 16  # `tl.dot` takes no shorter sum
SHORTEST_8_BIT_DOT = 32
WARPGROUP_ROWS = 64  # what one wgmma or tcgen05 instruction takes at least

REGISTERS = 65536  # of one multiprocessor

_MOST_UNROLLED_LOADS = 100  # of one thread. More of them spill, and are slow to compile
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each program
_FEW_SUMS = 64  # of one thread
_TOLERATED_PADDING = 1.07


def power_of_two_above(value: int) -> int:
    """The least that is not below `value`."""
    return 1 << (value - 1).bit_length()


def programs_in_shared(shared_bytes: int, device: Device) -> int:
    """How many of them one multiprocessor's shared memory holds."""
    return device.shared_memory_bytes // (shared_bytes + _RESERVED_SHARED_BYTES)


def requantises(operands: str, result: str) -> bool:
    """Whether a product of these dtypes takes int8 to int8."""
    return DTYPES[operands].is_signed_byte and result == operands


def has_warpgroups(architecture: int) -> bool:
    """Whether the tensor cores can read shared memory themselves, as on Hopper and the large Blackwells."""
    return 90 <= architecture < 120


def sums_short(dtype: str, architecture: int) -> bool:
    """Whether the tensor cores keep only about 14 bits of a sum, as Ada's and Hopper's do for FP8."""
    return DTYPES[dtype].is_float8 and architecture in (89, 90)


class Tiling:
    """A program computes TILE_BATCH products of TILE_M by TILE_N, over one of SPLIT_K parts of the sum."""

    def __init__(
        self, arrangement: Arrangement, engine: int, knobs: Mapping[str, int], architecture: int
    ) -> None:
        self.arrangement, self.product, self.engine = arrangement, arrangement.product, engine
        dtype, self.architecture = self.product.accesses[0].dtype, architecture
        self.sum_dtype = DTYPES[dtype].sum_dtype
        self.requantises = requantises(dtype, self.product.accesses[-1].dtype)
        self.promotes = engine == TENSOR_CORE_ENGINE and sums_short(dtype, architecture)
        self.tile: dict[Dimension, int] = {
            "batch": knobs["TILE_BATCH"],
            "phase": 1,
            "m": knobs["TILE_M"],
            "n": knobs["TILE_N"],
            "k": knobs["TILE_K"],
        }
        self.warps, self.stages, self.parts = knobs["WARPS"], knobs["STAGES"], knobs["SPLIT_K"]
        self.swapped = bool(knobs["SWAP_AB"])
        # The tile as the tensor cores see it.
        self.rows, self.columns = (self.tile[each] for each in (("n", "m") if self.swapped else ("m", "n")))
        self.item_bytes = DTYPES[dtype].item_bytes
        self.lengths = {each: self.product.length(each) for each in self.tile}
        self.counts = {each: ceil_div(self.lengths[each], size) for each, size in self.tile.items()}
        self.tiles = prod(count for each, count in self.counts.items() if each != "k")
        self.programs = self.tiles * self.parts
        self.sums = self.tile["batch"] * self.rows * self.columns

        self.stepped, self.tiled = self._divided_sum()
        self.inner_steps = ceil_div(self.product.size(self.tiled), self.tile["k"])
        self.steps = self.product.size(self.stepped) * self.inner_steps  # in the phase with most taps

        # For a and b, the walk and the elements of one step.
        depth = self.tile["batch"] * self.tile["k"]
        self.operands = (arrangement.a, depth * self.tile["m"]), (arrangement.b, depth * self.tile["n"])

    def with_loop(self, warps: int, stages: int, parts: int) -> "Tiling":
        """The same tile, at a small share of the cost of making it anew."""
        other = copy(self)
        other.warps, other.stages, other.parts, other.programs = warps, stages, parts, self.tiles * parts
        vars(other).pop("has_constant_digits", None)
        return other

    def _divided_sum(self) -> tuple[Digits, Digits]:
        """The digits of k that the loop steps through, and the inner ones that a tile spans.

        A digit that is the same for a whole tile is cheap. More join the tile only to fill it, as the taps
        do where there are few channels.
        """
        product, digits = self.product, self.product.digits["k"]

        def steps(cut: int) -> int:
            return product.size(digits[:cut]) * ceil_div(product.size(digits[cut:]), self.tile["k"])

        first = len(product.tap_counts)
        width = max(
            walk.width if walk.along == "k" else 1 for walk in (self.arrangement.a, self.arrangement.b)
        )
        cuts = (cut for cut in range(first, len(digits)) if product.size(digits[cut:]) % width == 0)
        cut = max((each for each in cuts if steps(each) <= steps(first) * _TOLERATED_PADDING), default=first)
        return digits[:cut], digits[cut:]

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def workspace_bytes(self) -> int:
        """The float32 or int32 parts of a split sum."""
        return 4 * self.parts * prod(self.lengths.values()) // self.lengths["k"] if self.parts > 1 else 0

    @property
    def loads(self) -> float:
        """The vectors of one step."""
        return sum(count / walk.width for walk, count in self.operands)

    @property
    def is_short(self) -> bool:
        """Whether a program has a fixed number of steps, few enough to become straight code."""
        turns, rest = divmod(self.steps, self.parts)
        loads = sum(count / walk.width / (4 if walk.divides else 1) for walk, count in self.operands)
        fits = turns == 1 or turns * loads <= _MOST_UNROLLED_LOADS * self.threads
        return fits and not rest and not self.product.tap_counts

    @cached_property
    def has_constant_digits(self) -> bool:
        """Whether the steps are written out, so that each element's tap and channel are constants.

        That needs the whole sum in one program, and all threads at the same place in it.
        """
        dividing = [walk.along for walk, _ in self.operands if walk.divides and walk.along != "k"]
        is_shared = any(self.tile[along] >= self.threads for along in dividing)
        return is_shared and self.parts == 1 and self.is_short

    def is_pipelined(self, walk: Walk) -> bool:
        has_loop = self.steps > self.parts and not self.has_constant_digits
        return has_loop and self.stages > 1 and self.tile["k"] >= SHORTEST_DOT and walk.is_asynchronous

    def uses_warpgroups(self, architecture: int) -> bool:
        fits = self.rows >= WARPGROUP_ROWS and self.warps >= 4 and self.tile["batch"] == 1
        return fits and self.engine != FLOAT32_ENGINE and has_warpgroups(architecture)

    @property
    def has_spare_registers(self) -> bool:
        """While the sum is made. Without warpgroups the factors pass through registers too."""
        return self.uses_warpgroups(self.architecture) or self.sums <= _FEW_SUMS * self.threads

    def shared_bytes(self, architecture: int) -> int:
        """The operands' buffers. The compiler may add to them, and has the last word."""
        buffers = self.stages - (not self.uses_warpgroups(architecture))
        elements = sum(count * (buffers if self.is_pipelined(walk) else 1) for walk, count in self.operands)
        return elements * self.item_bytes

    @property
    def registers(self) -> int:
        """Of one thread, roughly: its sums, and the addresses and values of its loads or its stores."""
        loads = sum(
            count / walk.width * (1.5 if self.is_pipelined(walk) else 2 + walk.width * self.item_bytes / 4)
            for walk, count in self.operands
        )
        products = self.sums * (self.tile["k"] if self.tile["k"] < SHORTEST_DOT else 1)
        products *= 1 + self.promotes
        stores = self.sums / self.arrangement.out.width
        return 32 + int((products + max(loads, stores)) / self.threads)

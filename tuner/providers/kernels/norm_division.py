"""The ways to divide a norm among blocks and threads: what each costs, and its code."""

from collections.abc import Iterator
from itertools import product
from math import gcd, hypot, lcm

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.norm import Norm
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.floor import peak_bandwidth
from tuner.knob_spaces.platform import Device
from tuner.program import NULL, WORKSPACE, Argument
from tuner.providers.kernels.compiler import KernelSource, read_code
from tuner.providers.kernels.indexing import VECTOR_BYTES
from tuner.providers.kernels.prelude import epilogue_expression, float_literal

TWO_PASSES, ONE_BLOCK = 0, 1  # the engines: many blocks share a group, or each is within one block

# The kernels' arguments, before the partial sums.
_PARAMETERS = {
    "norm_fprop": ("x", "weight", "bias", "residual", "y", "mean", "rstd", "variance"),
    "norm_bprop": (
        *("x", "dy", "mean", "rstd", "weight", "bias", "residual"),
        *("dx", "dweight", "dbias", "dresidual"),
    ),
}
_THREADS = (128, 256, 512)
_UNROLLS = (2, 4, 8)
_BLOCKS_PER_MULTIPROCESSOR = (1, 2, 4, 8)
_MOST_SLAB = 256  # channels, which keeps the static shared memory within 48 KiB
_MOST_LOADED_WORDS = 48  # by one thread at once; more would not leave it within 128 registers
_PARTIAL_BYTES = 8
_RESIDENT_THREADS = 1024  # that every architecture has room for

# The cost model's guesses. They only order the configs, of which a search times several.
_LATENCY_US, _LAUNCH_US, _BARRIERS_US = 0.6, 1.2, 0.5
_MULTIPROCESSOR_BYTES_PER_US = 60e3
_L2_SPEED_UP = 1.7
_INSTRUCTIONS_PER_US = 128 * 1500  # of one multiprocessor, counted by thread
_REGISTERS, _SECTOR_BYTES, _LINE_BYTES = 65536, 32, 128


class Division:
    """A packed norm as one config divides it. norm.cuh explains the words."""

    def __init__(self, problem: Norm, device: Device, config: EngineConfig) -> None:
        self.problem, self.device, knobs = problem, device, dict(config.knobs)
        self.one_block, self.backward = config.engine == ONE_BLOCK, problem.op == "norm_bprop"
        self.channels, self.vector = problem.x.shape[1], _vector(problem)
        self.width = self.vector if problem.is_channels_last else 1
        self.slab, self.unroll = knobs["CHANNELS"], knobs["UNROLL"]
        self.rows = problem.x.elements // (problem.samples * self.channels) * self.width // self.vector
        self.lanes = self.slab // self.width
        self.slots = max(min(knobs["THREADS"] // self.lanes, ceil_div(self.rows, self.unroll)), 1)
        if not problem.is_channels_last and self.slots > 32:  # so that a warp's access is not split
            self.slots = min(ceil_div(self.slots, 32), knobs["THREADS"] // self.lanes // 32) * 32
        self.threads, self.slabs = self.lanes * self.slots, ceil_div(self.channels, self.slab)
        chunks = ceil_div(self.rows, self.slots * self.unroll)
        wanted = knobs.get("BLOCKS", 0) * device.multiprocessors // (self.slabs * problem.samples)
        self.turns = ceil_div(chunks, max(wanted, 1))
        self.parts = ceil_div(chunks, self.turns)
        self.blocks = self.slabs * problem.samples * self.parts
        self.group_channels = self.channels // problem.groups
        self.unit = 1 if self.backward else gcd(self.slab, self.group_channels)
        has_parameters = bool(problem.weight or problem.bias)
        self.reports_later = self.backward and self.one_block and has_parameters and problem.samples > 1
        self.read_bytes = sum(t.item_bytes for t in (problem.x, problem.dy, problem.residual) if t)
        self.loaded_words = self.unroll * ceil_div(self.vector * self.read_bytes, 4)

    @property
    def fits(self) -> bool:
        holds_groups = self.slab % self.group_channels == 0
        return self.loaded_words <= _MOST_LOADED_WORDS and (holds_groups or not self.one_block)

    @property
    def shape(self) -> tuple[int, ...]:
        """Equal for configs that give the same code."""
        return self.one_block, self.slab, self.slots, self.unroll, self.parts

    @property
    def workspace_bytes(self) -> int:
        if self.one_block and not self.reports_later:
            return 0
        return self.problem.samples * self.parts * self.channels // self.unit * _PARTIAL_BYTES

    @property
    def resident(self) -> int:
        """The blocks that a multiprocessor should hold at once. Its registers come in four quarters."""
        registers = 32 + self.loaded_words + (8 + 7 * self.width if self.backward else 4 * self.width)
        threads = ceil_div(self.threads, 128) * 128
        most = min(_REGISTERS // registers, _RESIDENT_THREADS) // threads
        return max(min(most, ceil_div(self.blocks, self.device.multiprocessors)), 1)

    @property
    def time_us(self) -> float:
        """A rough time, from the traffic, the busiest multiprocessor and how long its threads wait."""
        problem, device = self.problem, self.device
        warp_threads = ceil_div(self.threads, 32) * 32
        blocks = ceil_div(self.blocks, device.multiprocessors)
        waves = ceil_div(blocks, self.resident)

        run = self.slab if problem.is_channels_last else min(self.slots * self.vector, problem.pixels)
        is_whole = problem.is_channels_last and self.slabs == 1
        run_bytes = _LINE_BYTES if is_whole else run * problem.x.item_bytes
        waste = max(_SECTOR_BYTES / run_bytes, 1) * (1 + 0.1 * max(_LINE_BYTES / max(run_bytes, 32) - 1, 0))
        first_bytes = self.read_bytes if self.backward else problem.x.item_bytes
        element_bytes = (first_bytes + self.read_bytes + problem.out.item_bytes) * waste
        fits_l2 = problem.traffic_bytes < device.l2_bytes / 2
        # A block that reads its own data again soon finds it in a cache.
        held_bytes = problem.x.elements * self.read_bytes / waves
        is_reread = self.one_block and (self.turns == 1 or held_bytes < device.l2_bytes / 2)
        moved_bytes = problem.x.elements * (element_bytes - is_reread * first_bytes * waste)
        memory_us = moved_bytes / (peak_bandwidth(device) * 1e-6 * (_L2_SPEED_UP if fits_l2 else 1))

        elements = blocks * self.turns * self.unroll * warp_threads * self.vector
        instructions = 12 + 8 * self.backward + 16 / self.vector + 8 / self.unroll
        busy_us = elements * max(
            element_bytes / _MULTIPROCESSOR_BYTES_PER_US, instructions / _INSTRUCTIONS_PER_US
        )
        waiting_us = waves * (2 * self.turns - self.one_block) * _LATENCY_US
        partials = 0 if self.one_block else self.parts * max(self.slab, self.group_channels) // self.unit
        merging_us = blocks * partials * _PARTIAL_BYTES / _MULTIPROCESSOR_BYTES_PER_US
        merging_us += waves * (_BARRIERS_US + ceil_div(partials, 4 * self.threads) * _LATENCY_US / 2)
        return hypot(max(memory_us, busy_us), waiting_us) + merging_us + len(self._grids) * _LAUNCH_US

    @property
    def _grids(self) -> dict[str, int]:
        if not self.one_block:
            return {"norm_sums": self.blocks, "norm_apply": self.blocks}
        return {"norm_apply": self.blocks} | ({"norm_parameters": self.slabs} if self.reports_later else {})

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """Of each of its kernels."""
        places = {name: place for place, name in enumerate(self.problem.named_tensors)}
        bases = (places.get(name, NULL) for name in _PARAMETERS[self.problem.op])
        return (*map(Argument, bases), Argument(WORKSPACE))

    def sources(self) -> list[KernelSource]:
        """In the order of their launches. They share one text, which is compiled once."""
        code = "\n".join(
            [
                read_code("common.cuh", "activations.cuh"),
                *self._prelude(),
                read_code("norm.cuh", f"{self.problem.op}.cu"),
            ]
        )
        block = (self.threads, 1, 1)
        return [KernelSource(code, name, (n, 1, 1), block, waits=True) for name, n in self._grids.items()]

    def _prelude(self) -> Iterator[str]:
        problem, step = self.problem, self.problem.activation
        for field in ("x", "out", "dy", "residual", "weight", "bias"):
            yield f"typedef {(getattr(problem, field) or problem.x).dtype} {field.capitalize()};"
        # Rows past the end are counted too, and may be as many again.
        yield f"typedef {'u64' if problem.x.elements >= 2**30 else 'u32'} Index;"
        is_exact = step and step.kind == "relu" and problem.dy and problem.residual
        reads_dz = is_exact and problem.dy.dtype == problem.residual.dtype  # type: ignore[union-attr]
        for name, value in {
            "CHANNELS_LAST": problem.is_channels_last,
            "SAMPLES": problem.samples,
            "CHANNELS": self.channels,
            "GROUPS": problem.groups,
            "VECTOR": self.vector,
            "LANES": self.lanes,
            "SLOTS": self.slots,
            "UNROLL": self.unroll,
            "PARTS": self.parts,
            "UNIT": self.unit,
            "RESIDENT": self.resident,
            "STATISTICS": problem.statistics,
            "HAS_WEIGHT": bool(problem.weight),
            "HAS_BIAS": bool(problem.bias),
            "HAS_RESIDUAL": bool(problem.residual),
            "READS_DZ": bool(reads_dz) and not self.one_block,
        }.items():
            yield f"constexpr int {name} = {int(value)};"
        yield f"constexpr Index ROWS = {self.rows}, PIXELS = {problem.pixels};"
        yield f"constexpr i64 GROUP_ELEMENTS = {problem.group_elements};"
        yield f"constexpr float EPS = {problem.eps!r};"
        yield f"#define ONE_BLOCK {int(self.one_block)}\n#define REPORTS_LATER {int(self.reports_later)}"
        yield f"DEVICE float activate(float x) {{ return {epilogue_expression([step] if step else [], 0)}; }}"
        numbers = "".join(f", {float_literal(number)}" for number in (step.numbers if step else ()))
        yield f"#define BACK(dy, z) {f'back_{step.kind}(dy, z{numbers})' if step else 'dy'}"


def configs(problem: Norm) -> Iterator[EngineConfig]:
    """Every combination of the knobs' values, whether it fits or not."""
    channels, width = problem.x.shape[1], _vector(problem) if problem.is_channels_last else 1
    whole = lcm(width, channels // problem.groups)
    # Doublings of one access, and of the fewest channels that hold whole groups.
    slabs = {min(least << power, channels) for least in (width, whole) for power in range(9)}
    for slab, threads, unroll in product(sorted(slabs), _THREADS, _UNROLLS):
        if slab <= min(_MOST_SLAB, threads * width):
            knobs = {"CHANNELS": slab, "THREADS": threads, "UNROLL": unroll}
            yield EngineConfig.of(ONE_BLOCK, knobs)
            for blocks in _BLOCKS_PER_MULTIPROCESSOR:
                yield EngineConfig.of(TWO_PASSES, knobs | {"BLOCKS": blocks})


def _vector(problem: Norm) -> int:
    """How many elements one aligned access can move, in each of the large tensors."""
    widest = max(t.item_bytes for t in (problem.x, problem.out, problem.dy, problem.residual) if t)
    return gcd(VECTOR_BYTES // widest, problem.x.shape[1] if problem.is_channels_last else problem.pixels)

"""The knob space of a Triton stage, and the few configs that are worth their compile time."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product as combinations
from math import prod

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.problem import Problem
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.knob_spaces.deny import FAST_ACCUMULATION
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.shortlists import GUESSES, knob_of, varied_guesses
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.triton.arrangement import WARP, arranged
from tuner.providers.triton.contraction import Dimension
from tuner.providers.triton.costs import estimated_cycles
from tuner.providers.triton.tiling import (
    FAST_ENGINE,
    FLOAT32_ENGINE,
    SHORTEST_8_BIT_DOT,
    TENSOR_CORE_ENGINE,
    WARPGROUP_ROWS,
    Tiling,
    has_warpgroups,
    power_of_two_above,
    requantises,
    sums_short,
)

_NOTES = {
    TENSOR_CORE_ENGINE: ("TENSOR_CORE",),
    FLOAT32_ENGINE: (),
    FAST_ENGINE: ("TENSOR_CORE", FAST_ACCUMULATION),
}
_OLDEST_ARCHITECTURE = 80  # that Triton supports
_LIKENESS_HANDICAPS = (
    (("TILE_BATCH", "TILE_M", "TILE_N"), 1.12),
    (("TILE_BATCH", "TILE_M", "TILE_N", "TILE_K", "SPLIT_K"), 1.1),
    (("SPLIT_K",), 1.02),
)
# An int8 sum often fits in one step with many tiles, which would leave no guess that copies ahead.
_SAME_LOOP_HANDICAP = (("TILE_K", "STAGES"), 1.04)

_TILES = (16, 32, 64, 128, 256)
_8_BIT_DEPTHS = (SHORTEST_8_BIT_DOT, 64, 128, 256, 512)
_LONGEST_SHORT_SUM = 128  # of FP8 products. Each step's sum joins the float32 one
_SPLITS = (*range(1, 11), 12, 14, 16, 18, 21, 26, 32, 36, 44, 52, 64, 88, 128, 176, 256, 384, 512)
_TINY = 8  # products with no size above this would leave the tensor cores' tiles mostly empty
_SMALL = 32  # products with no more rows or columns than this may share a program
_MOST_REGISTERS = 240
_MOST_FLOAT32_PRODUCTS = 1024  # of one thread in one step. They are straight code, which is slow to compile
_MOST_WORKSPACE_BYTES = 64 << 20
_MOST_INDEX = 2**31 - 2**16  # indices are 32 bits wide, and run past the end by less than a tile


@lru_cache(maxsize=64)
def triton_space(problem: Problem, device: Device) -> KnobSpace:
    engines = []
    guesses: list[EngineConfig] = []
    for engine, values in _knob_values(problem, device).items():
        knobs = tuple(knob_of(name, each) for name, each in values.items())
        if own := _guesses(problem, device, engine):
            engines.append(Engine(engine, knobs, _NOTES[engine]))
            guesses += own
    count = 1 + (FAST_ENGINE if sums_short(problem.dtype, device.architecture) else FLOAT32_ENGINE)
    return KnobSpace(count, tuple(engines), tuple(guesses))


def tiling_for(problem: Problem, device: Device, config: EngineConfig) -> Tiling | str:
    """Or why the config is not worth compiling. A knob that is left out is as in the engine's first guess."""
    values = _knob_values(problem, device).get(config.engine)
    if values is None:
        return f"Triton engine {config.engine} does not apply to this problem on this device"
    for name, value in config.knobs:
        if value not in values.get(name, ()):
            return f"{name}={value} is not among the knobs of Triton engine {config.engine}"
    knobs = dict(config.knobs)
    if len(knobs) < len(values):
        listed = triton_space(problem, device).listed(config.engine)
        if not listed:
            return f"no config of Triton engine {config.engine} fits this device"
        knobs = dict(listed[0].knobs) | knobs
    tiling = Tiling(arranged(problem), config.engine, knobs, device.architecture)
    return _misfit(tiling, device) or tiling


def _misfit(tiling: Tiling, device: Device) -> str | None:
    if (shared_bytes := tiling.shared_bytes(device.architecture)) > device.shared_memory_bytes:
        return f"it needs {shared_bytes} bytes of shared memory, and a block has {device.shared_memory_bytes}"
    if tiling.registers > _MOST_REGISTERS:
        return "its tile does not fit in the registers of so few warps"
    products = tiling.sums * tiling.tile["k"]
    if tiling.engine == FLOAT32_ENGINE and products > _MOST_FLOAT32_PRODUCTS * tiling.threads:
        return "its tile is too large for so few warps without tensor cores"
    if tiling.warps > 1 and max(tiling.sums / 4, tiling.loads / 2) < tiling.threads:
        return "its tile is too small for so many warps"
    if tiling.parts > tiling.steps:
        return f"a sum of {tiling.steps} steps cannot be split into {tiling.parts} parts"
    if tiling.workspace_bytes > _MOST_WORKSPACE_BYTES:
        return "its result is too large to gain from a split sum"
    if max(tiling.programs, tiling.steps * tiling.parts) > _MOST_INDEX:
        return "it needs more programs or steps than 32 bits can count"
    return None


@lru_cache(maxsize=64)
def _knob_values(problem: Problem, device: Device) -> dict[int, dict[str, tuple[int, ...]]]:
    """For each engine that applies."""
    arrangement = arranged(problem)
    product = arrangement.product
    lengths = {dimension: product.length(dimension) for dimension in product.digits}
    reaches = (
        abs(end) for each in product.accesses for form, _ in each.bounds for end in product.reach(form)
    )
    # Triton converts FP8 only where the hardware does.
    rows = [DTYPES[tensor.dtype] for tensor in problem.tensors]
    oldest = max([_OLDEST_ARCHITECTURE, *(row.tensor_cores_since for row in rows if row.is_float8)])
    if device.architecture < oldest or max(*lengths.values(), *reaches) > _MOST_INDEX:
        return {}

    def tiles(dimension: Dimension, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size for size in sizes if size <= max(sizes[0], power_of_two_above(lengths[dimension])))

    shares = max(lengths["m"], lengths["n"]) <= _SMALL
    depths = _8_BIT_DEPTHS if DTYPES[problem.dtype].is_8_bit else _TILES
    steps = ceil_div(lengths["k"], depths[0])
    is_pipelined = arrangement.a.is_asynchronous or arrangement.b.is_asynchronous
    common = {
        "TILE_BATCH": tiles("batch", (1, 2, 4, 8)) if shares else (1,),
        "TILE_M": tiles("m", _TILES),
        "TILE_N": tiles("n", _TILES),
        "TILE_K": tiles("k", depths),
        "WARPS": (1, 2, 4, 8),
        "STAGES": (1, 2, 3, 4, 5, 6) if steps > 1 and is_pipelined else (1,),
        "SPLIT_K": tuple(parts for parts in _SPLITS if parts <= steps),
        "SWAP_AB": (0, 1),
    }
    if max(lengths["m"], lengths["n"], lengths["k"]) <= _TINY:
        whole = {f"TILE_{each.upper()}": (power_of_two_above(lengths[each]),) for each in ("m", "n", "k")}
        batches = tiles("batch", (1, 4, 8, 16, 32, 64, 128))
        return {FLOAT32_ENGINE: common | whole | {"TILE_BATCH": batches, "SWAP_AB": (0,)}}
    engines = {TENSOR_CORE_ENGINE: common}
    if DTYPES[problem.dtype].needs_tf32:
        engines[FLOAT32_ENGINE] = common | {"TILE_BATCH": (1,), "TILE_K": tiles("k", _TILES[:2])}
    if sums_short(problem.dtype, device.architecture):
        engines[FAST_ENGINE] = common
        short = tuple(depth for depth in common["TILE_K"] if depth <= _LONGEST_SHORT_SUM)
        engines[TENSOR_CORE_ENGINE] = common | {"TILE_K": short}
    return engines


def _guesses(problem: Problem, device: Device, engine: int) -> tuple[EngineConfig, ...]:
    traffic_bytes, cycles = problem.traffic_bytes, {}
    for knobs, tiling in _plausible(problem, device, engine):
        if not _misfit(tiling, device):
            cycles[EngineConfig.of(engine, knobs)] = estimated_cycles(problem, traffic_bytes, tiling, device)
    cheapest = dict(sorted(cycles.items(), key=lambda item: item[1])[: 16 * GUESSES])
    guesses = varied_guesses(cheapest, partial(_handicap, requantises(problem.dtype, problem.out.dtype)))
    if guesses and (plain := _through_l1(problem, device, guesses[0])):
        return tuple(dict.fromkeys((*guesses[:2], plain, *guesses[2:])))[:GUESSES]
    return guesses


def _through_l1(problem: Problem, device: Device, config: EngineConfig) -> EngineConfig | None:
    """The same tile with plain loads, for a requantised layer whose windows overlap.

    Whole vectors that are copied ahead bypass L1, so each tap reads the image from L2 again, which can take
    longer than its int8 products. The cost model knows nothing of L1, and only a trial can tell.
    """
    if not problem.conv or problem.w.shape[-1] <= problem.conv.stride[-1]:
        return None
    knobs = dict(config.knobs) | {"STAGES": 1}
    tiling = Tiling(arranged(problem), config.engine, knobs, device.architecture)
    is_worth_it = tiling.requantises and tiling.arrangement.a.width == ALIGNMENT_BYTES
    return EngineConfig.of(config.engine, knobs) if is_worth_it and not _misfit(tiling, device) else None


def _handicap(to_int8: bool, same: set[str], differing: int) -> float:
    handicaps = _LIKENESS_HANDICAPS + (_SAME_LOOP_HANDICAP,) * to_int8
    return prod(handicap for names, handicap in handicaps if same.issuperset(names))


def _plausible(problem: Problem, device: Device, engine: int) -> Iterator[tuple[dict[str, int], Tiling]]:
    """Every tile, with the warps that suit it, and the splits that fill the device once or a few times."""
    values, arrangement = _knob_values(problem, device)[engine], arranged(problem)
    names = ("TILE_BATCH", "TILE_M", "TILE_N", "TILE_K")
    for sizes in combinations(*(values[name] for name in names)):
        batch, m, n, _ = sizes
        if engine != FLOAT32_ENGINE:
            # An instruction has 64 rows and up to 256 columns, so the longer side is best as the columns.
            swaps = n > m if min(m, n) < WARPGROUP_ROWS else m > n and has_warpgroups(device.architecture)
            warps = batch if batch > 1 else 8 if m * n >= 128 * 128 else 4 if m * n >= 32 * 32 else 2
            warps = 1 if batch * m * n == 16 * 16 else warps
        else:
            swaps, warps = False, min(8, max(1, batch * m * n // (8 * WARP)))
        knobs = dict(zip(names, sizes, strict=True))
        knobs |= {"WARPS": warps, "STAGES": 1, "SPLIT_K": 1, "SWAP_AB": int(swaps)}
        whole = Tiling(arrangement, engine, knobs, device.architecture)
        # A small tile that is deep needs more warps to load it than to multiply it.
        knobs["WARPS"] = max(warps, min(4, power_of_two_above(ceil_div(int(whole.loads), 8 * WARP))))
        wanted = (min(whole.steps, waves * device.multiprocessors // whole.tiles) for waves in (0.5, 1, 2, 4))
        for parts in sorted(
            {1, *(max(p for p in values["SPLIT_K"] if p <= max(1, most)) for most in wanted)}
        ):
            steps = ceil_div(whole.steps, parts)
            deepest = min(steps + 1, values["STAGES"][-1]) if steps > 1 else 1
            for stages in sorted({min(deepest, stages) for stages in (3, 4, 6)}):
                tiling = whole.with_loop(knobs["WARPS"], stages, parts)
                yield knobs | {"SPLIT_K": parts, "STAGES": stages}, tiling

"""A rough time for a tiling. It only orders the configs that are compiled first."""

from math import hypot, prod

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.problem import Problem
from tuner.knob_spaces.floor import peak_bandwidth, peak_flops
from tuner.knob_spaces.platform import Device
from tuner.providers.triton.arrangement import DIVIDING_CYCLES, Walk
from tuner.providers.triton.contraction import Dimension
from tuner.providers.triton.tiling import (
    FLOAT32_ENGINE,
    REGISTERS,
    WARPGROUP_ROWS,
    Tiling,
    has_warpgroups,
    programs_in_shared,
)

# In cycles.
_L2_LATENCY = 600
_MEMORY_LATENCY = 1200  # while memory is busy
_STEP_LATENCY = 120  # a barrier, and the wait for the tensor cores
_STEP_ISSUE = 8  # of each warp
_PROGRAM_LATENCY = 600  # its start, its indices and its stores
_PROGRAM_DISPATCH = 80
_PROGRAM_ISSUE = 25  # of each warp
_CYCLES_PER_SUM = 0.02  # to round it, or for one step of the epilogue
_CYCLES_PER_PROMOTION = 1 / 128  # of one short sum, while the tensor cores wait
_SECOND_KERNEL = 2400

_REQUEST_BYTES = 24  # what starting a piece of memory costs, as if it were so much longer

# Of one multiprocessor.
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 22  # while all of them read
_THREADS = 2048
_BLOCKS = 32

_EXPOSED_EPILOGUE = 0.5  # the share of a lone program's epilogue that adds to the other limits
_WITHOUT_WARPGROUPS = 0.6  # the share of the peak that the older instructions reach where there are newer


def estimated_cycles(problem: Problem, traffic_bytes: int, tiling: Tiling, device: Device) -> float:
    """What the busiest multiprocessor must do, how long its programs wait, and what memory must deliver."""
    product, hertz = tiling.product, device.clock_khz * 1e3
    taps = prod(
        sum(each.values) / len(each.values) / max(each.values) for each in product.tap_counts.values()
    )
    steps = ceil_div(tiling.steps, tiling.parts) * taps

    def filled(dimension: Dimension) -> float:
        return tiling.lengths[dimension] / (tiling.counts[dimension] * tiling.tile[dimension])

    def scattering(walk: Walk) -> float:
        """Memory serves a few long pieces faster than many short ones."""
        piece_bytes = tiling.tile[walk.along] * tiling.item_bytes
        return 1 + _REQUEST_BYTES / piece_bytes if piece_bytes < walk.contiguous_bytes else 1

    (a, a_elements), (b, b_elements) = tiling.operands
    terms = tiling.lengths["k"] / (tiling.steps * tiling.tile["k"])
    loaded = (a_elements * filled("m") * scattering(a) + b_elements * filled("n") * scattering(b)) * terms
    load = a_elements * _load_cycles(a, tiling) + b_elements * _load_cycles(b, tiling)
    multiply = _multiply_cycles(problem, tiling, device)
    if tiling.promotes:
        multiply += tiling.sums * _CYCLES_PER_PROMOTION
    work = hypot(load, multiply) + _STEP_ISSUE * tiling.warps
    out = tiling.arrangement.out
    store = tiling.sums * (out.cycles + _CYCLES_PER_SUM * (1 + len(problem.epilogue)))

    programs = ceil_div(tiling.programs, device.multiprocessors)
    busy = programs * (steps * work + store + _PROGRAM_DISPATCH + _PROGRAM_ISSUE * tiling.warps)

    latency = _L2_LATENCY if traffic_bytes < device.l2_bytes / 2 else _MEMORY_LATENCY
    ahead = tiling.stages - 1 if tiling.is_pipelined(a) and tiling.is_pipelined(b) else 0
    # A few warps cannot keep all of a multiprocessor's units busy.
    working = steps * (_STEP_LATENCY + work * max(1, 4 / tiling.warps) ** 0.5)
    loop = (
        latency + hypot(working, max(0, steps / ahead - 1) * latency) if ahead else working + steps * latency
    )
    resident = _resident_programs(tiling, device)
    waiting = max(1, programs / resident) * (_PROGRAM_LATENCY + loop + store)

    stored_bytes = (tiling.workspace_bytes or problem.out.size_bytes) * scattering(out)
    through_l2 = tiling.programs * steps * loaded * tiling.item_bytes + stored_bytes
    l2_rate = _L2_BYTES_PER_CYCLE * device.multiprocessors
    from_memory = traffic_bytes * hertz / peak_bandwidth(device)
    # The limits overlap, but never wholly.
    cycles = sum(limit**3 for limit in (busy, waiting, through_l2 / l2_rate, from_memory)) ** (1 / 3)
    if tiling.requantises:  # its epilogue is long beside its loads, and only other programs load meanwhile
        cycles += (programs - 1) * store * _EXPOSED_EPILOGUE / resident
    return cycles + (_SECOND_KERNEL + tiling.workspace_bytes / l2_rate if tiling.parts > 1 else 0)


def _load_cycles(walk: Walk, tiling: Tiling) -> float:
    """Of one element."""
    divides = walk.divides and walk.along != "k" and not tiling.has_constant_digits
    return walk.cycles + DIVIDING_CYCLES * divides


def _multiply_cycles(problem: Problem, tiling: Tiling, device: Device) -> float:
    """Of one step: the arithmetic, or feeding it from shared memory."""
    on_tensor_cores = tiling.engine != FLOAT32_ENGINE
    flops = peak_flops(device, problem.dtype if on_tensor_cores else "float32", on_tensor_cores)
    rate = flops / (device.multiprocessors * device.clock_khz * 1e3)
    if tiling.uses_warpgroups(device.architecture):
        read = tiling.rows // WARPGROUP_ROWS * (WARPGROUP_ROWS + tiling.columns)
    else:
        rate *= _WITHOUT_WARPGROUPS if has_warpgroups(device.architecture) or not on_tensor_cores else 1
        sharers = tiling.warps if on_tensor_cores else tiling.threads / 4
        read = 2 * (tiling.sums * sharers) ** 0.5
    feeding = read * tiling.tile["k"] * tiling.item_bytes / _SHARED_BYTES_PER_CYCLE
    return max(2 * tiling.sums * tiling.tile["k"] / rate, feeding)


def _live_registers(tiling: Tiling) -> int:
    """An int8 result is small, so its kernel needs most registers for the sums as they pass the epilogue."""
    if not tiling.requantises:
        return tiling.registers
    in_epilogue = 32 + 3 * tiling.sums // (2 * tiling.threads)
    # The loads of a single step have left their registers before there is any sum.
    is_one_step = tiling.steps == tiling.parts and all(walk.is_asynchronous for walk, _ in tiling.operands)
    return in_epilogue if is_one_step else max(in_epilogue, tiling.registers)


def _resident_programs(tiling: Tiling, device: Device) -> int:
    by_shared = programs_in_shared(tiling.shared_bytes(device.architecture), device)
    by_registers = REGISTERS // (_live_registers(tiling) * tiling.threads)
    return max(1, min(by_shared, by_registers, _THREADS // tiling.threads, _BLOCKS))

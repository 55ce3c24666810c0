"""A rough time for a halo kernel, to rank its configs by. Its figures are estimates for Hopper, in cycles."""

from typing import NamedTuple

from tuner.graphs.formulations.sketch import ceil_div
from tuner.knob_spaces.platform import Device

WARP = 32
MOST_WARPS = 16
MATRIX_LOAD_CYCLES = 4
MEMORY_WAIT_CYCLES = 1300
L2_BYTES_PER_CYCLE = 28  # for one multiprocessor

_MMA_CYCLES = 6.2  # on one of the four schedulers
_SCHEDULERS = 4
_SCHEDULER_REGISTERS = 512  # for each lane
_MOST_REGISTERS = 248
_MOST_RESIDENT = 6
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


class Work(NamedTuple):
    """What one block does, for one tile or to get started."""

    mmas: float = 0
    load_cycles: float = 0  # of the unit that serves both shared memory and L1
    instructions: float = 0
    traffic_bytes: float = 0
    waits: float = 0  # for memory, with nothing to do meanwhile

    def times(self, count: float) -> "Work":
        mmas, loads, instructions, traffic, waits = self
        return Work(count * mmas, count * loads, count * instructions, count * traffic, count * waits)

    def demands(self, schedulers: float) -> tuple[float, ...]:
        computing = (self.mmas * _MMA_CYCLES + self.instructions / 2) / schedulers
        issuing = (self.instructions + 2 * self.mmas) / schedulers
        return computing, issuing, self.load_cycles, self.traffic_bytes / L2_BYTES_PER_CYCLE


def total(*works: Work) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


def resident_blocks(device: Device, warps: int, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor holds, which may be none."""
    if registers > _MOST_REGISTERS:
        return 0
    scheduler_warps = min(12, _SCHEDULER_REGISTERS // (ceil_div(registers, 8) * 8))
    room_bytes, block_bytes = (
        each + _RESERVED_SHARED_BYTES for each in (device.shared_memory_bytes, shared_bytes)
    )
    return min(
        _MOST_RESIDENT,
        _SCHEDULERS * scheduler_warps // warps,
        room_bytes // (ceil_div(block_bytes, 128) * 128),
    )


def kernel_cycles(
    device: Device, blocks: int, resident: int, warps: int, tiles: float, tile: Work, setup: Work
) -> float:
    """For `blocks` that each take `tiles` tiles on average."""
    own_blocks = ceil_div(blocks, device.multiprocessors)
    own_tiles = ceil_div(round(blocks * tiles), device.multiprocessors) if tiles > 1 else own_blocks
    together = min(resident, own_blocks) * warps
    schedulers = together / ceil_div(together, _SCHEDULERS)
    each = zip(tile.demands(schedulers), setup.demands(schedulers), strict=True)
    busy = _overlapped(*(own_tiles * per_tile + own_blocks * once for per_tile, once in each))

    def alone(work: Work) -> float:
        # A scheduler with a single warp stands idle between dependent instructions.
        demands = work.demands(min(warps / 1.5, _SCHEDULERS))
        return (
            work.waits * MEMORY_WAIT_CYCLES
            + _overlapped(*demands[:3])
            + demands[3] * 0.7 * min(1, work.waits)
        )

    longest = alone(setup) + ceil_div(round(blocks * tiles), blocks) * alone(tile)
    return _overlapped(busy, longest * ceil_div(own_blocks, resident))


def _overlapped(*cycles: float) -> float:
    """More than the longest, as the others never hide behind it entirely."""
    return float(sum([each**3 for each in cycles]) ** (1 / 3))

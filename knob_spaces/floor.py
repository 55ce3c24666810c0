"""The hardware's floor: the least time that arithmetic, memory traffic and a launch allow."""

from math import prod

from graphs.problem import Problem
from graphs.stages import Contraction, Gather, Stage
from knob_spaces.platform import Device

LAUNCH_US = 2.0

# Dense 16-bit tensor-core FLOPs of one multiprocessor in one cycle, by the vendor's data sheets.
_TENSOR_FLOPS = {70: 1024, 75: 1024, 80: 2048, 86: 1024, 89: 1024, 90: 4096, 100: 8192, 120: 1024}
_FLOAT32_FLOPS = 256

# The shares of the data sheet that a large matmul and a large copy reach: 798 TFLOP/s and 3 TB/s on an H100.
_SUSTAINED_FLOPS = 0.746
_SUSTAINED_BANDWIDTH = 0.9

_L2_SPEED_UP = 1.5
_DEPENDENT_LAUNCH_US = 1.0


def peak_flops(device: Device, dtype: str, allow_tf32: bool = False) -> float:
    """FLOPs a second."""
    cycles = device.multiprocessors * device.clock_khz * 1e3
    if dtype == "float32" and not allow_tf32:
        return cycles * _FLOAT32_FLOPS
    known = max((each for each in _TENSOR_FLOPS if each <= device.architecture), default=70)
    return cycles * _TENSOR_FLOPS[known] * _SUSTAINED_FLOPS / (2 if dtype == "float32" else 1)


def peak_bandwidth(device: Device) -> float:
    """Bytes a second."""
    return device.memory_clock_khz * 2e3 * device.memory_bus_bits / 8 * _SUSTAINED_BANDWIDTH


def floor_us(problem: Problem, device: Device, allow_tf32: bool = False) -> float:
    """A problem whose tensors stay in L2 between runs can come in under this."""
    arithmetic_s = problem.flops / peak_flops(device, problem.dtype, allow_tf32)
    return max(arithmetic_s * 1e6, problem.traffic_bytes / peak_bandwidth(device) * 1e6, LAUNCH_US)


def stage_floor_us(stage: Stage, device: Device, allow_tf32: bool = False) -> float:
    """A time that a stage is not expected to beat, even from L2."""
    if isinstance(stage, Gather):
        read = min(stage.source.elements, stage.target.elements * prod(stage.sums)) * stage.source.item_bytes
        traffic_bytes, arithmetic_s = read + stage.target.size_bytes, 0.0
    else:
        traffic_bytes = stage.problem.traffic_bytes
        dtype = stage.problem.dtype if isinstance(stage, Contraction) else "float32"
        arithmetic_s = stage.problem.flops / peak_flops(
            device, dtype, allow_tf32 and isinstance(stage, Contraction)
        )
    bandwidth = peak_bandwidth(device) * (_L2_SPEED_UP if traffic_bytes < device.l2_bytes else 1)
    return _DEPENDENT_LAUNCH_US + max(arithmetic_s, traffic_bytes / bandwidth) * 1e6

"""The hardware's floor: the least time that arithmetic, memory traffic and a launch allow."""

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Ref, Stage
from tuner.knob_spaces.cold_weights import cold_weights
from tuner.knob_spaces.platform import Device

LAUNCH_US = 2.0


# Dense FLOPs of one multiprocessor in one cycle: in float32 without tensor cores, and in float16 with them.
# By the data sheets of each architecture's fastest cards. GeForce cards sum in float32 at half the rate.
_RATES = {
    70: (128, 1024),
    80: (128, 2048),
    86: (256, 1024),
    87: (256, 2048),
    89: (256, 1024),
    90: (256, 4096),
    100: (256, 8192),
    120: (256, 1024),
}

# The cards on which the floor has been held against real times, as (architecture, multiprocessors,
# clock_khz, memory_clock_khz, memory_bus_bits). A name would also match PCIe cards and MIG slices.
_MEASURED_CARDS = {
    (90, 132, 1_980_000, 2_619_000, 5120),  # H100 SXM
    (90, 132, 1_980_000, 3_201_000, 6016),  # H200
}

# The shares of the data sheet that a large matmul and a large copy reach on those cards: 798 TFLOP/s and
# 3 TB/s on an H100. Any other card is taken to reach its whole data sheet.
_SUSTAINED_FLOPS = 0.746
_SUSTAINED_BANDWIDTH = 0.9

_L2_SPEED_UP = 1.5
_DEPENDENT_LAUNCH_US = 1.0


def trusted_us(estimate_us: float, device: Device) -> float:
    """What a search may rely on, of a time estimated here, to stop or to skip work.

    It is zero on a card whose rates were never measured. The estimate itself may still order work there.
    """
    return estimate_us if _is_measured(device) else 0.0


def peak_flops(device: Device, dtype: str, allow_tf32: bool = False) -> float:
    """FLOPs a second."""
    cycles = device.multiprocessors * device.clock_khz * 1e3
    architecture = max((each for each in _RATES if each <= device.architecture), default=min(_RATES))
    (plain, float16), row = _RATES[architecture], DTYPES[dtype]
    if max(architecture, device.architecture) < row.tensor_cores_since or (row.needs_tf32 and not allow_tf32):
        return cycles * plain
    return cycles * float16 * row.tensor_core_rate * (_SUSTAINED_FLOPS if _is_measured(device) else 1)


def peak_bandwidth(device: Device) -> float:
    """Bytes a second."""
    share = _SUSTAINED_BANDWIDTH if _is_measured(device) else 1
    return device.memory_clock_khz * 2e3 * device.memory_bus_bits / 8 * share


def floor_us(problem: AnyProblem, device: Device, allow_tf32: bool = False) -> float:
    """A problem whose tensors stay in L2 between runs can come in under this."""
    arithmetic_s = problem.flops / peak_flops(device, problem.dtype, allow_tf32)
    return max(arithmetic_s * 1e6, problem.traffic_bytes / peak_bandwidth(device) * 1e6, LAUNCH_US)


def stage_floor_us(stage: Stage, device: Device, allow_tf32: bool = False) -> float:
    """A time that a stage is not expected to beat, even with all but cold weights in L2."""
    if stage.problem is None:
        traffic_bytes, arithmetic_s = stage.traffic_bytes, 0.0
    else:
        rate = (stage.problem.dtype, allow_tf32) if stage.traits.tensor_cores else ("float32", False)
        traffic_bytes, arithmetic_s = (
            stage.problem.traffic_bytes,
            stage.problem.flops / peak_flops(device, *rate),
        )
    bandwidth = peak_bandwidth(device) * (_L2_SPEED_UP if traffic_bytes < device.l2_bytes else 1)
    cold_s = _cold_bytes(stage, device) / peak_bandwidth(device)
    return _DEPENDENT_LAUNCH_US + max(arithmetic_s, traffic_bytes / bandwidth, cold_s) * 1e6


def _cold_bytes(stage: Stage, device: Device) -> int:
    """Of the caller's weights. A stage that reads them from scratch finds them in L2."""
    if stage.problem is None or not (cold := cold_weights(stage.problem, device)):
        return 0
    weights = stage.problem.inputs[cold.position]
    is_callers = stage.refs[cold.position : cold.position + 1] == (Ref(cold.position),)
    return min(weights.size_bytes, weights.span_bytes) if is_callers else 0


def _is_measured(device: Device) -> bool:
    clocks_khz = (device.clock_khz, device.memory_clock_khz)
    return (
        device.architecture,
        device.multiprocessors,
        *clocks_khz,
        device.memory_bus_bits,
    ) in _MEASURED_CARDS

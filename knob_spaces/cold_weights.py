"""Which problems are timed with their weights out of L2, as a real model would find them."""

from typing import NamedTuple

from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.platform import Device

EVICTING_L2_SIZES = 2  # L2 does not evict in order, so its own size would leave some lines behind
_LAYERS = 32  # of this size in a model, which between them push each other out
_WITH_WEIGHTS = ("conv_fprop", "conv_dgrad", "matmul")


class ColdWeights(NamedTuple):
    """Runs take turns on `copies` of the input at `position`, so each has left L2 when its turn returns."""

    position: int
    copies: int


def cold_weights(problem: AnyProblem, device: Device) -> ColdWeights | None:
    """None where the weights matter little, could stay in L2, or are so large as to push themselves out."""
    if problem.op not in _WITH_WEIGHTS:
        return None
    position = 0 if 0 in problem.constants and 1 not in problem.constants else 1
    weights = problem.inputs[position]
    size_bytes = min(weights.size_bytes, weights.span_bytes)
    if 2 * size_bytes <= problem.traffic_bytes or _LAYERS * size_bytes < device.l2_bytes:
        return None
    if weights.span_bytes > 2 * size_bytes:  # copies of a view that is mostly gaps would take too much room
        return None
    copies = -(-EVICTING_L2_SIZES * device.l2_bytes // size_bytes)
    return ColdWeights(position, copies) if copies > 1 else None

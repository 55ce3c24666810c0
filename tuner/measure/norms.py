"""A norm's test data and its outputs in float64, by the passes of norm_reference.cu."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from math import sqrt

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.norm import Norm
from tuner.graphs.tensor import channels_first, packed_strides
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.tolerance import ELEMENT_TOLERANCES, NORM_MEAN_ERROR, norm_tolerance
from tuner.measure.data import Data, GuardedBuffer, fill_random
from tuner.measure.launch import FLOAT64_CODE, THREADS, dtype_code, launch, pack, pack_layout, set_bytes
from tuner.measure.reference import STEP_KINDS, Expected, measure


# As in norm_reference.cu.
class _Pass(IntEnum):
    SPREAD, CLEAR_KINKS, MEANS, VARIANCES, FORWARD, GRADIENT_SUMS, BACKWARD = range(7)


_INPUTS = ("x", "dy", "mean", "rstd", "weight", "bias", "residual")
_OUTPUTS = ("mean", "rstd", "variance", "dweight", "dbias", "dresidual")  # after y or dx
_GROUP_SUMS_BYTES = 40

_RUN = 64  # the pixels of one thread
_MOST_BLOCKS = 4096
_LARGEST_MEAN = 1024.0  # in standard deviations: a float32 sum of squares then keeps 4 bits of the variance


def hard_for_norm(problem: Norm) -> list[Data]:
    activates = problem.op == "norm_fprop" and problem.activation is not None
    return [Data.CANCELLING, Data.TOP, Data.BOTTOM, *[Data.NAN] * activates]


def fill_norm(problem: Norm, buffers: list[GuardedBuffer], seed: int, data: Data) -> None:
    """Weights and dy have a mean, or the sums in dx would be too small for a fault in them to show."""
    # dy shrinks so that a channel's sum of it stays within float16.
    gradient = min(max(2**12 * problem.x.shape[1] / problem.x.elements, 2**-8), 1.0)
    spreads = {"x": (1.0, 0.0), "dy": (gradient, gradient / 2), "weight": (0.5, 0.75)}
    pointers = {name: buffer.pointer for name, buffer in zip(problem.named_inputs, buffers, strict=True)}
    for position, (name, tensor) in enumerate(problem.named_inputs.items()):
        fill_random(pointers[name], tensor, seed * len(buffers) + position, *spreads.get(name, (0.5, 0.0)))
    centre, size = _centre_and_size(problem, data)
    _run(_Pass.SPREAD, problem, pointers, {}, 0, (seed % 2**63, centre, size))
    if problem.dy and problem.activation:
        _run(_Pass.CLEAR_KINKS, problem, pointers, {})
    if data is Data.NAN:
        buffers[0].poison()


def _centre_and_size(problem: Norm, data: Data) -> tuple[float, float]:
    dtype = DTYPES[problem.dtype]
    if data is Data.CANCELLING:
        # As large a mean as leaves the dtype a few values within one standard deviation.
        return min(0.75 / dtype.roundoff, _LARGEST_MEAN), 1.0
    if data is Data.TOP:
        # PyTorch's float32 sums of squares overflow beyond this too.
        return 0.0, min(dtype.largest / 4, 2.0**40)
    # At the bottom the variance is small beside the usual eps.
    return 0.0, 2.0**-12 if data is Data.BOTTOM else 1.0


class NormReference:
    def __init__(self, problem: Norm) -> None:
        self._problem = problem
        self._outputs = {
            name: (GuardedBuffer(out.elements * 8), GuardedBuffer(out.elements * 4))
            for name, out in problem.named_outputs.items()
        }
        self.buffers = [buffer for pair in self._outputs.values() for buffer in pair]
        self._sums = GuardedBuffer(problem.samples * problem.groups * _GROUP_SUMS_BYTES)
        self._totals = GuardedBuffer(16)

    def compute(self, inputs: Sequence[int], data: Data, limits: Limits) -> Sequence[Expected]:
        problem = self._problem
        for buffer in (self._sums, *self.buffers):
            set_bytes(buffer.pointer, 0, buffer.size_bytes)
        pointers = dict(zip(problem.named_inputs, inputs, strict=True))
        bounds = {
            name: ELEMENT_TOLERANCES * norm_tolerance(out) for name, out in problem.named_outputs.items()
        }
        outputs = {
            name: pack(values.pointer, scales.pointer, NORM_MEAN_ERROR / bounds[name])
            for name, (values, scales) in self._outputs.items()
        }
        backward = (_Pass.GRADIENT_SUMS, _Pass.BACKWARD)
        for each in backward if problem.dy else (_Pass.MEANS, _Pass.VARIANCES, _Pass.FORWARD):
            _run(each, problem, pointers, outputs, self._sums.pointer)
        expected = []
        for name, out in problem.named_outputs.items():
            values, scales = (buffer.pointer for buffer in self._outputs[name])
            sizes = ((values, FLOAT64_CODE), (scales, dtype_code("float32")))
            norm = sqrt(max(measure(self._totals, *each, out.elements)[0] for each in sizes))
            underflow = DTYPES[out.dtype].smallest
            expected.append(Expected(values, scales, 0.0, bounds[name], underflow, norm, norm_tolerance(out)))
        return expected


def _run(
    which: _Pass,
    problem: Norm,
    inputs: Mapping[str, int],
    outputs: Mapping[str, bytes],
    sums: int = 0,
    spread: tuple[int, float, float] = (0, 0.0, 0.0),
) -> None:
    """`outputs` has the start of each `Output`, and `spread` is the seed, the centre and the size."""
    (items, channels, *_), step, absent = problem.x.shape, problem.activation, pack_layout((), (), ())
    job = pack(int(which), items, channels, problem.pixels, problem.groups, int(problem.over_batch), _RUN)
    job += pack(problem.eps, float(problem.group_elements))
    job += pack(STEP_KINDS.index(step.kind), *(*step.numbers, 0.0, 0.0)[:2]) if step else pack(-1, 0.0, 0.0)
    for name in _INPUTS:
        if tensor := problem.named_inputs.get(name):
            job += pack(inputs[name], dtype_code(tensor.dtype))
            job += pack_layout(tensor.shape, tensor.strides, channels_first(tensor.rank))
        else:
            job += pack(0, 0) + absent
    job += pack(*spread, sums)
    for name in (problem.names[1][0], *_OUTPUTS):
        if name in outputs:
            out = problem.named_outputs[name]
            job += outputs[name]
            job += pack_layout(out.shape, packed_strides(out.shape, out.order), channels_first(out.rank))
        else:
            job += pack(0, 0, 0.0) + absent
    tasks = items * channels * -(-problem.pixels // _RUN)
    launch("norm_pass", min(-(-tasks // THREADS), _MOST_BLOCKS), job)

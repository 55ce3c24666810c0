"""The rule that gives a convolution with one filter for each channel to our own kernel."""

from collections.abc import Iterator
from math import prod

from graphs.formulations.sketch import Sketch
from graphs.problem import Problem
from graphs.stages import Depthwise, Formulation

_CHANNELS_INNERMOST = (1, 2, 3, 0)
_MOST_STAGED_TAPS = 121  # the kernel transposes filters up to this size itself, in shared memory
# A row of the filter is straight code, and a thread holds the inputs under it in registers.
_MOST_ROW_TAPS = 64
_MOST_STRIDE = 8
_MOST_STRIDED_REACH = 128


def depthwise(problem: Problem) -> Iterator[Formulation]:
    """For two spatial axes, with the channels of both images contiguous."""
    if not _applies(problem):
        return
    sketch = Sketch(problem)
    w = sketch.b
    if not w.tensor.is_packed(_CHANNELS_INNERMOST) and (
        1 in problem.constants or prod(w.shape[2:]) > _MOST_STAGED_TAPS
    ):
        w = sketch.copy(sketch.scratch(w.shape, _CHANNELS_INNERMOST), w)
    inner = Problem(problem.op, problem.a, w.tensor, problem.out, problem.conv, problem.epilogue)
    sketch.add(Depthwise(inner, (sketch.a.ref, w.ref, *sketch.epilogue.refs, sketch.out.ref)))
    yield sketch.formulation("depthwise")


def _applies(problem: Problem) -> bool:
    conv = problem.conv
    if conv is None or problem.out.rank != 4 or problem.op == "conv_wgrad":
        return False
    x, w, y = problem.x, problem.w, problem.y
    axes = zip(w.shape[2:], conv.stride, conv.dilation, strict=True)
    return (
        1 < conv.groups == x.shape[1] == y.shape[1]
        and x.strides[1] == y.strides[1] == 1
        and w.shape[3] <= _MOST_ROW_TAPS
        and max(conv.stride) <= _MOST_STRIDE
        and all(stride == 1 or taps * dilation <= _MOST_STRIDED_REACH for taps, stride, dilation in axes)
        and max(*x.shape, *y.shape, *conv.pre_padding, *conv.dilation) < 2**24
    )

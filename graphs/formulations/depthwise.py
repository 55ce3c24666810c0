"""The rule that gives a convolution with one filter for each channel to our own kernel."""

from collections.abc import Iterator
from math import ceil, prod

from tuner.graphs.formulations.sketch import Indices, Sketch
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Depthwise, Formulation
from tuner.graphs.tensor import packed

WGRAD_BLOCK_CHANNELS = 32

_WGRAD_BLOCKS = 264  # two for each multiprocessor of a large GPU
_CHANNELS_INNERMOST = (1, 2, 3, 0)
_MOST_STAGED_TAPS = 121  # the kernel transposes filters up to this size itself, in shared memory
# A row of the filter is straight code, and a thread holds the inputs under it in registers.
_MOST_ROW_TAPS = 64
_MOST_STRIDE = 8
_MOST_STRIDED_REACH = 128


def depthwise(problem: Problem) -> Iterator[Formulation]:
    """For two spatial axes, with the channels of both images contiguous."""
    if _applies(problem):
        sketch = Sketch(problem)
        (_add_weight_gradient if problem.op == "conv_wgrad" else _add_convolution)(sketch)
        yield sketch.formulation("depthwise")


def _partial_sum_count(problem: Problem) -> int:
    channels, _, rows, columns = problem.w.shape
    # Blocks also divide the channels, and the rows of a large filter.
    blocks = ceil(channels / WGRAD_BLOCK_CHANNELS) * ceil(rows * columns / 100)
    return max(1, min(_WGRAD_BLOCKS // blocks, problem.sum_length // 256))


def _add_weight_gradient(sketch: Sketch) -> None:
    problem, indices = sketch.problem, Indices()
    parts = sketch.scratch((_partial_sum_count(problem), *problem.out.shape), dtype="float32")
    inner = Problem(problem.op, problem.a, problem.b, packed(problem.out.shape, "float32"), problem.conv)
    sketch.add(Depthwise(inner, (sketch.a.ref, sketch.b.ref, parts.ref), parts.shape[0]))
    element = [indices.axis(size) for size in problem.out.shape]
    sketch.gather(sketch.out, indices, parts, [indices.sum(parts.shape[0]), *element], sketch.epilogue)


def _add_convolution(sketch: Sketch) -> None:
    problem, w = sketch.problem, sketch.b
    if not w.tensor.is_packed(_CHANNELS_INNERMOST) and (
        1 in problem.constants or prod(w.shape[2:]) > _MOST_STAGED_TAPS
    ):
        w = sketch.copy(sketch.scratch(w.shape, _CHANNELS_INNERMOST), w)
    inner = Problem(problem.op, problem.a, w.tensor, problem.out, problem.conv, problem.epilogue)
    sketch.add(Depthwise(inner, (sketch.a.ref, w.ref, *sketch.epilogue.refs, sketch.out.ref)))


def _applies(problem: Problem) -> bool:
    conv = problem.conv
    if conv is None or problem.out.rank != 4:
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

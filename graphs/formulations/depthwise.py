"""The rule that gives a convolution with one filter for each channel to our own kernels."""

from collections.abc import Iterator
from math import ceil, prod

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.rounding import MOST_TERMS_EXACT_IN_FLOAT32
from tuner.graphs.formulations.sketch import Indices, Sketch
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Depthwise, Formulation
from tuner.graphs.tensor import channels_first, packed

WGRAD_BLOCK_CHANNELS = 32

_WGRAD_BLOCKS = 264  # two for each multiprocessor of a large GPU
_MOST_STAGED_TAPS = 121  # the kernel transposes filters up to this size itself, in shared memory
# A row of the filter is straight code, and a thread holds the inputs under it in registers.
_MOST_ROW_TAPS = 64
_MOST_STRIDE = 8
_MOST_PHASES = 64
_MOST_STRIDED_REACH = 128

# Channels-first, a thread holds the whole filter in registers, and a block its inputs in shared memory.
_MOST_PLANES_TAPS = 128
_MOST_PLANES_REACH = 5000
_PLANES_WGRAD_BLOCKS = 8 * _WGRAD_BLOCKS  # they are small, and hide each other's waits
_LEAST_RUN = 256  # elements; a block takes several channels of planes smaller than this
_LEAST_BLOCK_PRODUCTS = 2048  # for each tap, so that adding up the threads' sums is a small part of the work


def depthwise(problem: Problem) -> Iterator[Formulation]:
    """For two or three spatial axes, with either the channels or the rows of both images contiguous."""
    if _is_depthwise(problem) and (_fits_pixels if has_contiguous_channels(problem) else _fits_planes)(
        problem
    ):
        sketch = Sketch(problem)
        (_add_weight_gradient if problem.op == "conv_wgrad" else _add_convolution)(sketch)
        yield sketch.formulation("depthwise")


def channels_last_depthwise(problem: Problem) -> Iterator[Formulation]:
    """For use after a change of layout. Only channels-last serves layers that the other layout does not."""
    if problem.conv and has_contiguous_channels(problem):
        yield from depthwise(problem)


def has_contiguous_channels(problem: Problem) -> bool:
    return problem.x.strides[1] == problem.y.strides[1] == 1


def _partial_sum_count(problem: Problem) -> int:
    channels, taps = problem.w.shape[0], prod(problem.w.shape[2:])
    if has_contiguous_channels(problem):
        # Blocks also divide the channels, and the rows of a large filter. In 3-D they are twice as wide.
        widening = 2 if problem.out.rank == 5 else 1
        blocks = ceil(channels / (WGRAD_BLOCK_CHANNELS * widening)) * ceil(taps / 100)
        return max(1, min(_WGRAD_BLOCKS // blocks, problem.sum_length * widening // 256))
    batch = problem.x.shape[0]
    abreast = min(channels, ceil(_LEAST_RUN / prod(problem.x.shape[2:])))
    most = min(
        _PLANES_WGRAD_BLOCKS * abreast // channels, problem.sum_length * abreast // _LEAST_BLOCK_PRODUCTS
    )
    # Boxes are made by halving, so this keeps the parts about equal.
    unit = batch if most >= batch else 1
    return unit << max(1, most // unit).bit_length() - 1


def _add_weight_gradient(sketch: Sketch) -> None:
    problem, indices, count = sketch.problem, Indices(), _partial_sum_count(sketch.problem)
    is_final = count == 1 and not problem.epilogue and problem.out.is_packed(channels_first(problem.out.rank))
    if is_final and not has_contiguous_channels(problem):
        inner = Problem(problem.op, problem.a, problem.b, problem.out, problem.conv)
        sketch.add(Depthwise(inner, (sketch.a.ref, sketch.b.ref, sketch.out.ref)))
        return
    parts = sketch.scratch((count, *problem.out.shape), dtype="float32")
    inner = Problem(problem.op, problem.a, problem.b, packed(problem.out.shape, "float32"), problem.conv)
    sketch.add(Depthwise(inner, (sketch.a.ref, sketch.b.ref, parts.ref), count))
    element = [indices.axis(size) for size in problem.out.shape]
    sketch.gather(sketch.out, indices, parts, [indices.sum(count), *element], sketch.epilogue)


def _add_convolution(sketch: Sketch) -> None:
    problem, w = sketch.problem, sketch.b
    channels_innermost = (*range(1, w.tensor.rank), 0)
    if (
        has_contiguous_channels(problem)
        and not w.tensor.is_packed(channels_innermost)
        and (1 in problem.constants or prod(w.shape[2:]) > _MOST_STAGED_TAPS)
    ):
        w = sketch.copy(sketch.scratch(w.shape, channels_innermost), w)
    inner = Problem(problem.op, problem.a, w.tensor, problem.out, problem.conv, problem.epilogue)
    sketch.add(Depthwise(inner, (sketch.a.ref, w.ref, *sketch.epilogue.refs, sketch.out.ref)))


def _is_depthwise(problem: Problem) -> bool:
    conv = problem.conv
    if conv is None or problem.out.rank < 4:
        return False
    x, w, y = problem.x, problem.w, problem.y
    axes = zip(w.shape[2:], conv.stride, conv.dilation, strict=True)
    return (
        1 < conv.groups == x.shape[1] == y.shape[1]
        and problem.a.dtype == problem.b.dtype
        and (not DTYPES[problem.dtype].is_integer or problem.sum_length <= MOST_TERMS_EXACT_IN_FLOAT32)
        and max(conv.stride) <= _MOST_STRIDE
        and prod(conv.stride) <= _MOST_PHASES
        and all(stride == 1 or taps * dilation <= _MOST_STRIDED_REACH for taps, stride, dilation in axes)
        and max(*x.shape, *y.shape, *conv.pre_padding, *conv.dilation) < 2**24
    )


def _fits_pixels(problem: Problem) -> bool:
    return problem.w.shape[-1] <= _MOST_ROW_TAPS


def _fits_planes(problem: Problem) -> bool:
    conv, taps = problem.conv, problem.w.shape[2:]
    assert conv
    *outer, row = (
        n * dilation + stride for n, dilation, stride in zip(taps, conv.dilation, conv.stride, strict=True)
    )
    return (
        not problem.is_quantised
        and all(image.strides[-1] == 1 or image.shape[-1] == 1 for image in (problem.x, problem.y))
        and prod(taps) <= _MOST_PLANES_TAPS
        # Each row is padded to keep its alignment.
        and prod(outer) * (row + 32) <= _MOST_PLANES_REACH
    )

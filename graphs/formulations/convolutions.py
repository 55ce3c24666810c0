"""Rules that turn a convolution into another operation."""

from collections.abc import Iterator, Sequence
from math import prod

from tuner.graphs.formulations.rounding import may_add_parts
from tuner.graphs.formulations.sketch import NO_EPILOGUE, Indices, Place, Sketch, aligned
from tuner.graphs.formulations.views import merged_like
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.stages import Formulation
from tuner.graphs.tensor import channels_first, channels_last

_FEW_OUTPUTS = 16


def as_matmul(problem: Problem) -> Iterator[Formulation]:
    """A dense 1x1 convolution, whose tensors already are matrices."""
    conv, rank = problem.conv, problem.out.rank
    if conv is None or conv != _pointwise(rank) or prod(problem.w.shape[2:]) > 1:
        return
    sketch = Sketch(problem)
    spatial = range(2, rank)
    groups: Sequence[Sequence[int]]
    if all(tensor.is_packed(channels_last(rank)) for tensor in (problem.x, problem.y)):
        groups = ([], [0, *spatial], [1])
    elif problem.op != "conv_wgrad" and all(
        t.is_packed(channels_first(rank)) for t in (problem.x, problem.y)
    ):
        groups = ([0], spatial, [1])
    else:
        return

    a = sketch.a.view(*groups)
    if problem.op == "conv_wgrad":
        groups = ([], [0], [1])
        a, b = sketch.b.view([], [0, *spatial], [1]).permuted(0, 2, 1), a
    else:
        b = sketch.b.view([], [0], [1]) if problem.op == "conv_dgrad" else sketch.b.view([], [1], [0])
    out = sketch.out.view(*groups)
    fused = sketch.epilogue.viewed(lambda tensor: merged_like(tensor, problem.out.shape, groups))
    if fused is None and not sketch.may_round:
        return
    if out.tensor.is_packed((0, 1, 2)):
        sketch.contract("matmul", a, b, out, epilogue=fused or NO_EPILOGUE)
    else:
        # Channels-first results are the transposed product.
        a, b, out = (place.permuted(0, 2, 1) for place in (b, a, out))
        turned = (fused or NO_EPILOGUE).viewed(lambda tensor: tensor.permuted((0, 2, 1)))
        sketch.contract("matmul", a, b, out, epilogue=turned or NO_EPILOGUE)
    if fused is None:
        sketch.finish(sketch.out)
    yield sketch.formulation("as_matmul")


def shift_add(problem: Problem) -> Iterator[Formulation]:
    """Few output channels: apply every tap at every input as one 1x1 convolution, then shift and add.

    The gradients run the same steps backwards, from shifted copies of dy.
    """
    conv, rank = problem.conv, problem.out.rank
    k, c, *taps = problem.w.shape
    if conv is None or conv.groups > 1 or k > _FEW_OUTPUTS or k >= c or prod(taps) == 1:
        return
    if (problem.op != "conv_fprop" and set(conv.stride) != {1}) or not may_add_parts(problem):
        return
    sketch, order = Sketch(problem), channels_last(rank)
    n, _, *sizes = problem.x.shape
    width, depth = aligned(k * prod(taps), problem.dtype), aligned(c, problem.dtype)
    x_shape, ones = (n, depth, *sizes), [1] * len(taps)
    shapes = {"conv_fprop": (n, width, *sizes), "conv_wgrad": (width, depth, *ones)}
    spread, stacked = (
        sketch.result(shape, order, summed=op == "conv_fprop")
        if op == problem.op
        else sketch.scratch(shape, order, problem.b.dtype)
        for op, shape in shapes.items()
    )
    axes = list(zip(conv.stride, conv.dilation, conv.pre_padding, strict=True))

    def stack_filter() -> Place:
        at = Indices()
        (*rs, made), summed = at.split(*taps, k), at.axis(c)
        for _ in taps:
            at.axis(1)
        return sketch.gather(stacked, at, sketch.b, [made, summed, *rs])

    def spread_gradient(dy: Place) -> Place:
        at = Indices()
        batch, (*rs, made) = at.axis(n), at.split(*taps, k)
        reached = [at.axis(size) + pad - r * d for size, r, (_, d, pad) in zip(sizes, rs, axes, strict=True)]
        return sketch.gather(spread, at, dy, [batch, made, *reached])

    at = Indices()
    if problem.op == "conv_fprop":
        sketch.contract(
            problem.op, sketch.packed(sketch.a, order, x_shape), stack_filter(), spread, _pointwise(rank)
        )
        batch, made, *outputs = (at.axis(size) for size in problem.out.shape)
        rs = [at.sum(size) for size in taps]
        inputs = [p * s + r * d - pad for p, r, (s, d, pad) in zip(outputs, rs, axes, strict=True)]
        sketch.gather(
            sketch.out, at, spread.unfolded(1, *taps, k), [batch, *rs, made, *inputs], sketch.epilogue
        )
    elif problem.op == "conv_dgrad":
        dx = sketch.target(order, x_shape)
        sketch.contract(problem.op, spread_gradient(sketch.a), stack_filter(), dx, _pointwise(rank))
        sketch.finish(dx)
    else:
        x = sketch.packed(sketch.a, order, x_shape)
        sketch.contract(problem.op, x, spread_gradient(sketch.b), stacked, _pointwise(rank))
        made, summed, *rs = (at.axis(size) for size in problem.out.shape)
        by_tap = stacked.unfolded(0, *taps, k)
        sketch.gather(sketch.out, at, by_tap, [*rs, made, summed, *[0] * len(taps)], sketch.epilogue)
    yield sketch.formulation("shift_add")


def _pointwise(rank: int) -> Conv:
    zeros, ones = (0,) * (rank - 2), (1,) * (rank - 2)
    return Conv(zeros, zeros, ones, ones)

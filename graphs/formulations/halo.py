"""The rule that gives grouped and narrow convolutions to our tensor-core kernels."""

from collections.abc import Iterator
from math import prod

from tuner.graphs.formulations.sketch import Place, Sketch, aligned
from tuner.graphs.formulations.views import merged_like, viewed_epilogue
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.stages import Formulation, Halo

# Channels in a group.
_FEWEST_SUMMED = 4
_NARROW = 64
_FEW_MADE = 16
_WIDEST_TRANSPOSED = 128
_WIDEST_SHORT_ROW = 512
_MOST_SHORT_FLOPS = 2**33  # up to here, the launches of two transposes are a good part of the time

# The taps of a column and the phases of a stride are straight code, with their values in registers.
_MOST_COLUMN_TAPS = 16
_MOST_STRIDE = 8
_MOST_PLANE_PHASES = 16
_MOST_OFFSET = 2**30  # so that offsets into the padding too fit in 32 bits

# Every block stages its filters. Between these sizes of a group's, either way may be the faster.
_FEWEST_PACKED_WEIGHTS = 2**13
_MOST_UNPACKED_WEIGHTS = 2**15


def halo(problem: Problem) -> Iterator[Formulation]:
    """On the tensors as they lie, and with a copy of the filter that can be staged in whole vectors."""
    if not _applies(problem):
        return
    summed, made = _widths(problem)
    axis = 0 if problem.op == "conv_dgrad" else 1
    weights, is_constant = summed * made * prod(problem.w.shape[2:]), 1 in problem.constants
    can_pack = (
        problem.op != "conv_wgrad"
        and problem.w.strides[axis] != 1
        and summed == aligned(summed, problem.dtype)
    )
    if not can_pack or not (is_constant or weights > _MOST_UNPACKED_WEIGHTS):
        sketch = Sketch(problem)
        yield _finished(sketch, sketch.b, "halo")
    if can_pack and (is_constant or weights >= _FEWEST_PACKED_WEIGHTS):
        sketch = Sketch(problem)
        order = (1 - axis, *range(2, problem.w.rank), axis)
        yield _finished(sketch, sketch.packed(sketch.b, order), "halo_packed")


def _finished(sketch: Sketch, b: Place, name: str) -> Formulation:
    problem = sketch.problem
    inner = Problem(problem.op, problem.a, b.tensor, problem.out, problem.conv, problem.epilogue)
    sketch.add(
        Halo(_as_one_row(inner) or inner, (sketch.a.ref, b.ref, *sketch.epilogue.refs, sketch.out.ref))
    )
    return sketch.formulation(name)


def _as_one_row(problem: Problem) -> Problem | None:
    """Pixels that have no neighbours need no rows, and a tile of them can lie in one piece."""
    conv, spatial = problem.conv, range(2, problem.out.rank)
    assert conv
    if max(*problem.w.shape[2:], *conv.stride) > 1 or any(conv.pre_padding + conv.post_padding):
        return None
    groups = ([0], [1], spatial)
    a, b, out = (tensor.merged(*groups) for tensor in (problem.a, problem.b, problem.out))
    epilogue = viewed_epilogue(
        problem.epilogue, lambda tensor: merged_like(tensor, problem.out.shape, groups)
    )
    if a is None or b is None or out is None or epilogue is None:
        return None
    return Problem(problem.op, a, b, out, Conv((0,), (0,), (1,), (1,), conv.groups), epilogue)


def _widths(problem: Problem) -> tuple[int, int]:
    """A group's channels in the image that the taps read, and in the other one."""
    assert problem.conv
    k, c = problem.w.shape[0] // problem.conv.groups, problem.w.shape[1]
    return (k, c) if problem.op == "conv_dgrad" else (c, k)


def _applies(problem: Problem) -> bool:
    conv = problem.conv
    if conv is None or problem.a.item_bytes != 2 or problem.is_quantised:
        return False
    reaches = [
        (taps + 1) * max(pair)
        for taps, *pair in zip(problem.w.shape[2:], conv.stride, conv.dilation, strict=True)
    ]
    margins = [0, 0, *map(sum, zip(conv.pre_padding, conv.post_padding, reaches, strict=True))]
    offsets = (
        sum(
            (size + margin) * stride
            for size, margin, stride in zip(t.shape, margins, t.strides, strict=True)
            if size > 1
        )
        for t in problem.tensors
    )
    return (
        _may_win(problem)
        and problem.w.shape[-2] <= _MOST_COLUMN_TAPS
        and max(conv.stride) <= _MOST_STRIDE
        and (problem.op != "conv_dgrad" or prod(conv.stride[-2:]) <= _MOST_PLANE_PHASES)
        and max(*offsets, *margins) < _MOST_OFFSET
    )


def _may_win(problem: Problem) -> bool:
    """cuDNN's kernels are the faster on wide layers, unless those must first be transposed for them."""
    assert problem.conv
    summed, made = _widths(problem)
    is_pointwise, is_transposed = prod(problem.w.shape[2:]) == 1, problem.a.strides[1] != 1
    if summed < _FEWEST_SUMMED or (is_pointwise and problem.conv.groups == 1 and not is_transposed):
        return False
    if max(summed, made) <= _NARROW or (made <= _FEW_MADE and not is_pointwise):
        return True
    is_short_row = prod(problem.x.shape[2:-1]) == 1 and problem.flops <= _MOST_SHORT_FLOPS
    return is_transposed and max(summed, made) <= (_WIDEST_SHORT_ROW if is_short_row else _WIDEST_TRANSPOSED)

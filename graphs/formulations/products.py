"""Rules for matmuls."""

from collections.abc import Iterator, Sequence
from math import prod

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import Indices, Place, Sketch, aligned, sketches
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.stages import Formulation

ROW_MAJOR, COLUMN_MAJOR = (0, 1, 2), (0, 2, 1)


def as_convolution(problem: Problem) -> Iterator[Formulation]:
    """A matmul as a 1x1 convolution, with a group for each matrix of the batch.

    Convolutions have precompiled engines of their own, and the only ones that compute in true float32.
    """
    groups = prod(problem.out.shape[:-2])
    if not problem.conv and (groups == 1 or DTYPES[problem.dtype].needs_tf32):
        # The operands of a batch's epilogue have no form as images.
        yield from map(_as_convolution, sketches(problem) if groups == 1 else [Sketch(problem)])


def _as_convolution(sketch: Sketch) -> Formulation:
    problem = sketch.problem
    *batch, rows, columns = range(problem.out.rank)
    groups = prod(problem.out.shape[:-2])
    conv = Conv((0, 0), (0, 0), (1, 1), (1, 1), groups)
    by_rows, by_columns = (rows, *batch, columns), (*batch, columns, rows)

    def image(place: Place, outer: Sequence[int], inner: Sequence[int]) -> Place:
        return place.view(outer, inner, [], [])

    def packed(place: Place, order: Sequence[int]) -> Place:
        shape = (*problem.out.shape[:-2], *place.shape[-2:])
        fits = place.shape == shape and place.tensor.is_packed(order)
        return place if fits else broadcast(sketch, place, shape, order)

    out = sketch.target(by_rows)
    result = image(out, [rows], [*batch, columns])
    fused = sketch.epilogue_for(out, by_rows)
    fused = fused.on([image(place, [rows], [*batch, columns]) for place in fused.places])
    has_gradients = not DTYPES[problem.dtype].is_8_bit
    if has_gradients and groups == 1 and problem.b.is_packed(by_rows) and not problem.b.is_packed(by_columns):
        b = image(sketch.b, [rows], [columns])
        if problem.a.is_packed(by_columns) and not problem.a.is_packed(by_rows):
            sketch.contract("conv_wgrad", b, image(sketch.a, [columns], [rows]), result, conv, fused)
        else:
            dy = image(packed(sketch.a, by_rows), [rows], [columns])
            sketch.contract("conv_dgrad", dy, b, result, conv, fused)
    else:
        x = image(packed(sketch.a, by_rows), [rows], [*batch, columns])
        w = image(packed(sketch.b, by_columns), [*batch, columns], [rows])
        sketch.contract("conv_fprop", x, w, result, conv, fused)
    sketch.finish(out)
    return sketch.formulation("as_convolution")


def repacked(problem: Problem) -> Iterator[Formulation]:
    """A matmul on packed copies with one batch axis. cuDNN serves every such one."""
    if problem.conv:
        return
    sketch = Sketch(problem)
    *batch, rows, columns = order = range(problem.out.rank)
    full = problem.out.shape[:-2]

    def flat(place: Place) -> Place:
        whole = place.shape[:-2] == full or all(size == 1 for size in place.shape[:-2])
        view = place.merged(batch, [rows], [columns]) if whole else None
        if view and (view.tensor.is_packed(ROW_MAJOR) or view.tensor.is_packed(COLUMN_MAJOR)):
            return view
        return flat(broadcast(sketch, place, place.shape if whole else (*full, *place.shape[-2:])))

    a, b = flat(sketch.a), flat(sketch.b)
    out = sketch.target(order)
    sketch.contract("matmul", a, b, flat(out))
    sketch.finish(out)
    if (a.ref, b.ref) != (sketch.a.ref, sketch.b.ref) or not problem.out.is_packed(order):
        yield sketch.formulation("repacked")


def padded_sizes(problem: Problem) -> Iterator[Formulation]:
    """Rows padded to multiples of 16 bytes, without which a matmul runs at a fraction of its speed.

    The sizes themselves must grow: only spacing the rows out does not bring the fast engines back.
    Tensor cores take 8-bit operands only with the sum along memory, so those are also laid out that way.
    """
    if problem.conv or problem.out.rank != 3:
        return
    tensors = (problem.a, problem.b, problem.out)
    names = ("mk", "kn", "mn")
    orders = [
        COLUMN_MAJOR if t.is_ordered(COLUMN_MAJOR) and not t.is_ordered(ROW_MAJOR) else ROW_MAJOR
        for t in tensors
    ]
    is_turned = False
    if DTYPES[problem.dtype].is_8_bit:
        orders = [ROW_MAJOR, COLUMN_MAJOR, ROW_MAJOR]
        is_turned = not all(t.is_packed(order) for t, order in zip(tensors, orders, strict=True))
    sizes = dict(zip("mkn", (*problem.a.shape[1:], problem.out.shape[2]), strict=True))
    inner = {axes[order[-1] - 1] for axes, order in zip(names, orders, strict=True)}
    rounded = {axis: aligned(size, problem.dtype) if axis in inner else size for axis, size in sizes.items()}
    if rounded == sizes and not is_turned:
        return

    shapes = [(t.shape[0], *(rounded[axis] for axis in axes)) for t, axes in zip(tensors, names, strict=True)]
    in_place = shapes[2] == problem.out.shape and problem.out.is_packed(orders[2])
    for sketch in [Sketch(problem)] if in_place else sketches(problem):
        a, b = sketch.packed(sketch.a, orders[0], shapes[0]), sketch.packed(sketch.b, orders[1], shapes[1])
        if in_place:
            sketch.contract("matmul", a, b, sketch.out, epilogue=sketch.epilogue)
        else:
            out = sketch.target(orders[2], shapes[2])
            sketch.contract("matmul", a, b, out, epilogue=sketch.epilogue_for(out, orders[2]))
            sketch.finish(out)
        yield sketch.formulation("k_major" if is_turned else "padded")


def broadcast(
    sketch: Sketch, place: Place, shape: Sequence[int], order: Sequence[int] | None = None
) -> Place:
    """A packed copy, repeated along its size-1 axes to fill `shape`."""
    indices = Indices()
    at = [indices.axis(size) * (own > 1) for size, own in zip(shape, place.shape, strict=True)]
    return sketch.gather(sketch.scratch(shape, order, place.tensor.dtype), indices, place, at)

"""Rules that keep the operation, and change only where its tensors lie and what is fused with it."""

from collections.abc import Iterator

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.rounding import MOST_TERMS_EXACT_IN_FLOAT32, unrounded_steps
from tuner.graphs.formulations.sketch import Sketch, sketches
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.stages import AS_GIVEN, Formulation
from tuner.graphs.tensor import Shape, channels_first, channels_last


def as_given(problem: Problem) -> Formulation:
    sketch = Sketch(problem)
    sketch.contract(problem.op, sketch.a, sketch.b, sketch.out, problem.conv, sketch.epilogue)
    return sketch.formulation(AS_GIVEN)


def unfused(problem: Problem) -> Iterator[Formulation]:
    """The epilogue as one kernel of its own: all of it, and the steps that may follow a rounding."""
    if not problem.epilogue:
        return
    sketch = Sketch(problem)
    product = sketch.out if sketch.may_round else sketch.result(problem.out.shape, problem.layout)
    sketch.contract(problem.op, sketch.a, sketch.b, product, problem.conv)
    sketch.finish(product)
    yield sketch.formulation("unfused")

    sketch = Sketch(problem)
    head, tail = sketch.epilogue.cut(unrounded_steps(problem))
    if head.steps and tail.steps:
        sketch.contract(problem.op, sketch.a, sketch.b, sketch.out, problem.conv, head)
        sketch.copy(sketch.out, sketch.out, tail)
        yield sketch.formulation("unfused_tail")


def converted(problem: Problem) -> Iterator[Formulation]:
    """The sums in 32 bits, and a kernel that rounds them. Few engines write other dtypes than these."""
    is_rare = problem.is_quantised or not DTYPES[problem.dtype].rounds_sums
    out = DTYPES[problem.out.dtype]
    # cuDNN's precompiled convolutions give integer sums only as float32, which holds short ones exactly.
    is_exact = problem.conv and out.is_integer and problem.sum_length <= MOST_TERMS_EXACT_IN_FLOAT32
    # With steps that precede the rounding, the other rules do this already.
    if is_rare and (out.rounds_sums or is_exact) and not unrounded_steps(problem):
        sketch = Sketch(problem)
        sums = sketch.sums(problem.out.shape, problem.layout)
        sketch.contract(problem.op, sketch.a, sketch.b, sums, problem.conv)
        sketch.finish(sums)
        yield sketch.formulation("converted")


def relayout(problem: Problem) -> Iterator[Formulation]:
    """A convolution on packed copies in one layout, with symmetric padding."""
    if problem.conv is None:
        return
    rank = problem.out.rank
    yield from relaid(problem, "channels_last", channels_last(rank))
    # Tensor cores work channels-last, so only true float32, which does without them, gains from leaving it.
    row = DTYPES[problem.dtype]
    if not row.is_8_bit and (row.needs_tf32 or problem.layout == channels_first(rank)):
        yield from relaid(problem, "channels_first", channels_first(rank))


def relaid(problem: Problem, name: str, order: Shape) -> Iterator[Formulation]:
    for sketch in sketches(problem):
        if problem.conv and _add_relaid(sketch, problem.conv, order):
            yield sketch.formulation(name)


def widened(problem: Problem) -> Iterator[Formulation]:
    """A convolution on float32 copies, where a narrower one may not round its result to its own dtype.

    Few engines write another dtype than they read. Between this and `relayout`, cuDNN serves every layer.
    """
    row = DTYPES[problem.dtype]
    if row.is_8_bit:  # it lacks engines only for FP8 in narrow groups
        needed = bool(row.is_float8 and problem.conv and problem.conv.groups > 1)
    else:
        needed = unrounded_steps(problem) > 0 or problem.out.dtype != problem.dtype
    if problem.conv and row.rounds_sums and needed:
        sketch = Sketch(problem)
        _add_relaid(sketch, problem.conv, problem.layout, "float32")
        yield sketch.formulation("widened")


def _add_relaid(sketch: Sketch, conv: Conv, order: Shape, dtype: str = "") -> bool:
    """Whether anything had to be copied for its layout. With a `dtype`, all three tensors get it."""
    problem = sketch.problem
    # The image takes on the padding by which one side exceeds the other.
    shared = tuple(map(min, conv.pre_padding, conv.post_padding))
    before = [0, 0, *(pad - both for pad, both in zip(conv.pre_padding, shared, strict=True))]
    after = [0, 0, *(pad - both for pad, both in zip(conv.post_padding, shared, strict=True))]
    padded = tuple(map(sum, zip(problem.x.shape, before, after, strict=True)))

    if problem.op == "conv_dgrad":
        a, shape, shifts = sketch.packed(sketch.a, order, dtype=dtype), padded, before
    else:
        a = sketch.packed(sketch.a, order, padded, [-by for by in before], dtype)
        shape, shifts = problem.out.shape, []
    b = sketch.packed(sketch.b, order, dtype=dtype)
    out = sketch.scratch(shape, order, dtype) if dtype else sketch.target(order, shape)
    symmetric = replace(conv, pre_padding=shared, post_padding=shared)
    sketch.contract(problem.op, a, b, out, symmetric, sketch.epilogue_for(out, order, shifts))
    sketch.finish(out, shifts)
    return (a, b, shape) != (sketch.a, sketch.b, problem.out.shape) or not problem.out.is_packed(order)

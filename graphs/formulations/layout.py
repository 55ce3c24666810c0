"""Rules that keep the operation, and change only where its tensors lie and what is fused with it."""

from collections.abc import Iterator

from msgspec.structs import replace

from graphs.formulations.sketch import Sketch
from graphs.problem import Problem
from graphs.stages import AS_GIVEN, Formulation
from graphs.tensor import channels_first, channels_last


def as_given(problem: Problem) -> Formulation:
    sketch = Sketch(problem)
    sketch.contract(problem.op, sketch.a, sketch.b, sketch.out, problem.conv, sketch.epilogue)
    return sketch.formulation(AS_GIVEN)


def unfused(problem: Problem) -> Iterator[Formulation]:
    """The epilogue as one kernel of its own, in place."""
    if problem.epilogue:
        sketch = Sketch(problem)
        sketch.contract(problem.op, sketch.a, sketch.b, sketch.out, problem.conv)
        sketch.copy(sketch.out, sketch.out, sketch.epilogue)
        yield sketch.formulation("unfused")


def relayout(problem: Problem) -> Iterator[Formulation]:
    """A convolution on packed copies in one layout, with symmetric padding. cuDNN serves every such one."""
    conv = problem.conv
    if conv is None:
        return
    rank = problem.out.rank
    # The image takes on the padding by which one side exceeds the other.
    shared = tuple(map(min, conv.pre_padding, conv.post_padding))
    before = [0, 0, *(pad - both for pad, both in zip(conv.pre_padding, shared, strict=True))]
    after = [0, 0, *(pad - both for pad, both in zip(conv.post_padding, shared, strict=True))]
    padded = tuple(map(sum, zip(problem.x.shape, before, after, strict=True)))
    symmetric = replace(conv, pre_padding=shared, post_padding=shared)

    orders = {"channels_last": channels_last(rank)}
    # Tensor cores work channels-last, so only layers that do without them can gain from leaving it.
    if problem.dtype == "float32" or conv.groups > 1 or problem.layout == channels_first(rank):
        orders["channels_first"] = channels_first(rank)
    for name, order in orders.items():
        sketch = Sketch(problem)
        is_dgrad = problem.op == "conv_dgrad"
        a = sketch.packed(sketch.a, order, *(() if is_dgrad else (padded, [-by for by in before])))
        b = sketch.packed(sketch.b, order)
        out = sketch.target(order, padded if is_dgrad else ())
        sketch.contract(problem.op, a, b, out, symmetric)
        sketch.finish(out, before if is_dgrad else ())
        if (a, b, out) != (sketch.a, sketch.b, sketch.out):
            yield sketch.formulation(name)

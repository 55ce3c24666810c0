"""Rules that no longer win, so that no search is offered them. Stored plans are still vetted against them."""

from collections.abc import Iterator
from math import prod

from tuner.graphs.formulations.layout import relaid
from tuner.graphs.formulations.sketch import Indices, Sketch
from tuner.graphs.formulations.views import simplified
from tuner.graphs.problem import AnyProblem, Conv, Problem
from tuner.graphs.stages import Formulation
from tuner.graphs.tensor import channels_first


def retired(problem: AnyProblem) -> Iterator[Formulation]:
    if isinstance(problem, Problem) and problem.conv:
        yield from _as_forward(view := simplified(problem))
        if problem.conv.groups > 1:
            yield from relaid(view, "channels_first", channels_first(view.out.rank))


def _as_forward(problem: Problem) -> Iterator[Formulation]:
    """A dense data gradient as a forward convolution with the filter turned round, for its other engines."""
    conv, taps = problem.conv, problem.w.shape[2:]
    if (
        conv is None
        or problem.op != "conv_dgrad"
        or conv.groups > 1
        or set(conv.stride) != {1}
        or prod(taps) == 1
    ):
        return
    spans = [(size - 1) * dilation for size, dilation in zip(taps, conv.dilation, strict=True)]
    before, after = (
        tuple(span - pad for span, pad in zip(spans, side, strict=True))
        for side in (conv.pre_padding, conv.post_padding)
    )
    if min(before + after) < 0:
        return
    sketch, at = Sketch(problem), Indices()
    k, c = problem.w.shape[:2]
    made, summed = at.axis(c), at.axis(k)
    backwards = [at.axis(size) * -1 + (size - 1) for size in taps]
    w = sketch.gather(sketch.scratch((c, k, *taps), problem.layout), at, sketch.b, [summed, made, *backwards])
    forward = Conv(before, after, conv.stride, conv.dilation)
    sketch.contract("conv_fprop", sketch.a, w, sketch.out, forward, sketch.epilogue)
    yield sketch.formulation("as_forward")

"""Problems and stages as points, such that the same things tend to win on near ones.

Sizes are in octaves, weighted by how much they matter. A point is compared only with those of its family.
"""

from math import log2, prod

from tuner.graphs.problem import AnyProblem, Problem
from tuner.graphs.stages import Stage
from tuner.graphs.tensor import Tensor

Point = tuple[float, ...]

_VECTOR_BYTES = 16
_ROWS, _LAYOUT, _MISALIGNED = 0.5, 3.0, 2.0  # the weights that are not 1


def problem_family(problem: AnyProblem) -> str:
    """A convolution's three directions tend to want the same formulations."""
    return f"{problem.op.partition('_')[0]} {problem.inputs[0].item_bytes}"


def stage_family(stage: Stage) -> str:
    """Equal for stages in which a config means the same kernel. Its first word is the provider."""
    tag = f"{stage.traits.provider} {stage.__struct_config__.tag}"
    if stage.problem is None:
        return f"{tag} {stage.target.item_bytes}"
    # cuDNN numbers its engines anew for a fused graph. The others run the same kernel with more at its end.
    fused = " fused" if stage.problem.epilogue and stage.traits.provider == "cudnn" else ""
    return f"{tag} {stage.problem.op} {stage.problem.inputs[0].item_bytes}{fused}"


def problem_point(problem: AnyProblem) -> Point:
    kinds = (problem.op.endswith("dgrad"), problem.op.endswith(("wgrad", "bprop")), bool(problem.epilogue))
    return (*_shape_point(problem), *(_MISALIGNED * each for each in kinds))


def stage_point(stage: Stage) -> Point:
    if stage.problem is None:
        inner = (_inner(stage.source), _inner(stage.target))
        return _ROWS * log2(stage.target.elements), log2(prod(stage.sums)), *map(log2, inner)
    return _shape_point(stage.problem)


def _shape_point(problem: AnyProblem) -> Point:
    if not isinstance(problem, Problem):
        x = problem.inputs[0]
        return _ROWS * log2(x.elements), log2(x.shape[0]), log2(x.shape[1]), _LAYOUT * (x.strides[1] == 1)
    if problem.conv:
        groups, (outputs, inputs, *taps) = problem.conv.groups, problem.w.shape
        rows, widths = problem.y.elements // outputs, (outputs // groups, inputs)
        rest = log2(prod(taps)), _ROWS * log2(groups), log2(prod(problem.conv.stride))
        layouts = [problem.layout[-1] == 1]
    else:
        (*batch, rows, columns), inner = problem.out.shape, problem.a.shape[-1]
        widths, rest = (columns, inner), (log2(rows) * _ROWS, _ROWS * log2(prod(batch)), 0.0)
        layouts = [each.strides[-1] == 1 for each in (problem.a, problem.b)]
    misaligned = (_MISALIGNED * bool(each * problem.a.item_bytes % _VECTOR_BYTES) for each in widths)
    return _ROWS * log2(rows), *map(log2, widths), *rest, *misaligned, *(_LAYOUT * each for each in layouts)


def _inner(tensor: Tensor) -> int:
    """The size of the axis that lies closest in memory."""
    axes = ((stride, size) for stride, size in zip(tensor.strides, tensor.shape, strict=True) if size > 1)
    return min(axes, default=(1, 1))[1]

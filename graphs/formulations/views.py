"""Other views of a problem's tensors, which move no data."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tuner.graphs.problem import Conv, Problem, Step
from tuner.graphs.tensor import Tensor


def simplified(problem: Problem) -> Problem:
    """The view that cuDNN serves best: two spatial axes or more, and one batch axis where strides allow."""
    if problem.conv is None:
        return _with_one_batch_axis(problem)
    if problem.out.rank > 3:
        return problem

    def lift(tensor: Tensor) -> Tensor | None:
        return tensor.merged([0], [1], [], [2])

    conv = problem.conv
    flat = Conv(
        (0, *conv.pre_padding), (0, *conv.post_padding), (1, *conv.stride), (1, *conv.dilation), conv.groups
    )
    return _viewed(problem, lift, lift, flat) or problem


def viewed_epilogue(
    epilogue: Sequence[Step], view: Callable[[Tensor], Tensor | None]
) -> tuple[Step, ...] | None:
    """The epilogue with each operand seen through `view`; None if one of them cannot be."""
    steps = []
    for step in epilogue:
        operand = view(step.operand) if step.operand else None
        if step.operand and operand is None:
            return None
        steps.append(replace(step, operand=operand))
    return tuple(steps)


def merged_like(tensor: Tensor, full: Sequence[int], groups: Sequence[Sequence[int]]) -> Tensor | None:
    """Merge the axes of a tensor that broadcasts to `full`. It must hold each group whole, or none of it."""
    for group in groups:
        if len({tensor.shape[axis] == 1 for axis in group if full[axis] > 1}) > 1:
            return None
    return tensor.merged(*groups)


def _with_one_batch_axis(problem: Problem) -> Problem:
    *batch, rows, columns = range(problem.out.rank)
    full = (*problem.out.shape[:-1], 1)

    def merging(*groups: Sequence[int]) -> Callable[[Tensor], Tensor | None]:
        return lambda tensor: merged_like(tensor, full, groups)

    batched = merging(batch, [rows], [columns])
    if all(problem.b.shape[axis] == 1 for axis in batch):
        # One b serves the whole batch, so the batch is just more rows.
        tall = _viewed(problem, merging([], [*batch, rows], [columns]), batched)
        if tall:
            return tall
    return _viewed(problem, batched, batched) or problem


def _viewed(
    problem: Problem,
    view: Callable[[Tensor], Tensor | None],
    view_b: Callable[[Tensor], Tensor | None],
    conv: Conv | None = None,
) -> Problem | None:
    a, b, out = view(problem.a), view_b(problem.b), view(problem.out)
    epilogue = viewed_epilogue(problem.epilogue, view)
    if a is None or b is None or out is None or epilogue is None:
        return None
    return Problem(problem.op, a, b, out, conv, epilogue, problem.constants)

"""Where a formulation may round a float32 result, and still be as accurate as PyTorch's own operators."""

from math import prod

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Formulation, Gather

_SCALING = ("scale", "mul")
_ADDING = ("add", "add_scaled")

MOST_TERMS_EXACT_IN_FLOAT32 = 1024  # of a sum of int8 products


def unrounded_steps(problem: Problem) -> int:
    """How many steps of the epilogue must run before the product is rounded to the output's dtype.

    A scale can bring a product back into a narrow range. A matmul's first addend can cancel it, and
    `torch.addmm` adds that in float32. PyTorch rounds before every other step too.
    """
    if problem.is_quantised:
        return len(problem.epilogue)
    dtype = DTYPES[problem.out.dtype]
    if not dtype.rounds_sums:
        return 0
    kinds = [step.kind for step in problem.epilogue]
    counts = [n for n, kind in enumerate(kinds, 1) if kind in _SCALING and dtype.has_narrow_range]
    if not problem.conv:
        counts += [
            n for n, kind in enumerate(kinds, 1) if kind in _ADDING and {*kinds[: n - 1]} <= {*_SCALING}
        ]
    return max(counts, default=0)


def may_add_parts(problem: Problem) -> bool:
    """Whether our copy kernel may add up partial sums. It does so in float32, and int8's must stay exact."""
    return not DTYPES[problem.dtype].is_integer


def rounding_fault(problem: Problem, formulation: Formulation) -> str | None:
    """How a formulation rounds too early, if it does. No rule offers one, but stored plans hold some."""
    results: set[int] = set()  # the buffers that hold sums of products
    for stage in formulation.stages:
        if isinstance(stage, Gather):
            if not stage.refs or stage.refs[0].buffer not in results:
                continue
            dtype = stage.source.dtype
            rounded = DTYPES[dtype].rounds_sums
            if rounded and prod(stage.sums) > 1:
                return f"it rounds partial sums to {dtype}"
            if rounded and dtype != problem.out.dtype:
                return f"it rounds a {problem.out.dtype} result to {dtype}"
            if rounded and len(problem.epilogue) - len(stage.epilogue) < unrounded_steps(problem):
                return f"it rounds to {dtype} before a scale or a bias"
        results.update(ref.buffer for ref in stage.refs[-1:])
    return None

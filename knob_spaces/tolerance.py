"""How far from the reference an honest engine can be."""

from math import hypot, sqrt

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Tensor

# One element may be this many tolerances off, measured against its value plus its scale.
ELEMENT_TOLERANCES = 8

_SUM_ROUNDOFF = DTYPES["float32"].roundoff
_TF32_ROUNDOFF = 2.0**-11
# FP8 tensor cores before Blackwell's cut each product, and the sum so far, to 14 bits of the largest of them.
_FLOAT8_SUM_STEP = 2.0**-13
_LONGEST_FLOAT8_RUN = 256  # terms that are summed so, before the sum is added to a float32 one
_FAST_ACCUMULATION_LIMIT = 0.1

_TRANSFORM_ERROR = 3e-5  # Winograd and FFT engines in float32
_TRUE_FLOAT32_LIMIT = 1e-4  # TF32 gives about 3e-4, whatever the length of the sum
_TRUNCATION_PER_TERM = 2.0**-28
_TRUNCATION_LIMIT = 1e-2
_FAST_ACTIVATION_ERROR = 2.0**-11
# Float32 sums of up to thousands of terms in one thread, a fast division, and exponentials.
_NORM_ERROR = 1e-5
# How far a float32 mean may be off, of its own size: each merge of partial means rounds it again. What a sum
# of squares about zero loses is greater by about the mean over the standard deviation.
NORM_MEAN_ERROR = 32 * _SUM_ROUNDOFF
_APPROXIMATED = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


def tolerance(problem: Problem, allow_tf32: bool = False, fast_accumulation: bool = False) -> float:
    """The bound on the relative L2 error of the output; where `is_quantised`, before its one rounding."""
    if DTYPES[problem.dtype].is_integer:
        return 0.0 if problem.out.dtype == DTYPES[problem.dtype].sum_dtype else exact_bounds(problem)[0]
    # One rounding costs about 0.4 units. Serial split-K and unfused epilogues round several times.
    rounding = 0.0 if problem.is_quantised else 2.5 * DTYPES[problem.out.dtype].roundoff
    length = problem.sum_length
    if DTYPES[problem.dtype].needs_tf32 and not allow_tf32:
        # Rounding to nearest is unbiased, so its errors add up as a random walk.
        return rounding + min(_TRANSFORM_ERROR + _SUM_ROUNDOFF * sqrt(length), _TRUE_FLOAT32_LIMIT)

    # Tensor cores truncate their float32 sums. That is a bias, which grows with the length.
    truncation = _TRUNCATION_PER_TERM * length
    total = rounding + _TRANSFORM_ERROR
    if DTYPES[problem.dtype].needs_tf32:
        # TF32 may truncate both operands too, and takes half as many terms in an instruction.
        total += 4 * _TF32_ROUNDOFF
        truncation *= 2
    if DTYPES[problem.dtype].is_float8:
        # What the products lose has either sign. What the sum loses in each instruction is a bias.
        run = length if fast_accumulation else min(length, _LONGEST_FLOAT8_RUN)
        total += min(_FLOAT8_SUM_STEP * (sqrt(run) + run / 64), _FAST_ACCUMULATION_LIMIT)
    if any(step.kind in _APPROXIMATED for step in problem.epilogue):
        total += _FAST_ACTIVATION_ERROR
    return total + min(truncation, _TRUNCATION_LIMIT)


def norm_tolerance(out: Tensor) -> float:
    """The same bound for any output of a norm: its own rounding, and float32 arithmetic before that."""
    return 2.5 * DTYPES[out.dtype].roundoff + _NORM_ERROR


def exact_bounds(
    problem: Problem, allow_tf32: bool = False, fast_accumulation: bool = False
) -> tuple[float, float]:
    """What one element may be off by where float32 sums are exact: of its value, and of a partial sum.

    The second is for engines that transform their operands. It is a few times what a plain float32 sum
    loses on other data, and always well below one rounding to 16 bits.
    """
    row, steps = DTYPES[problem.dtype], len(problem.epilogue)
    if problem.is_quantised:  # each step may round its number and its result, in either order of the steps
        relative = 4 * (1 + steps) * _SUM_ROUNDOFF
    else:
        relative = (2 + steps) * DTYPES[problem.out.dtype].roundoff + 16 * _SUM_ROUNDOFF
    if any(step.kind in _APPROXIMATED for step in problem.epilogue):
        is_true_float32 = DTYPES[problem.dtype].needs_tf32 and not allow_tf32
        relative += _TRANSFORM_ERROR if is_true_float32 else 4 * _FAST_ACTIVATION_ERROR
    if row.is_integer:
        return relative, 0.0
    if row.is_float8 and fast_accumulation:
        return relative, _FLOAT8_SUM_STEP * problem.sum_length
    return relative, min(16 + 4 * sqrt(problem.sum_length), 256) * _SUM_ROUNDOFF


def rounds_partial_sums(problem: Problem, error: float) -> bool:
    """Whether a narrow result's error on the usual data is more than its own rounding explains.

    One rounding costs 0.425 units, and each rounded partial sum adds to that.
    An epilogue may round once more.
    """
    if problem.is_quantised:  # none was stored before the hard data that shows it
        return False
    units = (0.7 if problem.epilogue else 0.48) * (1 + 3 / sqrt(problem.out.elements))
    explained = hypot(units * DTYPES[problem.out.dtype].roundoff, _TRUNCATION_PER_TERM * problem.sum_length)
    return problem.out.dtype == problem.dtype and DTYPES[problem.dtype].rounds_sums and error > explained

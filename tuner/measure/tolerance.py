"""How far from the reference an honest engine can be."""

from math import sqrt

from graphs.problem import Problem

# One element may be this many tolerances off, measured against its value plus its scale.
ELEMENT_TOLERANCES = 8

_ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24}
_TF32_ROUNDOFF = 2.0**-11

_TRANSFORM_ERROR = 3e-5  # Winograd and FFT engines in float32
_TRUE_FLOAT32_LIMIT = 1e-4  # TF32 gives about 3e-4, whatever the length of the sum
_TRUNCATION_PER_TERM = 2.0**-28
_TRUNCATION_LIMIT = 1e-2
_FAST_ACTIVATION_ERROR = 2.0**-11
_APPROXIMATED = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


def tolerance(problem: Problem, allow_tf32: bool = False) -> float:
    """The bound on the relative L2 error of the output."""
    # One rounding costs about 0.4 units. Serial split-K and unfused epilogues round several times.
    rounding = 2.5 * _ROUNDOFF[problem.out.dtype]
    length = problem.sum_length
    if problem.dtype == "float32" and not allow_tf32:
        # Rounding to nearest is unbiased, so its errors add up as a random walk.
        return rounding + min(_TRANSFORM_ERROR + _ROUNDOFF["float32"] * sqrt(length), _TRUE_FLOAT32_LIMIT)

    # Tensor cores truncate their float32 sums. That is a bias, which grows with the length.
    truncation = _TRUNCATION_PER_TERM * length
    total = rounding + _TRANSFORM_ERROR
    if problem.dtype == "float32":
        # TF32 may truncate both operands too, and takes half as many terms in an instruction.
        total += 4 * _TF32_ROUNDOFF
        truncation *= 2
    if any(step.kind in _APPROXIMATED for step in problem.epilogue):
        total += _FAST_ACTIVATION_ERROR
    return total + min(truncation, _TRUNCATION_LIMIT)

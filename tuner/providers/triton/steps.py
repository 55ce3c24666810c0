"""The Triton source of an epilogue's steps. After a short sum, they take most of a kernel's time."""

from collections.abc import Sequence
from functools import reduce
from math import e, log2

from tuner.graphs.problem import Step

# One instruction each. Triton's own take several more, for the sake of numbers below 1e-38.
EXP2, RECIPROCAL = "ex2.approx.ftz.f32 $0, $1;", "rcp.approx.ftz.f32 $0, $1;"
ROUND = "cvt.rni.f32.f32 $0, $1;"
FROM_INT32 = "cvt.rn.f32.s32 $0, $1;"

# Float32 has no fractions from 2**23 to 2**24, so adding this rounds whatever it brings into that range.
_ROUNDER, _MOST_ROUNDED = 1.5 * 2**23, 2**22

# The polynomial of `normal_tail` in kernels/activations.cuh, from the highest power down.
_TAIL = (
    -2.33494598e-6,
    3.37377787e-5,
    -1.61293647e-4,
    -1.91703992e-4,
    7.12686591e-3,
    -0.0525336154,
    -0.459198296,
    -1.151106,
    -1.0,
)


def _instruction(text: str, value: str) -> str:
    return f"tl.inline_asm_elementwise({text!r}, '=f,f', [{value}], tl.float32, True, 1)"


def _sigmoid(value: str, factor: float = 1.0) -> str:
    return _instruction(RECIPROCAL, "1 + " + _instruction(EXP2, f"{value} * {-factor * log2(e)!r}"))


def _at_least(value: str, low: str) -> str:
    return f"tl.maximum({value}, {low}, tl.PropagateNan.ALL)"


def _between(value: str, low: str, high: str) -> str:
    return f"tl.minimum({_at_least(value, low)}, {high}, tl.PropagateNan.ALL)"


_HARDSIGMOID = _between("x + 3", "0.0", "6.0") + " * (1 / 6)"
_NORMAL_TAIL = _instruction(
    EXP2, reduce(lambda so_far, each: f"({so_far} * tl.abs(x) + {each})", map(repr, _TAIL))
)

# The lines that make each step's result of x, with a place for each argument. Each gives NaN for NaN.
_STEPS = {
    "add": "x = x + {0}",
    "add_scaled": "x = x + {0} * {1}",
    "mul": "x = x * {0}",
    "scale": "x = x * {0}",
    "round": f"x = {_instruction(ROUND, 'x')}",
    "relu": f"x = {_at_least('x', '0.0')}",
    "leaky_relu": "x = tl.where(x > 0, x, x * {0})",
    "clamp": f"x = {_between('x', '{0}', '{1}')}",
    "relu6": f"x = {_between('x', '0.0', '6.0')}",
    "hardsigmoid": f"x = {_HARDSIGMOID}",
    "hardswish": f"x = x * ({_HARDSIGMOID})",
    "sigmoid": f"x = {_sigmoid('x')}",
    "silu": f"x = x * {_sigmoid('x')}",
    "gelu": f"tail = {_NORMAL_TAIL}; x = x * tl.where(x < 0, tail, 1 - tail)",
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    "gelu_tanh": f"x = x * {_sigmoid('x * (1 + 0.044715 * x * x)', 1.5957691216057308)}",
    # Near zero the exponential form cancels, and the series takes over.
    "tanh": (
        "x = tl.where(tl.abs(x) < 0.25,"
        " x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 + x * x * (-17 / 315 + x * x * (62 / 2835))))),"
        " 1 - 2 / (1 + tl.exp(2 * x)))"
    ),
}


def forms(epilogue: Sequence[Step], to_int8: bool) -> list[str]:
    """The line of each step. An int8 result shows neither a NaN nor the sign of a zero, which saves work."""
    lines = [_STEPS[step.kind] for step in epilogue]
    if not to_int8:
        return lines
    is_small = False
    for at, step in enumerate(epilogue):
        if step.kind == "round" and is_small:  # a conversion runs at an eighth of an addition's rate
            lines[at] = f"x = (x + {_ROUNDER}) - {_ROUNDER}"
        if step.kind == "relu" and at == len(epilogue) - 1:  # this form joins the conversion to int8
            lines[at] = "x = tl.maximum(x, 0.0)"
        is_small = step.kind == "clamp" and max(map(abs, step.numbers)) <= _MOST_ROUNDED
    return lines


def widened(value: str) -> str:
    """A tile of int8 in float32.

    Triton changes a tile's layout before it extends an integer, but after it converts one, when there are
    four times the bytes. The assembly keeps LLVM from joining the two into a slow conversion from 8 bits.
    """
    return f"tl.inline_asm_elementwise({FROM_INT32!r}, '=f,r', [{value}.to(tl.int32)], tl.float32, True, 1)"

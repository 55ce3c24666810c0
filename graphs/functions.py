"""The elementwise functions, one row each, and the rules for the dtypes that they take and give."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError

Kind = Literal["bool", "int", "float", "float8"]

QUANTIZED = tuple(name for name, row in DTYPES.items() if row.is_8_bit)


class Function(NamedTuple):
    arity: int
    numpy: Callable[..., np.ndarray]  # on operands that are all float64, all int64 or all bool
    # What it computes in. "numbers" is floats if an operand is one and else integers; "any" may be bools too.
    takes: Literal["floats", "numbers", "bools", "any"] = "floats"
    gives: Literal["same", "bool"] = "same"


def erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind == "f":
        return base**exponent
    return np.where(exponent < 0, (abs(base) == 1) * base ** (exponent & 1), base ** np.maximum(exponent, 0))


def _floor_div(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


def _trunc_div(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_AS_IN_NUMPY = ("exp", "expm1", "log", "log1p", "sqrt", "reciprocal", "floor", "ceil", "trunc")
_ANGLES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

FUNCTIONS = {
    **{name: Function(1, getattr(np, name)) for name in _AS_IN_NUMPY},
    **{name: Function(1, getattr(np, name)) for name in _ANGLES if name != "tanh"},  # that is an activation
    **{f"a{name}": Function(1, getattr(np, f"arc{name}")) for name in _ANGLES},
    "round": Function(1, np.rint),
    "rsqrt": Function(1, lambda x: 1 / np.sqrt(x)),
    "erf": Function(1, erf),
    "softplus": Function(1, _softplus),
    "mish": Function(1, lambda x: x * np.tanh(_softplus(x))),
    "elu": Function(2, lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x))),
    "div": Function(2, np.divide),
    "abs": Function(1, np.abs, "numbers"),
    "neg": Function(1, np.negative, "numbers"),
    "sign": Function(1, np.sign, "numbers"),
    "add": Function(2, np.add, "numbers"),
    "sub": Function(2, np.subtract, "numbers"),
    "mul": Function(2, np.multiply, "numbers"),
    "pow": Function(2, _power, "numbers"),
    "maximum": Function(2, np.maximum, "numbers"),
    "minimum": Function(2, np.minimum, "numbers"),
    "floor_div": Function(2, _floor_div, "numbers"),
    "trunc_div": Function(2, _trunc_div, "numbers"),
    "mod": Function(2, np.mod, "numbers"),
    "fmod": Function(2, np.fmod, "numbers"),
    **{name: Function(2, getattr(np, name), "numbers", "bool") for name in _COMPARISONS},
    "isnan": Function(1, np.isnan, "floats", "bool"),
    "isinf": Function(1, np.isinf, "floats", "bool"),
    "logical_and": Function(2, np.logical_and, "bools"),
    "logical_or": Function(2, np.logical_or, "bools"),
    "logical_xor": Function(2, np.logical_xor, "bools"),
    "logical_not": Function(1, np.logical_not, "bools"),
    "where": Function(3, np.where, "any"),
    "cast": Function(1, np.asarray, "any"),
}


def kind_of(dtype: str) -> Kind:
    """FP8 is a kind of its own: it is stored and multiplied, and has no arithmetic."""
    row = DTYPES[dtype]
    return "float8" if row.is_float8 else "int" if row.kind == "integer" else row.kind


def compute_dtype(function: str, dtypes: Sequence[str]) -> str:
    """What a function of operands with these dtypes is computed in: float32, int64 or bool."""
    if function == "where":
        condition, *dtypes = dtypes
        if kind_of(condition) != "bool":
            raise InputError(f"the condition of where must be bool, not {condition}; compare or cast it")
    takes, kinds = FUNCTIONS[function].takes, set(map(kind_of, dtypes))
    if "float8" in kinds and function != "cast":
        raise InputError(f"{function} does not take {' and '.join(dtypes)}; cast or dequantize FP8 first")
    if takes == "bools" or (takes == "any" and kinds == {"bool"}):
        return "bool"
    return "float32" if takes == "floats" or kinds & {"float", "float8"} else "int64"


def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype, or of bool."""
    return int(DTYPES[dtype].least), int(DTYPES[dtype].largest)


def check_number(name: str, number: float, dtype: str) -> None:
    """Refuse a number that an integer dtype or bool does not hold."""
    if kind_of(dtype) in ("int", "bool"):
        low, high = integer_range(dtype)
        if not low <= number <= high or number != int(number):
            raise InputError(f"{name} must be a whole number from {low} to {high} for {dtype}, not {number}")

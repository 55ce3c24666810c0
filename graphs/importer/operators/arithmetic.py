"""Elementwise operators and reductions."""

from collections.abc import Callable
from functools import partial, reduce
from math import inf, isfinite, prod
from typing import Any

import numpy as np

from tuner.graphs.arguments import axes_of, choice
from tuner.graphs.building.arithmetic import unary
from tuner.graphs.core import Value
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Draft, Ints, Operand, OwnIndices, type_name

_SAME_NAME = (
    "Abs Neg Sign Exp Log Sqrt Reciprocal Erf Floor Ceil Round Softplus Mish IsNaN Sin Cos Tan Sinh Cosh"
)
_SAME_NAME += " Asin Acos Atan Asinh Acosh Atanh Expm1 Log1p Sub Equal Less Greater Where"
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME.split()}
_FUNCTIONS |= {name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")}
_FUNCTIONS |= {"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"}


def intended(number: float) -> float:
    """An attribute is stored in 32 bits, where 0.1 is not quite the 0.1 that was meant."""
    return float(str(np.float32(number)))


def _elementwise(function: str, g: Draft, *operands: Operand) -> Value:
    return g.apply(function, *map(g.value, operands))


def _folded(function: str, g: Draft, *operands: Operand) -> Value:
    return reduce(getattr(g, function), map(g.value, operands))


def _add(g: Draft, a: Operand, b: Operand) -> Value:
    for at, starts in ((a, b), (b, a)):
        if (rows := g.places(starts, at)) and np.broadcast_shapes(a.shape, b.shape) == at.shape:
            at = g.value(at)
            return OwnIndices(g, "", at.tensor, batch=at.batch, at=at, rows=rows)
    return _folded("add", g, a, b)


def _activation(function: str, g: Draft, x: Value) -> Value:
    return unary(g, function, x) if x.dtype in FLOAT_DTYPES else g.maximum(x, 0)  # only Relu takes integers


def _div(g: Draft, a: Value, b: Value) -> Value:
    return g.apply("trunc_div" if DTYPES[a.dtype].is_integer else "div", a, b)


def _mod(g: Draft, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return g.apply("fmod" if fmod else "mod", a, b)


def _isinf(g: Draft, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return g.apply("isinf", x)
    return g.equal(x, inf if detect_positive else -inf if detect_negative else np.nan)


def _cast(g: Draft, x: Value, *, to: int, saturate: int = 1, round_mode: str = "") -> Value:
    dtype = g.dtype(type_name(to))
    if DTYPES[dtype].is_float8 and not saturate:
        raise InputError("a cast to FP8 always saturates here")
    return g.cast(x, dtype)


def _cast_like(g: Draft, x: Operand, like: Operand, *, saturate: int = 1, round_mode: str = "") -> Operand:
    dtype = g.dtype(str(like.dtype))
    if isinstance(x, np.ndarray) and not DTYPES[dtype].is_float8:
        return x.astype(dtype)
    return _cast(g, g.value(x), to=DTYPES[dtype].onnx_code or 0, saturate=saturate)


def _clip(
    g: Draft, x: Value, min: Operand | float | None = None, max: Operand | float | None = None
) -> Value:
    bounds = [each.item() if isinstance(each, np.ndarray) else each for each in (min, max)]
    if x.dtype in FLOAT_DTYPES and all(isinstance(each, float | None) for each in bounds):
        low, high = (absent if v is None else v for v, absent in zip(bounds, (-inf, inf), strict=True))
        if low <= high and low < inf and high > -inf:  # type: ignore[operator]
            ends = [each if isfinite(each) else None for each in (low, high)]  # type: ignore[arg-type]
            return x if ends == [None, None] else g.clamp(x, *ends)  # type: ignore[arg-type]
    for function, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            x = g.apply(function, x, bound if isinstance(bound, int | float) else g.value(bound))
    return x


def _hardsigmoid(g: Draft, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if beta == 0.5 and abs(6 * alpha - 1) < 1e-5:
        return g.hardsigmoid(x)
    return g.clamp(g.add(g.scale(x, alpha), beta), 0, 1)


def _leaky_relu(g: Draft, x: Value, *, alpha: float = 0.01) -> Value:
    return g.leaky_relu(x, intended(alpha))


def _prelu(g: Draft, x: Value, slope: Value) -> Value:
    number = g.number(slope)
    if number is not None and x.dtype in FLOAT_DTYPES:
        return g.leaky_relu(x, number)
    return g.where(g.less(x, 0), g.mul(x, slope), x)


def _elu(g: Draft, x: Value, *, alpha: float = 1.0) -> Value:
    return g.elu(x, alpha)


def _celu(g: Draft, x: Value, *, alpha: float = 1.0) -> Value:
    return g.where(g.greater(x, 0), x, g.scale(g.apply("expm1", g.scale(x, 1 / alpha)), alpha))


def _selu(g: Draft, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return g.scale(g.elu(x, alpha), gamma)


def _gelu(g: Draft, x: Value, *, approximate: str = "none") -> Value:
    return g.gelu(x, choice("approximate", approximate, ("none", "tanh")))


def _pow(g: Draft, x: Value, exponent: Value) -> Value:
    return g.cast(g.pow(x, exponent), x.dtype)


def _log_sum_exp(g: Draft, x: Value, axes: Ints) -> Value:
    top = g.clamp(g.max(x, axes, True), -DTYPES[x.dtype].largest, DTYPES[x.dtype].largest)
    return g.add(g.log(g.sum(g.exp(g.sub(x, top)), axes, True)), top)


def _mean(g: Draft, x: Value, axes: Ints) -> Value:
    if x.dtype in FLOAT_DTYPES:
        return g.mean(x, axes, True)
    return g.apply("trunc_div", g.sum(x, axes, True), prod(x.shape[axis] for axis in axes))


def _squares(g: Draft, x: Value, axes: Ints) -> Value:
    x = g.cast(x, "float32") if x.dtype in FLOAT_DTYPES else x
    return g.sum(g.mul(x, x), axes, True)


_REDUCTIONS: dict[str, Callable[[Draft, Value, Ints], Value]] = {
    "Sum": lambda g, x, axes: g.sum(x, axes, True),
    "Prod": lambda g, x, axes: g.prod(x, axes, True),
    "Max": lambda g, x, axes: g.max(x, axes, True),
    "Min": lambda g, x, axes: g.min(x, axes, True),
    "Mean": _mean,
    "L1": lambda g, x, axes: g.sum(g.abs(x), axes, True),
    "L2": lambda g, x, axes: g.sqrt(_squares(g, x, axes)),
    "SumSquare": _squares,
    "LogSum": lambda g, x, axes: g.log(g.sum(x, axes, True)),
    "LogSumExp": _log_sum_exp,
}


def _reduce(
    name: str,
    g: Draft,
    x: Value,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    rank = len(x.shape)
    chosen = sorted({*axes_of("axes", axes or ([] if noop_with_empty_axes else range(rank)), rank)})
    result = g.cast(_REDUCTIONS[name](g, x, chosen), x.dtype)
    return result if keepdims else g.squeeze(result, chosen)


def _find(
    function: str, g: Draft, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    found = getattr(g, function)(g.flip(x, axis) if select_last_index else x, axis, bool(keepdims))
    return g.sub(x.shape[axis] - 1, found) if select_last_index else found


def _cumsum(g: Draft, x: Value, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return g.cumsum(x, axis[0], bool(exclusive), bool(reverse))


def _lp_normalization(g: Draft, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = _reduce(f"L{p}", g, x, [axis])
    return g.div(x, g.where(g.equal(norm, 0), 1.0, norm))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, function) for name, function in _FUNCTIONS.items()},
    **{name: partial(_activation, name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "HardSwish")},
    **{f"Reduce{name}": partial(_reduce, name) for name in _REDUCTIONS},
    "Add": _add,
    "Sum": partial(_folded, "add"),
    "Mul": partial(_folded, "mul"),
    "Max": partial(_folded, "maximum"),
    "Min": partial(_folded, "minimum"),
    "Mean": lambda g, *operands: g.scale(_folded("add", g, *operands), 1 / len(operands)),
    "ArgMax": partial(_find, "argmax"),
    "ArgMin": partial(_find, "argmin"),
    "Div": _div,
    "Mod": _mod,
    "Pow": _pow,
    "IsInf": _isinf,
    "Cast": _cast,
    "CastLike": _cast_like,
    "Clip": _clip,
    "HardSigmoid": _hardsigmoid,
    "LeakyRelu": _leaky_relu,
    "PRelu": _prelu,
    "Elu": _elu,
    "Celu": _celu,
    "Selu": _selu,
    "Gelu": _gelu,
    "CumSum": _cumsum,
    "LpNormalization": _lp_normalization,
}

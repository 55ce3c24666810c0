"""What nodes compute, in NumPy: for values that depend on constants alone.

Arrays are float64, int64 or bool. A float is rounded to its dtype only by `cast` and `quantize`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.graphs import nodes
from tuner.graphs.dtypes import DTYPES, numpy_dtype
from tuner.graphs.functions import FUNCTIONS, erf, integer_range, kind_of

Array = np.ndarray


def evaluate(node: nodes.Node, operands: Sequence[Array], dtype: str) -> Array:
    """The result, whose dtype in the graph is `dtype`, of a node of one of the kinds in `MEANINGS`."""
    with np.errstate(all="ignore"):
        result = np.asarray(MEANINGS[type(node)](node, *map(widened, operands)))
    return widened(result if kind_of(dtype) == "float" else converted(result, dtype))


def widened(array: Array) -> Array:
    kind = array.dtype.kind
    return np.asarray(array, bool if kind == "b" else np.int64 if kind in "iu" else np.float64)


def converted(array: Array, dtype: str) -> Array:
    """As `cast` does: floats are truncated to integers, and saturate in those and in FP8; integers wrap."""
    array, kind = widened(array), kind_of(dtype)
    with np.errstate(all="ignore"):
        if kind == "int" and array.dtype.kind == "f":
            low, high = integer_range(dtype)
            whole = np.clip(np.nan_to_num(array), low, high).astype(np.int64)
            array = np.where(array >= high, high, whole)  # float64 does not hold the greatest int64
        elif kind == "float8":
            array = np.clip(array, -DTYPES[dtype].largest, DTYPES[dtype].largest)
        return np.asarray(array).astype(numpy_dtype(dtype))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


_UNARY: dict[str, Callable[..., Array]] = {
    "scale": np.multiply,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "gelu": lambda x: x / 2 * (1 + erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "relu6": lambda x: np.clip(x, 0, 6),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "clamp": np.clip,
}


def _along(vector: Array, axis: int | None, x: Array) -> Array:
    return vector if axis is None else vector.reshape(-1, *[1] * (x.ndim - axis - 1))


def _elementwise(node: nodes.Elementwise, *operands: Array) -> Array:
    if node.function == "cast":
        return converted(operands[0], node.dtype)
    function = FUNCTIONS[node.function]
    if function.takes == "any":
        return function.numpy(*operands)
    floats = function.takes == "floats" or any(each.dtype.kind == "f" for each in operands)
    dtype = bool if function.takes == "bools" else np.float64 if floats else np.int64
    return function.numpy(*(each.astype(dtype, copy=False) for each in operands))


def _scale(node: nodes.Scaling, x: Array, scale: Array) -> Array:
    return scale.reshape(()) if node.axis is None else _along(scale, node.axis, x)


def _quantize(node: nodes.Quantize, x: Array, scale: Array) -> Array:
    ratio = x / _scale(node, x, scale)
    return np.rint(ratio) if kind_of(node.dtype) == "int" else ratio


def _slice(node: nodes.Slice, x: Array) -> Array:
    axes = list(zip(node.starts, node.steps, node.shape, strict=True))
    return x[tuple(slice(start, None, step) for start, step, _ in axes)][tuple(slice(n) for *_, n in axes)]


def _pad(node: nodes.Pad, x: Array) -> Array:
    if node.mode == "constant":
        shape = tuple(map(sum, zip(node.before, x.shape, node.after, strict=True)))
        padded = np.full(shape, x.dtype.type(node.fill))
        padded[tuple(slice(at, at + size) for at, size in zip(node.before, x.shape, strict=True))] = x
        return padded
    for axis, (before, after) in enumerate(zip(node.before, node.after, strict=True)):
        size = x.shape[axis]
        at = np.arange(-before, size + after)
        if node.mode == "reflect":
            at = size - 1 - abs(at % max(2 * size - 2, 1) - (size - 1))
        x = np.take(x, at, axis, mode="wrap" if node.mode == "wrap" else "clip")
    return x


def _resize(node: nodes.Resize, x: Array) -> Array:
    for axis, (indices, weights) in zip(node.axes, node.taps(x.shape), strict=True):
        taps = [np.take(x, column, axis) for column in indices.T]
        if node.mode != "nearest":
            taps = [tap * _along(column, axis, x) for tap, column in zip(taps, weights.T, strict=True)]
        x = sum(taps[1:], taps[0])
    return x


def _index(node: nodes.Indexing, x: Array, indices: Array) -> Array:
    size = x.shape[node.axis]
    inside = (indices >= -size) & (indices < size)
    indices = np.where(inside, indices, 0)
    if isinstance(node, nodes.Take):
        taken = np.take(x, indices, node.axis)
        inside = np.reshape(inside, (*indices.shape, *[1] * (x.ndim - node.axis - 1)))
    else:
        part = tuple(slice(None if axis == node.axis else n) for axis, n in enumerate(indices.shape))
        taken = np.take_along_axis(x[part], indices, node.axis)
    return np.where(inside, taken, x.dtype.type(0))


def _reduce(node: nodes.Reduce, x: Array) -> Array:
    axes = node.axes[0] if len(node.axes) == 1 else node.axes
    return getattr(np, node.function)(x, axes, keepdims=True)


def _softmax(x: Array, axis: int, log: bool = False) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    total = np.exp(shifted).sum(axis, keepdims=True)
    return shifted - np.log(total) if log else np.exp(shifted) / total


def _layer_norm(node: nodes.LayerNorm, x: Array, *parameters: Array) -> Array:
    axes = tuple(range(node.axis, x.ndim))
    x = x if node.rms else x - x.mean(axes, keepdims=True)
    return _affine(node, x / np.sqrt((x * x).mean(axes, keepdims=True) + node.eps), parameters)


def _batch_norm(node: nodes.BatchNorm, x: Array, *vectors: Array) -> Array:
    mean, variance, *parameters = (_along(vector, 1, x) for vector in vectors)
    return _affine(node, (x - mean) / np.sqrt(variance + node.eps), parameters)


def _affine(node: nodes.LayerNorm | nodes.BatchNorm, x: Array, parameters: Sequence[Array]) -> Array:
    return x * (parameters[0] if node.has_weight else 1) + (parameters[-1] if node.has_bias else 0)


def _attention(node: nodes.Attention, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.swapaxes(2, 3) * node.scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if node.causal:
        scores = np.where(np.tri(scores.shape[2], scores.shape[3], dtype=bool), scores, -np.inf)
    return np.where((scores == -np.inf).all(3, keepdims=True), 0, _softmax(scores, 3)) @ v


MEANINGS: dict[type, Callable[..., Any]] = {
    nodes.Literal: lambda node: node.array,
    nodes.Reshape: lambda node, x: x.reshape(node.shape),
    nodes.Concat: lambda node, *parts: np.concatenate(parts, node.axis),
    nodes.Transpose: lambda node, x: x.transpose(node.axes),
    nodes.Slice: _slice,
    nodes.Expand: lambda node, x: np.broadcast_to(x, node.shape),
    nodes.Pad: _pad,
    nodes.Resize: _resize,
    nodes.Take: _index,
    nodes.TakeAlong: _index,
    nodes.Add: lambda node, x, other: x + _along(other, node.axis, x),
    nodes.Mul: lambda node, x, other: x * _along(other, node.axis, x),
    nodes.Unary: lambda node, x: _UNARY[(step := node.step([])).kind](x, *step.numbers),
    nodes.BatchNorm: _batch_norm,
    nodes.Elementwise: _elementwise,
    nodes.Quantize: _quantize,
    nodes.Dequantize: lambda node, x, scale: x * _scale(node, x, scale),
    nodes.Reduce: _reduce,
    nodes.CumSum: lambda node, x: np.cumsum(x, node.axis),
    nodes.Softmax: lambda node, x: _softmax(x, node.axis, node.log),
    nodes.LayerNorm: _layer_norm,
    nodes.Attention: _attention,
    nodes.Matmul: lambda node, a, b: a @ b,
}

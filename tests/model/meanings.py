"""What a model's untuned work means, in NumPy. Floats are computed in float64."""

from math import prod

import numpy as np

from tests.interpreter import apply_epilogue
from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.model.work import REDUCTIONS, holder
from tuner.graphs.problem import Step

HELD_AS = {"float": np.float64, "int": np.int64, "bool": np.bool_}


def array_at(memory, tensor):
    """The tensor at the start of an array of bytes. NumPy refuses one that does not fit."""
    strides = [stride * tensor.item_bytes for stride in tensor.strides]
    return np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), memory, 0, strides)


def converted(x, dtype):
    """As a kernel casts and stores."""
    import ml_dtypes

    x, target = np.asarray(x), numpy_dtype(dtype)
    if holder(dtype) == "bool":
        return x != 0
    if holder(dtype) == "float":
        largest = float(ml_dtypes.finfo(target).max) if target.itemsize == 1 else np.inf
        return np.clip(x.astype(np.float32), -largest, largest).astype(target)
    if x.dtype.kind != "f":
        return x.astype(target)
    limits, x = np.iinfo(target), np.rint(np.nan_to_num(x.astype(np.float32).astype(np.float64)))
    inside = np.clip(x, limits.min, np.nextafter(float(limits.max), 0)).astype(target)
    return np.where(x >= limits.max, limits.max, inside).astype(target)


def erf(x):
    """A Chebyshev fit of erfc with a relative error of 1.2e-7, as NumPy has none and `math.erf` is slow."""
    t = 1 / (1 + np.abs(x) / 2)
    fit = (0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196)
    far = np.sign(x) * (1 - t * np.exp(np.polyval((*fit, 1.00002368, -1.26551223), t) - x * x))
    return np.where(np.abs(x) < 0.05, 2 / np.sqrt(np.pi) * x * (1 - x * x / 3 + x**4 / 10), far)


def _power(a, b):
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _trunc_div(a, b):
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _activation(kind):
    return lambda x: apply_epilogue(x, [Step(kind)], [])


# Any other kind has its name in NumPy.
_FUNCTIONS = {
    **{kind: _activation(kind) for kind in ("sigmoid", "silu", "gelu_tanh", "relu6")},
    **{kind: _activation(kind) for kind in ("hardswish", "hardsigmoid")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor_div": np.floor_divide,
    "trunc_div": _trunc_div,
    "pow": _power,
    "round": np.rint,
    "erf": erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": lambda x: x / 2 * (1 + erf(x / np.sqrt(2))),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


def _along_rows(kind, x, work):
    last = tuple(range(-len(work.axes), 0))
    rows = np.moveaxis(np.broadcast_to(x, work.shape), work.axes, last)
    outer = rows.shape[: rows.ndim - len(last)]
    result = getattr(np, kind)(rows.reshape(*outer, work.row_length), axis=-1)
    result = result.reshape(rows.shape if kind == "cumsum" else (*outer, *[1] * len(last)))
    return np.moveaxis(result, last, work.axes)


def _gather(table, coordinates):
    inside, where = True, []
    for at, size in zip(coordinates, table.shape, strict=True):
        inside = inside & (at >= 0) & (at < size)
        where.append(np.clip(at, 0, size - 1))
    return np.where(inside, table[tuple(where)], np.zeros((), table.dtype))


def evaluate_fused(work, inputs):
    """Each output's values before they are converted to its dtype."""
    values = []
    for op in work.ops:
        arguments = [values[each] for each in op.arguments]
        if op.kind == "load":
            value = inputs[op.detail]
        elif op.kind == "gather":
            value = _gather(inputs[op.detail], arguments)
        elif op.kind == "index":
            value = np.indices(work.shape, sparse=True)[op.detail]
        elif op.kind == "constant":
            value = float(op.detail) if op.holds == "float" else int(op.detail)
        elif op.kind == "cast":
            value = converted(*arguments, op.detail)
        elif op.kind in (*REDUCTIONS, "cumsum"):
            value = _along_rows(op.kind, *arguments, work)
        else:
            value = (_FUNCTIONS.get(op.kind) or getattr(np, op.kind))(*arguments)
        values.append(np.asarray(value).astype(HELD_AS[op.holds], copy=False))
    return [values[each] for each in work.results]


def run_fused(work, memory):
    arrays = [array_at(at, each.tensor) for at, each in zip(memory, work.inputs + work.outputs, strict=True)]
    for at, each in zip(memory, work.inputs + work.outputs, strict=True):
        assert at.ctypes.data % each.alignment_bytes == 0
    inputs, outputs = arrays[: len(work.inputs)], arrays[len(work.inputs) :]
    with np.errstate(all="ignore"):
        for out, each, value in zip(outputs, work.outputs, evaluate_fused(work, inputs), strict=True):
            out[...] = converted(value, each.tensor.dtype)


def run_attention(work, memory):
    assert not work.objection(), work.objection()
    *inputs, out = (array_at(*each) for each in zip(memory, work.tensors, strict=True))
    q, k, v, *mask = (each.astype(np.float64) for each in inputs)
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1) for each in (k, v))
    with np.errstate(all="ignore"):
        # The engine's scores are float32, so that a mask of bfloat16's lowest value absorbs them.
        scores = (q @ k.swapaxes(2, 3) * work.scale + sum(mask)).astype(np.float32).astype(np.float64)
        if work.causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
        top = scores.max(-1, keepdims=True)
        shares = np.exp(scores - np.where(top == -np.inf, 0, top))
        out[...] = shares @ v / np.where(top == -np.inf, 1, shares.sum(-1, keepdims=True))


def run_max_pool(work, memory):
    source, target = array_at(memory[0], work.source), array_at(memory[1], work.target)
    window, sizes = work.window, target.shape[2:]
    padding = [(pad, pad + stride + taps * apart) for pad, stride, taps, apart in _by_axis(window)]
    padded = np.pad(source.astype(np.float64), [(0, 0), (0, 0), *padding], constant_values=-np.inf)
    best = np.full(target.shape, -np.inf)
    for number in range(prod(window.size)):
        axes = zip(np.unravel_index(number, window.size), window.dilation, window.stride, sizes, strict=True)
        where = (slice(tap * apart, tap * apart + stride * size, stride) for tap, apart, stride, size in axes)
        best = np.maximum(best, padded[(..., *where)])
    target[...] = converted(best, work.target.dtype)


def _by_axis(window):
    return zip(window.padding, window.stride, window.size, window.dilation, strict=True)

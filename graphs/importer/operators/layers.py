"""Convolutions, matmuls and pooling."""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from tuner.graphs.arguments import choice, integer, integers
from tuner.graphs.core import Value
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Draft, Ints, Operand
from tuner.graphs.importer.operators.arithmetic import intended
from tuner.graphs.operations import same_padding
from tuner.graphs.problem import Conv
from tuner.graphs.tensor import Shape


def geometry(x: Shape, taps: Shape, given: dict[str, Any], transposed: bool = False) -> tuple[Conv, Shape]:
    """From the attributes of a convolution or pooling. With it comes a transposed one's output padding."""
    axes = len(x) - 2
    if not 1 <= axes <= 3 or len(taps) != axes:
        raise InputError(f"the input {x} must have 3, 4 or 5 axes, and the window {taps} two fewer")

    def listed(name: str, default: int, length: int = axes) -> Shape:
        values = integers(name, given.get(name) or [default] * length, least=default)
        if len(values) != length:
            raise InputError(f"{name} must have {length} entries, not {len(values)}")
        return values

    stride, dilation, pads = listed("strides", 1), listed("dilations", 1), listed("pads", 0, 2 * axes)
    mode = choice(
        "auto_pad", given.get("auto_pad") or "notset", ("notset", "valid", "same_upper", "same_lower")
    )
    extra, totals = listed("output_padding", 0), [0] * axes if mode == "valid" else None
    if transposed and (mode.startswith("same") or given.get("output_shape")):
        wanted = given.get("output_shape") or [size * step for size, step in zip(x[2:], stride, strict=True)]
        wanted = integers("output_shape", wanted, least=1)[-axes:]
        if len(wanted) != axes:
            raise InputError(f"output_shape must have {axes} entries, not {len(wanted)}")
        each_axis = zip(x[2:], taps, stride, dilation, extra, wanted, strict=True)
        totals = [(size - 1) * s + (t - 1) * d + 1 + more - out for size, t, s, d, more, out in each_axis]
        extra = tuple(more - min(total, 0) for more, total in zip(extra, totals, strict=True))
        totals = [max(total, 0) for total in totals]
    elif mode.startswith("same"):
        totals = list(map(same_padding, x[2:], taps, stride, dilation))
    if totals is not None:
        less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        pads = less + more if mode == "same_upper" else more + less
    groups = integer("group", given.get("group", 1), least=1)
    return Conv(pads[:axes], pads[axes:], stride, dilation, groups), extra


def gemm_rows(a: Shape, k: int) -> Shape:
    """The axes that make A's rows. Some exporters leave a batch in A, and old ones an image unflattened."""
    return a[:1] if a[-1] != k == prod(a[1:]) else a[:-1]


def convolve(
    transposed: bool,
    g: Draft,
    x: Value,
    w: Operand,
    bias: Operand | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Value:
    conv, extra = geometry(x.shape, w.shape[2:], locals(), transposed)
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InputError(f"its weight {w.shape} does not fit kernel_shape {kernel_shape}")
    w, padding = _weight(g, w), list(zip(conv.pre_padding, conv.post_padding, strict=True))
    if transposed:
        y = g.conv_transpose(x, w, conv.stride, padding, extra, conv.dilation, group)
    else:
        y = g.conv(x, w, conv.stride, padding, conv.dilation, group)
    return y if bias is None else g.bias(y, _weight(g, bias), axis=1)


def matmul(g: Draft, a: Value, b: Operand) -> Value:
    if a.dtype not in FLOAT_DTYPES:
        raise InputError(f"it multiplies {a.dtype} values, and only floats are supported")
    b, is_row = _weight(g, b), len(a.shape) == 1
    y = g.matmul(g.unsqueeze(a, 0) if is_row else a, g.unsqueeze(b, 1) if len(b.shape) == 1 else b)
    return g.squeeze(y, [-2] * is_row + [-1] * (len(b.shape) == 1))


def gemm(
    g: Draft,
    a: Value,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if transB:
        b = g.weight(b.T, like=b) if isinstance(b, np.ndarray) else g.transpose(g.value(b))
    if len(a.shape) > 2 and not transA:
        a = g.reshape(a, (*gemm_rows(a.shape, b.shape[0]), -1))
    y = g.scale(matmul(g, g.transpose(a) if transA else a, b), intended(alpha))
    if c is None or not beta:
        return y
    if beta != 1:
        c = np.asarray(c * beta, c.dtype) if isinstance(c, np.ndarray) else g.scale(g.value(c), beta)
    return g.add(y, _weight(g, c))


def _weight(g: Draft, operand: Operand) -> Value:
    """A product's constant is laid out in full, even if its elements are all the same."""
    return g.weight(operand) if isinstance(operand, np.ndarray) and operand.ndim else g.value(operand)


def _einsum(g: Draft, *operands: Operand, equation: str) -> Value:
    """Of one or two operands, as transposes, sums and a matmul."""
    values = list(map(g.value, operands))
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    dots = max(
        len(value.shape) - len(term) + 3 * ("..." in term) for term, value in zip(terms, values, strict=True)
    )
    unnamed = "".join(map(str, range(dots)))
    terms = [
        t.replace("...", unnamed[dots - len(v.shape) + len(t) - 3 :])
        for t, v in zip(terms, values, strict=True)
    ]
    once = "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    result = result.replace("...", unnamed) if arrow else unnamed + once
    if len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise InputError(f"{equation!r} has more than two operands, or takes a diagonal")

    def arranged(x: Value, term: str, *groups: str) -> Value:
        """With an axis for each group of letters. Letters in none are summed over."""
        kept = "".join(groups)
        x = (
            g.sum(x, [axis for axis, each in enumerate(term) if each not in kept])
            if len(kept) < len(term)
            else x
        )
        x = g.transpose(x, [[each for each in term if each in kept].index(each) for each in kept])
        sizes = dict(zip(kept, x.shape, strict=True))
        return g.reshape(x, [prod(sizes[each] for each in group) for group in groups])

    if len(terms) == 1:
        return arranged(values[0], terms[0], *result)
    (a, b), (first, second) = values, terms
    shared = "".join(each for each in result if each in first and each in second)
    summed = "".join(each for each in first if each in second and each not in result)
    rows, columns = ("".join(each for each in t if each in result and each not in shared) for t in terms)
    y = matmul(g, arranged(a, first, *shared, rows, summed), arranged(b, second, *shared, summed, columns))
    sizes = dict(zip(first + second, a.shape + b.shape, strict=True))
    y = g.reshape(y, (*y.shape[:-2], *(sizes[each] for each in rows + columns)))
    return arranged(y, shared + rows + columns, *result)


def _pool(
    is_max: bool,
    g: Draft,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Value:
    window, _ = geometry(x.shape, tuple(kernel_shape), locals())
    if not is_max and set(window.dilation) != {1}:
        raise InputError("an average with dilations is not supported")
    ceil = bool(ceil_mode) and auto_pad.upper() in ("", "NOTSET")
    before, after = window.pre_padding, window.post_padding
    if before == after and all(2 * pad <= size for pad, size in zip(before, kernel_shape, strict=True)):
        if is_max:
            return g.max_pool(x, kernel_shape, window.stride, before, window.dilation, ceil)
        return g.avg_pool(x, kernel_shape, window.stride, before, ceil, bool(count_include_pad))

    def pooled(x: Value, fill: float) -> Value:
        padded = g.pad(x, list(zip(before, after, strict=True)), value=fill)
        if is_max:
            y = g.max_pool(padded, kernel_shape, window.stride, 0, window.dilation, ceil)
        else:
            y = g.avg_pool(padded, kernel_shape, window.stride, 0, ceil)
        # With ceil_mode, no window starts in the padding at the end.
        counts = [
            -(-(n + pad) // step) for n, pad, step in zip(x.shape[2:], before, window.stride, strict=True)
        ]
        return g.slice(y, range(2, len(x.shape)), stop=counts) if ceil else y

    if is_max:
        return pooled(x, DTYPES[x.dtype].least if DTYPES[x.dtype].is_integer else -inf)
    ones = g.value(np.ones((1, 1, *x.shape[2:]), np.float32))
    return pooled(x, 0) if count_include_pad else g.cast(g.div(pooled(x, 0), pooled(ones, 0)), x.dtype)


def _global_pool(is_max: bool, g: Draft, x: Value) -> Value:
    return g.global_max_pool(x) if is_max else g.global_avg_pool(x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": partial(convolve, False),
    "ConvTranspose": partial(convolve, True),
    "MatMul": matmul,
    "Gemm": gemm,
    "Einsum": _einsum,
    "MaxPool": partial(_pool, True),
    "AveragePool": partial(_pool, False),
    "GlobalMaxPool": partial(_global_pool, True),
    "GlobalAveragePool": partial(_global_pool, False),
}

"""Norms, softmax and attention."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tuner.graphs.arguments import axis_of
from tuner.graphs.core import Value
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Draft, Operand
from tuner.graphs.importer.operators.arithmetic import intended
from tuner.graphs.importer.patterns import normalised


class UseDefinition(Exception):
    """This form of an operator is left to the simpler nodes that ONNX defines it by."""


def affine(g: Draft, x: Value, weight: Operand | None, bias: Operand | None, trailing: int = 0) -> Value:
    """The draft's rules move these into the norm where they fit it. `trailing` axes follow theirs."""
    for function, operand, neutral in ((g.mul, weight, 1), (g.add, bias, 0)):
        if isinstance(operand, np.ndarray):
            # A group norm is exported with ones and zeros, and its own parameters come after a reshape.
            if not (operand == neutral).all():
                x = function(x, g.weight(operand.reshape(*operand.shape, *[1] * trailing), like=operand))
        elif operand is not None:
            x = function(x, g.reshape(g.value(operand), (*operand.shape, *[1] * trailing)))
    return x


def layer_norm(
    rms: bool,
    g: Draft,
    x: Value,
    weight: Operand | None,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    rank = len(x.shape)
    axes = tuple(range(axis_of("axis", axis, rank), rank))
    y = affine(g, normalised(g, x, axes, intended(epsilon), rms), weight, bias)
    wide = g.cast(x, "float32")
    mean = g.mean(wide, axes, True)
    centred = wide if rms else g.sub(wide, mean)
    inverse = g.apply("rsqrt", g.add(g.mean(g.mul(centred, centred), axes, True), epsilon))
    return [y, inverse] if rms else [y, mean, inverse]


def _group_norm(
    g: Draft,
    x: Value,
    weight: Operand,
    bias: Operand,
    *,
    num_groups: int | None = None,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    groups, rank = num_groups or x.shape[1], len(x.shape)
    if weight.shape != x.shape[1:2]:  # before opset 21 there is one for each group
        weight, bias = (np.repeat(g.constant(each), x.shape[1] // groups) for each in (weight, bias))
    flat = x if 3 <= rank <= 5 else g.reshape(x, (*x.shape[:2], -1))
    y = g.reshape(g.group_norm(flat, groups, eps=intended(epsilon)), x.shape)
    return affine(g, y, weight, bias, rank - 2)


def _batch_norm(
    g: Draft,
    x: Value,
    weight: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> Operand:
    given, rank = (mean, variance, weight, bias), len(x.shape)
    if training_mode or outputs > 1:
        if (array := g.array_of(x)) is None or rank < 2:
            raise InputError("it is in training mode; export the model after eval()")
        # That is how NFNet and BiT standardise their weights.
        wide, axes = array.astype(np.float64), (0, *range(2, rank))
        weight, bias = (g.constant(each).reshape(-1, *[1] * (rank - 2)) for each in (weight, bias))
        centred = wide - wide.mean(axes, keepdims=True)
        return np.asarray(
            centred / np.sqrt(wide.var(axes, keepdims=True) + epsilon) * weight + bias, array.dtype
        )
    if rank > 1 and all(isinstance(each, np.ndarray) for each in given):
        mean, variance, weight, bias = (g.weight(g.constant(each)) for each in given)
        return g.batch_norm(x, mean, variance, weight, bias, intended(epsilon))
    mean, variance, weight, bias = (g.reshape(g.value(each), (-1, *[1] * (rank - 2))) for each in given)
    return g.add(g.mul(g.sub(x, mean), g.div(weight, g.sqrt(g.add(variance, epsilon)))), bias)


def _lrn(
    g: Draft, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide = g.cast(x, "float32")
    squares = g.reshape(g.mul(wide, wide), (x.shape[0], 1, x.shape[1], -1))
    means = g.avg_pool(g.pad(squares, [((size - 1) // 2, size // 2), 0]), (size, 1), 1)
    return g.cast(g.mul(wide, g.pow(g.add(g.scale(g.reshape(means, x.shape), alpha), bias), -beta)), x.dtype)


def _softmax(function: str, g: Draft, x: Value, *, axis: int | None = None) -> Value:
    if g.opset >= 13:
        return getattr(g, function)(x, -1 if axis is None else axis)
    first = axis_of("axis", 1 if axis is None else axis, len(x.shape))  # it runs over all axes from there on
    return g.reshape(getattr(g, function)(g.reshape(x, (*x.shape[:first], prod(x.shape[first:])))), x.shape)


def attend(
    g: Draft,
    q: Value,
    k: Value,
    v: Value,
    heads: tuple[int, int],
    mask: Value | None,
    causal: int,
    scale: Any,
) -> Value:
    """Of [batch, heads, tokens, size], or of [batch, tokens, heads * size] with the heads of q and k."""

    def apart(x: Value, count: int) -> Value:
        return x if len(x.shape) == 4 else g.transpose(g.reshape(x, (*x.shape[:2], count, -1)), (0, 2, 1, 3))

    y = g.attention(apart(q, heads[0]), apart(k, heads[1]), apart(v, heads[1]), mask, bool(causal), scale)
    return y if len(q.shape) == 4 else g.reshape(g.transpose(y, (0, 2, 1, 3)), (*q.shape[:2], -1))


def _attention(
    g: Draft,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *cache: Operand,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> Value:
    is_local = max(left_window_size, right_window_size) >= 0
    if cache or is_local or softcap or outputs > 1 or (mask and mask.shape[-1] != k.shape[-2]):
        raise UseDefinition
    return attend(g, q, k, v, (q_num_heads, kv_num_heads), mask, is_causal, scale)


OPERATORS: dict[str, Callable[..., Any]] = {
    "LayerNormalization": partial(layer_norm, False),
    "RMSNormalization": partial(layer_norm, True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    "LRN": _lrn,
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "Attention": _attention,
}

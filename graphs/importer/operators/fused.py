"""The fused operators that onnxruntime's optimisers write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tuner.graphs.core import Value
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Draft, Ints, Operand
from tuner.graphs.importer.operators import arithmetic
from tuner.graphs.importer.operators.layers import convolve, gemm, matmul
from tuner.graphs.importer.operators.norms import attend, layer_norm
from tuner.graphs.importer.patterns import rotated

_ACTIVATION_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh"), ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


def _activated(g: Draft, x: Value, name: str, numbers: list[float | None]) -> Value:
    if name and name not in _ACTIVATION_PARAMETERS:
        raise InputError(f"its activation {name} is not supported")
    given = {
        key: n for key, n in zip(_ACTIVATION_PARAMETERS.get(name, ()), numbers, strict=False) if n is not None
    }
    return arithmetic.OPERATORS[name](g, x, **given) if name else x


def _conv(
    g: Draft,
    x: Value,
    w: Operand,
    bias: Operand | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    auto_pad: str = "",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window: Any = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = convolve(False, g, x, w, bias, auto_pad=auto_pad, group=group, **window)
    return _activated(g, g.add(y, residual) if residual else y, activation, activation_params)


def _gemm(
    g: Draft,
    a: Value,
    b: Operand,
    c: Operand | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(g, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(g, y, activation, [activation_alpha, activation_beta])


def _matmul(
    g: Draft,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, swapped: int, batch_moved: int) -> Value:
        axes = list(range(len(x.shape)))
        axes = [*axes[1:-1], 0, axes[-1]] if batch_moved else axes
        return g.transpose(x, axes[:-2] + axes[:-3:-1] if swapped else axes)

    return g.scale(matmul(g, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)), alpha)


def _gelu(approximate: str, g: Draft, x: Value, bias: Value | None = None) -> Value:
    return g.gelu(g.add(x, bias) if bias else x, approximate)


def _quick_gelu(g: Draft, x: Value, *, alpha: float = 1.702) -> Value:
    return g.mul(x, g.sigmoid(g.scale(x, alpha)))


def _skip_norm(
    rms: bool, g: Draft, x: Value, skip: Value, *parameters: Any, epsilon: float = 1e-12
) -> list[Value]:
    weight, second, third = [*parameters, None, None][:3]
    shift, bias = (None, second) if rms else (second, third)
    total = g.add(x if bias is None else g.add(x, g.value(bias)), skip)
    y, *statistics = layer_norm(rms, g, total, weight, shift, epsilon=epsilon)
    return [y, statistics[0], statistics[-1], total]


def _embed_norm(
    g: Draft,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: np.ndarray,
    segments: Value | None,
    weight: Operand,
    bias: Operand,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    placed = g.take(g.value(positions), position_ids) if position_ids else g.value(positions[: ids.shape[1]])
    total = g.add(g.take(words, ids), placed)
    if segments and segment_ids:
        total = g.add(total, g.take(segments, segment_ids))
    lengths = g.cast(g.sum(g.equal(mask, 1) if mask else g.not_equal(ids, ids), 1), "int32")
    return [layer_norm(False, g, total, weight, bias, epsilon=epsilon)[0], lengths, total]


def _key_mask(
    g: Draft, mask: Value | None, bias: Value | None, q: Value, keys: int, fill: float
) -> Value | None:
    """From each item's length, or from ones and zeros for each key, with a bias that is added as it is."""
    if mask is None:
        return bias
    if mask.shape == q.shape[:1]:
        seen = g.less(g.value(np.arange(keys)), g.unsqueeze(mask, 1))
    elif len(mask.shape) in (2, 3):
        seen = g.greater(mask, 0)
    else:
        raise InputError(f"its mask {mask.shape} must hold lengths, or ones and zeros on 2 or 3 axes")
    added = g.where(g.reshape(seen, (seen.shape[0], 1, -1, keys)), 0.0, fill)
    return g.add(added, bias) if bias else added


def _multi_head(
    g: Draft,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
    unidirectional: int = 0,
) -> Value:
    if {len(each.shape) for each in (q, k, v)} != {3} or (unidirectional and q.shape[1] != k.shape[1]):
        raise InputError("its query, key and value must have 3 axes, and if causal the same length")
    if bias:
        q, k, v = map(g.add, (q, k, v), g.split(bias, [each.shape[2] for each in (q, k, v)], 0))
    added = _key_mask(g, mask, attention_bias, q, k.shape[1], mask_filter_value)
    return attend(g, q, k, v, (num_heads, num_heads), added, unidirectional, scale or None)


def _attention(
    g: Draft,
    x: Value,
    w: Operand,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Operand | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints | None = None,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
    unidirectional: int = 0,
    do_rotary: int = 0,
) -> Value:
    if past is not None or do_rotary:
        raise InputError("past keys and rotary embeddings are not supported")
    y = matmul(g, x, w)
    q, k, v = g.split(g.add(y, bias) if bias else y, qkv_hidden_sizes or 3, -1)
    added = _key_mask(g, mask, attention_bias, q, k.shape[1], mask_filter_value)
    return attend(g, q, k, v, (num_heads, num_heads), added, unidirectional, scale or None)


def _rotary(
    g: Draft,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Of [batch, heads, tokens, size] or [batch, tokens, heads * size]. One position is the first token's."""
    if scale != 1:
        raise InputError(f"its scale must be 1, not {scale}")
    width, has_heads = 2 * cos.shape[1], len(x.shape) == 4
    if rotary_embedding_dim not in (0, width):  # onnxruntime would read across the tables' rows
        raise InputError(f"its tables must have {rotary_embedding_dim // 2} columns, not {cos.shape[1]}")
    heads = (
        x if has_heads else g.reshape(x, (*x.shape[:2], -1, x.shape[2] // num_heads if num_heads else width))
    )
    if len(positions.shape) < 2 or positions.shape[1] == 1:
        positions = g.add(g.reshape(positions, (-1, 1)), g.value(np.arange(x.shape[-2])))

    def looked_up(table: Value) -> Value:
        return g.unsqueeze(g.take(table, positions), (1 if has_heads else 2, 4 if interleaved else 3))

    y = rotated(g, g.slice(heads, -1, stop=width), looked_up(cos), looked_up(sin), bool(interleaved))
    return g.reshape(y if y.shape == heads.shape else g.concat([y, g.slice(heads, -1, width)], -1), x.shape)


_CONTRIB: dict[str, Callable[..., Any]] = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": partial(_gelu, "none"),
    "BiasGelu": partial(_gelu, "none"),
    "FastGelu": partial(_gelu, "tanh"),
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": partial(_skip_norm, False),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, True),
    "EmbedLayerNormalization": _embed_norm,
    "MultiHeadAttention": _multi_head,
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
}
OPERATORS = {f"com.microsoft.{name}": function for name, function in _CONTRIB.items()}
OPERATORS["SimplifiedLayerNormalization"] = partial(layer_norm, True)

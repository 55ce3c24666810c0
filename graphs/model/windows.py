"""Convolutions, pools and group norms of constants, in NumPy."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from tuner.graphs import nodes
from tuner.graphs.pooling import Window
from tuner.graphs.problem import Conv
from tuner.graphs.tensor import Shape

Array = np.ndarray


def _taps(geometry: Conv | Window, size: Shape, padded: Array, result: Shape) -> Iterator[tuple[Any, Array]]:
    """Each tap's index in a filter, and a view of the elements that it meets."""
    for tap in np.ndindex(*size):
        axes = zip(tap, geometry.dilation, geometry.stride, result[2:], strict=True)
        yield (..., *tap), _part(padded, (slice(t * d, t * d + n * s - s + 1, s) for t, d, s, n in axes))


def _part(x: Array, last_axes: Iterable[slice]) -> Array:
    index: Any = (..., *last_axes)
    return x[index]


def _padded(x: Array, conv: Conv) -> Array:
    """With its channels as two axes: the group, and the channel within it."""
    padding = [(0, 0), (0, 0), *zip(conv.pre_padding, conv.post_padding, strict=True)]
    return _grouped(np.pad(x, padding), 1, conv)


def _grouped(x: Array, axis: int, conv: Conv) -> Array:
    return x.reshape(*x.shape[:axis], conv.groups, -1, *x.shape[axis + 1 :])


def _fprop(node: nodes.ConvFprop, x: Array, w: Array) -> Array:
    conv, shape = node.conv, node.conv.output_shape(x.shape, w.shape)
    taps, filters = _taps(conv, w.shape[2:], _padded(x, conv), shape), _grouped(w, 0, conv)
    return np.reshape(sum(np.einsum("ngc...,gkc->ngk...", met, filters[tap]) for tap, met in taps), shape)


def _dgrad(node: nodes.ConvDgrad, dy: Array, w: Array) -> Array:
    conv, shape = node.conv, node.input_shape
    dx = _padded(np.zeros(shape), conv)
    for tap, met in _taps(conv, w.shape[2:], dx, dy.shape):
        met += np.einsum("ngk...,gkc->ngc...", _grouped(dy, 1, conv), _grouped(w, 0, conv)[tap])
    inside = (slice(start, start + size) for start, size in zip(conv.pre_padding, shape[2:], strict=True))
    return _part(dx, inside).reshape(shape)


def _wgrad(node: nodes.ConvWgrad, x: Array, dy: Array) -> Array:
    conv, dw = node.conv, _grouped(np.zeros(node.weight_shape), 0, node.conv)
    for tap, met in _taps(conv, node.weight_shape[2:], _padded(x, conv), dy.shape):
        pair = (each.reshape(*each.shape[:3], -1) for each in (_grouped(dy, 1, conv), met))
        dw[tap] = np.einsum("ngkp,ngcp->gkc", *pair)
    return dw.reshape(node.weight_shape)


def _pool(node: nodes.Pool, x: Array) -> Array:
    window, averages = node.window, isinstance(node, nodes.AvgPool)
    # With `ceil_mode` the last window reaches less than a stride beyond the padding.
    padding = [(pad, pad + stride) for pad, stride in zip(window.padding, window.stride, strict=True)]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *padding], constant_values=0 if averages else -np.inf)
    taps = (met for _, met in _taps(window, window.size, padded, window.output_shape(x.shape)))
    if not isinstance(node, nodes.AvgPool):
        return reduce(np.maximum, taps)
    return sum(taps) / reduce(
        np.multiply.outer, map(np.array, window.counts(x.shape, node.count_include_pad))
    )


def _group_norm(node: nodes.GroupNorm, x: Array, *vectors: Array) -> Array:
    rows = x.reshape(len(x), node.groups, -1)
    y = ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + node.eps)).reshape(
        x.shape
    )
    along = [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]
    return y * (along[0] if node.has_weight else 1) + (along[-1] if node.has_bias else 0)


MEANINGS: dict[type, Callable[..., Array]] = {
    nodes.ConvFprop: _fprop,
    nodes.ConvDgrad: _dgrad,
    nodes.ConvWgrad: _wgrad,
    nodes.MaxPool: _pool,
    nodes.AvgPool: _pool,
    nodes.GroupNorm: _group_norm,
}
